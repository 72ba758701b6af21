//! The only writer of the B+tree.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_bolt::{BucketMut, Db, Options, ReadTx, WriteTx};
use retcd_disk::{Access, Disk, Flusher};
use retcd_formats::schema::{self, Bucket, Slot};
use retcd_formats::{Revision, RowKey};

use crate::compaction::{Compaction, Sweep};
use crate::defragment::{PackedCopy, Piece};
use crate::view::Row;
use crate::{Applied, Batch, Edits, Fault, KvHash, Result, Tables};

/// The db as of one commit, and how far that reaches.
pub struct Committed {
    pub tables: Tables,
    pub applied: Applied,
    /// Every row up to this revision is in `tables`, or has been compacted.
    pub revision: i64,
    /// The last compaction whose rows are all gone, or -1.
    pub swept: i64,
    /// Hashes made during the last compactions since the start, oldest first.
    pub compaction_hashes: Vec<KvHash>,
}

/// A compaction that a commit has just finished.
#[derive(Clone, Copy, Debug)]
pub struct Swept {
    pub revision: i64,
    pub rows_deleted: u64,
}

/// How a defragmentation stands after a piece.
pub enum Defragmentation {
    UnderWay,
    Done,
    /// The copy is gone, and the old db is whole and in use.
    Failed(Fault),
}

pub struct Committer {
    disk: Arc<dyn Disk>,
    db: Db,
    path: PathBuf,
    committed: Arc<Committed>,
    staged: Vec<Batch>,
    /// Compactions whose batch is committed, oldest first.
    waiting: VecDeque<Compaction>,
    sweep: Option<Sweep>,
    copy: Option<PackedCopy>,
}

/// etcd's fill for the `key` bucket, and for everything in a defragmentation.
pub const FILL_PERCENT: f64 = 0.9;
const COMPACTION_HASHES_MAX: usize = 10;

impl Committer {
    /// Locks and checks an existing db, and alters nothing.
    pub fn open(disk: Arc<dyn Disk>, path: &Path) -> Result<Committer, Fault> {
        let db = Db::open_on(&*disk, path, options())?;
        Committer::new(disk, db, path)
    }

    /// Makes an empty db, which appears under its name only once it is whole.
    pub fn create(disk: Arc<dyn Disk>, path: &Path) -> Result<Committer, Fault> {
        let db = create_beside(&*disk, path)?;
        let mut tx = db.write()?;
        create_buckets(&mut tx)?;
        tx.commit()?;
        disk.rename(&beside(path), path)?;
        disk.sync_dir(retcd_disk::parent_dir(path))?;
        Committer::new(disk, db, path)
    }

    fn new(disk: Arc<dyn Disk>, db: Db, path: &Path) -> Result<Committer, Fault> {
        let committed = Arc::new(Committed::read(Tables::new(&db, path)?)?);
        let (staged, waiting) = Default::default();
        Ok(Committer { disk, db, path: path.to_owned(), committed, staged, waiting, sweep: None, copy: None })
    }

    pub fn committed(&self) -> &Arc<Committed> {
        &self.committed
    }

    /// A transaction of its own on the last commit, for a backup.
    pub fn read(&self) -> Result<Tables, Fault> {
        Tables::new(&self.db, &self.path)
    }

    pub fn stage(&mut self, batch: Batch) {
        self.staged.push(batch);
    }

    pub fn has_staged(&self) -> bool {
        !self.staged.is_empty()
    }

    /// Whether further commits would remove compacted rows.
    pub fn is_compacting(&self) -> bool {
        self.sweep.is_some()
            || !self.waiting.is_empty()
            || self.staged.iter().any(|batch| !batch.compactions.is_empty())
    }

