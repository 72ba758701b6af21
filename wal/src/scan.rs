//! The half of recovery that only reads.
//!
//! A scan passes over every segment once, and checks the CRCs, the metadata and the numbering of the
//! segments. It tolerates a torn write at the end of the last segment, and refuses any other damage.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use retcd_disk::Disk;
use retcd_formats::{LogIndex, Term, raftpb, walpb};

use crate::digest::SegmentDigest;
use crate::positions::EntryPositions;
use crate::reader::ReadStep;
use crate::segment::{LogDir, LogPosition, Segment, SegmentName, segments};
use crate::{Error, Frame, Log, RecordContent, Result, SegmentReader, TornTail, tail};

/// The highest index that is accepted from a file. It is far beyond any real log, and low enough that sums of
/// indexes cannot overflow.
pub(crate) const INDEX_MAX: LogIndex = LogIndex(i64::MAX as u64);
/// The highest term that is accepted in a hard state. Like [`INDEX_MAX`], it is far beyond any real one, and
/// low enough that elections cannot overflow it.
pub(crate) const TERM_MAX: Term = Term(i64::MAX as u64);

/// What one pass over all segments found. It keeps no entry's data, and has altered nothing.
#[derive(Debug)]
pub struct Scan {
    pub(crate) dir: LogDir,
    pub(crate) segments: Vec<Segment>,
    pub(crate) encoded_metadata: Option<Bytes>,
    /// False if the last segment was cut so short that it lacks its metadata record.
    pub(crate) last_segment_has_metadata: bool,
    /// The end of the last good frame. While a frame is being applied, it is that frame's start.
    pub(crate) end: LogPosition,
    metadata: walpb::Metadata,
    hard_state: raftpb::HardState,
    positions: EntryPositions,
    snapshot_records: Vec<(walpb::Snapshot, LogPosition)>,
    committed_snapshots: Vec<walpb::Snapshot>,
    torn_tail: Option<TornTail>,
}

impl Scan {
    /// Scans the log without taking a lock, and without needing the right to write. If a server is running, a
    /// write in progress may show as a torn tail.
    pub fn read(disk: Arc<dyn Disk>, dir: &Path) -> Result<Scan> {
        Scan::read_with(LogDir { disk, path: dir.to_owned() }, |_, name| Ok(Segment::new(name, None)))
    }

    /// First locks every segment as etcd does, and keeps the locks for [`Scan::resume`].
    pub fn read_locked(disk: Arc<dyn Disk>, dir: &Path) -> Result<Scan> {
        Scan::read_with(LogDir { disk, path: dir.to_owned() }, LogDir::lock)
    }

    pub fn metadata(&self) -> walpb::Metadata {
        self.metadata
    }

    /// The last hard state in the log.
    pub fn hard_state(&self) -> raftpb::HardState {
        self.hard_state
    }

    /// The snapshot records at or below the commit index, in log order. A higher one is from an
    /// installation that a crash cut short.
    pub fn snapshots(&self) -> &[walpb::Snapshot] {
        &self.committed_snapshots
    }

    pub fn torn_tail(&self) -> Option<&TornTail> {
        self.torn_tail.as_ref()
    }

    /// The entries after `snapshot`, less those that were overwritten. Fails unless they follow it
    /// without a gap and reach the commit index.
    pub fn log_after(&self, snapshot: &walpb::Snapshot) -> Result<Log> {
        let index = snapshot.log_index().min(INDEX_MAX);
        let term = snapshot.raft_term();
        let oldest = self.segments[0].name;
        let mut positions = self.positions.clone();
        if oldest.index > index + 1 && positions.term(index + 1).is_none() {
            return Err(Error::MissingSegment { next: self.dir.path_of(oldest) });
        }
        if self.supersedes_later_entries(index, term) {
            positions.truncate(index + 1);
        }
        if let Some((last, next)) = positions.hole_after(index) {
            if !self.is_unfinished_snapshot(next.index - 1) {
                let what =
                    format!("entry {} follows entry {last}, and those between are missing", next.index);
                return Err(self.dir.corrupt(next.position, what));
            }
            positions.truncate(next.index);
        }
        let log = Log::new(self.dir.clone(), index, term, positions, self.end);
        let last = log.last_index();
        let commit = self.hard_state.commit_index();
        if commit > last {
            let what = format!("the log ends with entry {last}, yet says that entry {commit} is committed");
            return Err(self.dir.corrupt(self.end, what));
        }
        Ok(log)
    }

    /// Whether this is a leader's snapshot that contradicts the log, and that was recorded after the entries
    /// above its index. Such a snapshot voids all entries written before it, also those with higher indexes.
    fn supersedes_later_entries(&self, index: LogIndex, term: Term) -> bool {
        let found = self
            .snapshot_records
            .iter()
            .find(|(record, _)| record.log_index() == index && record.raft_term() == term);
        let Some((_, recorded_at)) = found else { return false };
        self.positions.term(index).is_some_and(|own| own != term)
            && self.positions.marks_from(index + 1)[0].position < *recorded_at
    }

    /// Whether a snapshot at `index` is recorded but not committed. The entries after such a snapshot shared
    /// a write with the hard state that would have committed it, so none of them was acknowledged.
    fn is_unfinished_snapshot(&self, index: LogIndex) -> bool {
        index > self.hard_state.commit_index()
            && self.snapshot_records.iter().any(|(record, _)| record.log_index() == index)
    }

