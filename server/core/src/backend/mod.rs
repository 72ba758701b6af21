//! The backend stage, which commits applied batches to the db, and saves and installs snapshots.
//!
//! It is one ordered queue, so a snapshot or a client's request sees every batch that came before it. Batches
//! are gathered into one commit until it is large enough or old enough. Compaction and defragmentation go on
//! in bounded steps between the inputs.
//!
//! If damage keeps a commit from being made, the db stays as it was, and further batches are dropped. They are
//! in the WAL, and apply serves them from its overlay until that is full or the db has been replaced.

mod defragmenter;
mod replacement;

use std::sync::Arc;
use std::time::Duration;

use retcd_disk::File;
use retcd_formats::{MemberId, raftpb};
use retcd_mvcc::{Committer, PageChecksums};
use retcd_snap::SnapName;

use self::defragmenter::Defragmenter;
use crate::healing::FenceFile;
use crate::inputs::{ApplyInput, BackendInput, BackendRequest, FlushedDb, HealingInput, RaftInput};
use crate::{DataDir, FatalError, Notice, Outbox, SharedState, Stage, StageSettings, Work};

/// A commit is due at this many bytes, well before apply would have to pause.
pub(crate) const STAGED_BYTES_MAX: usize = 16 << 20;

pub(crate) struct Backend {
    committer: Committer,
    /// The damage that keeps the db from being committed to, if any does.
    unwritable: Option<String>,
    /// The lock on a db that was too damaged to open. `committer` is then only a placeholder.
    damaged_db_lock: Option<Box<dyn File>>,
    /// The last failure to save the checksums that has been logged.
    logged_save_error: Option<String>,
    dir: DataDir,
    shared: Arc<SharedState>,
    settings: StageSettings,
    staged: StagedBatches,
    next_compaction_step: Duration,
    defragmenter: Defragmenter,
    stopped: bool,
}

/// The batches that wait for the next commit.
#[derive(Default)]
struct StagedBatches {
    /// When they must be committed at the latest, or `None` if there are none.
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
        if self.stopped {
            return None;
        }
        [self.next_commit(), self.defragmenter.deadline()].into_iter().flatten().min()
    }
}

impl Backend {
    pub(crate) fn new(
        committer: Committer,
        dir: DataDir,
        shared: Arc<SharedState>,
        settings: &StageSettings,
    ) -> Backend {
        let defragmenter = Defragmenter::new(dir.disk().clone(), settings);
        Backend {
            committer,
            unwritable: None,
            damaged_db_lock: None,
            logged_save_error: None,
            dir,
            shared,
            settings: settings.clone(),
            staged: StagedBatches::default(),
            next_compaction_step: Duration::ZERO,
            defragmenter,
            stopped: false,
        }
    }

    /// Makes this the backend of a member that has started without its db. It writes nothing until that has been
    /// replaced.
    pub(crate) fn hold_damaged_db(&mut self, lock: Box<dyn File>, damage: String) {
        self.damaged_db_lock = Some(lock);
        self.unwritable = Some(damage);
    }

    /// When a commit is next due, for the staged batches or for a step of a compaction.
    fn next_commit(&self) -> Option<Duration> {
        if self.stopped || self.unwritable.is_some() {
            return None;
        }
        let compaction = self.committer.is_compacting().then_some(self.next_compaction_step);
        [self.staged.due, compaction].into_iter().flatten().min()
    }

