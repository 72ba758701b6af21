//! The WAL stage. Whatever has queued up while it was syncing goes to disk in one write and one sync.

use std::ops::Range;
use std::time::Duration;

use prost::Message;
use retcd_formats::{LogIndex, raftpb, walpb};
use retcd_snap::SnapDir;
use retcd_wal::Wal;

use crate::raft::MESSAGE_BYTES_MAX;
use crate::{FatalError, Notice, Outbox, RaftInput, Stage, StageSettings, Work};

pub(crate) enum WalWriterInput {
    Write(WalWrite),
    /// Record a snapshot whose db and `.snap` are durable, then drop what it makes unnecessary.
    Snapshot {
        record: walpb::Snapshot,
        hard_state: raftpb::HardState,
    },
    /// Read entries back for a follower.
    Fetch(Range<LogIndex>),
    Close(raftpb::HardState),
}

/// One of Raft's numbered demands to persist something.
pub(crate) struct WalWrite {
    pub(crate) number: u64,
    /// From the leader. Its db has already arrived.
    pub(crate) snapshot: Option<Box<(raftpb::Snapshot, walpb::Snapshot)>>,
    pub(crate) entries: Vec<raftpb::Entry>,
    pub(crate) hard_state: Option<raftpb::HardState>,
}

pub(crate) struct WalWriter {
    wal: Wal,
    snaps: SnapDir,
    settings: StageSettings,
}

impl Stage for WalWriter {
    type Input = WalWriterInput;

    fn step(&mut self, inputs: Vec<WalWriterInput>, _: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        let (mut persisted, mut snapshot_index, mut fetches, mut closing) = (None, None, Vec::new(), false);
        let mut bytes = 0;
        for input in inputs {
            match input {
                WalWriterInput::Write(write) => {
                    if let Some((snapshot, record)) = write.snapshot.as_deref() {
                        self.snaps.save(snapshot)?;
                        self.wal.append_snapshot(record)?;
                        // A hard state that commits the snapshot must never be on disk without its record.
                        self.wal.sync()?;
                        snapshot_index = Some(record.log_index());
                    }
                    self.wal.append(&write.entries, write.hard_state.as_ref())?;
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
            out.raft.extend(persisted.map(RaftInput::Persisted));
            out.notices.push(Notice::Did(Work::WalSync { bytes }));
        }
        if let Some(index) = snapshot_index {
            self.purge(index, out)?;
        }
        for range in fetches {
            let first = range.start;
            let entries = match self.wal.log().entries(range, MESSAGE_BYTES_MAX) {
                Err(retcd_wal::Error::Unavailable { .. }) => Vec::new(),
                entries => entries?,
            };
            out.raft.push(RaftInput::Fetched { first, entries });
        }
        out.notices.extend(closing.then_some(Notice::Stopped));
        Ok(())
    }

    fn deadline(&self) -> Option<Duration> {
        None
    }
}

impl WalWriter {
    pub(crate) fn new(wal: Wal, snaps: SnapDir, settings: &StageSettings) -> WalWriter {
        WalWriter { wal, snaps, settings: settings.clone() }
    }

    fn purge(&mut self, snapshot_index: LogIndex, out: &mut Outbox) -> Result<(), FatalError> {
        self.wal.release_before(snapshot_index.saturating_sub(self.settings.catch_up_entries));
        let (segments, snaps) = (
            self.wal.purge(self.settings.wal_files_max)?,
            self.snaps.purge(self.settings.snap_files_max, snapshot_index)?,
        );
        for path in segments.iter().chain(&snaps) {
            tracing::info!(path = %path.display(), "purged");
        }
        out.raft.push(RaftInput::Purged { first: self.wal.log().first_index() });
        Ok(())
    }
}
