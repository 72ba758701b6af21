//! The backend stage, which commits applied batches to the db, and saves and installs snapshots.
//!
//! It is one ordered queue, so a snapshot or a client's request sees every batch that came before it. Batches
//! are gathered into one commit until it is large enough or old enough. Compaction and defragmentation go on
//! in bounded steps between the inputs.

mod defragmenter;

use std::time::Duration;

use retcd_formats::raftpb;
use retcd_mvcc::Committer;
use retcd_snap::SnapName;

use self::defragmenter::Defragmenter;
use crate::inputs::{ApplyInput, BackendInput, BackendRequest, RaftInput};
use crate::{DataDir, FatalError, Notice, Outbox, Stage, StageSettings, Work};

/// A commit is due at this many bytes, well before apply would have to pause.
pub(crate) const STAGED_BYTES_MAX: usize = 16 << 20;

pub(crate) struct Backend {
    committer: Committer,
    dir: DataDir,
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
    pub(crate) fn new(committer: Committer, dir: DataDir, settings: &StageSettings) -> Backend {
        let defragmenter = Defragmenter::new(dir.disk().clone(), settings);
        Backend {
            committer,
            dir,
            settings: settings.clone(),
            staged: StagedBatches::default(),
            next_compaction_step: Duration::ZERO,
            defragmenter,
            stopped: false,
        }
    }

    /// When a commit is next due, for the staged batches or for a step of a compaction.
    fn next_commit(&self) -> Option<Duration> {
        if self.stopped {
            return None;
        }
        let compaction = self.committer.is_compacting().then_some(self.next_compaction_step);
        [self.staged.due, compaction].into_iter().flatten().min()
    }

    fn handle(&mut self, input: BackendInput, now: Duration, out: &mut Outbox) -> Result<(), FatalError> {
        // A batch only adds to what is staged, and an installation discards it. Every other input needs a db
        // that holds all the batches before it.
        let needs_commit = !matches!(input, BackendInput::Batch(_) | BackendInput::Install(_));
        if needs_commit && self.committer.has_staged() {
            self.commit(0, out)?;
        }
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
                out.notices.push(Notice::SendSnapshot { message, db: self.committer.read()? })
            }
            BackendInput::Install(snapshot) => self.install(snapshot, out)?,
            BackendInput::Request(BackendRequest::Flush(reply)) => {
                reply(self.committer.read()?, self.committer.committed_db().revision)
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

    /// Replaces the db by the one that came with a snapshot from the leader.
    fn install(&mut self, snapshot: raftpb::Snapshot, out: &mut Outbox) -> Result<(), FatalError> {
        let snaps = self.dir.snaps();
        let index = SnapName::of(&snapshot).index;
        // A defragmentation that is under way begins again on the new db.
        self.defragmenter.drop_copy(&mut self.committer);
        snaps.install_db(index)?;
        snaps.remove_received_before(index)?;
        self.committer = Committer::open(self.dir.disk().clone(), &snaps.db_path())?;
        self.staged = StagedBatches::default();
        out.apply.push(ApplyInput::Installed { base: self.committer.committed_db().clone(), snapshot });
        Ok(())
    }

    /// Commits the staged batches, with a step of compaction over up to `compaction_rows_max` rows.
    fn commit(&mut self, compaction_rows_max: usize, out: &mut Outbox) -> Result<(), FatalError> {
        let finished = self.committer.commit(compaction_rows_max)?;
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
