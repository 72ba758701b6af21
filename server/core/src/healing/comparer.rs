//! Compares this member's state with its peers' whenever a difference cannot be ruled out, and fences the
//! member if a majority contradicts it twice in a row.
//!
//! A difference cannot be ruled out after a contested entry, while a peer runs a release that retcd has not been
//! tested with, or after the hashes of a compaction have differed. Checksums that were rebuilt vouch for nothing
//! that happened before, so they too call for a comparison, until one peer has agreed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use retcd_formats::{Member, MemberId, Revision};
use retcd_mvcc::KvHash;

use super::witnesses::{connected_peers, prevails};
use super::{Digest, Fence, FenceCause, HealingHost, PeerDigest, TableHashes};
use crate::inputs::{ApplyInput, HealingInput};
use crate::{Contested, Requester, SharedState};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The least time between two rounds. Any client of an etcd member can cause contested entries.
const PAUSE_MIN: Duration = Duration::from_secs(5);
/// A round reads the whole history on every member, so the pause after it is this many times as long.
const PAUSE_PER_WORK: u32 = 20;
/// The pause doubles after each round in which a peer could not be compared, at most this many times.
const DOUBLINGS_MAX: u32 = 9;
/// How often to compare while there is a doubt that no single round settles. The pause between two rounds grows
/// beyond this only if hashing takes that long here.
const DOUBT_INTERVAL: Duration = Duration::from_secs(300);
/// A peer that has given no verdict more often than this in a row may never give one, as etcd 3.4 does not. It
/// is then asked ever more rarely, down to once in [`SILENT_PEER_PAUSE_MAX`].
const SILENCES_TOLERATED: u32 = 8;
const SILENT_PEER_PAUSE_MAX: Duration = Duration::from_secs(6 * 3600);

pub struct Comparer<H> {
    host: H,
    requester: Requester,
    seen_contested: Contested,
    seen_generation: u64,
    /// When there was last a reason to compare with every peer.
    last_reason: Duration,
    /// The peers that have not been compared since then.
    pending: BTreeSet<MemberId>,
    /// The peers that differed when they were last compared.
    differing: BTreeSet<MemberId>,
    /// Whether a majority contradicted this member in the last round.
    was_contradicted: bool,
    rounds_in_vain: u32,
    /// The earliest start of the next round, and what that would be without the doubling.
    next_round: Duration,
    next_round_undoubled: Duration,
    /// How long this member last took to hash its own keys.
    hashing_time: Duration,
    silent_peers: BTreeMap<MemberId, SilentPeer>,
}

/// A connected peer that gave no verdict when it was last asked.
#[derive(Default)]
struct SilentPeer {
    silences_in_a_row: u32,
    next_question: Duration,
}

/// How a peer differs from this member. Peers whose differences are equal agree with each other.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Difference {
    /// It lacks this member's revision.
    Behind,
    /// It has revisions that this member lacks, other rows or another compaction.
    Keys {
        hash: u32,
        compact_revision: Revision,
    },
    Tables(TableHashes),
}

enum PeerVerdict {
    Same,
    Differs(Difference, String),
}

/// The accounts and leases at one moment, with what shows whether an entry has changed them since.
#[derive(PartialEq, Eq)]
struct OwnTables {
    hashes: TableHashes,
    auth_revision: u64,
    lease_changes: u64,
}

#[derive(Default)]
struct RoundVerdicts {
    agreeing: Vec<MemberId>,
    differing: Vec<(MemberId, Difference, String)>,
    /// Whether a peer was asked, and gave no verdict.
    has_silence: bool,
}

impl<H: HealingHost> Comparer<H> {
    pub fn new(host: H, requester: &Requester) -> Comparer<H> {
        Comparer {
            last_reason: host.now(),
            host,
            requester: requester.clone(),
            seen_contested: Contested::default(),
            seen_generation: 0,
            pending: BTreeSet::new(),
            differing: BTreeSet::new(),
            was_contradicted: false,
            rounds_in_vain: 0,
            next_round: Duration::ZERO,
            next_round_undoubled: Duration::ZERO,
            hashing_time: Duration::ZERO,
            silent_peers: BTreeMap::new(),
        }
    }

