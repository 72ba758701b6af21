//! A page that the device cannot read with `pread` is damage. Any other failure to read is not.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering};

use retcd_bolt::{Checksums, DiskError, Error, File, Lock, Stat};

use crate::*;

type DiskResult<T> = std::result::Result<T, DiskError>;

/// Each read that includes the byte at `offset` fails with `errno`, unless that is 0.
#[derive(Debug, Default)]
struct BadByte {
    offset: AtomicU64,
    errno: AtomicI32,
}

/// A disk or file with a bad byte.
#[derive(Debug)]
struct WithBadByte<T>(T, Arc<BadByte>);

#[test]
fn only_an_io_error_of_the_device_on_a_page_in_use_is_damage() {
    let bad = Arc::new(BadByte::default());
    let disk = WithBadByte(SimDisk::new(), Arc::clone(&bad));
    let db = Db::open_on(&disk, DB.as_ref(), small_pages().checksums(Checksums::InMemory)).unwrap();
    fill(&db, 0..100, &[1; 30]).unwrap();
    let freed = offset_of(&db, 0);
    fill(&db, 0..100, &[2; 30]).unwrap();
    let used = offset_of(&db, 0);
    let known_damage = || db.read().checksums().unwrap().known_damage();

    bad.offset.store(freed, Ordering::Relaxed);
    bad.errno.store(libc::EIO, Ordering::Relaxed);
    assert_eq!(values_in(&copy_of(&db.read(), 8 * PAGE).unwrap()), vec![vec![2; 30]; 100]);

    bad.offset.store(used, Ordering::Relaxed);
    bad.errno.store(libc::ENOMEM, Ordering::Relaxed);
    assert!(matches!(values(&db.read()), Err(Error::Disk(_))));
    assert!(matches!(copy_of(&db.read(), 8 * PAGE), Err(Error::Disk(_))));
    assert_eq!(known_damage(), []);

    bad.errno.store(libc::EIO, Ordering::Relaxed);
    assert!(matches!(values(&db.read()), Err(Error::Corrupt { .. })));
    assert_eq!(known_damage()[0].page, used / PAGE as u64);
    assert!(matches!(copy_of(&db.read(), 8 * PAGE), Err(Error::Corrupt { .. })));
}

impl Disk for WithBadByte<SimDisk> {
    fn open(&self, path: &Path, access: Access) -> DiskResult<Box<dyn File>> {
        Ok(Box::new(WithBadByte(self.0.open(path, access)?, Arc::clone(&self.1))))
    }

    fn stat(&self, path: &Path) -> DiskResult<Option<Stat>> {
        self.0.stat(path)
    }

    fn list(&self, dir: &Path) -> DiskResult<Vec<String>> {
        self.0.list(dir)
    }

    fn create_dir(&self, path: &Path) -> DiskResult<()> {
        self.0.create_dir(path)
    }

    fn rename(&self, from: &Path, to: &Path) -> DiskResult<()> {
        self.0.rename(from, to)
    }

    fn link(&self, from: &Path, to: &Path) -> DiskResult<()> {
        self.0.link(from, to)
    }

    fn remove_file(&self, path: &Path) -> DiskResult<()> {
        self.0.remove_file(path)
    }

    fn remove_dir(&self, path: &Path) -> DiskResult<()> {
        self.0.remove_dir(path)
    }

    fn sync_dir(&self, dir: &Path) -> DiskResult<()> {
        self.0.sync_dir(dir)
    }

    fn free_bytes(&self, path: &Path) -> DiskResult<u64> {
        self.0.free_bytes(path)
    }
}

impl File for WithBadByte<Box<dyn File>> {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> DiskResult<usize> {
        let errno = self.1.errno.load(Ordering::Relaxed);
        let bad_offset = self.1.offset.load(Ordering::Relaxed);
        if errno != 0 && (offset..offset + buf.len() as u64).contains(&bad_offset) {
            return Err(DiskError::io("read", self.path(), io::Error::from_raw_os_error(errno)));
        }
        self.0.read_at(buf, offset)
    }

    fn path(&self) -> &Path {
        self.0.path()
    }

    fn size(&self) -> DiskResult<u64> {
        self.0.size()
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> DiskResult<()> {
        self.0.write_all_at(bytes, offset)
    }

    fn set_size(&self, size: u64) -> DiskResult<()> {
        self.0.set_size(size)
    }

    fn allocate(&self, size: u64) -> DiskResult<()> {
        self.0.allocate(size)
    }

    fn sync_data(&self) -> DiskResult<()> {
        self.0.sync_data()
    }

    fn try_lock(&self, lock: Lock) -> DiskResult<()> {
        self.0.try_lock(lock)
    }

    fn os_file(&self) -> Option<&std::fs::File> {
        None
    }
}
