//! Compares this member's data with that of its peers whenever a difference cannot be ruled out.
//!
//! That is after a contested entry (one that releases of etcd apply differently, so that its outcome was only
//! inferred from the peers' versions), and for as long as a peer runs a release that retcd has not been
//! tested with. A difference is reported, and nothing else is done about it.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use retcd_core::Contested;
use retcd_formats::{Member, MemberId, Refusal, Revision};
use retcd_peer::{PeerClient, QueryError};
use retcd_telemetry::metrics::events as metrics;
use tokio::time::{sleep, timeout};

use crate::api::hash_kv;
use crate::runtime::MemberHandle;

/// The least time between two comparisons. Any client of an etcd member can cause contested entries.
const PAUSE_MIN: Duration = Duration::from_secs(5);
/// A comparison reads the whole history on every member, so the pause after it is this many times as long.
const PAUSE_PER_WORK: u32 = 20;
/// How often to compare while there is a doubt that no single comparison settles.
const DOUBT_INTERVAL: Duration = Duration::from_secs(300);

pub struct DivergenceMonitor {
    pub handle: MemberHandle,
    pub queries: PeerClient,
}

/// The results of the comparisons so far.
#[derive(Default)]
struct PeerComparisons {
    /// The peers that have not been compared since there was reason to.
    pending: BTreeSet<MemberId>,
    /// The peers that differed when they were last compared.
    differing: BTreeSet<MemberId>,
}

enum PeerVerdict {
    Same,
    Differs(String),
    /// The peer did not answer, or a compaction or a write made the hashes incomparable.
    Unknown(String),
}

impl DivergenceMonitor {
    /// Runs until the member stops. Contested entries are counted and logged even if `compares` is off.
    pub async fn watch(self, compares: bool) {
        let mut seen = Contested::default();
        let mut comparisons = PeerComparisons::default();
        let mut last_reason = Instant::now();
        loop {
            let new_entries = self.handle.wait_for_contested(seen);
            if let Ok(Err(_stopped)) = timeout(PAUSE_MIN, new_entries).await {
                return;
            }
            let contested = self.handle.state().contested;
            let has_new_entries = contested != seen;
            if has_new_entries {
                report_contested(contested, seen);
                seen = contested;
            }
            let peers = self.handle.peers();
            let is_doubt_due = last_reason.elapsed() >= DOUBT_INTERVAL && self.has_lasting_doubt(seen);
            if compares && (has_new_entries || is_doubt_due) {
                last_reason = Instant::now();
                comparisons.pending.extend(peers.iter().map(|peer| peer.id));
            }

            let start = Instant::now();
            let is_due = |peer: &&Member| {
                comparisons.pending.contains(&peer.id)
                    && self.handle.transport.active_since(peer.id).is_some()
            };
            let due = Vec::from_iter(peers.iter().filter(is_due));
            if !due.is_empty() {
                self.compare(&due, &mut comparisons).await;
            }
            comparisons.differing.retain(|id| peers.iter().any(|peer| peer.id == *id));
            metrics::DIVERGED_PEERS.set(comparisons.differing.len() as i64);
            if has_new_entries || !due.is_empty() {
                sleep(PAUSE_MIN.max(start.elapsed() * PAUSE_PER_WORK)).await;
            }
        }
    }

    /// Whether a difference could still appear later: a contested entry has touched accounts or leases, which
    /// no hash covers, or a peer runs an untested release.
    fn has_lasting_doubt(&self, contested: Contested) -> bool {
        let programs = self.handle.shared.peer_programs();
        let state = self.handle.state();
        let mut releases = programs.etcd_members(&state.cluster.membership).map(|(_, release)| release);
        contested.reached_beyond_keys || releases.any(|release| !release.is_tested())
    }

    async fn compare(&self, peers: &[&Member], comparisons: &mut PeerComparisons) {
        if self.handle.linearize().await.is_err() {
            return;
        }
        let Ok((own, revision)) = hash_kv(&self.handle, Revision::CURRENT).await else { return };
        let verdicts = join_all(peers.iter().map(|peer| self.compare_with(peer, own, revision))).await;
        for (peer, verdict) in peers.iter().zip(verdicts) {
            match verdict.unwrap_or_else(|error| PeerVerdict::Unknown(error.to_string())) {
                PeerVerdict::Same => {
                    comparisons.pending.remove(&peer.id);
                    comparisons.differing.remove(&peer.id);
                    tracing::info!("remote-peer-id" = %peer.id, revision = revision.0, "this member agrees with a peer");
                }
                PeerVerdict::Differs(difference) => {
                    comparisons.pending.remove(&peer.id);
                    comparisons.differing.insert(peer.id);
                    tracing::error!(
                        "remote-peer-id" = %peer.id,
                        difference,
                        "this member has diverged from a peer; run `retcdctl doctor`, and replace the member that differs"
                    );
                }
                PeerVerdict::Unknown(reason) => {
                    tracing::warn!("remote-peer-id" = %peer.id, reason, "cannot compare hashes with a peer");
                }
            }
        }
    }

    /// Compares this member with one peer. `own` is this member's hash at `revision`, which was its newest.
    async fn compare_with(
        &self,
        peer: &Member,
        own: retcd_mvcc::KvHash,
        revision: Revision,
    ) -> Result<PeerVerdict, QueryError> {
        // The answer is not needed, but a peer gives it only after a linearizable read. From then on the peer
        // has applied at least as much as this member had, so a lower revision is a difference and not a
        // delay.
        self.queries.is_downgrading(&peer.peer_urls).await?;
        // Asked for the revision of a compaction, a peer gives the hash that it made before that compaction.
        // So in that case it is asked for its newest revision instead.
        let asked = if revision == own.compact_revision { Revision::CURRENT } else { revision };
        let theirs =
            match self.queries.hash_kv(&peer.peer_urls, self.handle.shared.identity.cluster, asked).await {
                Err(QueryError::Refused(Refusal::FutureRevision)) => {
                    return Ok(PeerVerdict::Differs(format!("it has not reached revision {revision}")));
                }
                answer => answer?,
            };
        // Likewise, after this read this member has applied at least as much as the peer had.
        self.handle.linearize().await?;
        let their_revision = theirs.header.revision;
        if their_revision < revision || their_revision > self.handle.state().view.revision() {
            return Ok(PeerVerdict::Differs(format!(
                "it is at revision {their_revision}, and this member is not"
            )));
        }
        let has_compacted_since = self.handle.state().view.compacted() != own.compact_revision;
        if theirs.compact_revision != own.compact_revision && !has_compacted_since {
            let compacted = theirs.compact_revision;
            return Ok(PeerVerdict::Differs(format!(
                "it is compacted at {compacted}, and this member is not"
            )));
        }
        if theirs.compact_revision != own.compact_revision
            || asked == Revision::CURRENT && their_revision != revision
        {
            return Ok(PeerVerdict::Unknown("a compaction or a write came between the hashes".to_owned()));
        }
        if theirs.hash != own.hash {
            return Ok(PeerVerdict::Differs(format!(
                "its hash at revision {revision} is {}, not {}",
                theirs.hash, own.hash
            )));
        }
        Ok(PeerVerdict::Same)
    }
}

fn report_contested(contested: Contested, before: Contested) {
    let count = contested.count - before.count;
    metrics::CONTESTED_ENTRIES.inc_by(count);
    tracing::warn!(
        count,
        "last-index" = contested.last_index.0,
        "applied entries that releases of etcd do not all apply alike, as this cluster's etcd members would"
    );
}
