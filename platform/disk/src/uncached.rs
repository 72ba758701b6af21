//! Reads a file straight from its device. The system's cache then cannot hide damage on the device, and the
//! reads do not evict what others have cached.

use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};

use crate::{DiskError, File, Lock, Result};

/// The size of one read from the device. It is larger than a page, because neighbouring pages are often
/// wanted next.
const WINDOW_BYTES: usize = 64 << 10;
/// Direct reads need a buffer that starts on a block.
const ALIGNMENT_BYTES: usize = 4096;

/// A read-only handle that bypasses the system's cache. It keeps its last read, so it suits only bytes that
/// do not change while it lives.
pub struct Uncached {
    file: fs::File,
    path: PathBuf,
    window: Mutex<ReadWindow>,
}

/// The last read from the device: `len` bytes from `offset` on, at the first aligned address in `buffer`.
struct ReadWindow {
    buffer: Vec<u8>,
    offset: u64,
    len: usize,
    before_read: Box<dyn FnMut() -> io::Result<()> + Send>,
}

impl Uncached {
    /// Opens the same file, even if its name has since gone to another. `before_read` runs before each
    /// read from the device, and may wait or fail.
    pub fn reopen(
        original: &dyn File,
        before_read: impl FnMut() -> io::Result<()> + Send + 'static,
    ) -> Result<Uncached> {
        let path = original.path().to_owned();
        let file = original.os_file().ok_or(io::ErrorKind::Unsupported.into()).and_then(open_direct);
        let file = file.map_err(|cause| DiskError::io("reopen", &path, cause))?;
        let window = ReadWindow {
            buffer: vec![0; WINDOW_BYTES + ALIGNMENT_BYTES],
            offset: 0,
            len: 0,
            before_read: Box::new(before_read),
        };
        Ok(Uncached { file, path, window: Mutex::new(window) })
    }

    fn refuse<T>(&self, action: &'static str) -> Result<T> {
        Err(DiskError::io(action, &self.path, io::ErrorKind::ReadOnlyFilesystem))
    }
}

fn open_direct(original: &fs::File) -> io::Result<fs::File> {
    let name = format!("/proc/self/fd/{}", original.as_raw_fd());
    fs::OpenOptions::new().read(true).custom_flags(libc::O_DIRECT).open(&name).or_else(|_| {
        // This file system has no direct reads. The next best is to advise that pages are read only once, so
        // that they are the first to be evicted.
        let file = fs::File::open(&name)?;
        fadvise(&file, 0, None, Advice::NoReuse)?;
        Ok(file)
    })
}

impl ReadWindow {
    /// The bytes from `offset` to the end of the window, which is moved there if need be. They are empty at
    /// the end of the file.
    fn bytes_at(&mut self, file: &impl FileExt, offset: u64) -> io::Result<&[u8]> {
        let start = self.buffer.as_ptr().align_offset(ALIGNMENT_BYTES);
        let buffer = &mut self.buffer[start..start + WINDOW_BYTES];
        if !(self.offset..self.offset + self.len as u64).contains(&offset) {
            (self.before_read)()?;
            self.offset = offset - offset % WINDOW_BYTES as u64;
            // The window stays empty if the read fails.
            self.len = 0;
            match file.read_at(buffer, self.offset) {
                Ok(len) if offset < self.offset + len as u64 => self.len = len,
                // One bad sector fails or shortens the read of the whole window. Only the block that is
                // wanted is read then, so that the sound ones around that sector do not look damaged.
                _ => {
                    self.offset = offset - offset % ALIGNMENT_BYTES as u64;
                    self.len = file.read_at(&mut buffer[..ALIGNMENT_BYTES], self.offset)?;
                }
            }
        }
        Ok(buffer.get((offset - self.offset) as usize..self.len).unwrap_or_default())
    }
}

impl File for Uncached {
    fn path(&self) -> &Path {
        &self.path
    }

