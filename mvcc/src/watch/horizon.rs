//! Decides whether a watch may start at exactly the revision of the last compaction. That revision is the
//! horizon: the oldest one that a watch can ask for.
//!
//! etcd 3.4 and the early patches of 3.5 remove that revision's tombstones, and so does retcd acting as
//! 3.4. Nothing in the db says whether that has happened. A watch may therefore start there only if no
//! deletion can be missing for it. Otherwise it is told that it is compacted.

use retcd_formats::{KeyRange, Revision, RowKey, RowRevision};

use super::events::EventSelection;
use crate::{Result, StoreFault, View};

/// What is known about the tombstones at exactly the revision of the last compaction.
#[derive(Clone, Copy)]
pub(super) enum CompactionHorizon {
    /// That revision deleted no key.
    NoTombstones,
    /// The first of them. Rows are removed in order, so all of them are there for as long as this one is.
    FirstTombstone(RowRevision),
    /// Some may have been removed.
    Unknown,
}

impl CompactionHorizon {
    /// For a compaction that has just been applied, and has removed no row yet.
    pub fn of_new_compaction(view: &View) -> CompactionHorizon {
        // A damaged row is reported to whoever reads it later. It need not stop apply.
        CompactionHorizon::read(view).unwrap_or(CompactionHorizon::Unknown)
    }

    /// For a db that another process has compacted. A tombstone shows that the compaction kept them. If there
    /// is none, a transaction that only put keys looks the same as one that also deleted some.
    pub fn of_loaded(view: &View) -> CompactionHorizon {
        match CompactionHorizon::of_new_compaction(view) {
            // The first revision is the empty store.
            CompactionHorizon::NoTombstones if view.compacted > Revision::FIRST => CompactionHorizon::Unknown,
            horizon => horizon,
        }
    }

    /// If a watch that resumes at `from` could miss an event, returns the first revision that it can watch.
    pub fn compact_revision_if_missed(
        self,
        view: &View,
        from: Revision,
        range: KeyRange<'_>,
        selection: EventSelection,
    ) -> Result<Option<Revision>, StoreFault> {
        if from != view.compacted {
            return Ok((from < view.compacted).then_some(view.compacted));
        }
        let is_one_live_key = matches!(range, KeyRange::One(key) if view.index.get(key, from).is_some());
        if !selection.deletes || is_one_live_key || self.has_all_tombstones(view)? {
            return Ok(None);
        }
        // Clients resume at the revision that they are told, so it must be one that works.
        Ok(Some(from.next()))
    }

    fn has_all_tombstones(self, view: &View) -> Result<bool, StoreFault> {
        Ok(match self {
            CompactionHorizon::NoTombstones => true,
            CompactionHorizon::FirstTombstone(revision) => {
                view.has_row(RowKey { revision, tombstone: true })?
            }
            CompactionHorizon::Unknown => false,
        })
    }

    fn read(view: &View) -> Result<CompactionHorizon, StoreFault> {
        let mut expected = RowRevision::first_of(view.compacted.max(Revision::ZERO));
        for row in view.rows(expected) {
            let row = row?;
            if row.main() != expected.main {
                break;
            }
            if row.key.revision != expected {
                // A physical compaction has removed a row before this one, which may have been a tombstone.
                return Ok(CompactionHorizon::Unknown);
            }
            if row.key.tombstone {
                return Ok(CompactionHorizon::FirstTombstone(expected));
            }
            expected.sub += 1;
        }
        Ok(CompactionHorizon::NoTombstones)
    }
}
