//! Makes and verifies backups, in the form that `etcdctl snapshot save` writes: a copy of the database,
//! followed by the copy's SHA-256 as a trailer.

use std::path::Path;

use retcd_bolt::{Db, Options, ReadTx};
use retcd_disk::{Access, Disk, File};
use sha2::{Digest, Sha256};

use crate::{Error, Result};

pub(crate) const TRAILER_BYTES: u64 = 32;
/// A database's size is a multiple of this, which is how etcd sees whether a trailer follows it.
pub(crate) const SECTOR_BYTES: u64 = 512;
const HASHED_CHUNK_BYTES: u64 = 1 << 18;

/// The archive formats that backups are often wrapped in, each with its first bytes. A database begins with
/// zeros, so it matches none of them.
const ARCHIVES: [(&str, &[u8]); 5] = [
    ("zip", b"PK\x03\x04"),
    ("gzip", b"\x1f\x8b"),
    ("zstd", b"\x28\xb5\x2f\xfd"),
    ("xz", b"\xfd7zXZ\0"),
    ("bzip2", b"BZh"),
];

/// A backup of one commit, produced chunk by chunk while the database goes on being written.
#[derive(Debug)]
pub struct Backup {
    tx: ReadTx,
    offset: u64,
    /// The hash of the chunks so far. It is `None` once the trailer has been returned.
    hash: Option<Sha256>,
}

/// What [`verify_backup`] has found at the end of a sound file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trailer {
    Verified,
    /// A whole database without a hash, such as one copied out of a data dir.
    Absent,
}

impl Backup {
    pub fn new(tx: ReadTx) -> Backup {
        Backup { tx, offset: 0, hash: Some(Sha256::new()) }
    }

    /// The size of the copy, without the trailer.
    pub fn total_bytes(&self) -> u64 {
        self.tx.size_bytes()
    }

    /// Returns the next chunk of the copy, of up to `bytes_max` bytes. After the last chunk it returns the
    /// whole trailer, and after that `None`.
    pub fn next_chunk(&mut self, bytes_max: usize) -> Result<Option<Vec<u8>>> {
        let left = self.total_bytes() - self.offset;
        if left == 0 {
            let Some(hash) = self.hash.take() else { return Ok(None) };
            return Ok(Some(hash.finalize().to_vec()));
        }
        let Some(hash) = &mut self.hash else { return Ok(None) };
        let mut chunk = vec![0; left.min(bytes_max.max(1) as u64) as usize];
        self.offset += self.tx.read_copy_at(&mut chunk, self.offset)? as u64;
        hash.update(&chunk);
        Ok(Some(chunk))
    }
}

/// Checks that a file is a whole backup or database, and that it matches its hash if it has one.
/// It takes no lock, and does not look at the trees.
pub fn verify_backup(disk: &dyn Disk, path: &Path) -> Result<Trailer> {
    let file = disk.open(path, Access::Read)?;
    refuse_archive(&*file)?;
    let size = file.size()?;
    let cut = |expected| Err(Error::Cut { path: path.to_owned(), size, expected });
    let db = Db::open_on(disk, path, Options::default().read_only(true).lock(false));
    let db_bytes = db.map(|db| db.read().size_bytes());
    if let Ok(expected) = db_bytes
        && size < expected
    {
        return cut(expected);
    }
    let stray = size % SECTOR_BYTES;
    if stray == TRAILER_BYTES {
        // This comes before the error from opening: even a file whose metas are unreadable is best described
        // by its hash, if it has one.
        verify_hash(&*file, size - TRAILER_BYTES)?;
    }
    db_bytes?;
    match stray {
        0 => Ok(Trailer::Absent),
        TRAILER_BYTES => Ok(Trailer::Verified),
        _ if stray < TRAILER_BYTES => cut(size - stray + TRAILER_BYTES),
        _ => {
            let what = format!("{stray} bytes follow the last page, and a hash would take {TRAILER_BYTES}");
            Err(Error::Corrupt { path: path.to_owned(), offset: size - stray, what })
        }
    }
}

fn refuse_archive(file: &dyn File) -> Result<()> {
    let mut start = [0; 8];
    file.read_at(&mut start, 0)?;
    match ARCHIVES.iter().find(|(_, magic)| start.starts_with(magic)) {
        Some((format, _)) => Err(Error::Archive { path: file.path().to_owned(), format }),
        None => Ok(()),
    }
}

fn verify_hash(file: &dyn File, trailer_offset: u64) -> Result<()> {
    let mut hash = Sha256::new();
    let mut buffer = vec![0; HASHED_CHUNK_BYTES as usize];
    for offset in (0..trailer_offset).step_by(buffer.len()) {
        let chunk = &mut buffer[..HASHED_CHUNK_BYTES.min(trailer_offset - offset) as usize];
        file.read_exact_at(chunk, offset)?;
        hash.update(chunk);
    }
    let mut stored = [0; TRAILER_BYTES as usize];
    file.read_exact_at(&mut stored, trailer_offset)?;
    if hash.finalize()[..] != stored {
        return Err(Error::WrongHash { path: file.path().to_owned(), offset: trailer_offset });
    }
    Ok(())
}