    fn size(&self) -> Result<u64> {
        Ok(self.file.metadata().map_err(|cause| DiskError::io("look at", &self.path, cause))?.len())
    }

    fn read_at(&self, buf: &mut [u8], offset: u64) -> Result<usize> {
        let mut window = self.window.lock();
        let mut filled = 0;
        while filled < buf.len() {
            let bytes = window.bytes_at(&self.file, offset + filled as u64);
            let bytes = bytes.map_err(|cause| DiskError::io("read", &self.path, cause))?;
            let count = bytes.len().min(buf.len() - filled);
            if count == 0 {
                break;
            }
            buf[filled..filled + count].copy_from_slice(&bytes[..count]);
            filled += count;
        }
        Ok(filled)
    }

    fn write_all_at(&self, _: &[u8], _: u64) -> Result<()> {
        self.refuse("write")
    }

    fn set_size(&self, _: u64) -> Result<()> {
        self.refuse("resize")
    }

    fn allocate(&self, _: u64) -> Result<()> {
        self.refuse("reserve space for")
    }

    fn sync_data(&self) -> Result<()> {
        self.refuse("sync")
    }

    fn try_lock(&self, _: Lock) -> Result<()> {
        self.refuse("lock")
    }

    fn identity(&self) -> Result<Option<u64>> {
        crate::os::identity_of(&self.file, &self.path).map(Some)
    }

    fn os_file(&self) -> Option<&fs::File> {
        None
    }
}

impl fmt::Debug for Uncached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Uncached").field(&self.path).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Access, Disk, OsDisk};

    #[test]
    fn it_reads_any_stretch_of_a_file_that_has_lost_its_name() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("f");
        let bytes = Vec::from_iter((0..200_001u32).map(|n| (n % 251) as u8));
        fs::write(&path, &bytes).unwrap();
        let original = OsDisk.open(&path, Access::Read).unwrap();
        fs::remove_file(&path).unwrap();
        let file = Uncached::reopen(&*original, || Ok(())).unwrap();
        for (offset, len) in [(65_000, 70_000), (3, 5), (199_000, 5000), (300_000, 1)] {
            let mut read = vec![0; len];
            let count = file.read_at(&mut read, offset as u64).unwrap();
            assert_eq!(read[..count], bytes[offset.min(bytes.len())..(offset + len).min(bytes.len())]);
        }
        let stopped = Uncached::reopen(&*original, || Err(io::Error::other("enough"))).unwrap();
        assert!(stopped.read_at(&mut [0], 0).is_err());
    }

    /// Each byte is the number of its block. A read that includes the byte at this offset fails.
    struct BadSector(u64);

    impl FileExt for BadSector {
        fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
            if (offset..offset + buf.len() as u64).contains(&self.0) {
                return Err(io::Error::from_raw_os_error(libc::EIO));
            }
            for (position, byte) in (offset..).zip(buf.iter_mut()) {
                *byte = (position / ALIGNMENT_BYTES as u64) as u8;
            }
            Ok(buf.len())
        }

        fn write_at(&self, _: &[u8], _: u64) -> io::Result<usize> {
            Err(io::ErrorKind::ReadOnlyFilesystem.into())
        }
    }

    #[test]
    fn a_bad_sector_fails_only_the_reads_of_its_own_block() {
        let offset_in = |block: u8| u64::from(block) * ALIGNMENT_BYTES as u64 + 512;
        let file = BadSector(offset_in(5));
        let buffer = vec![0; WINDOW_BYTES + ALIGNMENT_BYTES];
        let mut window = ReadWindow { buffer, offset: 0, len: 0, before_read: Box::new(|| Ok(())) };
        for block in 0..20 {
            let first_byte = window.bytes_at(&file, offset_in(block)).map(|bytes| bytes[0]);
            assert_eq!(first_byte.ok(), (block != 5).then_some(block));
        }
    }
}
