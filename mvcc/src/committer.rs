//! The committer is the only writer of the db. It commits staged batches together with the index of their
//! last log entry, so that the log can be replayed from that index after a crash. It also deletes compacted
//! rows and defragments the db, both in bounded steps.
//!
//! Every page that it reads or copies is verified against a checksum. Damage in old rows halts the physical
//! compaction, and does not keep new rows from being committed.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_bolt::{ChecksumFile, Checksums, Db, Error as BoltError, Options, PageChecksums, WriteTx};
use retcd_disk::{Access, Disk, Flusher};
use retcd_formats::schema::{self, EtcdBucket, FixedKey};
use retcd_formats::{Revision, RowKey, RowRevision};

use crate::compaction::{CompactionJob, PhysicalCompaction};
use crate::db_reader::{FILL_PERCENT, bucket};
use crate::defragment::{CopyPiece, PackedCopy};
use crate::{Applied, Batch, CommittedDb, DbReader, Edits, Result, StoreFault};

/// A physical compaction that a commit has just finished.
#[derive(Clone, Copy, Debug)]
pub struct FinishedCompaction {
    pub revision: Revision,
    pub rows_deleted: u64,
}

/// The state of a defragmentation after one more piece has been copied.
pub enum DefragmentationProgress {
    UnderWay,
    Done,
    /// The copy has been discarded. The old db is intact and still in use.
    Failed(StoreFault),
}

pub struct Committer {
    disk: Arc<dyn Disk>,
    db: Db,
    /// Where the checksums are saved, or `None` while they are only in memory.
    checksums_path: Option<PathBuf>,
    committed: Arc<CommittedDb>,
    /// The batches that the next commit will write, oldest first.
    staged: Vec<Batch>,
    /// Compactions whose batch is committed, oldest first.
    waiting: VecDeque<CompactionJob>,
    /// The physical compaction that is under way.
    compaction: Option<PhysicalCompaction>,
    /// The damage that has halted physical compaction. Meanwhile none is under way, and at most one waits.
    compaction_halt: Option<StoreFault>,
    /// The copy that a defragmentation is building.
    copy: Option<PackedCopy>,
}

const COMPACTION_HASHES_MAX: usize = 10;

impl Committer {
    /// Locks and checks an existing db, and alters nothing. Its checksums are computed from the pages as they
    /// are, and are kept in memory.
    pub fn open(disk: Arc<dyn Disk>, path: &Path) -> Result<Committer, StoreFault> {
        let db = Db::open_on(&*disk, path, options())?;
        Committer::new(disk, db)
    }

    /// Like [`Committer::open`], but verifies the db against the checksums in the file at `checksums`, and
    /// saves them there with each commit. They are computed anew if that file does not know the db.
    pub fn open_with_checksums(
        disk: Arc<dyn Disk>,
        path: &Path,
        checksums: &Path,
    ) -> Result<Committer, StoreFault> {
        let file = ChecksumFile::on(Arc::clone(&disk), checksums);
        let db = Db::open_on(&*disk, path, options().checksums(Checksums::File(file)))?;
        let mut committer = Committer::new(disk, db)?;
        committer.checksums_path = Some(checksums.to_owned());
        Ok(committer)
    }

    /// Creates an empty db, which appears under its name only once it is complete.
    pub fn create(disk: Arc<dyn Disk>, path: &Path) -> Result<Committer, StoreFault> {
        let db = create_temporary(&*disk, path)?;
        let mut tx = db.write()?;
        create_buckets(&mut tx)?;
        tx.commit()?;
        disk.rename(&temporary_path(path), path)?;
        db.set_path(path);
        disk.sync_dir(retcd_disk::parent_dir(path))?;
        Committer::new(disk, db)
    }

    fn new(disk: Arc<dyn Disk>, db: Db) -> Result<Committer, StoreFault> {
        let committed = Arc::new(CommittedDb::read(DbReader::new(&db)?)?);
        Ok(Committer {
            disk,
            db,
            checksums_path: None,
            committed,
            staged: Vec::new(),
            waiting: VecDeque::new(),
            compaction: None,
            compaction_halt: None,
            copy: None,
        })
    }

    /// Saves the checksums in the file at `checksums`, now and from now on, also across a defragmentation. A
    /// failure shows only in [`PageChecksums::save_error`].
    pub fn keep_checksums_in(&mut self, checksums: &Path) {
        self.db.keep_checksums_in(ChecksumFile::on(Arc::clone(&self.disk), checksums));
        self.checksums_path = Some(checksums.to_owned());
    }

