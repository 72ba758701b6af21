//! A packed copy of the db, made a piece at a time between commits.
//!
//! Each piece is read from the newest commit, so no page is pinned meanwhile. That works because the
//! `key` bucket only grows at its end, and loses rows only to compaction, which tells the copy of
//! them. The other buckets are small, and go with the last piece.

use retcd_bolt::{Db, Error, WriteTx};
use retcd_formats::RowKey;
use retcd_formats::schema::Bucket;

use crate::committer::{FILL_PERCENT, bucket};
use crate::{Fault, Result, Tables};

/// How much to copy in one go.
#[derive(Clone, Copy)]
pub(crate) enum Piece {
    /// It is synced, so that unwritten data never piles up in the way of the log's syncs.
    Live { bytes: usize },
    /// The disk works while the next is made. Only the end of the copy is synced.
    Offline,
}

const OFFLINE_PIECE_BYTES: usize = 4 << 20;

pub(crate) struct PackedCopy {
    pub db: Db,
    /// Every row below this has been copied.
    next_key: Vec<u8>,
    /// Rows that have left the original since the last piece.
    pub swept: Vec<RowKey>,
}

impl PackedCopy {
    pub fn new(db: Db) -> PackedCopy {
        PackedCopy { db, next_key: Vec::new(), swept: Vec::new() }
    }

    /// Copies a piece more, and says whether the copy now equals `original`, and is durable.
    pub fn extend(&mut self, original: &Tables, piece: Piece) -> Result<bool, Fault> {
        if let Some(rows) = original.keys()
            && !self.extend_rows(&rows, piece)?
        {
            return Ok(false);
        }
        let is_small = |name: &[u8]| name != Bucket::Key.name().as_bytes();
        original.tx().compact_some_into(&self.db, FILL_PERCENT, is_small)?;
        Ok(true)
    }

    fn extend_rows(&mut self, rows: &retcd_bolt::Bucket<'_>, piece: Piece) -> Result<bool, Fault> {
        let (bytes_max, commit): (_, fn(WriteTx) -> _) = match piece {
            Piece::Live { bytes } => (bytes, WriteTx::commit),
            Piece::Offline => (OFFLINE_PIECE_BYTES, WriteTx::commit_unsynced),
        };
        let mut tx = self.db.write()?;
        let mut copied = bucket(&mut tx, Bucket::Key)?;
        copied.set_fill_percent(FILL_PERCENT);
        self.swept.drain(..).try_for_each(|key| copied.delete(&key.encode()).map(drop))?;
        let (mut bytes, mut stopped_at) = (0, None);
        for entry in rows.iter_from(&self.next_key) {
            let entry =
                entry.and_then(|entry| if entry.is_bucket { Err(Error::IsBucket) } else { Ok(entry) })?;
            if bytes >= bytes_max {
                stopped_at = Some(entry.key.to_vec());
                break;
            }
            copied.put(entry.key, entry.value)?;
            bytes += entry.key.len() + entry.value.len();
        }
        commit(tx)?;
        Ok(stopped_at.map(|key| self.next_key = key).is_none())
    }
}
