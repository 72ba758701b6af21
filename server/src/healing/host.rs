//! The [`HealingHost`] of a server: tokio's clock and threads, and the peers' ports. Every question to a peer
//! has a time limit, and dropping its future ends it.

use std::time::Duration;

use retcd_core::{Digest, FetchedDb, HealingHost, PeerDigest, TableHashes};
use retcd_formats::{LogIndex, Member, MemberId, Program, Refusal, Revision};
use retcd_peer::{PeerClient, QueryError};
use retcd_snap::IncomingBackup;

use super::{DIGEST_TIMEOUT, DbRequestTokens, fetch};
use crate::cluster_client::ClusterClient;
use crate::runtime::MemberHandle;

/// How often a wait for a peer's hashes looks whether that peer is still connected.
const CONNECTION_CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct ServerHealingHost {
    pub handle: MemberHandle,
    pub queries: PeerClient,
    pub cluster_client: ClusterClient,
    pub tokens: DbRequestTokens,
}

impl HealingHost for ServerHealingHost {
    fn now(&self) -> Duration {
        self.handle.now()
    }

    async fn sleep(&self, time: Duration) {
        tokio::time::sleep(time).await;
    }

    async fn run_blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        match tokio::task::spawn_blocking(work).await {
            Ok(outcome) => outcome,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop the caller too.
            Err(_cancelled) => std::future::pending().await,
        }
    }

    fn is_connected(&self, peer: MemberId) -> bool {
        self.handle.transport.active_since(peer).is_some()
    }

    async fn digest_of(&self, peer: &Member, revision: Revision) -> Result<PeerDigest, String> {
        // Hashing may take minutes, and a peer that hangs must not be waited for as long.
        let answer = tokio::select! {
            answer = self.ask_for_digest(peer, revision) => answer,
            () = self.wait_for_disconnection(peer.id) => return Err("it is no longer connected".to_owned()),
        };
        match answer {
            Ok(digest) => Ok(PeerDigest::Reached(digest)),
            Err(QueryError::Refused(Refusal::FutureRevision)) => Ok(PeerDigest::NotReached),
            Err(error) => Err(error.to_string()),
        }
    }

    async fn fetch_db(
        &self,
        peer: &Member,
        index_min: LogIndex,
        incoming: IncomingBackup,
    ) -> Result<FetchedDb, String> {
        tracing::info!("remote-peer-id" = %peer.id, "fetching a peer's db to heal this member");
        let identity = self.handle.shared.identity;
        if !self.runs_etcd(peer.id) {
            let offered =
                fetch::ask_at_peer_port(&self.queries, &self.tokens, identity, peer, index_min).await?;
            if let Some(db) = offered {
                let path = fetch::save_body(db.backup, incoming).await?;
                return Ok(FetchedDb { path, is_vouched_for: db.is_vouched_for });
            }
        }
        // All that this member has applied is committed, so a peer that has caught up is past `index_min`.
        self.make_catch_up(peer).await.map_err(|error| format!("it cannot catch up: {error}"))?;
        let call = fetch::ask_at_client_port(&self.cluster_client, identity.cluster, peer).await?;
        let path = fetch::save_snapshot(call, incoming).await?;
        Ok(FetchedDb { path, is_vouched_for: false })
    }
}

impl ServerHealingHost {
    fn runs_etcd(&self, peer: MemberId) -> bool {
        matches!(self.handle.shared.peer_programs().get(peer), Some(Program::Etcd(_)))
    }

    async fn ask_for_digest(&self, peer: &Member, revision: Revision) -> Result<Digest, QueryError> {
        let cluster = self.handle.shared.identity.cluster;
        let patient = self.queries.with_timeout(DIGEST_TIMEOUT);
        if !self.runs_etcd(peer.id)
            && let Some(answer) = patient.digest(&peer.peer_urls, cluster, revision).await?
        {
            return Ok(Digest {
                revision: answer.revision,
                keys_hash: answer.keys_hash,
                compact_revision: answer.compact_revision,
                tables: Some(TableHashes { accounts: answer.accounts_hash, leases: answer.leases_hash }),
            });
        }
        self.make_catch_up(peer).await?;
        let answer = patient.hash_kv(&peer.peer_urls, cluster, revision).await?;
        Ok(Digest {
            revision: answer.header.revision,
            keys_hash: answer.hash,
            compact_revision: answer.compact_revision,
            tables: None,
        })
    }

    /// Has a peer that speaks only etcd's protocol apply all that is committed. The answer to this question
    /// is not needed, but a peer gives it only after a linearizable read.
    async fn make_catch_up(&self, peer: &Member) -> Result<(), QueryError> {
        self.queries.is_downgrading(&peer.peer_urls).await?;
        Ok(())
    }

    async fn wait_for_disconnection(&self, peer: MemberId) {
        while self.is_connected(peer) {
            tokio::time::sleep(CONNECTION_CHECK_INTERVAL).await;
        }
    }
}
