//! The committer is the only writer of the db. It commits staged batches together with the index of their
//! last log entry, so that the log can be replayed from that index after a crash. It also deletes compacted
//! rows and defragments the db, both in bounded steps.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_bolt::{Db, Options, WriteTx};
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
    path: PathBuf,
    committed: Arc<CommittedDb>,
    /// The batches that the next commit will write, oldest first.
    staged: Vec<Batch>,
    /// Compactions whose batch is committed, oldest first.
    waiting: VecDeque<CompactionJob>,
    /// The physical compaction that is under way.
    compaction: Option<PhysicalCompaction>,
    /// The copy that a defragmentation is building.
    copy: Option<PackedCopy>,
}

const COMPACTION_HASHES_MAX: usize = 10;

impl Committer {
    /// Locks and checks an existing db, and alters nothing.
    pub fn open(disk: Arc<dyn Disk>, path: &Path) -> Result<Committer, StoreFault> {
        let db = Db::open_on(&*disk, path, options())?;
        Committer::new(disk, db, path)
    }

    /// Creates an empty db, which appears under its name only once it is complete.
    pub fn create(disk: Arc<dyn Disk>, path: &Path) -> Result<Committer, StoreFault> {
        let db = create_temporary(&*disk, path)?;
        let mut tx = db.write()?;
        create_buckets(&mut tx)?;
        tx.commit()?;
        disk.rename(&temporary_path(path), path)?;
        disk.sync_dir(retcd_disk::parent_dir(path))?;
        Committer::new(disk, db, path)
    }

    fn new(disk: Arc<dyn Disk>, db: Db, path: &Path) -> Result<Committer, StoreFault> {
        let committed = Arc::new(CommittedDb::read(DbReader::new(&db, path)?)?);
        Ok(Committer {
            disk,
            db,
            path: path.to_owned(),
            committed,
            staged: Vec::new(),
            waiting: VecDeque::new(),
            compaction: None,
            copy: None,
        })
    }

    pub fn committed_db(&self) -> &Arc<CommittedDb> {
        &self.committed
    }

    /// Opens a separate read transaction on the last commit, such as a backup needs.
    pub fn read(&self) -> Result<DbReader, StoreFault> {
        DbReader::new(&self.db, &self.path)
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
        self.compaction.is_some()
            || !self.waiting.is_empty()
            || self.staged.iter().any(|batch| !batch.compactions.is_empty())
    }

    /// Makes the staged batches durable. In the same commit, the physical compaction examines up to
    /// `compaction_rows_max` more rows, and is returned if that finishes it. After an error the committer
    /// must not be used.
    pub fn commit(&mut self, compaction_rows_max: usize) -> Result<Option<FinishedCompaction>, StoreFault> {
        let before = Arc::clone(&self.committed);
        let mut tx = self.db.write()?;
        create_buckets(&mut tx)?;
        let finished =
            if compaction_rows_max > 0 { self.compaction_step(&mut tx, compaction_rows_max)? } else { None };
        write_batches(&mut tx, &self.staged)?;
        tx.commit()?;

        let (applied, revision) = self.staged_through();
        for batch in self.staged.drain(..) {
            self.waiting.extend(batch.compactions);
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
                        && let Ok(file) = self.disk.open(&temporary_path(&self.path), Access::Read)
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
        self.disk.sync_dir(retcd_disk::parent_dir(&self.path))?;
        let compaction_hashes = self.committed.compaction_hashes.clone();
        self.committed = Arc::new(CommittedDb { reader: self.read()?, compaction_hashes, ..*self.committed });
        Ok(DefragmentationProgress::Done)
    }

    pub fn abandon_defragmentation(&mut self) {
        self.copy = None;
        // If the file cannot be removed now, the next start or the next defragmentation removes it.
        _ = self.disk.remove_file(&temporary_path(&self.path));
    }

    /// Copies one more piece. If that completes the copy, gives it the db's name and returns it.
    fn copy_and_rename(&mut self, piece: CopyPiece) -> Result<Option<Db>, StoreFault> {
        let copy = match &mut self.copy {
            Some(copy) => copy,
            none => none.insert(PackedCopy::new(create_temporary(&*self.disk, &self.path)?)),
        };
        if !copy.extend(&self.committed.reader, piece)? {
            return Ok(None);
        }
        self.disk.rename(&temporary_path(&self.path), &self.path)?;
        Ok(self.copy.take().map(|copy| copy.db))
    }

    /// Continues the physical compaction, or starts the next one, and returns it if it has finished.
    fn compaction_step(
        &mut self,
        tx: &mut WriteTx,
        rows_max: usize,
    ) -> Result<Option<PhysicalCompaction>, StoreFault> {
        let reader = &self.committed.reader;
        if self.compaction.is_none()
            && let Some(next) = self.waiting.pop_front()
        {
            assert!(next.revision <= self.committed.revision, "a compaction never passes the db's revision");
            assert!(
                next.revision >= self.committed.finished_compaction,
                "the finished compaction's revision never falls"
            );
            self.compaction = Some(PhysicalCompaction::new(next, reader)?);
        }
        let Some(compaction) = &mut self.compaction else { return Ok(None) };
        let mut keys = bucket(tx, EtcdBucket::Key)?;
        let delete = |key: RowKey| -> Result<(), StoreFault> {
            if let Some(copy) = &mut self.copy {
                copy.compacted_rows.push(key);
            }
            keys.delete(&key.encode())?;
            Ok(())
        };
        let is_finished = compaction.step(reader, rows_max, delete)?;
        if !is_finished {
            return Ok(None);
        }
        set(tx, schema::FINISHED_COMPACTION, &RowRevision::first_of(compaction.revision()).encode())?;
        Ok(self.compaction.take())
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
    Options::default().store_freelist(false)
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
