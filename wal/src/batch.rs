//! The buffer between an append and its write.
//!
//! A batch refuses entries that would leave a gap. The [`Log`] learns of a batch's entries only after their
//! frames have been written, so it never points at bytes that are not in the file.

use retcd_formats::{LogIndex, Term, raftpb, walpb};

use crate::digest::SegmentDigest;
use crate::frame::FrameEncoder;
use crate::segment::LogPosition;
use crate::{Error, Log, Result};

/// After a write, the buffer is shrunk to at most this capacity.
const KEPT_BUFFER_BYTES: usize = 1 << 22;

/// What was appended and not yet flushed.
#[derive(Debug)]
pub(crate) struct AppendBatch {
    pub frames: FrameEncoder,
    /// The updates to make to the log once the frames have been written and can be read back.
    updates: Vec<LogUpdate>,
    /// The index of the log's last entry once this batch is in it.
    last_index: LogIndex,
}

#[derive(Debug)]
enum LogUpdate {
    Entry { index: LogIndex, term: Term, position: LogPosition },
    Snapshot { index: LogIndex, term: Term },
}

impl AppendBatch {
    /// An empty batch that continues `log`.
    pub fn after(log: &Log) -> AppendBatch {
        AppendBatch {
            frames: FrameEncoder::continuing(log.end.crc),
            updates: Vec::new(),
            last_index: log.last_index(),
        }
    }

    /// Encodes entries and then a hard state. Each entry must follow the one before it, or overwrite an entry
    /// that the log holds. Otherwise nothing is added, because no recovery could get past the gap.
    pub fn add(
        &mut self,
        log: &Log,
        entries: &[raftpb::Entry],
        hard_state: Option<&raftpb::HardState>,
    ) -> Result<()> {
        let mut last_index = self.last_index;
        for entry in entries {
            let index = entry.log_index();
            let allowed = log.first_index()..last_index + 2;
            if !allowed.contains(&index) {
                return Err(Error::OutOfSequence { index, allowed });
            }
            last_index = index;
        }
        self.last_index = last_index;
        for entry in entries {
            let offset = log.end.offset + self.frames.bytes.len() as u64;
            let position = LogPosition { offset, crc: self.frames.crc, ..log.end };
            self.updates.push(LogUpdate::Entry {
                index: entry.log_index(),
                term: entry.raft_term(),
                position,
            });
            self.frames.entry(entry);
        }
        if let Some(state) = hard_state {
            self.frames.hard_state(state);
        }
        Ok(())
    }

    pub fn add_snapshot(&mut self, snapshot: &walpb::Snapshot) {
        self.frames.snapshot(snapshot);
        self.updates.push(LogUpdate::Snapshot { index: snapshot.log_index(), term: snapshot.raft_term() });
        self.last_index = self.last_index.max(snapshot.log_index());
    }

    /// Moves the batch's entries and snapshots into the log, and empties the batch. Its frames must have been
    /// written at the log's end, in the segment whose digest is given.
    pub fn drain_into(&mut self, log: &mut Log, digest: &mut SegmentDigest) {
        for update in self.updates.drain(..) {
            match update {
                LogUpdate::Entry { index, term, position } => log.push(index, term, position),
                LogUpdate::Snapshot { index, term } => log.note_snapshot(index, term),
            }
        }
        log.end.offset += self.frames.bytes.len() as u64;
        log.end.crc = self.frames.crc;
        digest.bytes = log.end.offset;
        digest.crc = log.end.crc;
        digest.type_sum += std::mem::take(&mut self.frames.type_sum);
        self.last_index = log.last_index();
        self.frames.bytes.clear();
        self.frames.bytes.shrink_to(KEPT_BUFFER_BYTES);
    }
}
