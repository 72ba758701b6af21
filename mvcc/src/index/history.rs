//! The revisions of one key. The recent ones are encoded in a few bytes inside the key's leaf. Older ones
//! move to an archive that copies of the leaf share, so a key with a long history stays cheap to update.

use std::sync::Arc;

use prost::encoding::{decode_varint, encode_varint};
use retcd_formats::{Revision, RowKey, RowRevision};

use super::read_point::ReadPoint;

/// What the index knows of one row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct IndexRecord {
    pub revision: RowRevision,
    pub create_revision: Revision,
    pub version: i64,
    pub tombstone: bool,
}

impl IndexRecord {
    pub(super) const ENCODED_BYTES_MAX: usize = 40;

    pub fn tombstone(revision: RowRevision) -> IndexRecord {
        IndexRecord { revision, tombstone: true, ..IndexRecord::default() }
    }

    /// The key of its row in the `key` bucket.
    pub fn row_key(self) -> RowKey {
        RowKey { revision: self.revision, tombstone: self.tombstone }
    }

    /// Writes varints: the main revision, then the sub-revision with the tombstone flag as its lowest bit.
    /// Unless it is a tombstone, the distance back to `create_revision` and the version follow.
    pub(super) fn encode(&self, out: &mut impl bytes::BufMut) {
        encode_varint(self.revision.main.0 as u64, out);
        encode_varint((self.revision.sub as u64) << 1 | u64::from(self.tombstone), out);
        if !self.tombstone {
            encode_varint(self.revision.main.0.wrapping_sub(self.create_revision.0) as u64, out);
            encode_varint(self.version as u64, out);
        }
    }

    fn decode(bytes: &mut &[u8]) -> IndexRecord {
        let mut next = || decode_varint(bytes).expect("the index reads only what it wrote");
        let main = Revision(next() as i64);
        let flagged_sub = next();
        let revision = RowRevision { main, sub: (flagged_sub >> 1) as i64 };
        if flagged_sub & 1 == 1 {
            return IndexRecord::tombstone(revision);
        }
        let create_revision = Revision(main.0.wrapping_sub(next() as i64));
        IndexRecord { revision, create_revision, version: next() as i64, tombstone: false }
    }
}

/// All records of one key.
#[derive(Clone, Copy)]
pub(super) struct KeyHistory<'a> {
    /// The newest records, encoded, newest first. There is always at least one.
    pub recent: &'a [u8],
    pub archive: Option<&'a Archive>,
}

impl<'a> KeyHistory<'a> {
    /// Recent records beyond this size move to the archive, so that a busy key does not make its leaf slow to
    /// copy.
    pub const RECENT_BYTES_MAX: usize = 128;

    pub fn newest(mut self) -> IndexRecord {
        IndexRecord::decode(&mut self.recent)
    }

    /// The newest record at `point`.
    pub fn at(self, point: ReadPoint) -> Option<IndexRecord> {
        self.recent_records()
            .find(|record| point.includes(record.revision))
            .or_else(|| self.archive?.at(point))
    }

    pub fn has_record_at(self, revision: RowRevision) -> bool {
        let just_after = ReadPoint::new(revision.main.previous(), revision.sub + 1);
        self.at(just_after).is_some_and(|record| record.revision == revision)
    }

    /// Whether the key existed at `point`. A count calls this for whole leaves in which few keys have
    /// changed, so it usually decodes only the newest record's revision and its tombstone flag.
    #[inline]
    pub fn is_live_at(self, point: ReadPoint) -> bool {
        let mut rest = self.recent;
        match decode_varint(&mut rest) {
            Ok(newest) if Revision(newest as i64) <= point.whole_revision() => rest[0] & 1 == 0,
            _ => self.at(point).is_some_and(|record| !record.tombstone),
        }
    }

