//! A disk in memory that fails and crashes on demand, in the same way for the same seed.
//!
//! It keeps only what was synced for certain. Every write, sync and directory change is counted, so a test
//! can make each one fail in turn.

mod content;
mod tree;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use self::content::{FileChange, FileContent};
use self::tree::{DirTree, Inode, InodeId, SimDir};
use crate::{Access, Disk, DiskError, File, Lock, Result, Stat};

/// A simulated disk. Clones are handles to the same disk.
#[derive(Clone, Debug)]
pub struct SimDisk(Arc<Mutex<SimMachine>>);

/// How a planned failure shows itself. See [`SimDisk::fail_after`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskFault {
    /// This change and every later call fail, until the disk has crashed.
    PowerCut,
    /// This change alone fails.
    Error(ErrorKind),
}

/// The state that all handles to one simulated disk share.
#[derive(Debug)]
struct SimMachine {
    tree: DirTree,
    /// The number of crashes so far. A file that was opened before the latest one fails every call.
    boot: u64,
    powered: bool,
    changes: u64,
    /// The fault that is planned, and the value of `changes` at which it strikes.
    planned: Option<(u64, DiskFault)>,
    /// The power is to be cut straight after the next write that this describes.
    fatal_write: Option<FatalWrite>,
    is_full: bool,
    /// How many files have been opened, which gives each handle its number.
    handles: u64,
    locks: Vec<HeldLock>,
}

#[derive(Debug)]
struct FatalWrite {
    dir: PathBuf,
    bytes_min: usize,
}

#[derive(Debug)]
struct HeldLock {
    node: InodeId,
    handle: u64,
    lock: Lock,
}

impl SimDisk {
    pub fn new() -> SimDisk {
        SimDisk::holding(DirTree::new())
    }

    /// A second disk in the same state, unsynced changes included.
    pub fn fork(&self) -> SimDisk {
        SimDisk::holding(self.0.lock().tree.clone())
    }

    /// How many writes, syncs and directory changes were asked for so far.
    pub fn changes(&self) -> u64 {
        self.0.lock().changes
    }

    /// Lets `changes` more changes succeed, and fails the next.
    pub fn fail_after(&self, changes: u64, fault: DiskFault) {
        let mut machine = self.0.lock();
        machine.planned = Some((machine.changes + changes, fault));
    }

    /// Cuts the power between the next write of `bytes_min` or more to a file in `dir`, and its sync.
    pub fn cut_power_after_write(&self, dir: &Path, bytes_min: usize) {
        self.0.lock().fatal_write = Some(FatalWrite { dir: dir.to_owned(), bytes_min });
    }

    /// From now on no file can grow.
    pub fn fill(&self) {
        self.0.lock().is_full = true;
    }

    /// Lets files grow again, and cancels any fault that is planned.
    pub fn heal(&self) {
        let mut machine = self.0.lock();
        machine.fatal_write = None;
        machine.is_full = false;
        machine.planned = None;
    }

    /// Replaces some bytes of a file behind its users' backs, both as stored and as visible. This counts as
    /// no change, and never grows the file: what lies beyond its end is ignored, and so is a missing file.
    pub fn rot(&self, path: &Path, offset: u64, bytes: &[u8]) {
        let mut machine = self.0.lock();
        if let Ok(node) = machine.tree.find(path)
            && let Ok(content) = machine.tree.content(node)
        {
            content.rot(offset, bytes);
        }
    }

    /// Loses power and restarts. The seed picks which unsynced sectors and names survive.
    pub fn crash(&self, seed: u64) {
        self.0.lock().restart(Some(&mut fastrand::Rng::with_seed(seed)));
    }

    pub fn crash_losing_everything_unsynced(&self) {
        self.0.lock().restart(None);
    }

    /// Every file's size, and its bytes up to the last one that is not zero.
    pub fn contents(&self) -> BTreeMap<PathBuf, (u64, Vec<u8>)> {
        let machine = self.0.lock();
        let files = machine.tree.files().into_iter();
        files.map(|(path, file)| (path, (file.visible.size, file.visible.trimmed().to_vec()))).collect()
    }

