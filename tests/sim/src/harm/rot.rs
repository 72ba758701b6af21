//! Bytes that change on the disk without a write.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use retcd_disk::{Access, Disk, SimDisk};

pub const PAGE_BYTES: u64 = 4096;
const SECTOR_BYTES: usize = 512;
const META_PAGES: u64 = 2;
/// A meta, or the header and the first elements of any other page, lie within this many bytes.
const HEAD_BYTES: usize = 80;

/// One page of a file, as it was at some moment. The last page of a file may be short.
#[derive(Clone, PartialEq, Eq)]
pub struct FilePage {
    path: PathBuf,
    pub file_identity: Option<u64>,
    number: u64,
    pub bytes: Vec<u8>,
}

pub struct Rot {
    sound: FilePage,
    rotten: FilePage,
}

impl FilePage {
    /// Returns `None` if there is no such page, or the disk has no power.
    pub fn read(disk: &SimDisk, path: &Path, number: u64) -> Option<FilePage> {
        let file = disk.open(path, Access::Read).ok()?;
        let mut bytes = vec![0; PAGE_BYTES as usize];
        let len = file.read_at(&mut bytes, number * PAGE_BYTES).ok()?;
        if len == 0 {
            return None;
        }
        bytes.truncate(len);
        Some(FilePage { path: path.to_owned(), file_identity: file.identity().ok()?, number, bytes })
    }

    pub fn read_any(disk: &SimDisk, path: &Path, rng: &mut Rng) -> Option<FilePage> {
        let size = disk.open(path, Access::Read).ok()?.size().ok()?;
        let number = rng.choice(0..size.div_ceil(PAGE_BYTES) as usize)?;
        FilePage::read(disk, path, number as u64)
    }

    /// The same page of whichever file has the name now.
    pub fn read_again(&self, disk: &SimDisk) -> Option<FilePage> {
        FilePage::read(disk, &self.path, self.number)
    }

    /// The page with one byte, one sector or all of it flipped, zeroed, or taken from elsewhere in its file.
    pub fn spoiled(&self, disk: &SimDisk, rng: &mut Rng) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        let len = bytes.len();
        let unit = [1, SECTOR_BYTES, len][rng.usize(..3)];
        let offset = if rng.bool() { rng.usize(..len.min(HEAD_BYTES)) } else { rng.usize(..len) };
        let start = offset - offset % unit;
        let part = &mut bytes[start..len.min(start + unit)];
        match rng.u8(..3) {
            0 => {
                let bits = rng.u8(1..);
                for byte in part {
                    *byte ^= bits;
                }
            }
            1 => part.fill(0),
            _ => {
                let mut other =
                    FilePage::read_any(disk, &self.path, rng).map(|page| page.bytes).unwrap_or_default();
                other.resize(len, 0);
                let end = start + part.len();
                part.copy_from_slice(&other[start..end]);
            }
        }
        bytes
    }

    fn put_on(&self, disk: &SimDisk) {
        disk.rot(&self.path, self.number * PAGE_BYTES, &self.bytes);
    }
}

impl Rot {
    /// Puts `bytes` in the place of a page that has just been read. Returns `None` if that would change
    /// nothing.
    pub fn strike(disk: &SimDisk, sound: FilePage, bytes: Vec<u8>) -> Option<Rot> {
        if bytes == sound.bytes {
            return None;
        }
        let rotten = FilePage { bytes, ..sound.clone() };
        rotten.put_on(disk);
        Some(Rot { sound, rotten })
    }

    pub fn path(&self) -> &Path {
        &self.sound.path
    }

    pub fn page_number(&self) -> u64 {
        self.sound.number
    }

    /// This has a meaning only for a db.
    pub fn is_in_meta(&self) -> bool {
        self.page_number() < META_PAGES
    }

    /// Whether the page has not been written since, and its file has been neither removed nor replaced.
    pub fn is_in_place(&self, disk: &SimDisk) -> bool {
        self.rotten.read_again(disk).is_some_and(|page| page == self.rotten)
    }

    pub fn undo(&self, disk: &SimDisk) {
        if self.is_in_place(disk) {
            self.sound.put_on(disk);
        }
    }
}