    /// Makes the staged batches durable, and in the same commit takes a compaction up to
    /// `sweep_rows_max` rows further. After an error the committer must not be used.
    pub fn commit(&mut self, sweep_rows_max: usize) -> Result<Option<Swept>, Fault> {
        let before = Arc::clone(&self.committed);
        let mut tx = self.db.write()?;
        create_buckets(&mut tx)?;
        let finished = if sweep_rows_max > 0 { self.sweep_step(&mut tx, sweep_rows_max)? } else { None };
        write_batches(&mut tx, &self.staged)?;
        tx.commit()?;

        let (applied, revision) = self
            .staged
            .last()
            .map_or((before.applied, before.revision), |last| (last.applied, last.revision));
        self.waiting.extend(self.staged.drain(..).flat_map(|batch| batch.compactions));
        let mut compaction_hashes = before.compaction_hashes.clone();
        compaction_hashes.extend(finished.as_ref().and_then(Sweep::hash));
        compaction_hashes.drain(..compaction_hashes.len().saturating_sub(COMPACTION_HASHES_MAX));
        let swept = finished.as_ref().map_or(before.swept, Sweep::revision);
        self.committed =
            Arc::new(Committed { tables: self.read()?, applied, revision, swept, compaction_hashes });
        Ok(finished.map(|sweep| Swept { revision: sweep.revision(), rows_deleted: sweep.rows_deleted }))
    }

    /// Commits changes that come from no log entry, and closes the db: no store could go on from it.
    pub fn amend(self, edits: &Edits) -> Result<(), Fault> {
        let mut tx = self.db.write()?;
        write_edits(&mut tx, edits)?;
        Ok(tx.commit()?)
    }

    /// Rewrites the db without its free pages, in one go. After the inner error the old db is in use.
    pub fn defragment(&mut self) -> Result<Result<(), Fault>, Fault> {
        let mut flusher = None;
        loop {
            match self.extend_copy(Piece::Offline)? {
                Defragmentation::UnderWay => {
                    let start = || self.disk.open(&beside(&self.path), Access::Read).ok().map(Flusher::start);
                    flusher = flusher.or_else(start).inspect(Flusher::nudge);
                }
                Defragmentation::Done => return Ok(Ok(())),
                Defragmentation::Failed(fault) => return Ok(Err(fault)),
            }
        }
    }

    /// Begins or continues a packed copy, and swaps it in once it has caught up. Commits may come between
    /// the calls, and views of the old file stay valid.
    ///
    /// After an error it is not known which file a crash would leave, so nothing more may be committed.
    pub fn defragment_piece(&mut self, bytes_max: usize) -> Result<Defragmentation, Fault> {
        self.extend_copy(Piece::Live { bytes: bytes_max })
    }

    fn extend_copy(&mut self, piece: Piece) -> Result<Defragmentation, Fault> {
        self.db = match self.copy_and_rename(piece) {
            Ok(Some(copy)) => copy,
            Ok(None) => return Ok(Defragmentation::UnderWay),
            Err(harmless) => {
                self.abandon_defragmentation();
                return Ok(Defragmentation::Failed(harmless));
            }
        };
        self.disk.sync_dir(retcd_disk::parent_dir(&self.path))?;
        let compaction_hashes = self.committed.compaction_hashes.clone();
        self.committed = Arc::new(Committed { tables: self.read()?, compaction_hashes, ..*self.committed });
        Ok(Defragmentation::Done)
    }

    pub fn abandon_defragmentation(&mut self) {
        self.copy = None;
        // If it stays, the next start or the next defragmentation removes it.
        _ = self.disk.remove_file(&beside(&self.path));
    }

    fn copy_and_rename(&mut self, piece: Piece) -> Result<Option<Db>, Fault> {
        let copy = match &mut self.copy {
            Some(copy) => copy,
            none => none.insert(PackedCopy::new(create_beside(&*self.disk, &self.path)?)),
        };
        if !copy.extend(&self.committed.tables, piece)? {
            return Ok(None);
        }
        self.disk.rename(&beside(&self.path), &self.path)?;
        Ok(self.copy.take().map(|copy| copy.db))
    }

    fn sweep_step(&mut self, tx: &mut WriteTx, rows_max: usize) -> Result<Option<Sweep>, Fault> {
        let tables = &self.committed.tables;
        if self.sweep.is_none() {
            self.sweep =
                self.waiting.pop_front().map(|compaction| Sweep::new(compaction, tables)).transpose()?;
        }
        let Some(sweep) = &mut self.sweep else { return Ok(None) };
        let mut keys = bucket(tx, Bucket::Key)?;
        let delete = |key: RowKey| {
            self.copy.iter_mut().for_each(|copy| copy.swept.push(key));
            Ok(keys.delete(&key.encode()).map(drop)?)
        };
        if !sweep.step(tables, rows_max, delete)? {
            return Ok(None);
        }
        set(tx, schema::FINISHED_COMPACTION, &Revision::first_of(sweep.revision()).encode())?;
        Ok(self.sweep.take())
    }
}