    fn holding(tree: DirTree) -> SimDisk {
        let machine = SimMachine {
            tree,
            boot: 0,
            powered: true,
            changes: 0,
            planned: None,
            fatal_write: None,
            is_full: false,
            handles: 0,
            locks: Vec::new(),
        };
        SimDisk(Arc::new(Mutex::new(machine)))
    }

    fn call<T>(
        &self,
        action: &'static str,
        path: &Path,
        call: impl FnOnce(&mut SimMachine) -> io::Result<T>,
    ) -> Result<T> {
        let mut machine = self.0.lock();
        let result = if machine.powered { call(&mut machine) } else { Err(power_is_off()) };
        result.map_err(|cause| DiskError::io(action, path, cause))
    }
}

impl Default for SimDisk {
    fn default() -> SimDisk {
        SimDisk::new()
    }
}

impl SimMachine {
    /// Counts one change. Fails if a fault is due, and otherwise returns the tree in which to make the
    /// change.
    fn change(&mut self) -> io::Result<&mut DirTree> {
        let due = self.planned.take_if(|(at, _)| *at == self.changes);
        self.changes += 1;
        match due {
            None => Ok(&mut self.tree),
            Some((_, DiskFault::Error(kind))) => Err(kind.into()),
            Some((_, DiskFault::PowerCut)) => {
                self.powered = false;
                Err(power_is_off())
            }
        }
    }

    fn restart(&mut self, rng: Option<&mut fastrand::Rng>) {
        self.tree.crash(rng);
        self.boot += 1;
        self.powered = true;
        self.planned = None;
        self.fatal_write = None;
        self.locks.clear();
    }
}

impl Disk for SimDisk {
    fn open(&self, path: &Path, access: Access) -> Result<Box<dyn File>> {
        self.call("open", path, |machine| {
            let node = match machine.tree.find(path) {
                Err(_) if access == Access::Create => {
                    machine.change()?.create(path, Inode::File(FileContent::default()))?
                }
                found => found?,
            };
            // This fails for a directory.
            machine.tree.content(node)?;
            machine.handles += 1;
            let file: Box<dyn File> = Box::new(SimFile {
                disk: self.clone(),
                path: path.to_owned(),
                node,
                access,
                boot: machine.boot,
                handle: machine.handles,
            });
            Ok(file)
        })
    }

    fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        self.call("look at", path, |machine| {
            Ok(machine.tree.find(path).ok().map(|id| match machine.tree.node(id) {
                Inode::Dir(_) => Stat::Dir,
                Inode::File(content) => Stat::File { size: content.visible.size },
            }))
        })
    }

    fn list(&self, dir: &Path) -> Result<Vec<String>> {
        self.call("list", dir, |machine| Ok(machine.tree.dir(dir)?.names().keys().cloned().collect()))
    }

    fn create_dir(&self, path: &Path) -> Result<()> {
        self.call("create", path, |machine| {
            machine.change()?.create(path, Inode::Dir(SimDir::default()))?;
            Ok(())
        })
    }

    fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.call("rename", from, |machine| machine.change()?.rename(from, to))
    }

    fn link(&self, from: &Path, to: &Path) -> Result<()> {
        self.call("create the link", to, |machine| machine.change()?.link(from, to))
    }

    fn remove_file(&self, path: &Path) -> Result<()> {
        self.call("remove", path, |machine| {
            // This fails unless the path leads to a file.
            machine.tree.content(machine.tree.find(path)?)?;
            machine.change()?.unlink(path)
        })
    }

    fn remove_dir(&self, path: &Path) -> Result<()> {
        self.call("remove", path, |machine| {
            // This fails unless the path leads to a directory.
            machine.tree.dir(path)?;
            machine.change()?.unlink(path)
        })
    }

    fn sync_dir(&self, dir: &Path) -> Result<()> {
        self.call("sync", dir, |machine| {
            machine.change()?.dir(dir)?.sync();
            Ok(())
        })
    }

    fn free_bytes(&self, path: &Path) -> Result<u64> {
        self.call("measure free space at", path, |machine| Ok(if machine.is_full { 0 } else { u64::MAX }))
    }
}

