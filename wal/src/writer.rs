//! Appending to the log, beginning new segments, and removing those that are old or damaged.
//!
//! What was appended is durable once [`Wal::sync`] returns. A segment is synced before the next one is begun,
//! so a crash can tear only the last.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use retcd_disk::{Access, Disk, DiskError, File};
use retcd_formats::{LogIndex, Term, raftpb, walpb};

use crate::batch::AppendBatch;
use crate::frame::{FrameEncoder, WORD_BYTES};
use crate::positions::EntryPositions;
use crate::segment::{LogDir, LogPosition, Segment, SegmentName};
use crate::{Error, Log, Result, WrittenSegment, exists};

/// Zeros are written ahead of batches up to this size. See [`Wal::write_zeros_ahead`].
const SMALL_BATCH_BYTES: u64 = 8 << 10;
const ZEROS_AHEAD_BYTES: u64 = 256 << 10;
/// Zeros are written in pieces of this size. Linux would cache one large write in one large unit, all of
/// whose blocks each later write and sync would visit.
static ZEROS: [u8; 16 << 10] = [0; _];

#[derive(Clone, Copy, Debug)]
pub struct WalOptions {
    /// How much is preallocated for a segment. The sync that takes it past this begins the next.
    pub segment_bytes: u64,
}

impl Default for WalOptions {
    fn default() -> WalOptions {
        WalOptions { segment_bytes: 64_000_000 }
    }
}

/// A log open for appending. Dropping it forgets what was not flushed.
///
/// Once a write or sync has failed, nothing is known of the file, and all further writing fails.
#[derive(Debug)]
pub struct Wal {
    dir: LogDir,
    /// The segments, oldest first. Those that no recovery would need are unlocked.
    segments: Vec<Segment>,
    /// The last segment, to which frames are written.
    file: Box<dyn File>,
    head: SegmentHead,
    log: Log,
    batch: AppendBatch,
    options: WalOptions,
    /// How far the last segment is known to have been written, with frames or zeros.
    written_bytes: u64,
    is_poisoned: bool,
}

/// What each segment repeats at its start, so that those before it can be purged.
#[derive(Debug)]
pub(crate) struct SegmentHead {
    pub metadata: Bytes,
    pub hard_state: raftpb::HardState,
}

impl Wal {
    /// Makes a log that holds `entries` and `hard_state`, durably, and whole or not at all. `dir` may
    /// exist, as a link or mount point too, but must hold no log.
    pub fn create(
        disk: Arc<dyn Disk>,
        dir: &Path,
        metadata: walpb::Metadata,
        entries: &[raftpb::Entry],
        hard_state: Option<&raftpb::HardState>,
        options: WalOptions,
    ) -> Result<Wal> {
        if exists(&*disk, dir)? {
            return Err(Error::Exists { dir: dir.to_owned() });
        }
        let dir = LogDir { disk, path: dir.to_owned() };
        let mut log = Log::new(
            dir.clone(),
            LogIndex::ZERO,
            Term::ZERO,
            EntryPositions::default(),
            LogPosition::default(),
        );
        let head = SegmentHead {
            metadata: metadata.encode_to_vec().into(),
            hard_state: hard_state.copied().unwrap_or_default(),
        };
        let mut batch = AppendBatch::after(&log);
        batch.frames.running_crc();
        batch.frames.metadata(&head.metadata);
        batch.frames.snapshot(&walpb::Snapshot::default());
        batch.add(&log, entries, hard_state)?;

        dir.disk.create_dir_all(&dir.path)?;
        let mut segment = dir.add(log.end.segment, &batch.frames.bytes, options.segment_bytes)?;
        batch.drain_into(&mut log, &mut segment.digest);
        Wal::new(dir, vec![segment], head, log, options)
    }

    /// Buffers entries, then a hard state. An entry replaces those at and above its index.
    pub fn append(
        &mut self,
        entries: &[raftpb::Entry],
        hard_state: Option<&raftpb::HardState>,
    ) -> Result<()> {
        self.require_sound()?;
        self.batch.add(&self.log, entries, hard_state)?;
        if let Some(state) = hard_state {
            self.head.hard_state = *state;
        }
        Ok(())
    }

    /// Buffers the record of a snapshot. Recovery uses the snapshot only once a hard state has committed its
    /// index.
    pub fn append_snapshot(&mut self, snapshot: &walpb::Snapshot) -> Result<()> {
        self.require_sound()?;
        self.batch.add_snapshot(snapshot);
        Ok(())
    }

