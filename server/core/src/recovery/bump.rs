//! Raises the revision after writes may have been lost.
//!
//! Clients such as kube-apiserver keep a cache, and trust that a revision never stands for two states. So
//! the revision is taken above all that they can have seen, and all history below it is marked compacted,
//! which makes their watches start over.

use std::time::{Duration, SystemTime};

use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{ClusterId, LogIndex, MemberId, Revision, RowKey, RowRevision, Term};
use retcd_mvcc::Edits;

/// The start of 2025, in Unix time.
const CLOCK_EPOCH: Duration = Duration::from_secs(1_735_689_600);
/// The clock's revision gains 100,000 a second, which no cluster keeps up with for long. It stays below
/// 10^14 for thirty years; above that, clients in Lua would round revisions as they print them.
const CLOCK_TICK: Duration = Duration::from_micros(10);
/// Every revision that is taken from the clock is at least this.
const CLOCK_REVISION_MIN: Revision = Revision(1_000_000_000_000);

/// A revision to jump to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bump {
    revision: Revision,
}

impl Bump {
    /// The bump from `revision` by `count`. Returns `None` unless that leads to a higher revision that can be
    /// stored.
    pub fn by(count: u64, revision: Revision) -> Option<Bump> {
        let bump = Bump { revision: Revision(revision.0.checked_add_unsigned(count)?) };
        (count > 0 && RowKey::parse(&bump.row()).is_ok()).then_some(bump)
    }

    /// How far to raise `revision` if the operator gives no count.
    ///
    /// The result is a revision that stands for the time. So it also lies above those that an earlier
    /// recovery from the same files has handed out, which no fixed count would.
    pub fn count_at(now: SystemTime, revision: Revision) -> u64 {
        let elapsed = now.duration_since(SystemTime::UNIX_EPOCH + CLOCK_EPOCH).unwrap_or_default();
        let ticks = (elapsed.as_micros() / CLOCK_TICK.as_micros()) as i64;
        let of_clock = Revision(ticks).max(CLOCK_REVISION_MIN);
        if revision < of_clock {
            of_clock.0.abs_diff(revision.0)
        } else {
            // The revision has been raised past the clock by hand. The count still grows with the time.
            of_clock.0.unsigned_abs()
        }
    }

    pub fn revision(self) -> Revision {
        self.revision
    }

    /// Whether the count may have come from the clock, here or on another member.
    pub fn may_be_unasked(self) -> bool {
        self.revision >= CLOCK_REVISION_MIN
    }

    /// Derives a cluster id from the old one, this bump, and the log entry at which it was made.
    /// Members refuse all messages with another cluster id, so members that were bumped differently cannot
    /// form a cluster.
    pub fn mix_into(self, cluster: ClusterId, entry: Option<(LogIndex, Term)>) -> ClusterId {
        let place = entry.into_iter().flat_map(|(index, term)| [index.0, term.0]);
        let parts = [cluster.0, self.revision.0.unsigned_abs()].into_iter().chain(place);
        ClusterId::derive(parts.map(MemberId))
    }

    /// Adds the rows that etcdutl writes for `--bump-revision` and `--mark-compacted`.
    pub fn add_to(self, edits: &mut Edits) {
        edits.put(EtcdBucket::Key, self.row(), []);
        edits.set(schema::SCHEDULED_COMPACTION, self.row());
    }

    fn row(self) -> Vec<u8> {
        RowRevision::first_of(self.revision).encode().to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bumped(revision: Revision, secs: u64) -> Revision {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_800_000_000 + secs);
        Bump::by(Bump::count_at(now, revision), revision).unwrap().revision()
    }

    #[test]
    fn a_later_recovery_lies_above_all_that_an_earlier_one_led_to() {
        let first = bumped(Revision(500), 0);
        assert_eq!(first, Revision(6_431_040_000_000));
        let reached = first + 60 * 50_000;
        for backup in [Revision(2), Revision(500), first + 7, reached] {
            assert_eq!(bumped(backup, 60), first + 60 * 100_000);
        }
    }

    #[test]
    fn a_revision_beyond_the_clock_or_a_clock_that_was_never_set_still_gives_a_bump() {
        let far = Revision(1 << 60);
        assert!(far < bumped(far, 0) && bumped(far, 0) < bumped(far, 1));
        assert_eq!(Bump::count_at(SystemTime::UNIX_EPOCH, Revision(5)), CLOCK_REVISION_MIN.0 as u64 - 5);
    }
}
