//! The WAL stage, which makes Raft's entries and hard states durable, and reads old entries back.
//!
//! Whatever has queued up during one sync goes to disk in one write and one sync. Raft is told of a write
//! only after that sync, and in the order in which it asked.
//!
//! The stage also removes the files of the log: old ones here, and damaged ones in `damage`.

mod damage;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use retcd_formats::{LogIndex, walpb};
use retcd_snap::{SnapDir, SnapName};
use retcd_wal::Wal;

use crate::inputs::{ApplyInput, HealingInput, MESSAGE_BYTES_MAX, RaftInput, WalWrite, WalWriterInput};
use crate::{FatalError, Notice, Outbox, SharedState, Stage, StageSettings, Work};

/// About how many bytes of entries apply is given for one [`WalWriterInput::Refetch`].
const REFETCH_BYTES_MAX: usize = 4 << 20;

pub(crate) struct WalWriter {
    wal: Wal,
    snaps: SnapDir,
    shared: Arc<SharedState>,
    settings: StageSettings,
    /// The number of the last write that has been appended, or 0.
    last_number: u64,
    /// The snapshot that a start would begin from. Its index is 0 if there is none.
    last_snapshot: SnapName,
    /// Whether the member has started without the `.snap` file of that snapshot, and so can do without it.
    lacks_snap_file: bool,
    /// Whether the `.snap` file of that snapshot is known to be damaged.
    is_snap_file_damaged: bool,
    /// When to try next to get rid of damaged files. It is `None` while no damage is known.
    next_damage_step: Option<Duration>,
}

impl Stage for WalWriter {
    type Input = WalWriterInput;

    fn step(
        &mut self,
        inputs: Vec<WalWriterInput>,
        now: Duration,
        out: &mut Outbox,
    ) -> Result<(), FatalError> {
        let mut persisted = None;
        let mut snapshot = None;
        let mut fetches = Vec::new();
        let mut refetches = Vec::new();
        let mut listings = Vec::new();
        let mut damaged_files = Vec::new();
        let mut closing = false;
        let mut bytes = 0;
        for input in inputs {
            match input {
                WalWriterInput::Write(write) => {
                    self.append(&write)?;
                    if let Some((_, record)) = write.snapshot.as_deref() {
                        snapshot = Some(name_of(record));
                    }
                    bytes += write.entries.iter().map(Message::encoded_len).sum::<usize>();
                    persisted = Some(write.number);
                }
                WalWriterInput::Snapshot { record, hard_state } => {
                    self.wal.append(&[], Some(&hard_state))?;
                    self.wal.append_snapshot(&record)?;
                    snapshot = Some(name_of(&record));
                }
                WalWriterInput::Fetch(range) => fetches.push(range),
                WalWriterInput::Refetch(range) => refetches.push(range),
                WalWriterInput::ListFiles(reply) => listings.push(reply),
                WalWriterInput::Damaged(path) => damaged_files.push(path),
                WalWriterInput::Close(hard_state) => {
                    self.wal.append(&[], Some(&hard_state))?;
                    closing = true;
                }
            }
        }
        if persisted.is_some() || snapshot.is_some() || closing {
            self.wal.sync()?;
            if let Some(number) = persisted {
                out.raft.push(RaftInput::Persisted(number));
            }
            out.notices.push(Notice::Did(Work::WalSync { bytes }));
        }
        if let Some(snapshot) = snapshot {
            self.note_snapshot(snapshot, now);
            self.purge(snapshot.index, out)?;
        }
        for path in damaged_files {
            self.note_damaged_file(&path, now)?;
        }
        for range in fetches {
            self.fetch(range, now, out)?;
        }
        for range in refetches {
            self.refetch(range, out)?;
        }
        self.step_damage(now, closing, out)?;
        for reply in listings {
            reply(self.wal.written_segments(), self.snap_file());
        }
        if closing {
            out.notices.push(Notice::Stopped);
        }
        Ok(())
    }

    fn deadline(&self) -> Option<Duration> {
        self.next_damage_step
    }
}

impl WalWriter {
    /// `wal` must have been resumed at the snapshot that the member has started from.
    pub(crate) fn new(
        wal: Wal,
        snaps: SnapDir,
        shared: Arc<SharedState>,
        settings: &StageSettings,
    ) -> WalWriter {
        let index = wal.log().first_index() - 1;
        let term = wal.log().term(index).expect("a log knows the term before its first entry");
        let last_snapshot = SnapName { term, index };
        let lacks_snap_file = snaps.list().is_ok_and(|names| !names.contains(&last_snapshot));
        WalWriter {
            wal,
            snaps,
            shared,
            settings: settings.clone(),
            last_number: 0,
            last_snapshot,
            lacks_snap_file,
            is_snap_file_damaged: false,
            next_damage_step: None,
        }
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
    /// holds the range or is damaged there.
    fn fetch(&mut self, range: Range<LogIndex>, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        let entries = match self.wal.log().entries(range.clone(), MESSAGE_BYTES_MAX) {
            Ok(entries) => entries,
            Err(retcd_wal::Error::Unavailable { .. }) => Vec::new(),
            Err(error) => {
                let Some(damage) = error.as_damage() else { return Err(error.into()) };
                self.give_up_fetch(range.end, &damage, now, out)?;
                Vec::new()
            }
        };
        out.raft.push(RaftInput::Fetched { first: range.start, entries });
        Ok(())
    }

    /// Gives apply entries from the start of `range`, or none if the log no longer holds the range. Damage is
    /// fatal here, because no snapshot of this member can take the place of entries that its db lacks.
    fn refetch(&self, range: Range<LogIndex>, out: &mut Outbox) -> Result<(), FatalError> {
        let entries = match self.wal.log().entries(range, REFETCH_BYTES_MAX) {
            Err(retcd_wal::Error::Unavailable { .. }) => Vec::new(),
            entries => entries?,
        };
        out.apply.push(ApplyInput::Healing(HealingInput::Refetched(entries)));
        Ok(())
    }

    /// The `.snap` file that a start would read, if there is one.
    fn snap_file(&self) -> Option<PathBuf> {
        let has_file = self.last_snapshot.index > LogIndex::ZERO && !self.lacks_snap_file;
        has_file.then(|| self.snaps.snap_path(self.last_snapshot))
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

fn name_of(record: &walpb::Snapshot) -> SnapName {
    SnapName { term: record.raft_term(), index: record.log_index() }
}