    fn handle(&mut self, input: BackendInput, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        // A batch only adds to what is staged, and an installation discards it. Every other input needs a db
        // that holds all the batches before it.
        let needs_commit = !matches!(input, BackendInput::Batch(_) | BackendInput::Install(_));
        if needs_commit && self.unwritable.is_none() && self.committer.has_staged() {
            self.commit(0, out)?;
        }
        let Some(input) = self.refuse_if_unwritable(input, out) else { return Ok(()) };
        match input {
            BackendInput::Batch(batch) => {
                self.staged.due.get_or_insert(now + self.settings.commit_interval);
                self.staged.bytes += batch.size_bytes();
                self.staged.rows += batch.row_count();
                self.committer.stage(batch);
            }
            BackendInput::CommitDb => {}
            BackendInput::SaveSnapshot(snapshot) => self.save_snapshot(snapshot, out)?,
            BackendInput::SendSnapshot(message) => {
                let db = self.committer.committed_db().reader.clone();
                out.notices.push(Notice::SendSnapshot { message, db })
            }
            BackendInput::Install(snapshot) => self.install(snapshot, out)?,
            BackendInput::Replace(committer) => self.replace(*committer, out)?,
            BackendInput::RecordFence(detail) => {
                if let Err(error) = FenceFile(&self.dir).write(&detail) {
                    tracing::warn!(%error, "cannot record the fence, so a restart would lift it");
                }
            }
            BackendInput::Request(BackendRequest::Flush(reply)) => {
                let db = self.committer.committed_db();
                reply(Ok(FlushedDb { reader: db.reader.clone(), revision: db.revision }))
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

    /// Gives the input back, unless it needs a db with all the batches so far and there is none.
    fn refuse_if_unwritable(&self, input: BackendInput, out: &mut Outbox) -> Option<BackendInput> {
        let Some(damage) = &self.unwritable else { return Some(input) };
        match input {
            BackendInput::Batch(_) | BackendInput::CommitDb | BackendInput::SaveSnapshot(_) => {}
            BackendInput::SendSnapshot(message) => {
                out.raft.push(RaftInput::SnapshotSent { to: MemberId(message.to()), arrived: false })
            }
            BackendInput::Request(request) => request.refuse(damage.clone()),
            BackendInput::Install(_)
            | BackendInput::Replace(_)
            | BackendInput::RecordFence(_)
            | BackendInput::Stop => return Some(input),
        }
        None
    }

    fn save_snapshot(&self, snapshot: raftpb::Snapshot, out: &mut Outbox) -> Result<(), FatalError> {
        let snaps = self.dir.snaps();
        let index = SnapName::of(&snapshot).index;
        snaps.save(&snapshot)?;
        tracing::info!("snapshot-index" = index.0, "saved snapshot to disk");
        snaps.remove_received_before(index)?;
        out.raft.push(RaftInput::SnapshotSaved(snapshot.metadata.unwrap_or_default()));
        out.notices.push(Notice::Did(Work::Snapshot));
        Ok(())
    }

    /// Commits the staged batches, with a step of compaction over up to `compaction_rows_max` rows.
    fn commit(&mut self, compaction_rows_max: usize, out: &mut Outbox) -> Result<(), FatalError> {
        let was_halted = self.committer.compaction_halt().is_some();
        let finished = match self.committer.commit(compaction_rows_max) {
            Err(fault) if fault.is_damage() => {
                self.stop_committing(fault.to_string(), out);
                return Ok(());
            }
            finished => finished?,
        };
        if !was_halted && let Some(fault) = self.committer.compaction_halt() {
            tracing::error!(error = %fault, "cannot remove compacted rows, so the db grows until it is healed");
        }
        self.log_save_error();
        let bytes = std::mem::take(&mut self.staged).bytes;
        self.defragmenter.note_commit(bytes);
        out.apply.push(ApplyInput::DbCommitted { base: self.committer.committed_db().clone(), bytes });
        out.notices.push(Notice::Did(Work::DbCommit));
        if let Some(finished) = finished {
            self.log_compaction_hash();
            out.notices.push(Notice::Did(Work::Compaction(finished)));
        }
        Ok(())
    }

    fn stop_committing(&mut self, damage: String, out: &mut Outbox) {
        tracing::error!(
            error = damage,
            "cannot commit to the db; writes are safe in the log, and are served from memory while they fit"
        );
        self.defragmenter.fail(&mut self.committer, &damage);
        self.staged = StagedBatches::default();
        out.apply.push(ApplyInput::Healing(HealingInput::DbUnwritable(damage.clone())));
        self.unwritable = Some(damage);
    }

    fn log_save_error(&mut self) {
        let error = self.committer.committed_db().reader.checksums().and_then(PageChecksums::save_error);
        if error != self.logged_save_error
            && let Some(error) = &error
        {
            tracing::warn!(
                error,
                "cannot save the db's page checksums; until that works, a start rebuilds them"
            );
        }
        self.logged_save_error = error;
    }

    /// Logs the hash of the compaction that has just finished, if one was computed.
    fn log_compaction_hash(&self) {
        let committed = self.committer.committed_db();
        if let Some(hash) = committed.compaction_hashes.last()
            && hash.revision == committed.finished_compaction
        {
            tracing::info!(
                hash = hash.hash,
                revision = hash.revision.0,
                "compact-revision" = hash.compact_revision.0,
                "storing new hash"
            );
        }
    }
}
