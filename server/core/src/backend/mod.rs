//! The backend stage: the one ordered queue of everything that touches the db and the snap folder.

mod defragmenter;

use std::time::Duration;

use retcd_formats::raftpb;
use retcd_mvcc::{Batch, Committer, DbReader};
use retcd_snap::SnapName;

use self::defragmenter::Defragmenter;
use crate::{ApplyInput, DataDir, FatalError, Notice, Outbox, RaftInput, Stage, StageSettings, Work};

/// A commit is due at this many bytes, well before apply would have to pause.
pub(crate) const STAGED_BYTES_MAX: usize = 16 << 20;

pub(crate) enum BackendInput {
    Batch(Batch),
    /// Commit the batches so far at once.
    Commit,
    SaveSnapshot(raftpb::Snapshot),
    SendSnapshot(Box<raftpb::Message>),
    Install(raftpb::Snapshot),
    Request(BackendRequest),
    Stop,
}

/// Work for a client. It sees every write that was answered before it was asked for.
pub enum BackendRequest {
    /// Gives a read transaction, and the revision it is at.
    Flush(Box<dyn FnOnce(DbReader, i64) + Send>),
    /// Requests that overlap share one defragmentation. The error leaves the db as it was.
    Defragment(Box<dyn FnOnce(Result<(), String>) + Send>),
}

pub(crate) struct Backend {
    committer: Committer,
    dir: DataDir,
    settings: StageSettings,
    staged: Staged,
    next_compaction_step: Duration,
    defragmenter: Defragmenter,
    stopped: bool,
}

#[derive(Default)]
struct Staged {
    due: Option<Duration>,
    bytes: usize,
    rows: usize,
}

impl Stage for Backend {
    type Input = BackendInput;

    fn step(&mut self, inputs: Vec<BackendInput>, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        for input in inputs {
            if self.stopped {
                return Ok(());
            }
            self.handle(input, now, out)?;
        }
        let is_full =
            self.staged.bytes >= STAGED_BYTES_MAX || self.staged.rows >= self.settings.commit_rows_max;
        if is_full || self.next_commit().is_some_and(|deadline| deadline <= now) {
            let compacts = self.committer.is_compacting() && self.next_compaction_step <= now;
            if compacts {
                self.next_compaction_step = now + self.settings.compaction_pause;
            }
            self.commit(if compacts { self.settings.compaction_rows_max } else { 0 }, out)?;
        }
        if self.stopped { Ok(()) } else { self.defragmenter.step(&mut self.committer, now, out) }
    }

    fn deadline(&self) -> Option<Duration> {
        self.next_commit().into_iter().chain(self.defragmenter.deadline()).min().filter(|_| !self.stopped)
    }
}

impl Backend {
    pub(crate) fn new(committer: Committer, dir: DataDir, settings: &StageSettings) -> Backend {
        let (staged, next_compaction_step) = Default::default();
        let defragmenter = Defragmenter::new(dir.disk().clone(), settings);
        Backend {
            committer,
            dir,
            settings: settings.clone(),
            staged,
            next_compaction_step,
            defragmenter,
            stopped: false,
        }
    }

    fn next_commit(&self) -> Option<Duration> {
        let compaction = self.committer.is_compacting().then_some(self.next_compaction_step);
        self.staged.due.into_iter().chain(compaction).min().filter(|_| !self.stopped)
    }

    fn handle(&mut self, input: BackendInput, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        // Every other input needs a db that holds all the batches before it.
        if !matches!(input, BackendInput::Batch(_) | BackendInput::Install(_)) && self.committer.has_staged()
        {
            self.commit(0, out)?;
        }
        match input {
            BackendInput::Batch(batch) => {
                self.staged.due.get_or_insert(now + self.settings.commit_interval);
                self.staged.bytes += batch.size_bytes();
                self.staged.rows += batch.row_count();
                self.committer.stage(batch);
            }
            BackendInput::Commit => {}
            BackendInput::SaveSnapshot(snapshot) => {
                self.dir.snaps().save(&snapshot)?;
                tracing::info!("snapshot-index" = SnapName::of(&snapshot).index.0, "saved snapshot to disk");
                self.dir.snaps().remove_received_before(SnapName::of(&snapshot).index)?;
                out.raft.push(RaftInput::SnapshotSaved(snapshot.metadata.unwrap_or_default()));
                out.notices.push(Notice::Did(Work::Snapshot));
            }
            BackendInput::SendSnapshot(message) => {
                out.notices.push(Notice::SendSnapshot { message, db: self.committer.read()? })
            }
            BackendInput::Install(snapshot) => {
                let (snaps, index) = (self.dir.snaps(), SnapName::of(&snapshot).index);
                // It begins again on the new db.
                self.defragmenter.drop_copy(&mut self.committer);
                snaps.install_db(index)?;
                snaps.remove_received_before(index)?;
                self.committer = Committer::open(self.dir.disk().clone(), &snaps.db_path())?;
                self.staged = Staged::default();
                out.apply.push(ApplyInput::Installed { base: self.committer.committed().clone(), snapshot });
            }
            BackendInput::Request(BackendRequest::Flush(reply)) => {
                reply(self.committer.read()?, self.committer.committed().revision)
            }
            BackendInput::Request(BackendRequest::Defragment(reply)) => self.defragmenter.request(reply),
            BackendInput::Stop => {
                self.defragmenter.drop_copy(&mut self.committer);
                self.stopped = true;
                out.raft.push(RaftInput::BackendStopped);
            }
        }
        Ok(())
    }

    fn commit(&mut self, compaction_rows_max: usize, out: &mut Outbox) -> Result<(), FatalError> {
        let finished = self.committer.commit(compaction_rows_max)?;
        let bytes = std::mem::take(&mut self.staged).bytes;
        self.defragmenter.note_commit(bytes);
        out.apply.push(ApplyInput::Committed { base: self.committer.committed().clone(), bytes });
        out.notices.push(Notice::Did(Work::Commit));
        if finished.is_some()
            && let Some(hash) = self.committer.committed().compaction_hashes.last()
            && hash.revision == self.committer.committed().finished_compaction
        {
            tracing::info!(
                hash = hash.hash,
                revision = hash.revision,
                "compact-revision" = hash.compact_revision,
                "storing new hash"
            );
        }
        out.notices.extend(finished.map(|finished| Notice::Did(Work::Compaction(finished))));
        Ok(())
    }
}