    /// Runs until it is dropped.
    pub async fn run(mut self) {
        loop {
            self.host.sleep(POLL_INTERVAL).await;
            self.note_reasons();
            let start = self.host.now();
            let peers = connected_peers(self.shared(), &self.host);
            // A peer that connects anew may run another release.
            self.silent_peers.retain(|id, _| peers.iter().any(|peer| peer.id == *id));
            let is_due = peers.iter().any(|peer| self.is_due(peer.id, self.needs_confirmation()));
            if !is_due || start < self.next_round || !self.is_fit_to_compare() {
                continue;
            }
            if let Some(verdicts) = self.compare(&peers).await {
                self.conclude(verdicts);
            }
            self.schedule_next_round(start);
        }
    }

    /// `start` is that of the round which has just ended.
    fn schedule_next_round(&mut self, start: Duration) {
        let now = self.host.now();
        // A member that may be serving wrong data looks again at once.
        if self.was_contradicted && self.requester.settings.heals {
            self.next_round = now;
            self.next_round_undoubled = now;
            return;
        }
        // A round may also be long because a peer kept it waiting, which is no work.
        let pause_max = DOUBT_INTERVAL.max(self.hashing_time * PAUSE_PER_WORK);
        let pause = PAUSE_MIN.max((now - start) * PAUSE_PER_WORK);
        let doubled = pause * (1 << self.rounds_in_vain);
        self.next_round_undoubled = now + pause.min(pause_max);
        self.next_round = now + doubled.min(pause_max);
    }

    /// Earlier rounds in vain must not delay the one for a new reason.
    fn cancel_backoff(&mut self) {
        self.rounds_in_vain = 0;
        self.next_round = self.next_round_undoubled;
        self.ask_silent_peers_again();
    }

    fn ask_silent_peers_again(&mut self) {
        for silent in self.silent_peers.values_mut() {
            silent.next_question = Duration::ZERO;
        }
    }

    fn note_silence(&mut self, peer: MemberId) {
        let now = self.host.now();
        let silent = self.silent_peers.entry(peer).or_default();
        silent.silences_in_a_row = silent.silences_in_a_row.saturating_add(1);
        if silent.silences_in_a_row > SILENCES_TOLERATED {
            let doublings = DOUBLINGS_MAX.min(silent.silences_in_a_row - SILENCES_TOLERATED);
            let pause = DOUBT_INTERVAL * (1 << doublings);
            silent.next_question = now + pause.min(SILENT_PEER_PAUSE_MAX);
        }
    }

    fn note_reasons(&mut self) {
        let state = self.shared().state();
        let generation = self.shared().condition.status().db_generation;
        if generation != self.seen_generation {
            // What was found concerns a db that is gone.
            self.seen_generation = generation;
            self.was_contradicted = false;
            self.cancel_backoff();
            self.pending.append(&mut self.differing);
        }
        let is_suspected = self.shared().condition.take_suspicion();
        let is_doubt_due = self.host.now() >= self.last_reason + DOUBT_INTERVAL && self.has_lasting_doubt();
        let has_new_reason = is_suspected || state.contested != self.seen_contested;
        if has_new_reason {
            self.cancel_backoff();
        }
        if has_new_reason || is_doubt_due {
            self.seen_contested = state.contested;
            self.ask_everyone();
        }
        self.differing.retain(|id| state.cluster.member(*id).is_some());
        let diverged_peers = self.differing.len();
        self.shared().condition.update(|status| status.diverged_peers = diverged_peers);
    }

    /// Whether a difference could still appear or go away: a contested entry has touched accounts or leases,
    /// which no hash of etcd's covers, a peer runs an untested release, or one has differed and may heal.
    fn has_lasting_doubt(&self) -> bool {
        let programs = self.shared().peer_programs();
        let state = self.shared().state();
        let mut releases = programs.etcd_members(&state.cluster.membership).map(|(_, release)| release);
        self.seen_contested.reached_beyond_keys
            || !self.differing.is_empty()
            || releases.any(|release| !release.is_tested())
    }

