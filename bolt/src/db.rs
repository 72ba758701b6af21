//! Opening a database and starting transactions on it.
//!
//! Readers share the snapshot of the newest commit. There is only one [`WriterState`], which a write
//! transaction takes when it begins and puts back when it ends, so write transactions never overlap.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use retcd_disk::{Access, Disk, File, Lock, OsDisk, parent_dir};

use crate::checksums::OpenedCommit;
use crate::store::{CommitSnapshot, RenamableFile, file};
use crate::write::WriterState;
use crate::{ChecksumFile, Error, Options, ReadTx, Result, Size, Source, WriteTx};

/// An open database. Clones are handles to the same one, and the file is closed and unlocked once
/// the last handle and the last transaction are gone.
#[derive(Clone)]
pub struct Db(Arc<DbInner>);

struct DbInner {
    file: Arc<RenamableFile>,
    /// The newest commit. The mutex is held only to copy or replace the pointer, so a reader never waits for
    /// a commit.
    newest: Mutex<Arc<CommitSnapshot>>,
    writer_slot: Mutex<WriterSlot>,
    writer_slot_freed: Condvar,
}

/// Holds the writer between write transactions, or says why there is none to take.
enum WriterSlot {
    Vacant(Box<WriterState>),
    Taken,
    ReadOnly,
    Poisoned,
}

impl Db {
    /// Opens a file, altering no byte of an existing database, nor of its checksum file.
    ///
    /// Unless it is opened read-only, all its pages are checked first (see [`ReadTx::check`]):
    /// writing to a damaged tree would spread the damage.
    pub fn open(path: impl AsRef<Path>, options: Options) -> Result<Db> {
        Db::open_on(&OsDisk, path.as_ref(), options)
    }

    /// Like [`Db::open`], on a file system of the caller's, such as a simulated one.
    pub fn open_on(disk: &dyn Disk, path: &Path, options: Options) -> Result<Db> {
        let (access, lock) = match options {
            Options { read_only: true, .. } => (Access::Read, Lock::Shared),
            Options { create: true, .. } => (Access::Create, Lock::Exclusive),
            _ => (Access::Write, Lock::Exclusive),
        };
        let file = Arc::new(RenamableFile::new(disk.open(path, access)?));
        if options.lock {
            file.try_lock(lock)?;
        }
        let mut is_new = false;
        if access == Access::Create {
            is_new = file::initialise(&*file, options.page_size)?;
            disk.sync_dir(parent_dir(path))?;
        }
        let may_change_under_us = options.read_only && !options.lock;
        let source = if options.lock { options.source } else { Source::Pread };
        let opened = OpenedCommit::find(&*file, &options, is_new)?;
        let snapshot =
            CommitSnapshot::at(file.clone(), opened.metas.newest, source, opened.checksums.clone())?;
        let snapshot = Arc::new(snapshot);
        if may_change_under_us {
            snapshot.copy_busy_pages();
        }
        let writer_slot = match access {
            Access::Read => WriterSlot::ReadOnly,
            _ => WriterSlot::Vacant(Box::new(WriterState::new(&snapshot, opened, options)?)),
        };
        Ok(Db(Arc::new(DbInner {
            file,
            newest: Mutex::new(snapshot),
            writer_slot: Mutex::new(writer_slot),
            writer_slot_freed: Condvar::new(),
        })))
    }

    /// Begins a read transaction on the last commit. This never waits.
    pub fn read(&self) -> ReadTx {
        ReadTx::new(self.newest())
    }

    /// Begins a write transaction, after waiting until no other one is open.
    pub fn write(&self) -> Result<WriteTx> {
        let mut writer_slot = self.0.writer_slot.lock();
        while matches!(*writer_slot, WriterSlot::Taken) {
            self.0.writer_slot_freed.wait(&mut writer_slot);
        }
        match std::mem::replace(&mut *writer_slot, WriterSlot::Taken) {
            WriterSlot::Vacant(writer) => Ok(WriteTx::new(self.clone(), self.newest(), writer)),
            WriterSlot::ReadOnly => {
                *writer_slot = WriterSlot::ReadOnly;
                Err(Error::ReadOnly { path: self.path().to_owned() })
            }
            WriterSlot::Poisoned => {
                *writer_slot = WriterSlot::Poisoned;
                Err(Error::Poisoned { path: self.path().to_owned() })
            }
            WriterSlot::Taken => unreachable!("the wait ends only once the writer is no longer taken"),
        }
    }

    /// Saves the checksums in `file`, now and with every later commit. Like [`Db::write`], it waits until no
    /// write transaction is open. A failure shows in [`save_error`](crate::PageChecksums::save_error).
    ///
    /// # Panics
    ///
    /// If the database has no checksums (see [`ReadTx::checksums`]).
    pub fn keep_checksums_in(&self, file: ChecksumFile) {
        let checksums = self.newest().checksums.clone().expect("the database was opened with checksums");
        match self.write() {
            Ok(mut tx) => tx.keep_checksums_in(file),
            Err(error) => checksums.set_save_error(Some(error.to_string())),
        }
    }

    /// The size as of the last commit. On a read-only database the first call walks the whole file, and
    /// counts all pages of a damaged file as in use.
    pub fn size(&self) -> Size {
        self.read().size()
    }

    /// The path that the database was opened by, or was last given by [`set_path`](Db::set_path).
    pub fn path(&self) -> &Path {
        self.0.file.path()
    }

    /// Tells the database that its file has been renamed to `path`. Errors name that path from now on, also
    /// those of transactions that are already open. Nothing on the disk is changed.
    pub fn set_path(&self, path: impl AsRef<Path>) {
        self.0.file.set_path(path.as_ref());
    }

    /// Makes a commit visible to the read transactions that begin from now on.
    pub(crate) fn publish(&self, snapshot: CommitSnapshot) {
        let snapshot = Arc::new(snapshot);
        *self.0.newest.lock() = snapshot;
    }

    /// Puts the writer back for the next write transaction. `None` poisons the database, so that all later
    /// write transactions are refused.
    pub(crate) fn return_writer(&self, writer: Option<Box<WriterState>>) {
        *self.0.writer_slot.lock() = writer.map_or(WriterSlot::Poisoned, WriterSlot::Vacant);
        self.0.writer_slot_freed.notify_all();
    }

    fn newest(&self) -> Arc<CommitSnapshot> {
        self.0.newest.lock().clone()
    }
}

impl fmt::Debug for Db {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Db").field(&self.path()).finish()
    }
}