impl Committed {
    /// Reads a db with no lock and no map, so that it can be damaged, or in use.
    pub fn inspect(disk: &dyn Disk, path: &Path) -> Result<Committed, Fault> {
        let options = Options::default().read_only(true).lock(false).source(retcd_bolt::Source::Pread);
        Committed::of(Db::open_on(disk, path, options)?.read(), path)
    }

    pub fn of(tx: ReadTx, path: &Path) -> Result<Committed, Fault> {
        Committed::read(Tables::of(tx, path)?)
    }

    /// The revision of the newest row. A compaction may have removed later ones, if they were tombstones.
    pub fn last_row_revision(&self) -> Result<Option<i64>, Fault> {
        last_row_revision(&self.tables)
    }

    fn read(tables: Tables) -> Result<Committed, Fault> {
        let index = tables.get(schema::CONSISTENT_INDEX, schema::parse_index)?.unwrap_or(0);
        let applied = Applied { index, term: tables.get(schema::TERM, schema::parse_index)? };
        let swept = compaction_revision(&tables, schema::FINISHED_COMPACTION)?;
        let revision = last_row_revision(&tables)?
            .unwrap_or(1)
            .max(swept)
            .max(compaction_revision(&tables, schema::SCHEDULED_COMPACTION)?);
        Ok(Committed { tables, applied, revision, swept, compaction_hashes: Vec::new() })
    }
}

fn last_row_revision(tables: &Tables) -> Result<Option<i64>, Fault> {
    let last = tables.keys().map(|keys| keys.cursor().last()).transpose()?.flatten();
    last.map(|entry| Ok(Row::stored(tables, entry)?.main())).transpose()
}

pub(crate) fn compaction_revision(tables: &Tables, slot: Slot) -> Result<i64, Fault> {
    Ok(tables.get(slot, RowKey::parse)?.map_or(-1, |key| key.revision.main))
}

fn write_batches(tx: &mut WriteTx, batches: &[Batch]) -> Result<(), Fault> {
    let Some(last) = batches.last() else { return Ok(()) };
    let mut keys = bucket(tx, Bucket::Key)?;
    keys.set_fill_percent(FILL_PERCENT);
    for (key, value) in batches.iter().flat_map(|batch| batch.rows.from(Revision::default())) {
        keys.put(&key.encode(), value)?;
    }
    batches.iter().try_for_each(|batch| write_edits(tx, &batch.edits))?;
    set(tx, schema::CONSISTENT_INDEX, &last.applied.index.to_be_bytes())?;
    last.applied.term.map_or(Ok(()), |term| set(tx, schema::TERM, &term.to_be_bytes()))
}

fn write_edits(tx: &mut WriteTx, edits: &Edits) -> Result<(), Fault> {
    for edit in &edits.0 {
        let mut bucket = bucket(tx, edit.bucket)?;
        match &edit.value {
            Some(value) => bucket.put(&edit.key, value)?,
            None => drop(bucket.delete(&edit.key)?),
        }
    }
    Ok(())
}

/// Where a db is built before it takes the name `path`. etcd and retcd both clear this name away at start.
fn beside(path: &Path) -> PathBuf {
    path.with_file_name("db.tmp.0")
}

/// It is locked from the first, so the name `path` never leads to an unlocked file.
fn create_beside(disk: &dyn Disk, path: &Path) -> Result<Db, Fault> {
    let temporary = beside(path);
    if disk.stat(&temporary)?.is_some() {
        disk.remove_file(&temporary)?;
    }
    Ok(Db::open_on(disk, &temporary, options().create(true))?)
}

fn options() -> Options {
    Options::default().store_freelist(false)
}

fn create_buckets(tx: &mut WriteTx) -> Result<(), Fault> {
    Bucket::ALL.into_iter().try_for_each(|name| bucket(tx, name).map(drop))
}

pub(crate) fn bucket(tx: &mut WriteTx, bucket: Bucket) -> Result<BucketMut<'_>, Fault> {
    Ok(tx.create_bucket_if_missing(bucket.name().as_bytes())?)
}

fn set(tx: &mut WriteTx, slot: Slot, value: &[u8]) -> Result<(), Fault> {
    Ok(bucket(tx, slot.bucket)?.put(slot.key, value)?)
}
