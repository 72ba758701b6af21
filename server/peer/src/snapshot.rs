//! A snapshot on the wire: one framed message, then the whole db, in one POST. Neither end holds more
//! than a piece of the db in memory, or touches it on the thread that runs Raft.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method};
use retcd_bolt::ReadTx;
use retcd_formats::raftpb::{Message, MessageType};
use retcd_formats::{LogIndex, MemberId};
use retcd_net::Body;
use retcd_telemetry::metrics::{InFlight, peers as metrics};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::codec::decode_message;
use crate::link::PeerLink;
use crate::{LocalPeer, StreamKind};

pub(crate) const PATH: &str = "/raft/snapshot";
const PIECE_BYTES: usize = 1 << 20;
const MESSAGE_BYTES_MAX: u64 = 64 << 20;
/// How long the sender waits after the last byte. The receiver then still has to sync and check the db.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(120);
const SLOW_SEND: Duration = Duration::from_secs(30);

/// Sends a snapshot with its db, and reports the outcome to the host.
pub(crate) async fn send(link: Arc<PeerLink>, message: Message, db: ReadTx) {
    let to = [link.id.to_string()];
    let bytes = db.size_bytes();
    let start = Instant::now();
    let index = index_of(&message);
    tracing::info!("snapshot-index" = index.0, "remote-peer-id" = %link.id, bytes, "sending database snapshot");
    let sending = InFlight::new(metrics::SNAPSHOTS_SENDING.with_label_values(&to));
    let outcome = post(&link, &message, db).await;
    drop(sending);
    link.local.host.report_snapshot(link.id, outcome.is_ok());
    match outcome {
        Ok(()) => {
            link.bytes_sent.inc_by(bytes);
            metrics::SNAPSHOTS_SENT.with_label_values(&to).inc();
            metrics::SNAPSHOT_SEND_SECONDS.with_label_values(&to).observe(start.elapsed().as_secs_f64());
            tracing::info!("snapshot-index" = index.0, "remote-peer-id" = %link.id, bytes, took = ?start.elapsed(), "sent database snapshot");
            if start.elapsed() > SLOW_SEND {
                tracing::warn!(
                    "remote-peer-id" = %link.id,
                    "the snapshot took over {SLOW_SEND:?} to send; check the link and that member's disk"
                );
            }
        }
        Err(error) => {
            link.report_dropped();
            metrics::SNAPSHOT_SEND_FAILURES.with_label_values(&to).inc();
            tracing::warn!("remote-peer-id" = %link.id, %error, "failed to send database snapshot");
        }
    }
}

pub(crate) fn index_of(message: &Message) -> LogIndex {
    let metadata = message.snapshot.as_ref().and_then(|snapshot| snapshot.metadata.as_ref());
    metadata.map_or(LogIndex::ZERO, |metadata| metadata.log_index())
}

async fn post(link: &PeerLink, message: &Message, db: ReadTx) -> io::Result<()> {
    let mut head = Vec::new();
    StreamKind::General.encode(message, &mut head);
    // The stream of pieces holds the token's guard, and so cancels it when it ends.
    let all_sent = CancellationToken::new();
    let pieces =
        stream::try_unfold((db, 0, all_sent.clone().drop_guard()), |(db, offset, guard)| async move {
            let read = spawn_blocking(move || {
                let mut piece = vec![0; PIECE_BYTES];
                let len = db.read_copy_at(&mut piece, offset).map_err(io::Error::other)?;
                piece.truncate(len);
                Ok((len > 0).then(|| (Bytes::from(piece), (db, offset + len as u64, guard))))
            });
            read.await?
        });
    let body = Body::from_chunks(stream::iter([Ok(head.into())]).chain(pieces));
    let mut request = link.local.request(Method::POST, PATH, body);
    request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
    // This timeout starts after the last piece. Until then, the socket's own write timeout notices a peer
    // that has stopped reading.
    let overdue = async {
        all_sent.cancelled().await;
        tokio::time::sleep(ANSWER_TIMEOUT).await;
    };
    tokio::select! {
        response = link.exchange(request) => response.map(drop),
        () = overdue => Err(io::Error::other("the peer took the db and never answered")),
    }
}

/// Receives a snapshot. Returns its message once the db is durable under the name that an install looks for.
pub(crate) async fn receive(local: &Arc<LocalPeer>, mut body: Body) -> io::Result<Message> {
    let mut buffer = BytesMut::new();
    // Reads until the buffer holds `len` bytes. Returns false if the body ends first.
    let mut fill = async |buffer: &mut BytesMut, len: usize| {
        while buffer.len() < len {
            let Some(chunk) = timeout(local.read_timeout, body.chunk()).await?? else { return Ok(false) };
            buffer.extend_from_slice(&chunk);
        }
        io::Result::Ok(true)
    };
    let len = if fill(&mut buffer, 8).await? { buffer.get_u64() } else { u64::MAX };
    if len > MESSAGE_BYTES_MAX || !fill(&mut buffer, len as usize).await? {
        return Err(io::Error::other("it does not begin with a whole message of at most 64 MiB"));
    }
    let message =
        decode_message("its message", buffer.split_to(len as usize).freeze()).map_err(io::Error::other)?;
    let is_for_us = message.r#type() == MessageType::MsgSnap && message.to() == local.member.0;
    let snapshot = match &message.snapshot {
        Some(snapshot) if is_for_us => snapshot.clone(),
        _ => return Err(io::Error::other("its message is no snapshot for this member")),
    };

    let index = index_of(&message);
    let opener = Arc::clone(local);
    tracing::info!("remote-snapshot-sender-id" = %MemberId(message.from()), "incoming-snapshot-index" = index.0, "receiving database snapshot");
    let start = Instant::now();
    let mut bytes = 0;
    let mut db = spawn_blocking(move || opener.snaps.receive_db(index)).await?.map_err(io::Error::other)?;
    loop {
        let has_more = fill(&mut buffer, PIECE_BYTES).await?;
        let piece = buffer.split();
        bytes += piece.len();
        db = spawn_blocking(move || db.write(&piece).map(|()| db)).await?.map_err(io::Error::other)?;
        if !has_more {
            break;
        }
    }
    let local = Arc::clone(local);
    let finish = spawn_blocking(move || {
        local.host.check_snapshot(&snapshot, db.path()).map_err(io::Error::other)?;
        let _timer = metrics::DB_SYNC_SECONDS.start_timer();
        db.finish().map_err(io::Error::other)
    });
    finish.await??;
    metrics::DB_SAVE_SECONDS.observe(start.elapsed().as_secs_f64());
    tracing::info!("incoming-snapshot-index" = index.0, bytes, "saved database snapshot to disk");
    Ok(message)
}
