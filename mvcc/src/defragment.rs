//! Defragmentation builds a packed copy of the db, a piece at a time between commits.
//!
//! Each piece is read from the newest commit, so no page is pinned meanwhile. That works because the
//! `key` bucket only grows at its end, and loses rows only to compaction, which tells the copy of
//! them. The other buckets are small, and go with the last piece.
//!
//! Each page of the original is verified as it is read, so damage never gets a fresh checksum in the copy.

use retcd_bolt::{Db, Error};
use retcd_formats::RowKey;
use retcd_formats::schema::EtcdBucket;

use crate::db_reader::{FILL_PERCENT, bucket};
use crate::{DbReader, Result, StoreFault};

/// How much to copy in one step, and whether to sync it.
#[derive(Clone, Copy)]
pub(crate) enum CopyPiece {
    /// For a running member. Each piece is synced, so that unwritten data never piles up and delays the WAL's
    /// syncs.
    Live { bytes: usize },
    /// For a db that is not being served. Only the finished copy is synced, so the disk writes one piece
    /// while the next is being built.
    Offline,
}

const OFFLINE_PIECE_BYTES: usize = 4 << 20;

pub(crate) struct PackedCopy {
    pub db: Db,
    /// Every row below this has been copied.
    next_key: Vec<u8>,
    /// The rows that a compaction has deleted from the original since the last piece.
    pub compacted_rows: Vec<RowKey>,
}

impl PackedCopy {
    pub fn new(db: Db) -> PackedCopy {
        PackedCopy { db, next_key: Vec::new(), compacted_rows: Vec::new() }
    }

    /// Copies one more piece. Returns true once the copy equals `original` and is durable.
    pub fn extend(&mut self, original: &DbReader, piece: CopyPiece) -> Result<bool, StoreFault> {
        if let Some(rows) = original.keys() {
            let has_all_rows = self.extend_rows(&rows, piece)?;
            // The next piece may be read through another map, which would not know of an error in this one.
            original.tx().require_no_read_error()?;
            if !has_all_rows {
                return Ok(false);
            }
        }
        let is_small = |name: &[u8]| name != EtcdBucket::Key.name().as_bytes();
        original.tx().compact_some_into(&self.db, FILL_PERCENT, is_small)?;
        Ok(true)
    }

    /// Copies one more piece of the `key` bucket. Returns true if it has reached the bucket's end.
    fn extend_rows(&mut self, rows: &retcd_bolt::Bucket<'_>, piece: CopyPiece) -> Result<bool, StoreFault> {
        let bytes_max = match piece {
            CopyPiece::Live { bytes } => bytes,
            CopyPiece::Offline => OFFLINE_PIECE_BYTES,
        };
        let mut tx = self.db.write()?;
        let mut copied = bucket(&mut tx, EtcdBucket::Key)?;
        copied.set_fill_percent(FILL_PERCENT);
        for key in self.compacted_rows.drain(..) {
            copied.delete(&key.encode())?;
        }
        let mut bytes = 0;
        let mut stopped_at = None;
        for entry in rows.iter_from(&self.next_key) {
            let entry = entry?;
            if entry.is_bucket {
                return Err(Error::IsBucket.into());
            }
            if bytes >= bytes_max {
                stopped_at = Some(entry.key.to_vec());
                break;
            }
            copied.put(entry.key, entry.value)?;
            bytes += entry.key.len() + entry.value.len();
        }
        match piece {
            CopyPiece::Live { .. } => tx.commit()?,
            CopyPiece::Offline => tx.commit_unsynced()?,
        }
        let Some(next_key) = stopped_at else { return Ok(true) };
        self.next_key = next_key;
        Ok(false)
    }
}
