//! What any thread may read of a running member, without a lock and without asking a stage.
//!
//! Apply publishes an immutable [`AppliedState`] after each batch of entries, and Raft sets its term, leader
//! and commit index. Those three are separate atomics, so two reads may be of different moments.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use arc_swap::{ArcSwap, Guard};
use retcd_formats::{ClusterId, EtcdVersion, LogIndex, MemberId, Release, RequestIds, Term};
use retcd_mvcc::{HeaderFields, Watches};

use crate::{AppliedState, EntryTimeline, MemberCondition, PeerPrograms, Revocations, SimpleTokens};

/// After this many attempts in a row have failed, clients are no longer told that healing is to be expected.
const HOPEFUL_ATTEMPTS: u64 = 3;

/// The ids of a member and of its cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub cluster: ClusterId,
    pub member: MemberId,
}

/// The state that the stages of a member share with each other and with the server.
pub struct SharedState {
    pub identity: Identity,
    pub watches: Watches,
    pub tokens: SimpleTokens,
    pub timeline: EntryTimeline,
    pub request_ids: RequestIds,
    pub condition: MemberCondition,
    pub(crate) revocations: Revocations,
    state: ArcSwap<AppliedState>,
    peer_programs: ArcSwap<PeerPrograms>,
    follower_lags: ArcSwap<BTreeMap<MemberId, u64>>,
    is_installing: AtomicBool,
    has_put_off_defragmenting: AtomicBool,
    pending_proposals: AtomicUsize,
    term: AtomicU64,
    /// The id of the leader, or 0 while none is known.
    leader: AtomicU64,
    commit: AtomicU64,
    /// The commit index while this member is the only voter and leads; otherwise 0.
    sole_commit: AtomicU64,
}

impl SharedState {
    pub(crate) fn new(
        identity: Identity,
        state: AppliedState,
        tokens: SimpleTokens,
        unix_millis: u64,
    ) -> SharedState {
        let watches = Watches::new(Arc::clone(&state.view));
        SharedState {
            identity,
            watches,
            tokens,
            timeline: EntryTimeline::default(),
            request_ids: RequestIds::new(identity.member, unix_millis),
            condition: MemberCondition::default(),
            revocations: Revocations::default(),
            state: ArcSwap::from_pointee(state),
            peer_programs: ArcSwap::default(),
            follower_lags: ArcSwap::default(),
            is_installing: AtomicBool::new(false),
            has_put_off_defragmenting: AtomicBool::new(false),
            pending_proposals: AtomicUsize::new(0),
            term: AtomicU64::new(0),
            leader: AtomicU64::new(0),
            commit: AtomicU64::new(0),
            sole_commit: AtomicU64::new(0),
        }
    }

    /// The last state that apply has published. The guard must not be held across a wait, because it keeps
    /// an old view of the db alive.
    pub fn state(&self) -> Guard<Arc<AppliedState>> {
        self.state.load()
    }

    /// Whether the member must serve no client. Its published state is then stale, wrong or empty.
    pub fn is_fenced(&self) -> bool {
        self.condition.is_fenced()
    }

    /// Describes the damage that is known in the db, if there is any.
    pub fn damage(&self) -> Option<String> {
        self.state().view.committed_db().reader.damage().or_else(|| self.condition.status().unwritable)
    }

    /// Whether a call that fails for damage here is likely to succeed on another member, or here in a moment.
    pub fn expects_healing(&self) -> bool {
        self.has_other_voters() && self.condition.status().attempts_in_vain < HOPEFUL_ATTEMPTS
    }

    pub(crate) fn has_other_voters(&self) -> bool {
        self.state().cluster.membership.voters.iter().any(|id| *id != self.identity.member)
    }

    pub fn peer_programs(&self) -> Arc<PeerPrograms> {
        self.peer_programs.load_full()
    }

    /// Whether another member runs a release of etcd that passes the test, or that cannot be ruled out.
    pub fn peer_might_run(&self, test: impl Fn(Release) -> bool) -> bool {
        self.peer_programs().might_run(&self.state().cluster, self.identity.member, test)
    }