    /// Passes the buffer to the operating system in one write. The data then survives the end of the process,
    /// but not a power cut.
    pub fn flush(&mut self) -> Result<()> {
        self.or_poison(|wal| {
            if !wal.batch.frames.bytes.is_empty() {
                assert!(
                    wal.log.end.offset.is_multiple_of(WORD_BYTES as u64),
                    "frames begin at aligned offsets"
                );
                assert!(
                    wal.batch.frames.bytes.len().is_multiple_of(WORD_BYTES),
                    "frames end at aligned offsets"
                );
                wal.write_zeros_ahead()?;
                wal.file.write_all_at(&wal.batch.frames.bytes, wal.log.end.offset)?;
                wal.note_batch_written();
            }
            Ok(())
        })
    }

    /// Makes all that was appended durable, then begins a new segment if this one is full or damaged.
    pub fn sync(&mut self) -> Result<()> {
        self.flush()?;
        self.or_poison(|wal| {
            wal.file.sync_data()?;
            let is_full = wal.log.end.offset >= wal.options.segment_bytes;
            let is_damaged = wal.segments.last().is_some_and(|last| last.is_damaged);
            if is_full || is_damaged { wal.cut() } else { Ok(()) }
        })
    }

    /// The entries that were flushed and not purged, from the snapshot that it was resumed at.
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// Unlocks the segments that recovery from this snapshot does not need, so that they can be
    /// purged. The snapshot's record and a hard state that commits it must be durable.
    pub fn release_before(&mut self, snapshot_index: LogIndex) {
        // The last segment that begins before the snapshot stays locked, as it does in etcd. After overwrites
        // the indexes in the names need not ascend.
        let earlier = self.segments.iter().take_while(|segment| segment.name.index < snapshot_index).count();
        for segment in &mut self.segments[..earlier.saturating_sub(1)] {
            segment.lock = None;
        }
    }

    /// Removes the oldest released segments while there are more than `keep` in all; 0 keeps all.
    /// It stops at one that another process has locked.
    pub fn purge(&mut self, keep: usize) -> Result<Vec<PathBuf>> {
        let mut removed = Vec::new();
        while keep > 0 && self.segments.len() > keep && self.segments[0].lock.is_none() {
            let Some(path) = self.remove_oldest()? else { break };
            removed.push(path);
        }
        Ok(removed)
    }

    /// The segments, oldest first, each with what has been flushed to it so far.
    pub fn written_segments(&self) -> Vec<WrittenSegment> {
        let written = |segment: &Segment| WrittenSegment {
            path: self.dir.path_of(segment.name),
            digest: segment.digest,
            is_closed: segment.name != self.log.end.segment,
        };
        self.segments.iter().map(written).collect()
    }

    /// Takes note that a segment is damaged, so that [`Wal::remove_damaged`] removes it. If it is the one in
    /// use, it is synced and the next is begun. Returns false if the damage was known, or the segment is not
    /// part of the log.
    pub fn mark_damaged(&mut self, name: SegmentName) -> Result<bool> {
        let found = self.segments.iter_mut().find(|segment| segment.name == name && !segment.is_damaged);
        let Some(segment) = found else { return Ok(false) };
        segment.is_damaged = true;
        if name == self.log.end.segment {
            self.sync()?;
        }
        Ok(true)
    }

    /// The index that a snapshot must reach before all damaged segments can be removed, or `None` if there
    /// are none.
    ///
    /// That is the index in the next segment's name, and not the one before it, because etcd begins to read
    /// at the last segment whose name does not exceed its snapshot's index. After overwrites an earlier name
    /// may be higher. It counts too, since a crash can leave any of these segments as the oldest.
    pub fn snapshot_needed(&self) -> Option<LogIndex> {
        let newest_damaged = self.segments.iter().rposition(|segment| segment.is_damaged)?;
        self.segments.iter().take(newest_damaged + 2).map(|segment| segment.name.index).max()
    }

    /// Removes the damaged segments that recovery from this snapshot does not need, and all before them,
    /// released or not. It stops at one that another process has locked. The snapshot's record and a hard
    /// state that commits it must be durable. Both lie in a segment that stays, since they were written after
    /// the log had reached the index in its name.
    pub fn remove_damaged(&mut self, snapshot_index: LogIndex) -> Result<Vec<PathBuf>> {
        let reached = self.segments.iter().take_while(|segment| segment.name.index <= snapshot_index).count();
        let unneeded = &self.segments[..reached.saturating_sub(1)];
        let count = unneeded.iter().rposition(|segment| segment.is_damaged).map_or(0, |newest| newest + 1);
        let mut removed = Vec::new();
        while removed.len() < count {
            self.segments[0].lock = None;
            let Some(path) = self.remove_oldest()? else { break };
            removed.push(path);
        }
        Ok(removed)
    }

    /// Opens for appending a log that ends in the last of `segments`.
    pub(crate) fn new(
        dir: LogDir,
        segments: Vec<Segment>,
        head: SegmentHead,
        log: Log,
        options: WalOptions,
    ) -> Result<Wal> {
        assert_eq!(
            segments.last().map(|last| last.name),
            Some(log.end.segment),
            "the log ends in its last segment"
        );
        let file = dir.open(log.end.segment, Access::Write)?;
        let batch = AppendBatch::after(&log);
        Ok(Wal { dir, segments, file, head, log, batch, options, written_bytes: 0, is_poisoned: false })
    }

