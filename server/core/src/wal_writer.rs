//! The WAL stage, which makes Raft's entries and hard states durable, and reads old entries back.
//!
//! Whatever has queued up during one sync goes to disk in one write and one sync. Raft is told of a write
//! only after that sync, and in the order in which it asked.

use std::ops::Range;
use std::time::Duration;

use prost::Message;
use retcd_formats::LogIndex;
use retcd_snap::SnapDir;
use retcd_wal::Wal;

use crate::inputs::{MESSAGE_BYTES_MAX, RaftInput, WalWrite, WalWriterInput};
use crate::{FatalError, Notice, Outbox, Stage, StageSettings, Work};

pub(crate) struct WalWriter {
    wal: Wal,
    snaps: SnapDir,
    settings: StageSettings,
    /// The number of the last write that has been appended, or 0.
    last_number: u64,
}

impl Stage for WalWriter {
    type Input = WalWriterInput;

    fn step(&mut self, inputs: Vec<WalWriterInput>, _: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        let mut persisted = None;
        let mut snapshot_index = None;
        let mut fetches = Vec::new();
        let mut closing = false;
        let mut bytes = 0;
        for input in inputs {
            match input {
                WalWriterInput::Write(write) => {
                    self.append(&write)?;
                    if let Some((_, record)) = write.snapshot.as_deref() {
                        snapshot_index = Some(record.log_index());
                    }
                    bytes += write.entries.iter().map(Message::encoded_len).sum::<usize>();
                    persisted = Some(write.number);
                }
                WalWriterInput::Snapshot { record, hard_state } => {
                    self.wal.append(&[], Some(&hard_state))?;
                    self.wal.append_snapshot(&record)?;
                    snapshot_index = Some(record.log_index());
                }
                WalWriterInput::Fetch(range) => fetches.push(range),
                WalWriterInput::Close(hard_state) => {
                    self.wal.append(&[], Some(&hard_state))?;
                    closing = true;
                }
            }
        }
        if persisted.is_some() || snapshot_index.is_some() || closing {
            self.wal.sync()?;
            if let Some(number) = persisted {
                out.raft.push(RaftInput::Persisted(number));
            }
            out.notices.push(Notice::Did(Work::WalSync { bytes }));
        }
        if let Some(index) = snapshot_index {
            self.purge(index, out)?;
        }
        for range in fetches {
            self.fetch(range, out)?;
        }
        if closing {
            out.notices.push(Notice::Stopped);
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Duration> {
        None
    }
}

impl WalWriter {
    pub(crate) fn new(wal: Wal, snaps: SnapDir, settings: &StageSettings) -> WalWriter {
        WalWriter { wal, snaps, settings: settings.clone(), last_number: 0 }
    }

    /// Buffers a write for the next sync. A snapshot in it is made durable at once.
    fn append(&mut self, write: &WalWrite) -> Result<(), FatalError> {
        assert!(write.number > self.last_number, "writes arrive in the order of their numbers");
        self.last_number = write.number;
        if let Some((snapshot, record)) = write.snapshot.as_deref() {
            self.snaps.save(snapshot)?;
            self.wal.append_snapshot(record)?;
            // A hard state that commits the snapshot must never be on disk without its record.
            self.wal.sync()?;
        }
        self.wal.append(&write.entries, write.hard_state.as_ref())?;
        Ok(())
    }

    /// Gives Raft as many entries from the start of `range` as fit in a message, or none if the log no longer
    /// holds the range.
    fn fetch(&self, range: Range<LogIndex>, out: &mut Outbox) -> Result<(), FatalError> {
        let first = range.start;
        let entries = match self.wal.log().entries(range, MESSAGE_BYTES_MAX) {
            Err(retcd_wal::Error::Unavailable { .. }) => Vec::new(),
            entries => entries?,
        };
        out.raft.push(RaftInput::Fetched { first, entries });
        Ok(())
    }

    /// Removes the old files that a durable snapshot has made unnecessary, and tells Raft where the log now
    /// begins.
    fn purge(&mut self, snapshot_index: LogIndex, out: &mut Outbox) -> Result<(), FatalError> {
        self.wal.release_before(snapshot_index.saturating_sub(self.settings.catch_up_entries));
        let segments = self.wal.purge(self.settings.wal_files_max)?;
        let snaps = self.snaps.purge(self.settings.snap_files_max, snapshot_index)?;
        for path in segments.iter().chain(&snaps) {
            tracing::info!(path = %path.display(), "purged");
        }
        out.raft.push(RaftInput::Purged { first: self.wal.log().first_index() });
        Ok(())
    }
}