    fn ask_everyone(&mut self) {
        self.last_reason = self.host.now();
        self.pending = self.shared().state().cluster.membership.members.keys().copied().collect();
    }

    fn is_due(&self, peer: MemberId, needs_confirmation: bool) -> bool {
        if self.silent_peers.get(&peer).is_some_and(|silent| self.host.now() < silent.next_question) {
            return false;
        }
        self.pending.contains(&peer) || (needs_confirmation && !self.differing.contains(&peer))
    }

    fn needs_confirmation(&self) -> bool {
        let state = self.shared().state();
        state.view.committed_db().reader.checksums().is_some_and(|checksums| !checksums.is_confirmed())
    }

    /// A db that is about to be replaced is not worth comparing, and without a leader nobody can catch up.
    fn is_fit_to_compare(&self) -> bool {
        let shared = self.shared();
        !shared.is_fenced()
            && !shared.is_installing()
            && shared.damage().is_none()
            && shared.leader().is_some()
    }

    /// Compares with the peers that are due, one at a time. Returns `None` if the round says nothing about the
    /// db that is now in use.
    async fn compare(&mut self, peers: &[Member]) -> Option<RoundVerdicts> {
        self.requester.linearize().await.ok()?;
        let view = Arc::clone(&self.shared().state().view);
        let hashing_start = self.host.now();
        let own = self.host.run_blocking(move || view.hash_kv(Revision::CURRENT)).await.ok()?;
        self.hashing_time = self.host.now() - hashing_start;
        let mut verdicts = RoundVerdicts::default();
        for peer in peers {
            if !self.is_due(peer.id, self.needs_confirmation() && verdicts.agreeing.is_empty()) {
                continue;
            }
            let verdict = self.compare_with(peer, own).await;
            if self.shared().condition.status().db_generation != self.seen_generation {
                return None;
            }
            if verdict.is_ok() {
                self.silent_peers.remove(&peer.id);
            } else {
                self.note_silence(peer.id);
            }
            match verdict {
                Ok(PeerVerdict::Same) => {
                    tracing::info!("remote-peer-id" = %peer.id, revision = own.revision.0, "this member agrees with a peer");
                    verdicts.agreeing.push(peer.id);
                }
                Ok(PeerVerdict::Differs(difference, description)) => {
                    tracing::error!(
                        "remote-peer-id" = %peer.id,
                        difference = description,
                        "this member has diverged from a peer; run `retcdctl doctor`, and replace the member that differs"
                    );
                    verdicts.differing.push((peer.id, difference, description));
                }
                Err(reason) => {
                    tracing::warn!("remote-peer-id" = %peer.id, reason, "cannot compare hashes with a peer");
                    verdicts.has_silence = true;
                }
            }
        }
        Some(verdicts)
    }

    /// `own` is this member's hash at a revision that was its newest. The error says why there is no verdict.
    async fn compare_with(&self, peer: &Member, own: KvHash) -> Result<PeerVerdict, String> {
        let tables_before = OwnTables::of(self.shared());
        // The peer answers only once it has applied at least as much as this member had. So a lower revision is
        // a difference, and not a delay.
        let PeerDigest::Reached(theirs) = self.host.digest_of(peer, Digest::revision_to_ask(own)).await?
        else {
            let description = format!("it has not reached revision {}", own.revision);
            return Ok(PeerVerdict::Differs(Difference::Behind, description));
        };
        // Likewise, after this read this member has applied at least as much as the peer had.
        self.requester.linearize().await.map_err(|refusal| refusal.to_string())?;
        if let Some(description) = self.difference_of_keys(own, theirs)? {
            let keys = Difference::Keys { hash: theirs.keys_hash, compact_revision: theirs.compact_revision };
            return Ok(PeerVerdict::Differs(keys, description));
        }
        // The peer's tables are of some moment between the two reads, so they count only if no entry has changed
        // this member's meanwhile.
        if let Some(tables) = theirs.tables
            && tables != tables_before.hashes
            && OwnTables::of(self.shared()) == tables_before
        {
            let which = if tables.accounts == tables_before.hashes.accounts { "leases" } else { "accounts" };
            return Ok(PeerVerdict::Differs(Difference::Tables(tables), format!("it has other {which}")));
        }
        Ok(PeerVerdict::Same)
    }

