use std::fmt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use retcd_disk::{Access, Disk, File, Lock, OsDisk, parent_dir};

use crate::store::{Snapshot, file};
use crate::write::Writer;
use crate::{Error, Options, ReadTx, Result, Source, WriteTx};

/// An open database. Clones are handles to the same one, and the file is closed and unlocked once
/// the last handle and the last transaction are gone.
#[derive(Clone)]
pub struct Db(Arc<Shared>);

struct Shared {
    file: Arc<dyn File>,
    /// Locked only to copy or replace the pointer.
    newest: Mutex<Arc<Snapshot>>,
    writer_slot: Mutex<WriterSlot>,
    writer_slot_freed: Condvar,
}

/// The right to write, which a write transaction takes with it.
enum WriterSlot {
    Vacant(Box<Writer>),
    Taken,
    ReadOnly,
    Poisoned,
}

/// How much room a commit takes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    /// All pages up to the high-water mark. The file may be longer.
    pub total_bytes: u64,
    /// The same less the pages that are free, or will be once their readers are gone.
    pub in_use_bytes: u64,
}

impl Db {
    /// Opens a file, altering no byte of an existing database.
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
        let file: Arc<dyn File> = disk.open(path, access)?.into();
        if options.lock {
            file.try_lock(lock)?;
        }
        if access == Access::Create {
            file::initialise(&*file, options.page_size)?;
            disk.sync_dir(parent_dir(path))?;
        }
        let may_change_under_us = options.read_only && !options.lock;
        let source = if options.lock { options.source } else { Source::Pread };
        let snapshot = Arc::new(Snapshot::open(file.clone(), source)?);
        if may_change_under_us {
            snapshot.hold_busy_pages();
        }
        let writer_slot = match access {
            Access::Read => WriterSlot::ReadOnly,
            _ => WriterSlot::Vacant(Box::new(Writer::new(&snapshot, options.store_freelist)?)),
        };
        let (newest, writer_slot) = (Mutex::new(snapshot), Mutex::new(writer_slot));
        Ok(Db(Arc::new(Shared { file, newest, writer_slot, writer_slot_freed: Condvar::new() })))
    }

    /// A view of the last commit. It never waits.
    pub fn read(&self) -> ReadTx {
        ReadTx::new(self.newest())
    }

    /// Waits until no other write transaction is open.
    pub fn write(&self) -> Result<WriteTx> {
        let mut writer_slot = self.0.writer_slot.lock();
        self.0
            .writer_slot_freed
            .wait_while(&mut writer_slot, |writer_slot| matches!(writer_slot, WriterSlot::Taken));
        match std::mem::replace(&mut *writer_slot, WriterSlot::Taken) {
            WriterSlot::Vacant(writer) => Ok(WriteTx::new(self.clone(), self.newest(), writer)),
            refusal => {
                let (path, is_read_only) = (self.path().to_owned(), matches!(refusal, WriterSlot::ReadOnly));
                *writer_slot = refusal;
                Err(if is_read_only { Error::ReadOnly { path } } else { Error::Poisoned { path } })
            }
        }
    }

    /// As of the last commit. On a read-only database the first call walks the whole file, and
    /// counts a damaged one as all in use.
    pub fn size(&self) -> Size {
        self.read().size()
    }

    /// The path it was opened by.
    pub fn path(&self) -> &Path {
        self.0.file.path()
    }

    pub(crate) fn publish(&self, snapshot: Snapshot) {
        let snapshot = Arc::new(snapshot);
        *self.0.newest.lock() = snapshot;
    }

    /// Lets the next writer in. Without a `writer` there will be no next.
    pub(crate) fn vacate(&self, writer: Option<Box<Writer>>) {
        *self.0.writer_slot.lock() = writer.map_or(WriterSlot::Poisoned, WriterSlot::Vacant);
        self.0.writer_slot_freed.notify_all();
    }

    fn newest(&self) -> Arc<Snapshot> {
        self.0.newest.lock().clone()
    }
}

impl fmt::Debug for Db {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Db").field(&self.path()).finish()
    }
}
