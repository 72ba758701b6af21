//! etcd's corruption checks, which compare the members' histories by their hashes: at the start,
//! periodically, and after compactions. A CORRUPT alarm stops all writes in the cluster, so only hashes of
//! the same revision and compaction are compared. Any other peer counts as not checked.
//!
//! Any mismatch also has the core's comparer find out whether this member is the one that differs.

use std::collections::BTreeMap;
use std::time::Duration;
use std::{fmt, io};

use futures_util::future::join_all;
use retcd_core::LoggedChange;
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmRequest, AlarmType};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{Member, MemberId, Program, Refusal, Revision};
use retcd_mvcc::KvHash;
use retcd_peer::{PeerClient, QueryError};

use super::next_turn_as_leader;
use crate::api::hash_kv;
use crate::runtime::MemberHandle;

/// How long the peers get to finish a compaction that this member has finished, since each is asked only once.
const COMPACTION_GRACE: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct CorruptionChecker {
    pub handle: MemberHandle,
    pub queries: PeerClient,
}

/// What is done about a mismatch.
#[derive(Clone, Copy, PartialEq)]
pub enum MismatchAction {
    /// Report it in the log and in a metric.
    Report,
    /// Report it, and also raise the CORRUPT alarm if this member leads.
    Alarm,
}

/// The result of comparing one hash with the peers'.
struct HashComparison {
    /// The members that could be compared, this one included, grouped by their hash.
    by_hash: BTreeMap<u32, Vec<MemberId>>,
    /// The size of the cluster.
    members: usize,
    /// Whether enough members were compared for their agreement to be a verdict.
    is_complete: bool,
}

/// What came of asking one peer for its hash.
#[derive(Clone, Copy, PartialEq)]
enum PeerHashOutcome {
    Hash(u32),
    /// It has answered with nothing that can be compared, or has timed out.
    Incomparable,
    /// It was not reached or is behind, so the question has cost it nothing.
    NotYet,
}

impl CorruptionChecker {
    /// Checks a member that is about to serve clients. The error names the peers from which it differs.
    pub async fn check_at_start(&self) -> Result<(), String> {
        let (own, _) =
            hash_kv(&self.handle, Revision::CURRENT).await.map_err(|failure| failure.to_string())?;
        let mut comparison = self.compare(own).await;
        let agreeing = comparison.by_hash.remove(&own.hash).unwrap_or_default().len();
        let differing: Vec<_> = comparison.by_hash.values().flatten().map(MemberId::to_string).collect();
        if differing.is_empty() {
            let checked = agreeing - 1;
            let peers = comparison.members - 1;
            tracing::info!(
                "initial corruption check found no difference, in {checked} of {peers} peers that could be compared"
            );
            return Ok(());
        }
        Err(format!(
            "{} found data inconsistency with peers: at revision {} its hash differs from that of {}. Compare all \
             members with `etcdctl endpoint hashkv --cluster --rev={1}`, and replace the odd one out",
            self.handle.id(),
            own.revision,
            differing.join(", ")
        ))
    }

    pub async fn check_periodically(self, interval: Duration) {
        loop {
            next_turn_as_leader(&self.handle, interval).await;
            if let Ok((own, _)) = hash_kv(&self.handle, Revision::CURRENT).await {
                let comparison = self.compare(own).await;
                self.judge(own, comparison, MismatchAction::Alarm).await;
            }
        }
    }

    /// Compares the hashes of recent compactions, newest first, until one gives a verdict. Compaction reads
    /// the history anyway, so these hashes cost nothing. Every member does this, since only a member itself
    /// can decide that it has diverged.
    pub async fn check_compactions(self, interval: Duration, response: MismatchAction) {
        let mut checked_revision = Revision::ZERO;
        let mut outcomes: BTreeMap<Revision, BTreeMap<MemberId, PeerHashOutcome>> = BTreeMap::new();
        loop {
            tokio::time::sleep(interval).await;
            if self.handle.peers().is_empty() || self.handle.shared.is_fenced() {
                continue;
            }
            let hashes = self.handle.state().view.committed_db().compaction_hashes.clone();
            outcomes.retain(|revision, _| hashes.iter().any(|own| own.revision == *revision));
            tokio::time::sleep(interval.min(COMPACTION_GRACE)).await;
            for own in hashes.into_iter().rev() {
                if own.revision <= checked_revision {
                    break;
                }
                let comparison =
                    self.compare_compaction(own, outcomes.entry(own.revision).or_default()).await;
                let has_verdict = self.judge(own, comparison, response).await;
                if has_verdict {
                    checked_revision = own.revision;
                    break;
                }
            }
        }
    }