    /// Durably renames this db over the one at `db`, which must be in the same directory. After an error it
    /// is not known which file a crash would leave, so nothing more may be committed.
    pub fn take_place_of(&mut self, db: &Path) -> Result<(), StoreFault> {
        self.disk.rename(self.db.path(), db)?;
        self.db.set_path(db);
        self.disk.sync_dir(retcd_disk::parent_dir(db))?;
        self.renew_reader()
    }

    /// Makes `committed` read from `db` under the path that it has now. The content must be the same.
    fn renew_reader(&mut self) -> Result<(), StoreFault> {
        let compaction_hashes = self.committed.compaction_hashes.clone();
        self.committed = Arc::new(CommittedDb { reader: self.read()?, compaction_hashes, ..*self.committed });
        Ok(())
    }

    pub fn committed_db(&self) -> &Arc<CommittedDb> {
        &self.committed
    }

    /// Opens a separate read transaction on the last commit, such as a backup needs.
    pub fn read(&self) -> Result<DbReader, StoreFault> {
        DbReader::new(&self.db)
    }

    /// Queues a batch for the next commit. Batches must come in order, from a store that was loaded from this
    /// db.
    pub fn stage(&mut self, batch: Batch) {
        let (applied, revision) = self.staged_through();
        assert!(batch.applied.index >= applied.index, "the applied index never falls between batches");
        assert!(batch.revision >= revision, "the revision never falls between batches");
        assert!(batch.rows.starts_after(revision), "a batch never rewrites the rows of an earlier revision");
        self.staged.push(batch);
    }

    /// The log entry and the revision that the db will include after the next commit.
    fn staged_through(&self) -> (Applied, Revision) {
        match self.staged.last() {
            Some(last) => (last.applied, last.revision),
            None => (self.committed.applied, self.committed.revision),
        }
    }

    pub fn has_staged(&self) -> bool {
        !self.staged.is_empty()
    }

    /// Whether further commits would remove compacted rows.
    pub fn is_compacting(&self) -> bool {
        if self.compaction_halt.is_some() {
            return false;
        }
        self.compaction.is_some()
            || !self.waiting.is_empty()
            || self.staged.iter().any(|batch| !batch.compactions.is_empty())
    }

    /// The damage that has halted physical compaction, if any has. A defragmentation that succeeds lifts the
    /// halt.
    pub fn compaction_halt(&self) -> Option<&StoreFault> {
        self.compaction_halt.as_ref()
    }

    /// Makes the staged batches durable. In the same commit, the physical compaction examines up to
    /// `compaction_rows_max` more rows, and is returned if that finishes it. If that step meets damage,
    /// compaction halts and the batches are committed without it.
    ///
    /// After an error nothing more may be committed, but the committer can still be read from.
    pub fn commit(&mut self, compaction_rows_max: usize) -> Result<Option<FinishedCompaction>, StoreFault> {
        let before = Arc::clone(&self.committed);
        let has_job = self.compaction.is_some() || !self.waiting.is_empty();
        let may_compact = has_job && self.compaction_halt.is_none();
        let rows_max = if may_compact { compaction_rows_max } else { 0 };
        let finished = match self.write_commit(rows_max) {
            // A commit merges the pages that deletions have left small with their neighbours, so damage that
            // shows only then may be the compaction's too. If it is the batches', the second attempt fails.
            Err(fault) if rows_max > 0 && fault.is_damage() => {
                let retried = self.write_commit(0);
                if matches!(retried, Err(StoreFault::Db(BoltError::Poisoned { .. }))) {
                    // The first attempt got as far as saving the checksums of a damaged db, and could not.
                    return Err(fault);
                }
                self.halt_compaction(fault);
                retried?
            }
            written => written?,
        };

        let (applied, revision) = self.staged_through();
        for batch in self.staged.drain(..) {
            self.waiting.extend(batch.compactions);
        }
        if self.compaction_halt.is_some() {
            self.keep_only_newest_job();
        }
        let mut compaction_hashes = before.compaction_hashes.clone();
        if let Some(hash) = finished.as_ref().and_then(PhysicalCompaction::hash) {
            compaction_hashes.push(hash);
        }
        let excess = compaction_hashes.len().saturating_sub(COMPACTION_HASHES_MAX);
        compaction_hashes.drain(..excess);
        let finished_compaction =
            finished.as_ref().map_or(before.finished_compaction, PhysicalCompaction::revision);
        self.committed = Arc::new(CommittedDb {
            reader: self.read()?,
            applied,
            revision,
            finished_compaction,
            compaction_hashes,
        });
        Ok(finished.map(|compaction| FinishedCompaction {
            revision: compaction.revision(),
            rows_deleted: compaction.rows_deleted,
        }))
    }