    pub fn recent_records(mut self) -> impl Iterator<Item = IndexRecord> + 'a {
        std::iter::from_fn(move || (!self.recent.is_empty()).then(|| IndexRecord::decode(&mut self.recent)))
    }

    pub fn newest_first(self) -> impl Iterator<Item = IndexRecord> + 'a {
        let runs = self.archive.into_iter().flat_map(|archive| archive.runs.iter().rev());
        self.recent_records().chain(runs.flat_map(|run| run.iter().rev().copied()))
    }

    /// A revision since which the key has been neither created nor deleted. It may be later than the true
    /// one, because the archive is not read. `create_revision` cannot be used instead, since a salvaged db
    /// can lack the row that it names.
    pub fn liveness_changed_at(self) -> Revision {
        let mut records = self.recent_records();
        let newest = records.next().expect("a history is never empty");
        let oldest_alike = records.take_while(|record| record.tombstone == newest.tombstone).last();
        oldest_alike.unwrap_or(newest).revision.main
    }

    /// The lowest revision at which a compaction would drop one of these records.
    pub fn prunable_at(self) -> Revision {
        let (oldest, second) = self.two_oldest();
        let superseded_at = second.map_or(Revision::MAX, |second| second.revision.main);
        let tombstone_expires_at = if oldest.tombstone { oldest.revision.main.next() } else { Revision::MAX };
        superseded_at.min(tombstone_expires_at)
    }

    /// The oldest record, and the one after it if there is one.
    fn two_oldest(self) -> (IndexRecord, Option<IndexRecord>) {
        if let Some(archive) = self.archive
            && let [oldest, second, ..] = &*archive.runs[0]
        {
            return (*oldest, Some(*second));
        }
        let mut oldest = self.newest();
        let mut second = None;
        for record in self.newest_first().skip(1) {
            second = Some(oldest);
            oldest = record;
        }
        (oldest, second)
    }

    /// The records that a compaction at `main` keeps, oldest first: all above `main`, and the newest at
    /// `main` unless that is a tombstone of an earlier revision.
    pub fn kept_at(self, main: Revision) -> Vec<IndexRecord> {
        let mut kept: Vec<_> = self.newest_first().take_while(|record| record.revision.main > main).collect();
        if let Some(record) = self.at(main.into())
            && (!record.tombstone || record.revision.main == main)
        {
            kept.push(record);
        }
        kept.reverse();
        kept
    }
}

/// Appends the newest of `records`, which are given oldest first. Returns an archive of those that do not
/// fit, if there are any.
pub(super) fn encode_history(records: &[IndexRecord], out: &mut Vec<u8>) -> Option<Arc<Archive>> {
    let start = out.len();
    let mut older = records;
    while out.len() - start < KeyHistory::RECENT_BYTES_MAX {
        let newest = older.split_off_last()?;
        newest.encode(out);
    }
    if older.is_empty() {
        return None;
    }
    Some(Arc::new(Archive { runs: older.chunks(Archive::RUN_MAX).map(Arc::from).collect() }))
}

/// A key's older records in sorted runs, oldest first. Copies of an archive share the runs. Runs of similar
/// size are merged, so there are few of them.
#[derive(Clone, Debug, Default)]
pub(super) struct Archive {
    runs: Vec<Arc<[IndexRecord]>>,
}

impl Archive {
    /// The most records in one run. It bounds the copying that one put can cause.
    const RUN_MAX: usize = 4096;

    pub fn append(&mut self, mut run: Vec<IndexRecord>) {
        while let Some(last) =
            self.runs.pop_if(|last| last.len() <= run.len() && last.len() < Self::RUN_MAX / 2)
        {
            run = [&*last, &run].concat();
        }
        self.runs.push(run.into());
    }

    fn at(&self, point: ReadPoint) -> Option<IndexRecord> {
        let runs_begun = self.runs.partition_point(|run| point.includes(run[0].revision));
        let run = self.runs[..runs_begun].last()?;
        let visible = run.partition_point(|record| point.includes(record.revision));
        run[..visible].last().copied()
    }
}