    /// How many of this member's proposals have no outcome yet.
    pub fn pending_proposals(&self) -> usize {
        self.pending_proposals.load(Ordering::Relaxed)
    }

    /// Whether the member has put off defragmenting itself, because an attempt failed or gained nothing, or
    /// because the disk lacks the room.
    pub fn has_put_off_defragmenting(&self) -> bool {
        self.has_put_off_defragmenting.load(Ordering::Relaxed)
    }

    pub fn set_put_off_defragmenting(&self, has_put_off: bool) {
        self.has_put_off_defragmenting.store(has_put_off, Ordering::Relaxed);
    }

    /// How many committed entries each other member lacked at the last tick. The map is empty unless this
    /// member leads.
    pub fn follower_lags(&self) -> Arc<BTreeMap<MemberId, u64>> {
        self.follower_lags.load_full()
    }

    /// Whether apply waits for the db of a snapshot to be put in place.
    pub fn is_installing(&self) -> bool {
        self.is_installing.load(Ordering::Relaxed)
    }

    pub fn header_fields(&self) -> HeaderFields {
        HeaderFields {
            cluster_id: self.identity.cluster.0,
            member_id: self.identity.member.0,
            raft_term: self.term(),
        }
    }

    pub fn term(&self) -> Term {
        Term(self.term.load(Ordering::Acquire))
    }

    pub fn leader(&self) -> Option<MemberId> {
        let leader = self.leader.load(Ordering::Acquire);
        (leader != 0).then_some(MemberId(leader))
    }

    pub fn is_leader(&self) -> bool {
        self.leader() == Some(self.identity.member)
    }

    /// The term in which this member leads, if it does.
    pub fn leading_term(&self) -> Option<Term> {
        // The term is read on both sides of the leader, so that the two belong together.
        let term = self.term();
        (self.is_leader() && self.term() == term).then_some(term)
    }

    /// Raft's commit index, which may be ahead of the applied index.
    pub fn commit(&self) -> LogIndex {
        LogIndex(self.commit.load(Ordering::Acquire))
    }

    /// The version that peers and clients are told: the one that the operator has `pinned`, or else the
    /// cluster's.
    pub fn announced_version(&self, pinned: Option<EtcdVersion>) -> EtcdVersion {
        pinned.unwrap_or_else(|| self.state().cluster.effective_version())
    }

    /// The index that a ReadIndex round would give, if this member is the only voter and leads. It needs no
    /// round then, because nothing can be committed without it.
    pub fn local_read_index(&self) -> Option<LogIndex> {
        let index = LogIndex(self.sole_commit.load(Ordering::Acquire));
        (index != LogIndex::ZERO).then_some(index)
    }

    /// Whether this member leads and is the only voter, so that it has a [`SharedState::local_read_index`].
    pub fn is_sole_leader(&self) -> bool {
        self.local_read_index().is_some()
    }

    pub(crate) fn publish(&self, state: AppliedState) {
        self.state.store(Arc::new(state));
    }

    pub(crate) fn set_peer_programs(&self, programs: PeerPrograms) {
        self.peer_programs.store(Arc::new(programs));
    }

    pub(crate) fn set_follower_lags(&self, lags: BTreeMap<MemberId, u64>) {
        self.follower_lags.store(Arc::new(lags));
    }

    pub(crate) fn set_pending_proposals(&self, count: usize) {
        self.pending_proposals.store(count, Ordering::Relaxed);
    }

    pub(crate) fn set_installing(&self, is_installing: bool) {
        self.is_installing.store(is_installing, Ordering::Relaxed);
    }

    /// Sets Raft's status. Raft must call this before it lets out any message or entry that depends on these
    /// values, so that nobody who sees the message or entry reads an older status.
    pub(crate) fn set_raft_status(&self, term: Term, leader: u64, commit: LogIndex, is_sole_leader: bool) {
        self.term.store(term.0, Ordering::Release);
        self.leader.store(leader, Ordering::Release);
        self.commit.store(commit.0, Ordering::Release);
        self.sole_commit.store(if is_sole_leader { commit.0 } else { 0 }, Ordering::Release);
    }
}
