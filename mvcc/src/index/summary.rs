//! Each subtree of the index has a summary, which lets counts, watches and compactions skip it. A branch's
//! summary combines those of its children.

use retcd_formats::Revision;

/// What a query needs to know of a subtree in order to skip it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SubtreeSummary {
    /// The number of keys whose newest record is not a tombstone.
    pub live: i64,
    /// No key has been created or deleted after this revision, so from there on a count need not descend.
    pub liveness_changed_at: Revision,
    /// The newest revision of any record.
    pub newest: Revision,
    /// The lowest revision at which a compaction would drop a record.
    pub prunable_at: Revision,
}

impl SubtreeSummary {
    pub const EMPTY: SubtreeSummary = SubtreeSummary {
        live: 0,
        liveness_changed_at: Revision::ZERO,
        newest: Revision::ZERO,
        prunable_at: Revision::MAX,
    };

    pub fn plus(self, other: SubtreeSummary) -> SubtreeSummary {
        SubtreeSummary {
            live: self.live + other.live,
            liveness_changed_at: self.liveness_changed_at.max(other.liveness_changed_at),
            newest: self.newest.max(other.newest),
            prunable_at: self.prunable_at.min(other.prunable_at),
        }
    }
}