    /// Commits the staged batches with one step of compaction, and returns the compaction if that has
    /// finished it. After an error the compaction under way is ahead of the db, and must not be continued.
    fn write_commit(&mut self, compaction_rows_max: usize) -> Result<Option<PhysicalCompaction>, StoreFault> {
        let mut tx = self.db.write()?;
        create_buckets(&mut tx)?;
        let mut deleted = Vec::new();
        let mut is_finished = false;
        if compaction_rows_max > 0 {
            is_finished = self.compaction_step(&mut tx, compaction_rows_max, &mut deleted)?;
        }
        write_batches(&mut tx, &self.staged)?;
        tx.commit()?;
        // The copy must lose only the rows that the original has lost, so it is told after the commit.
        if let Some(copy) = &mut self.copy {
            copy.compacted_rows.append(&mut deleted);
        }
        Ok(if is_finished { self.compaction.take() } else { None })
    }

    fn halt_compaction(&mut self, damage: StoreFault) {
        if let Some(interrupted) = self.compaction.take() {
            self.waiting.push_front(interrupted.into_job());
        }
        self.keep_only_newest_job();
        self.compaction_halt = Some(damage);
    }

    /// Each job holds a copy of the index, so jobs must not pile up during a halt. The newest one deletes all
    /// that the others would have, but it can then compute no hash.
    fn keep_only_newest_job(&mut self) {
        if let Some(newest) = self.waiting.pop_back() {
            self.waiting.clear();
            self.waiting.push_back(CompactionJob { previous: None, ..newest });
        }
    }

    /// Commits changes that come from no log entry. It closes the db, because a store that was loaded before
    /// would not know of them.
    pub fn amend(self, edits: &Edits) -> Result<(), StoreFault> {
        let mut tx = self.db.write()?;
        write_edits(&mut tx, edits)?;
        Ok(tx.commit()?)
    }

    /// Rewrites the db without its free pages, in one call. After the inner error the old db is still in use.
    /// After the outer error nothing more may be committed, as with [`Committer::defragment_piece`].
    pub fn defragment(&mut self) -> Result<Result<(), StoreFault>, StoreFault> {
        let mut flusher: Option<Flusher> = None;
        loop {
            match self.extend_copy(CopyPiece::Offline)? {
                DefragmentationProgress::UnderWay => {
                    // The flusher only saves time, so the copy goes on without one if the file does not open.
                    if flusher.is_none()
                        && let Ok(file) = self.disk.open(&temporary_path(self.db.path()), Access::Read)
                    {
                        flusher = Some(Flusher::start(file));
                    }
                    if let Some(flusher) = &flusher {
                        flusher.nudge();
                    }
                }
                DefragmentationProgress::Done => return Ok(Ok(())),
                DefragmentationProgress::Failed(fault) => return Ok(Err(fault)),
            }
        }
    }

    /// Begins or continues a packed copy, and swaps it in once it has caught up. Commits may come between
    /// the calls, and views of the old file stay valid.
    ///
    /// After an error it is not known which file a crash would leave, so nothing more may be committed.
    pub fn defragment_piece(&mut self, bytes_max: usize) -> Result<DefragmentationProgress, StoreFault> {
        self.extend_copy(CopyPiece::Live { bytes: bytes_max })
    }

    fn extend_copy(&mut self, piece: CopyPiece) -> Result<DefragmentationProgress, StoreFault> {
        self.db = match self.copy_and_rename(piece) {
            Ok(Some(copy)) => copy,
            Ok(None) => return Ok(DefragmentationProgress::UnderWay),
            Err(fault) => {
                self.abandon_defragmentation();
                return Ok(DefragmentationProgress::Failed(fault));
            }
        };
        self.disk.sync_dir(retcd_disk::parent_dir(self.db.path()))?;
        self.carry_checksums_over();
        self.renew_reader()?;
        // Every row has been copied from a page that was sound, so the damage has stayed in the old file.
        self.compaction_halt = None;
        Ok(DefragmentationProgress::Done)
    }

    /// Gives a copy that has just become `db` the standing and the checksum file of the original, which
    /// `committed` still reads.
    ///
    /// The copy's name must be durable first. A crash then leaves checksums that do not know the db, and are
    /// rebuilt. In the other order it could leave the original, which may be damaged, without its checksums.
    fn carry_checksums_over(&mut self) {
        let is_confirmed = self.committed.reader.checksums().is_some_and(PageChecksums::is_confirmed);
        let copy = self.db.read();
        if !is_confirmed && let Some(checksums) = copy.checksums() {
            checksums.doubt();
        }
        if let Some(path) = self.checksums_path.clone() {
            self.keep_checksums_in(&path);
        }
    }

