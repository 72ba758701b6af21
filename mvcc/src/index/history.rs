//! The revisions of one key: the recent ones as a few bytes in its leaf, older ones in an archive.

use std::sync::Arc;

use prost::encoding::{decode_varint, encode_varint};
use retcd_formats::Revision;

use super::moment::Moment;

/// What the index knows of one row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Record {
    pub revision: Revision,
    pub create_revision: i64,
    pub version: i64,
    pub tombstone: bool,
}

impl Record {
    pub(super) const ENCODED_BYTES_MAX: usize = 40;

    pub fn tombstone(revision: Revision) -> Record {
        Record { revision, tombstone: true, ..Record::default() }
    }

    pub(super) fn encode(&self, out: &mut impl bytes::BufMut) {
        encode_varint(self.revision.main as u64, out);
        encode_varint((self.revision.sub as u64) << 1 | u64::from(self.tombstone), out);
        if !self.tombstone {
            encode_varint(self.revision.main.wrapping_sub(self.create_revision) as u64, out);
            encode_varint(self.version as u64, out);
        }
    }

    fn decode(bytes: &mut &[u8]) -> Record {
        let mut next = || decode_varint(bytes).expect("the index reads only what it wrote");
        let (main, flagged_sub) = (next() as i64, next());
        let revision = Revision { main, sub: (flagged_sub >> 1) as i64 };
        if flagged_sub & 1 == 1 {
            return Record::tombstone(revision);
        }
        let create_revision = main.wrapping_sub(next() as i64);
        Record { revision, create_revision, version: next() as i64, tombstone: false }
    }
}

/// Encoded records, newest first. Never empty.
#[derive(Clone, Copy)]
pub(super) struct History<'a> {
    pub recent: &'a [u8],
    pub archive: Option<&'a Archive>,
}

impl<'a> History<'a> {
    /// Beyond this a history moves to the archive, so that a busy key does not make its leaf slow to copy.
    pub const RECENT_BYTES_MAX: usize = 128;

    pub fn newest(mut self) -> Record {
        Record::decode(&mut self.recent)
    }

    /// The newest record at `moment`.
    pub fn at(self, moment: Moment) -> Option<Record> {
        self.recent_records()
            .find(|record| moment.includes(record.revision))
            .or_else(|| self.archive?.at(moment))
    }

    /// A count asks this of whole leaves in which few keys have changed, so it decodes little.
    #[inline]
    pub fn is_live_at(self, moment: Moment) -> bool {
        let mut rest = self.recent;
        match decode_varint(&mut rest) {
            Ok(newest) if newest as i64 <= moment.whole_revision() => rest[0] & 1 == 0,
            _ => self.at(moment).is_some_and(|record| !record.tombstone),
        }
    }

    pub fn recent_records(mut self) -> impl Iterator<Item = Record> + 'a {
        std::iter::from_fn(move || (!self.recent.is_empty()).then(|| Record::decode(&mut self.recent)))
    }

    pub fn newest_first(self) -> impl Iterator<Item = Record> + 'a {
        let runs = self.archive.into_iter().flat_map(|archive| archive.runs.iter().rev());
        self.recent_records().chain(runs.flat_map(|run| run.iter().rev().copied()))
    }

    /// A revision since which the key has stayed live, or deleted. It may be later than need be, as the
    /// archive is not read. `create_revision` is no proof, since a salvaged db can lack the row that it names.
    pub fn settled_at(self) -> i64 {
        let mut records = self.recent_records();
        let newest = records.next().expect("a history is never empty");
        records
            .take_while(|record| record.tombstone == newest.tombstone)
            .last()
            .unwrap_or(newest)
            .revision
            .main
    }

    /// The lowest revision at which a compaction would drop one of these records.
    pub fn prunable_at(self) -> i64 {
        let (oldest, second) = match self.archive.map(|archive| &*archive.runs[0]) {
            Some([oldest, second, ..]) => (*oldest, Some(*second)),
            _ => self
                .newest_first()
                .skip(1)
                .fold((self.newest(), None), |(newer, _), record| (record, Some(newer))),
        };
        let tombstone_expires = if oldest.tombstone { oldest.revision.main + 1 } else { i64::MAX };
        second.map_or(i64::MAX, |second| second.revision.main).min(tombstone_expires)
    }

    /// What a compaction at `main` keeps, oldest first: all above it, and the key's state at it.
    pub fn kept_at(self, main: i64) -> Vec<Record> {
        let mut kept: Vec<_> = self.newest_first().take_while(|record| record.revision.main > main).collect();
        kept.extend(self.at(main.into()).filter(|record| !record.tombstone || record.revision.main == main));
        kept.reverse();
        kept
    }
}

/// Encodes records given oldest first, and returns the archive of those that do not fit.
pub(super) fn encode_history(records: &[Record], out: &mut Vec<u8>) -> Option<Arc<Archive>> {
    let (start, mut older) = (out.len(), records);
    while out.len() - start < History::RECENT_BYTES_MAX {
        older.split_off_last()?.encode(out);
    }
    (!older.is_empty())
        .then(|| Arc::new(Archive { runs: older.chunks(Archive::RUN_MAX).map(Arc::from).collect() }))
}

/// Sorted runs, oldest first, shared between copies. Runs of like size merge, so there are few.
#[derive(Clone, Debug, Default)]
pub(super) struct Archive {
    runs: Vec<Arc<[Record]>>,
}

impl Archive {
    /// Bounds the copying that one put can cause.
    const RUN_MAX: usize = 4096;

    pub fn append(&mut self, mut run: Vec<Record>) {
        while let Some(last) =
            self.runs.pop_if(|last| last.len() <= run.len() && last.len() < Self::RUN_MAX / 2)
        {
            run = [&*last, &run].concat();
        }
        self.runs.push(run.into());
    }

    fn at(&self, moment: Moment) -> Option<Record> {
        let run = self.runs[..self.runs.partition_point(|run| moment.includes(run[0].revision))].last()?;
        run[..run.partition_point(|record| moment.includes(record.revision))].last().copied()
    }
}