    /// Buffers what is missing from the head of a segment that was cut short inside it.
    pub(crate) fn complete_head(&mut self) {
        self.head.encode(self.log.end.offset == 0, &mut self.batch.frames);
    }

    /// Removes the oldest segment, which must have been released, and returns the path that it had. A damaged
    /// one is set aside. Returns `None` if another process has locked it.
    fn remove_oldest(&mut self) -> Result<Option<PathBuf>> {
        let oldest = self.segments[0].name;
        let path = self.dir.path_of(oldest);
        assert_ne!(oldest, self.log.end.segment, "the segment that is being written is never removed");
        match self.dir.lock(oldest) {
            Ok(_held) if self.segments[0].is_damaged => self.dir.set_aside(oldest)?,
            Ok(_held) => self.dir.disk.remove_file(&path)?,
            Err(Error::Disk(DiskError::Locked { .. })) => return Ok(None),
            Err(Error::Disk(error)) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
        self.segments.remove(0);
        self.log.forget_before(self.segments[0].name);
        // Each removal is synced before the next. Otherwise a crash could bring back an older segment without
        // a newer one, and leave a gap.
        self.dir.sync()?;
        Ok(Some(path))
    }

    /// Empties the batch, whose frames have just been written to the last segment.
    fn note_batch_written(&mut self) {
        let last = self.segments.last_mut().expect("a log has a segment");
        self.batch.drain_into(&mut self.log, &mut last.digest);
    }

    /// Closes the last segment, which has just been synced, and begins the next.
    fn cut(&mut self) -> Result<()> {
        assert!(self.batch.frames.bytes.is_empty(), "all frames are written before their segment is closed");
        assert_eq!(
            self.segments.last().map(|last| last.name),
            Some(self.log.end.segment),
            "only the newest segment is closed, so the new one gets the next sequence number"
        );
        let Some(sequence) = self.log.end.segment.sequence.checked_add(1) else {
            let path = self.dir.path_of(self.log.end.segment);
            return Err(Error::corrupt(&path, 0, "it has the highest number, so no segment can follow it"));
        };
        // A full segment has outgrown its preallocation, so it already ends with its last frame, unless it
        // was begun under a larger setting. A damaged one is closed before it is full.
        if self.file.size()? > self.log.end.offset {
            self.file.set_size(self.log.end.offset)?;
            self.file.sync_data()?;
        }
        let name = SegmentName { sequence, index: self.log.last_index() + 1 };
        let from_start = true;
        self.head.encode(from_start, &mut self.batch.frames);
        let segment = self.dir.add(name, &self.batch.frames.bytes, self.options.segment_bytes)?;
        self.segments.push(segment);
        self.file = self.dir.open(name, Access::Write)?;
        self.log.end.segment = name;
        self.log.end.offset = 0;
        self.written_bytes = 0;
        self.note_batch_written();
        Ok(())
    }

    /// Before a small batch, fills some of the space after it with zeros.
    ///
    /// The first write to a block that is only preallocated also changes the file system's own records, which
    /// makes its sync twice as slow. Writing ahead lets many small batches share that cost.
    fn write_zeros_ahead(&mut self) -> Result<()> {
        let batch_bytes = self.batch.frames.bytes.len() as u64;
        let end = self.log.end.offset + batch_bytes;
        if batch_bytes <= SMALL_BATCH_BYTES && end > self.written_bytes {
            self.written_bytes = (end + ZEROS_AHEAD_BYTES).min(self.options.segment_bytes).max(end);
            for offset in (end..self.written_bytes).step_by(ZEROS.len()) {
                let len = ZEROS.len().min((self.written_bytes - offset) as usize);
                self.file.write_all_at(&ZEROS[..len], offset)?;
            }
        }
        Ok(())
    }

    /// Runs a step that writes. If it fails, all later writing is refused.
    fn or_poison(&mut self, write: impl FnOnce(&mut Wal) -> Result<()>) -> Result<()> {
        self.require_sound()?;
        let result = write(self);
        if result.is_err() {
            self.is_poisoned = true;
        }
        result
    }

    fn require_sound(&self) -> Result<()> {
        if self.is_poisoned { Err(Error::Poisoned { dir: self.dir.path.clone() }) } else { Ok(()) }
    }
}

impl SegmentHead {
    /// Adds the head's records to `frames`. The CRC record is included only at the very start of a segment.
    fn encode(&self, from_start: bool, frames: &mut FrameEncoder) {
        if from_start {
            frames.running_crc();
        }
        frames.metadata(&self.metadata);
        if self.hard_state != raftpb::HardState::default() {
            frames.hard_state(&self.hard_state);
        }
    }
}