    /// Responds to a mismatch in the comparison of `own`. Returns whether there was a verdict, which means that a
    /// mismatch was found and dealt with, or that enough members agreed.
    async fn judge(&self, own: KvHash, comparison: HashComparison, response: MismatchAction) -> bool {
        let suspects = comparison.suspects();
        let checked = comparison.by_hash.values().flatten().count();
        let has_verdict = !suspects.is_empty() || comparison.is_complete;
        if has_verdict {
            retcd_telemetry::metrics::events::HASH_MISMATCHES.set(suspects.len() as i64);
        }
        let shared = &self.handle.shared;
        if !suspects.is_empty() {
            shared.condition.suspect_divergence();
        }
        let raises_alarm = response == MismatchAction::Alarm && shared.is_leader() && !shared.is_fenced();
        for suspect in &suspects {
            if !raises_alarm {
                tracing::error!(member = %suspect, revision = own.revision.0, hashes = %comparison, "found hash mismatch; run `retcdctl doctor`, and replace the member that differs");
                continue;
            }
            tracing::error!(member = %suspect, revision = own.revision.0, hashes = %comparison, "found hash mismatch; raising the CORRUPT alarm");
            let request = AlarmRequest {
                action: AlarmAction::Activate.into(),
                member_id: suspect.0,
                alarm: AlarmType::Corrupt.into(),
            };
            if let Err(error) =
                self.handle.propose_as_root(LoggedChange::Store(StoreRequest::Alarm(request))).await
            {
                tracing::warn!(%error, "failed to raise the CORRUPT alarm");
                return false;
            }
        }
        tracing::info!(
            revision = own.revision.0,
            "number-of-peers-checked" = checked - 1,
            "finished peer corruption check"
        );
        has_verdict
    }

    async fn compare(&self, own: KvHash) -> HashComparison {
        let peers = self.handle.peers();
        let outcomes = join_all(peers.iter().map(|peer| self.ask(peer, own))).await;
        let mut comparison = HashComparison::new(self.handle.id(), own.hash, peers.len() + 1);
        for (peer, outcome) in peers.iter().zip(outcomes) {
            comparison.add(peer.id, outcome);
        }
        comparison
    }

    /// An etcd member that has restarted since the compaction hashes its whole db for each question, and applies
    /// nothing meanwhile. So peers are asked one at a time, and not again if `outcomes` has their answer.
    async fn compare_compaction(
        &self,
        own: KvHash,
        outcomes: &mut BTreeMap<MemberId, PeerHashOutcome>,
    ) -> HashComparison {
        let mut peers = self.handle.peers();
        // retcd members may share a bug, so the agreement of an etcd member says more.
        peers.sort_by_key(|peer| self.handle.shared.peer_programs().get(peer.id) == Some(Program::Retcd));
        let mut comparison = HashComparison::new(self.handle.id(), own.hash, peers.len() + 1);
        for peer in &peers {
            let outcome = outcomes.entry(peer.id).or_insert(PeerHashOutcome::NotYet);
            if *outcome == PeerHashOutcome::NotYet {
                *outcome = self.ask(peer, own).await;
            }
            comparison.add(peer.id, *outcome);
            // A follower only needs to know that it is not the odd one out.
            let all_agree = *outcome == PeerHashOutcome::Hash(own.hash) && comparison.by_hash.len() == 1;
            if all_agree && !self.handle.shared.is_leader() {
                comparison.is_complete = true;
                break;
            }
        }
        comparison
    }

    async fn ask(&self, peer: &Member, own: KvHash) -> PeerHashOutcome {
        let cluster = self.handle.shared.identity.cluster;
        // Asked for the revision of a compaction, a peer gives the hash that it made before that compaction.
        // So in that case it is asked for its newest revision instead.
        let asked = if own.revision == own.compact_revision { Revision::CURRENT } else { own.revision };
        let answer = self.queries.hash_kv(&peer.peer_urls, cluster, asked).await;
        let outcome = match &answer {
            Err(QueryError::Refused(Refusal::FutureRevision)) => PeerHashOutcome::NotYet,
            Err(QueryError::Unanswered(error)) if error.kind() != io::ErrorKind::TimedOut => {
                PeerHashOutcome::NotYet
            }
            _ => PeerHashOutcome::Incomparable,
        };
        let reason = match answer {
            Ok(theirs) if asked == Revision::CURRENT && theirs.header.revision != own.revision => {
                format!("it is at revision {}", theirs.header.revision)
            }
            Ok(theirs) if theirs.compact_revision == own.compact_revision => {
                return PeerHashOutcome::Hash(theirs.hash);
            }
            Ok(theirs) => {
                format!("it is compacted at {}, not {}", theirs.compact_revision, own.compact_revision)
            }
            Err(error) => error.to_string(),
        };
        tracing::warn!("remote-peer-id" = %peer.id, revision = own.revision.0, reason, "cannot compare hashes with a peer");
        outcome
    }
}

impl HashComparison {
    fn new(member: MemberId, hash: u32, members: usize) -> HashComparison {
        HashComparison { by_hash: BTreeMap::from([(hash, vec![member])]), members, is_complete: members == 1 }
    }

    fn add(&mut self, peer: MemberId, outcome: PeerHashOutcome) {
        if let PeerHashOutcome::Hash(hash) = outcome {
            self.by_hash.entry(hash).or_default().push(peer);
            self.is_complete = self.by_hash.values().flatten().count() == self.members;
        }
    }

    /// The members whose hash differs from the majority's. If no hash has a majority, id 0 stands for the
    /// whole cluster.
    fn suspects(&self) -> Vec<MemberId> {
        if self.by_hash.len() == 1 {
            return Vec::new();
        }
        let is_majority = |group: &Vec<MemberId>| group.len() > self.members / 2;
        if !self.by_hash.values().any(is_majority) {
            return vec![MemberId::default()];
        }
        self.by_hash.values().filter(|group| !is_majority(group)).flatten().copied().collect()
    }
}

impl fmt::Display for HashComparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let each =
            self.by_hash.iter().flat_map(|(hash, ids)| ids.iter().map(move |id| format!("{id}={hash}")));
        f.write_str(&Vec::from_iter(each).join(" "))
    }
}
