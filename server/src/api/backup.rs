//! Streams a backup for the Snapshot call: the db as of one commit, followed by its SHA-256.

use std::time::Instant;

use retcd_formats::{Version, schema, wire};
use retcd_mvcc::DbReader;
use retcd_snap::Backup;

use crate::grpc::{BodyPiece, CallError, GrpcReply, ReplySource, Result};

/// The size of each message's data. It is the same as in etcd, so that a message fits every client's limit.
const CHUNK_BYTES: usize = 32 << 10;
const CHUNKS_AT_ONCE: usize = 32;

struct BackupSender {
    /// `None` while a blocking thread reads from it, and after the last chunk.
    backup: Option<Backup>,
    bytes_left: u64,
    storage_version: String,
    start: Instant,
}

pub fn send(db: DbReader) -> Result<GrpcReply> {
    let storage_version = db.get(schema::STORAGE_VERSION, schema::parse_text::<Version>)?;
    let storage_version = storage_version.map(|version| version.to_string()).unwrap_or_default();
    let backup = Backup::new(db.into_tx());
    let bytes_left = backup.total_bytes();
    tracing::info!(
        "total-bytes" = bytes_left,
        "storage-version" = storage_version,
        "sending database snapshot to client"
    );
    Ok(BackupSender { backup: Some(backup), bytes_left, storage_version, start: Instant::now() }
        .into_bulk_reply())
}

impl ReplySource for BackupSender {
    async fn next(&mut self) -> Result<Option<BodyPiece>> {
        let Some(mut backup) = self.backup.take() else {
            retcd_telemetry::metrics::events::BACKUP_SECONDS.observe(self.start.elapsed().as_secs_f64());
            tracing::info!(took = ?self.start.elapsed(), "successfully sent database snapshot to client");
            return Ok(None);
        };
        let read = tokio::task::spawn_blocking(move || {
            let chunks = std::iter::from_fn(|| backup.next_chunk(CHUNK_BYTES).transpose());
            let chunks = chunks.take(CHUNKS_AT_ONCE).collect::<Result<Vec<_>, _>>();
            (chunks, backup)
        });
        let (chunks, backup) = read.await?;
        let chunks = chunks.map_err(CallError::damage)?;
        if chunks.len() < CHUNKS_AT_ONCE {
            tracing::info!("sending database sha256 checksum to client");
            // The db's pages need not stay pinned while the last chunks are sent.
            drop(backup);
        } else {
            self.backup = Some(backup);
        }
        let mut piece = BodyPiece::with_capacity(chunks.len() * (CHUNK_BYTES + 64));
        for chunk in chunks {
            self.bytes_left = self.bytes_left.saturating_sub(chunk.len() as u64);
            piece.push(|out| {
                // These are the fields `remaining_bytes`, `blob` and `version` of a `SnapshotResponse`.
                wire::put_int(out, 2, self.bytes_left as i64);
                wire::put_bytes(out, 3, &chunk);
                wire::put_bytes(out, 4, self.storage_version.as_bytes());
            });
        }
        Ok(Some(piece))
    }
}