    fn difference_of_keys(&self, own: KvHash, theirs: Digest) -> Result<Option<String>, String> {
        if theirs.may_be_of_compaction_at_zero(own) {
            return Err("it has answered with the hash of a compaction at revision 0".to_owned());
        }
        let state = self.shared().state();
        if !(own.revision..=state.view.revision()).contains(&theirs.revision) {
            return Ok(Some(format!("it is at revision {}, and this member is not", theirs.revision)));
        }
        let has_compacted_since = state.view.compacted() != own.compact_revision;
        if theirs.compact_revision != own.compact_revision && !has_compacted_since {
            return Ok(Some(format!(
                "it is compacted at {}, and this member is not",
                theirs.compact_revision
            )));
        }
        if !theirs.is_comparable_with(own) {
            return Err("a compaction or a write came between the hashes".to_owned());
        }
        if theirs.keys_hash != own.hash {
            let KvHash { revision, hash, .. } = own;
            return Ok(Some(format!("its hash at revision {revision} is {}, not {hash}", theirs.keys_hash)));
        }
        Ok(None)
    }

    fn conclude(&mut self, verdicts: RoundVerdicts) {
        self.rounds_in_vain =
            if verdicts.has_silence { DOUBLINGS_MAX.min(self.rounds_in_vain + 1) } else { 0 };
        for peer in &verdicts.agreeing {
            self.pending.remove(peer);
            self.differing.remove(peer);
        }
        let mut has_new_difference = false;
        for (peer, ..) in &verdicts.differing {
            self.pending.remove(peer);
            has_new_difference |= self.differing.insert(*peer);
        }

        if has_new_difference {
            self.ask_silent_peers_again();
        }

        let contradiction = verdicts.contradiction_by_majority(self.shared());
        let was_contradicted = std::mem::replace(&mut self.was_contradicted, contradiction.is_some());
        match contradiction {
            Some(_) if !self.requester.settings.heals => {}
            Some(detail) if was_contradicted => {
                self.was_contradicted = false;
                let fence = Fence { cause: FenceCause::Divergence, detail };
                let db_generation = self.seen_generation;
                self.requester
                    .scheduler
                    .post_to_apply(ApplyInput::Healing(HealingInput::Fence { fence, db_generation }));
            }
            Some(_) => self.ask_everyone(),
            // This round may have heard too few peers to show a majority.
            None if has_new_difference || (verdicts.has_silence && !verdicts.differing.is_empty()) => {
                self.ask_everyone()
            }
            None if !verdicts.agreeing.is_empty() => self.confirm_checksums(),
            None => {}
        }
    }

    fn confirm_checksums(&self) {
        // The state is loaded first. If the generation is still the same after that, it has the db that was hashed.
        let state = self.shared().state();
        if self.shared().condition.status().db_generation == self.seen_generation
            && let Some(checksums) = state.view.committed_db().reader.checksums()
        {
            checksums.confirm();
        }
    }

    fn shared(&self) -> &SharedState {
        &self.requester.shared
    }
}

impl OwnTables {
    fn of(shared: &SharedState) -> OwnTables {
        let state = shared.state();
        OwnTables {
            hashes: TableHashes::of(&state),
            auth_revision: state.auth.revision(),
            lease_changes: state.counters.grants + state.counters.revocations,
        }
    }
}

impl RoundVerdicts {
    /// Describes the difference, if a majority that agrees within itself has one.
    fn contradiction_by_majority(&self, shared: &SharedState) -> Option<String> {
        for (peer, difference, description) in &self.differing {
            let mut alike = Vec::new();
            for (other, other_difference, _) in &self.differing {
                if other_difference == difference {
                    alike.push(*other);
                }
            }
            if prevails(shared, &alike) {
                return Some(format!("{} members agree with {peer}, and {description}", alike.len() - 1));
            }
        }
        None
    }
}
