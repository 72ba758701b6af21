//! Reading entries back from the log.
//!
//! Only terms and a sparse index of positions are kept in memory. The entries themselves are read from the
//! segments when they are asked for, and their CRCs are checked again.

use std::ops::Range;
use std::path::PathBuf;

use prost::Message;
use retcd_formats::{LogIndex, Term, raftpb};

use crate::positions::EntryPositions;
use crate::segment::{LogDir, LogPosition, SegmentName};
use crate::{Error, RecordContent, Result, SegmentReader};

/// An unbroken series of entries, which stay on disk until they are asked for.
#[derive(Clone, Debug)]
pub struct Log {
    dir: LogDir,
    /// The index and term of the entry just before the first.
    base_index: LogIndex,
    base_term: Term,
    positions: EntryPositions,
    /// Where the next frame goes.
    pub(crate) end: LogPosition,
}

impl Log {
    /// The log of the entries after `base_index`. `positions` must have no hole above that index.
    pub(crate) fn new(
        dir: LogDir,
        base_index: LogIndex,
        base_term: Term,
        mut positions: EntryPositions,
        end: LogPosition,
    ) -> Log {
        debug_assert!(positions.hole_after(base_index).is_none(), "a log's indexes are consecutive");
        positions.forget_below(base_index + 1);
        Log { dir, base_index, base_term, positions, end }
    }

    /// The index of the first entry. In an empty log that is one above [`last_index`](Log::last_index).
    pub fn first_index(&self) -> LogIndex {
        self.base_index + 1
    }

    pub fn last_index(&self) -> LogIndex {
        self.positions.last_index().unwrap_or_default().max(self.base_index)
    }

    /// The term of an entry that the log holds, or of the entry just before its first.
    pub fn term(&self, index: LogIndex) -> Option<Term> {
        if index > self.base_index {
            self.positions.term(index)
        } else {
            (index == self.base_index).then_some(self.base_term)
        }
    }

    /// Reads entries from the start of `range` for as long as their encoded sizes add up to at most
    /// `bytes_max`, but at least one. Their CRCs are checked again.
    pub fn entries(&self, range: Range<LogIndex>, bytes_max: usize) -> Result<Vec<raftpb::Entry>> {
        let held = self.first_index()..self.last_index() + 1;
        if range.start < held.start || range.end > held.end {
            return Err(Error::Unavailable { wanted: range, held });
        }
        let mut entries = Vec::new();
        let mut bytes = 0;
        let mut open = None;
        let marks = self.positions.marks_from(range.start);
        for (number, mark) in marks.iter().enumerate().take_while(|(_, mark)| mark.index < range.end) {
            let reader = self.reader_at(mark.position, &mut open)?;
            let end = marks.get(number + 1).map_or(range.end, |next| next.index.min(range.end));
            // The first mark may lie before the range. Entries up to the range are read and dropped.
            for index in LogIndex::each_in(mark.index..end) {
                let entry = next_entry(reader, index)?;
                if index >= range.start {
                    bytes += entry.encoded_len();
                    if bytes > bytes_max && !entries.is_empty() {
                        return Ok(entries);
                    }
                    entries.push(entry);
                }
            }
        }
        Ok(entries)
    }

    /// The index from which on all entries lie in later segments than this one.
    pub fn first_index_after(&self, segment: SegmentName) -> LogIndex {
        let marks = self.positions.marks_from(LogIndex::ZERO);
        let later = marks.iter().find(|mark| mark.position.segment > segment);
        later.map_or(self.last_index() + 1, |mark| mark.index.max(self.first_index()))
    }

    /// The last segment, and the end of its last frame.
    pub fn end_position(&self) -> (PathBuf, u64) {
        (self.dir.path_of(self.end.segment), self.end.offset)
    }

    pub(crate) fn push(&mut self, index: LogIndex, term: Term, position: LogPosition) {
        debug_assert!(
            (self.first_index()..=self.last_index() + 1).contains(&index),
            "an entry follows the last one, or overwrites one that the log holds"
        );
        self.positions.push(index, term, position);
    }

    /// Takes account of a snapshot record. A snapshot of this log's own entries changes nothing. Any other
    /// came from the leader, and replaces all the entries.
    pub(crate) fn note_snapshot(&mut self, index: LogIndex, term: Term) {
        if index > self.base_index && self.term(index) != Some(term) {
            self.base_index = index;
            self.base_term = term;
            self.positions = EntryPositions::default();
        }
    }

    /// Drops the entries that lie in segments before `oldest`.
    pub(crate) fn forget_before(&mut self, oldest: SegmentName) {
        let kept =
            self.positions.marks_from(LogIndex::ZERO).iter().find(|mark| mark.position.segment >= oldest);
        let base_index = kept.map_or(self.last_index(), |mark| mark.index - 1);
        if let Some(term) = self.term(base_index) {
            self.base_index = base_index;
            self.base_term = term;
            self.positions.forget_below(base_index + 1);
        }
    }

    /// Positions a reader at `position`. The reader in `open` is reused if it is on the right segment.
    fn reader_at<'a>(
        &self,
        position: LogPosition,
        open: &'a mut Option<(SegmentName, SegmentReader)>,
    ) -> Result<&'a mut SegmentReader> {
        let mut reader = match open.take() {
            Some((segment, reader)) if segment == position.segment => reader,
            _ => SegmentReader::open(&*self.dir.disk, &self.dir.path_of(position.segment))?,
        };
        reader.seek(position.offset, position.crc);
        let (_, reader) = open.insert((position.segment, reader));
        Ok(reader)
    }
}

/// Reads on to the next entry, which must have this index.
fn next_entry(reader: &mut SegmentReader, index: LogIndex) -> Result<raftpb::Entry> {
    for frame in reader.by_ref() {
        match frame?.decode() {
            Ok(RecordContent::Entry(entry)) if entry.log_index() == index => return Ok(entry),
            Ok(RecordContent::Entry(_)) | Err(_) => break,
            Ok(_) => {}
        }
    }
    Err(reader.corrupt(format!("entry {index} is no longer where it was written")))
}