    pub fn abandon_defragmentation(&mut self) {
        self.copy = None;
        // If the file cannot be removed now, the next start or the next defragmentation removes it.
        _ = self.disk.remove_file(&temporary_path(self.db.path()));
    }

    /// Copies one more piece. If that completes the copy, gives it the db's name and returns it.
    fn copy_and_rename(&mut self, piece: CopyPiece) -> Result<Option<Db>, StoreFault> {
        let copy = match &mut self.copy {
            Some(copy) => copy,
            none => none.insert(PackedCopy::new(create_temporary(&*self.disk, self.db.path())?)),
        };
        if !copy.extend(&self.committed.reader, piece)? {
            return Ok(None);
        }
        self.disk.rename(copy.db.path(), self.db.path())?;
        copy.db.set_path(self.db.path());
        Ok(self.copy.take().map(|copy| copy.db))
    }

    /// Continues the physical compaction, or starts the next one, and returns whether it has finished. The
    /// rows that it deletes are added to `deleted`.
    fn compaction_step(
        &mut self,
        tx: &mut WriteTx,
        rows_max: usize,
        deleted: &mut Vec<RowKey>,
    ) -> Result<bool, StoreFault> {
        let db = &*self.committed;
        if self.compaction.is_none()
            && let Some(next) = self.waiting.front()
        {
            assert!(next.revision <= db.revision, "a compaction never passes the db's revision");
            assert!(
                next.revision >= db.finished_compaction,
                "the finished compaction's revision never falls"
            );
            // The job leaves the queue only once it has started, so that damage does not lose it.
            self.compaction = Some(PhysicalCompaction::new(next.clone(), db)?);
            self.waiting.pop_front();
        }
        let Some(compaction) = &mut self.compaction else { return Ok(false) };
        let mut keys = bucket(tx, EtcdBucket::Key)?;
        let delete = |key: RowKey| -> Result<(), StoreFault> {
            keys.delete(&key.encode())?;
            deleted.push(key);
            Ok(())
        };
        let is_finished = compaction.step(db, rows_max, delete)?;
        if is_finished {
            set(tx, schema::FINISHED_COMPACTION, &RowRevision::first_of(compaction.revision()).encode())?;
        }
        Ok(is_finished)
    }
}

fn write_batches(tx: &mut WriteTx, batches: &[Batch]) -> Result<(), StoreFault> {
    let Some(last) = batches.last() else { return Ok(()) };
    let mut keys = bucket(tx, EtcdBucket::Key)?;
    keys.set_fill_percent(FILL_PERCENT);
    for (key, value) in batches.iter().flat_map(|batch| batch.rows.from(RowRevision::default())) {
        keys.put(&key.encode(), value)?;
    }
    for batch in batches {
        write_edits(tx, &batch.edits)?;
    }
    set(tx, schema::CONSISTENT_INDEX, &last.applied.index.to_be_bytes())?;
    if let Some(term) = last.applied.term {
        set(tx, schema::TERM, &term.to_be_bytes())?;
    }
    Ok(())
}

fn write_edits(tx: &mut WriteTx, edits: &Edits) -> Result<(), StoreFault> {
    for edit in &edits.0 {
        let mut bucket = bucket(tx, edit.bucket)?;
        if let Some(value) = &edit.value {
            bucket.put(&edit.key, value)?;
        } else {
            bucket.delete(&edit.key)?;
        }
    }
    Ok(())
}

/// Where a db is built before it is renamed to `path`. etcd and retcd both remove this file at start.
fn temporary_path(path: &Path) -> PathBuf {
    path.with_file_name("db.tmp.0")
}

/// Creates an empty db under the temporary name. It is locked from the start, so after the rename `path`
/// never names an unlocked file.
fn create_temporary(disk: &dyn Disk, path: &Path) -> Result<Db, StoreFault> {
    let temporary = temporary_path(path);
    if disk.stat(&temporary)?.is_some() {
        disk.remove_file(&temporary)?;
    }
    Ok(Db::open_on(disk, &temporary, options().create(true))?)
}

fn options() -> Options {
    Options::default().store_freelist(false).checksums(Checksums::InMemory)
}

fn create_buckets(tx: &mut WriteTx) -> Result<(), StoreFault> {
    for name in EtcdBucket::ALL {
        bucket(tx, name)?;
    }
    Ok(())
}

fn set(tx: &mut WriteTx, slot: FixedKey, value: &[u8]) -> Result<(), StoreFault> {
    Ok(bucket(tx, slot.bucket)?.put(slot.key, value)?)
}
