//! Gives a peer this member's hashes, or its db to heal from.
//!
//! A db goes only to a member that has confirmed the request at its registered peer URLs, and each member has
//! one transfer at a time. All reading and hashing is done on blocking threads.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use futures_util::stream;
use parking_lot::Mutex;
use retcd_core::PeerDigest;
use retcd_formats::{LogIndex, MemberId, Revision};
use retcd_net::Body;
use retcd_peer::healing::{DbConfirmation, DbRequest, PeerDb};
use retcd_peer::{PeerClient, Throttle};
use retcd_snap::Backup;
use retcd_telemetry::metrics::events as metrics;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{PIECE_BYTES, TRANSFER_TIMEOUT};
use crate::runtime::MemberHandle;

/// Each digest reads the whole history, and anyone who reaches the peer port can ask for one.
const DIGESTS_AT_ONCE: usize = 2;
/// How many pieces of a db are read ahead of the connection.
const PIECES_AHEAD: usize = 2;

pub struct HealingSource {
    handle: MemberHandle,
    queries: PeerClient,
    digest_permits: Arc<Semaphore>,
    /// The task that reads the db for each requester's last transfer.
    transfers: Mutex<BTreeMap<MemberId, AbortOnDropHandle<()>>>,
}

/// Why a request for the db is refused.
pub enum DbRefusal {
    /// The member that it names has not confirmed it.
    Unconfirmed(String),
    /// This member has no db to give.
    NoDb(String),
}

impl HealingSource {
    pub fn new(handle: &MemberHandle, queries: &PeerClient) -> HealingSource {
        HealingSource {
            handle: handle.clone(),
            queries: queries.clone(),
            digest_permits: Arc::new(Semaphore::new(DIGESTS_AT_ONCE)),
            transfers: Mutex::default(),
        }
    }

    pub async fn digest(&self, revision: Revision) -> Result<PeerDigest, String> {
        // The permit comes before the state, so that a question which waits keeps no pages of the db in use.
        let permit = Arc::clone(&self.digest_permits).acquire_owned().await;
        let state = self.handle.requester.state_for_peer().await?;
        let hashing = spawn_blocking(move || {
            // The work goes on if the peer hangs up, and so it keeps the permit.
            let _permit = permit;
            let _timer = metrics::HASH_KV_SECONDS.start_timer();
            PeerDigest::of(&state, revision)
        });
        hashing.await.map_err(|error| error.to_string())?
    }

    /// Begins a transfer, which is read on the current runtime. It ends the requester's earlier one, which
    /// that member must have given up.
    pub async fn send_db(&self, request: DbRequest) -> Result<PeerDb, DbRefusal> {
        static REFUSALS: Throttle = Throttle::new();
        let DbRequest { requester, token, index_min } = request;
        if let Err(cause) = self.confirm(requester, token).await {
            if REFUSALS.try_acquire() {
                tracing::warn!("remote-peer-id" = %requester, cause, "refused a request for the db");
            }
            return Err(DbRefusal::Unconfirmed(cause));
        }
        let db = self.handle.requester.db_for_peer(LogIndex(index_min)).await.map_err(DbRefusal::NoDb)?;
        let (sender, mut pieces) = mpsc::channel(PIECES_AHEAD);
        let reading = tokio::spawn(send(Backup::new(db.reader.into_tx()), requester, sender));
        self.transfers.lock().insert(requester, AbortOnDropHandle::new(reading));
        let backup = Body::from_chunks(stream::poll_fn(move |context| pieces.poll_recv(context)));
        Ok(PeerDb { backup, is_vouched_for: db.is_vouched_for })
    }

    async fn confirm(&self, requester: MemberId, token: String) -> Result<(), String> {
        let Some(member) = self.handle.peers().into_iter().find(|peer| peer.id == requester) else {
            return Err(format!("{requester} is no peer of this member"));
        };
        let cluster = self.handle.shared.identity.cluster;
        let confirmation = DbConfirmation { source: self.handle.id(), token };
        match self.queries.confirm_db(&member.peer_urls, cluster, &confirmation).await {
            Ok(true) => Ok(()),
            Ok(false) => Err(format!("{requester} says that it has not asked for the db")),
            Err(error) => Err(format!("cannot call {requester} back at its peer URLs: {error}")),
        }
    }
}

/// A transfer that fails ends without the SHA-256, so the peer never takes it for a whole db.
async fn send(backup: Backup, requester: MemberId, pieces: mpsc::Sender<io::Result<Bytes>>) {
    let bytes = backup.total_bytes();
    let start = Instant::now();
    tracing::info!("remote-peer-id" = %requester, bytes, "sending the db to a peer that needs healing");
    match send_pieces(backup, &pieces).await {
        Ok(()) => {
            tracing::info!("remote-peer-id" = %requester, bytes, took = ?start.elapsed(), "sent the db to a peer")
        }
        Err(error) => {
            tracing::warn!("remote-peer-id" = %requester, %error, "failed to send the db to a peer");
            _ = timeout(TRANSFER_TIMEOUT, pieces.send(Err(error))).await;
        }
    }
}

async fn send_pieces(mut backup: Backup, pieces: &mpsc::Sender<io::Result<Bytes>>) -> io::Result<()> {
    loop {
        let (piece, rest) = spawn_blocking(move || (backup.next_chunk(PIECE_BYTES), backup)).await?;
        backup = rest;
        let Some(piece) = piece.map_err(io::Error::other)? else { return Ok(()) };
        match timeout(TRANSFER_TIMEOUT, pieces.send(Ok(piece.into()))).await {
            Ok(Ok(())) => {}
            Ok(Err(_closed)) => return Err(io::Error::other("it has closed the connection")),
            Err(_elapsed) => {
                return Err(io::Error::other(format!("it has read nothing for {TRANSFER_TIMEOUT:?}")));
            }
        }
    }
}