    /// Scans all segments, after calling `hold` on each to take its lock or not.
    fn read_with(dir: LogDir, hold: impl Fn(&LogDir, SegmentName) -> Result<Segment>) -> Result<Scan> {
        let names = unbroken_segments(&dir)?;
        let mut scan = Scan {
            segments: names.iter().map(|&name| hold(&dir, name)).collect::<Result<_>>()?,
            dir,
            encoded_metadata: None,
            last_segment_has_metadata: false,
            end: LogPosition::default(),
            metadata: walpb::Metadata::default(),
            hard_state: raftpb::HardState::default(),
            positions: EntryPositions::default(),
            snapshot_records: Vec::new(),
            committed_snapshots: Vec::new(),
            torn_tail: None,
        };
        for (number, &name) in names.iter().enumerate() {
            let digest = scan.read_segment(name, number == 0, number + 1 == names.len())?;
            scan.segments[number].digest = digest;
        }
        let records = scan.snapshot_records.iter().map(|(record, _)| record);
        let committed = records.filter(|record| record.log_index() <= scan.hard_state.commit_index());
        scan.committed_snapshots = committed.cloned().collect();
        Ok(scan)
    }

    fn read_segment(&mut self, segment: SegmentName, is_first: bool, is_last: bool) -> Result<SegmentDigest> {
        let mut reader = SegmentReader::open(&*self.dir.disk, &self.dir.path_of(segment))?;
        if !is_first {
            reader.seek(0, self.end.crc);
        }
        self.last_segment_has_metadata = false;
        let mut digest = SegmentDigest::default();
        let tear = loop {
            self.end = LogPosition { segment, offset: reader.offset(), crc: reader.crc().unwrap_or(0) };
            match reader.step()? {
                ReadStep::Frame(frame) => {
                    digest.add(&frame, reader.offset());
                    self.apply(frame).map_err(|what| self.dir.corrupt(self.end, what))?
                }
                ReadStep::End => break None,
                ReadStep::Torn(what) => break Some(what),
            }
        };
        if !tail::is_blank(reader.file(), reader.offset())? {
            // A segment is synced before the next is begun, so only the last can be torn.
            if !is_last {
                let what = tear.unwrap_or("there are zeros where a frame should be".to_owned());
                return Err(reader.corrupt(what));
            }
            let path = reader.file().path();
            self.torn_tail = Some(TornTail::read(&*self.dir.disk, path, self.end.offset, self.end.crc)?);
        }
        if self.encoded_metadata.is_none() {
            return Err(reader.corrupt("the segment ends before it has named its member".to_owned()));
        }
        Ok(digest)
    }

    /// Updates the scan with the frame at `self.end`. The error says why the frame is invalid.
    fn apply(&mut self, frame: Frame) -> Result<(), String> {
        let commit = self.hard_state.commit_index();
        match frame.decode().map_err(|cause| cause.to_string())? {
            RecordContent::Entry(entry) if (LogIndex::FIRST..=INDEX_MAX).contains(&entry.log_index()) => {
                self.snapshot_records.pop_if(|(record, _)| was_abandoned(record, commit, entry.log_index()));
                self.positions.push(entry.log_index(), entry.raft_term(), self.end);
            }
            RecordContent::Entry(entry) => {
                return Err(format!("an entry has the impossible index {}", entry.log_index()));
            }
            RecordContent::HardState(state) if state.raft_term() > TERM_MAX => {
                return Err(format!("a hard state has the impossible term {}", state.raft_term()));
            }
            RecordContent::HardState(state) => self.hard_state = state,
            RecordContent::Snapshot(snapshot) => {
                self.snapshot_records
                    .pop_if(|(record, _)| was_abandoned(record, commit, snapshot.log_index()));
                self.positions.mark_next();
                self.snapshot_records.push((snapshot, self.end));
            }
            RecordContent::Metadata(metadata) => {
                let encoded = frame.record.data();
                let first = self.encoded_metadata.get_or_insert_with(|| Bytes::copy_from_slice(encoded));
                if first[..] != *encoded {
                    return Err("the segment names another member or cluster than the first".to_owned());
                }
                self.metadata = metadata;
                self.last_segment_has_metadata = true;
            }
            RecordContent::Crc(_) => {}
        }
        Ok(())
    }
}

/// Whether a crash cut the snapshot's installation short, and the log then went on at `next_index` without
/// it. Such a record must not count once the commit index has passed it.
pub(crate) fn was_abandoned(record: &walpb::Snapshot, commit: LogIndex, next_index: LogIndex) -> bool {
    record.log_index() > commit && next_index <= record.log_index()
}

/// The segments of the log, oldest first. Fails if there are none, or if their numbers are not consecutive.
fn unbroken_segments(dir: &LogDir) -> Result<Vec<SegmentName>> {
    let names =
        if dir.disk.stat(&dir.path)?.is_some() { segments(&*dir.disk, &dir.path)? } else { Vec::new() };
    if names.is_empty() {
        return Err(Error::NoLog { dir: dir.path.clone() });
    }
    for (before, &name) in names.iter().zip(&names[1..]) {
        match name.sequence - before.sequence {
            0 => return Err(Error::corrupt(&dir.path_of(name), 0, format!("it has the number of {before}"))),
            1 => {}
            _ => return Err(Error::MissingSegment { next: dir.path_of(name) }),
        }
    }
    Ok(names)
}