#[derive(Debug)]
struct SimFile {
    disk: SimDisk,
    path: PathBuf,
    node: InodeId,
    access: Access,
    boot: u64,
    handle: u64,
}

impl SimFile {
    fn call<T>(
        &self,
        action: &'static str,
        call: impl FnOnce(&mut SimMachine) -> io::Result<T>,
    ) -> Result<T> {
        let call = |machine: &mut SimMachine| {
            if machine.boot == self.boot { call(machine) } else { Err(power_is_off()) }
        };
        self.disk.call(action, &self.path, call)
    }

    fn change(&self, action: &'static str, change: FileChange) -> Result<()> {
        self.call(action, |machine| {
            if self.access == Access::Read {
                return Err(ErrorKind::PermissionDenied.into());
            }
            if machine.is_full && change.end() > machine.tree.content(self.node)?.visible.size {
                return Err(ErrorKind::StorageFull.into());
            }
            machine.change()?.content(self.node)?.change(change);
            Ok(())
        })
    }
}

impl File for SimFile {
    fn path(&self) -> &Path {
        &self.path
    }

    fn size(&self) -> Result<u64> {
        self.call("look at", |machine| Ok(machine.tree.content(self.node)?.visible.size))
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        self.call("read", |machine| Ok(machine.tree.content(self.node)?.visible.read_at(buf, offset)))
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.change("write", FileChange::Write { offset, bytes: bytes.to_vec() })?;
        let mut machine = self.disk.0.lock();
        let is_fatal =
            |write: &FatalWrite| self.path.starts_with(&write.dir) && bytes.len() >= write.bytes_min;
        if machine.fatal_write.as_ref().is_some_and(is_fatal) {
            machine.fatal_write = None;
            machine.planned = Some((machine.changes, DiskFault::PowerCut));
        }
        Ok(())
    }

    fn set_size(&self, size: u64) -> Result<()> {
        self.change("resize", FileChange::Resize(size))
    }

    fn allocate(&self, size: u64) -> Result<()> {
        self.change("reserve space for", FileChange::Resize(size.max(self.size()?)))
    }

    fn sync_data(&self) -> Result<()> {
        self.call("sync", |machine| match machine.change() {
            Ok(tree) => {
                tree.content(self.node)?.sync();
                Ok(())
            }
            Err(error) => {
                if machine.powered {
                    machine.tree.content(self.node)?.forget_unsynced();
                }
                Err(error)
            }
        })
    }

    fn try_lock(&self, lock: Lock) -> Result<()> {
        let taken = self.call("lock", |machine| {
            let mut others =
                machine.locks.iter().filter(|held| held.node == self.node && held.handle != self.handle);
            let free = others.all(|held| !conflict(held.lock, lock));
            if free {
                machine.locks.push(HeldLock { node: self.node, handle: self.handle, lock });
            }
            Ok(free)
        })?;
        if taken { Ok(()) } else { Err(DiskError::Locked { path: self.path.clone(), holder: None }) }
    }

    fn identity(&self) -> Result<Option<u64>> {
        // The tree never drops an inode, so it never gives the same number twice.
        self.call("look at", |_| Ok(Some(self.node as u64)))
    }

    fn os_file(&self) -> Option<&std::fs::File> {
        None
    }
}

impl Drop for SimFile {
    fn drop(&mut self) {
        self.disk.0.lock().locks.retain(|held| held.handle != self.handle);
    }
}

fn conflict(a: Lock, b: Lock) -> bool {
    let same_family = (a == Lock::Record) == (b == Lock::Record);
    same_family && (a, b) != (Lock::Shared, Lock::Shared)
}

fn power_is_off() -> io::Error {
    io::Error::other("the simulated machine lost power")
}
