//! A point in the store's history at which the index can be read. It is finer than a revision, because a
//! range inside a transaction must see that transaction's earlier changes and not its later ones.

use retcd_formats::{Revision, RowRevision};

/// The end of a revision, or a point between two changes of a transaction.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReadPoint {
    /// The last revision whose changes are all visible.
    whole_revision: Revision,
    /// How many changes of the next revision are visible too.
    further_changes: i64,
}

impl ReadPoint {
    pub fn new(whole_revision: Revision, further_changes: i64) -> ReadPoint {
        ReadPoint { whole_revision, further_changes }
    }

    pub fn whole_revision(self) -> Revision {
        self.whole_revision
    }

    /// The revision in the header of a response that is made at this point.
    pub fn revision(self) -> Revision {
        self.whole_revision + i64::from(self.further_changes > 0)
    }

    /// Whether the change is visible at this point.
    pub fn includes(self, change: RowRevision) -> bool {
        change.main <= self.whole_revision
            || (change.main.previous() == self.whole_revision && change.sub < self.further_changes)
    }
}

impl From<Revision> for ReadPoint {
    fn from(revision: Revision) -> ReadPoint {
        ReadPoint::new(revision, 0)
    }
}
