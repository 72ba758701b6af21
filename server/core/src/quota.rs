//! The limit on the db's size.
//!
//! Members' files differ in size, so the quota is checked only before proposing, by the member that was asked.
//! That member raises the NOSPACE alarm, and in apply only the alarm counts.

use retcd_formats::etcdserverpb::AlarmType;
use retcd_mvcc::DbReader;

use crate::SharedState;

/// A defragmentation that would gain less than this is not worth making.
const GAIN_BYTES_MIN: u64 = 1 << 20;
/// How far writes may take the file past the quota while a defragmentation is coming.
const OVERDRAFT_PERCENT: u64 = 125;

#[derive(Clone, Copy, Debug)]
pub struct Quota {
    pub bytes: u64,
    /// Whether the member defragments unasked when free pages crowd the quota.
    pub defragments_itself: bool,
}

/// Whether the db has room for a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Available,
    /// There is none now, but the defragmentation that is coming will make some.
    AfterDefragmentation,
    Exhausted,
}

impl Quota {
    /// Whether the file nears the quota, and a defragmentation would take it well away from there.
    pub fn is_crowded_by_free_pages(&self, db: &DbReader) -> bool {
        let free = db.size_bytes() - db.in_use_bytes();
        db.size_bytes() >= self.percent(85) && free >= self.percent(10).max(GAIN_BYTES_MIN)
    }

    /// That share of the quota, in bytes.
    pub fn percent(&self, percent: u64) -> u64 {
        (self.bytes / 100).saturating_mul(percent)
    }

    pub(crate) fn room_for(&self, needed_bytes: u64, shared: &SharedState) -> Room {
        let state = shared.state();
        let db = &state.view.committed_db().reader;
        let size_after = db.size_bytes() + needed_bytes;
        if size_after < self.bytes {
            return Room::Available;
        }
        let will_defragment = self.defragments_itself
            && !shared.has_put_off_defragmenting()
            && self.is_crowded_by_free_pages(db)
            && db.in_use_bytes() + needed_bytes < self.bytes;
        if !will_defragment {
            Room::Exhausted
        } else if size_after < self.percent(OVERDRAFT_PERCENT) {
            Room::Available
        } else if state.alarms.has(AlarmType::Nospace) {
            Room::Exhausted
        } else {
            Room::AfterDefragmentation
        }
    }
}
