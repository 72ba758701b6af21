//! Receives a peer's backup, whose database is to replace this member's. The bytes are hashed as they arrive,
//! and the trailer never reaches the file. So the file gets its name only as a plain database that has
//! matched its SHA-256.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sha2::{Digest, Sha256};

use crate::backup::{SECTOR_BYTES, TRAILER_BYTES};
use crate::incoming::NewFile;
use crate::{Error, Result};

/// A backup arriving from a peer. Dropping it unfinished removes what has arrived.
#[derive(Debug)]
pub struct IncomingBackup {
    file: NewFile,
    /// The hash of what is in `file`.
    hash: Sha256,
    /// The last bytes to have arrived, up to the length of a trailer. If no more follow, they are the
    /// trailer.
    held_back: Vec<u8>,
    reserve_bytes: Option<u64>,
    arrived_bytes: Arc<AtomicU64>,
}

impl IncomingBackup {
    pub(crate) fn new(file: NewFile) -> IncomingBackup {
        IncomingBackup {
            file,
            hash: Sha256::new(),
            held_back: Vec::new(),
            reserve_bytes: None,
            arrived_bytes: Arc::default(),
        }
    }

    /// From now on, refuses a write that would leave less than `reserve_bytes` free on the disk.
    pub fn keep_free(&mut self, reserve_bytes: u64) {
        self.reserve_bytes = Some(reserve_bytes);
    }

    /// A count of the bytes that have arrived, which outlasts the transfer however that ends.
    pub fn arrived_bytes(&self) -> Arc<AtomicU64> {
        Arc::clone(&self.arrived_bytes)
    }

    /// Appends bytes, which may be cut anywhere. After a failure the transfer can only be dropped.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.arrived_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        if let Some(reserve_bytes) = self.reserve_bytes
            && self.file.free_bytes()? < reserve_bytes.saturating_add(bytes.len() as u64)
        {
            return Err(Error::NoRoom { path: self.file.path().to_owned(), reserve_bytes });
        }
        let surplus = (self.held_back.len() + bytes.len()).saturating_sub(TRAILER_BYTES as usize);
        let released_len = surplus.min(self.held_back.len());
        let (body, tail) = bytes.split_at(surplus - released_len);
        for part in [&self.held_back[..released_len], body] {
            if !part.is_empty() {
                self.hash.update(part);
                self.file.write(part)?;
            }
        }
        self.held_back.drain(..released_len);
        self.held_back.extend_from_slice(tail);
        Ok(())
    }

    /// Checks the SHA-256, makes the database durable without it, and returns its path. The file is no longer
    /// locked then. If the hash is missing or wrong, the file is removed.
    pub fn finish(self) -> Result<PathBuf> {
        let IncomingBackup { file, hash, held_back, .. } = self;
        let db_bytes = file.size_bytes();
        if db_bytes == 0 || !db_bytes.is_multiple_of(SECTOR_BYTES) {
            let size = db_bytes + held_back.len() as u64;
            return Err(Error::MissingHash { path: file.path().to_owned(), size });
        }
        if hash.finalize()[..] != held_back[..] {
            return Err(Error::WrongHash { path: file.path().to_owned(), offset: db_bytes });
        }
        file.finish()
    }
}
