//! The drivers of a member's stages, and the handle through which the rest of the server uses them.
//!
//! The handle adds to the core's [`Requester`] only what belongs to a server: memory permits, the notes for slow
//! calls, and waits on tokio's timers.

mod announcer;
mod driver;
mod gate_control;
mod launch;
mod log_lines;
mod peer_host;
mod publish;
mod step_metrics;
mod trace;

use std::ops::Deref;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use retcd_core::{
    AppliedState, ApplyInput, BackendRequest, Caller, Contested, FatalError, FlushedDb, LoggedChange,
    MatchedIndexes, Proposal, Quota, RaftInput, Requester, Scheduler, SharedState, WriteOutcome,
    WriteRequest,
};
use retcd_formats::{EtcdVersion, Member, MemberChange, MemberId, Refusal, Revision, Term};
use retcd_mvcc::WriteAnswer;
use retcd_net::ConnectionGate;
use retcd_peer::PeerTransport;
use retcd_wal::WrittenSegment;
use tokio::sync::watch;
use tokio::time::timeout;

use self::gate_control::GateControl;
pub use self::launch::{RunningStages, launch};
pub use self::log_lines::log_added_member;
pub use self::publish::publish;
pub use self::trace::{CallNotes, Waits, note_call, note_request};
use crate::limits::Budget;

/// A proposal is in memory as a request, as an entry and as a row, beside the state of its call.
const PROPOSAL_COPIES: usize = 3;
const CALL_BYTES: usize = 1024;
/// How often a wait for a compaction looks for damage. Whoever finds damage publishes no new state.
const DAMAGE_CHECK_INTERVAL: Duration = Duration::from_millis(200);

/// The handle to this process's running member. It is cheap to clone.
#[derive(Clone)]
pub struct MemberHandle(Arc<HandleParts>);

pub struct HandleParts {
    pub shared: Arc<SharedState>,
    pub transport: Arc<PeerTransport>,
    /// The gate of the client ports. It is closed from a fence until the member may serve again.
    pub gate: ConnectionGate,
    gate_control: Arc<GateControl>,
    pub requester: Requester,
    pub budget: Budget,
    pub quota: Quota,
    pub election_timeout: Duration,
    request_timeout: Duration,
    scheduler: Arc<Scheduler>,
    epoch: Instant,
    published: watch::Receiver<()>,
    contested: watch::Receiver<Contested>,
    leader: watch::Receiver<Option<MemberId>>,
    fence_changed: watch::Receiver<()>,
    request_bytes_max: usize,
    pinned_version: Option<EtcdVersion>,
}

/// Why a member no longer runs.
pub enum ExitReason {
    /// It was asked to stop, or has applied its own removal.
    Stopped,
    /// A peer says that it has been removed from the cluster.
    Removed,
    Fatal(FatalError),
}

impl Deref for MemberHandle {
    type Target = HandleParts;

    fn deref(&self) -> &HandleParts {
        &self.0
    }
}

/// What needs no waiting.
impl MemberHandle {
    pub fn id(&self) -> MemberId {
        self.shared.identity.member
    }

    /// The newest published state. It must not be held across a wait, since it keeps the db's old pages in use.
    pub fn state(&self) -> impl Deref<Target = Arc<AppliedState>> + use<> {
        self.shared.state()
    }

    /// The time on the stages' clock.
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    pub fn request_timeout(&self) -> Duration {
        self.request_timeout
    }

    pub fn announced_version(&self) -> EtcdVersion {
        self.shared.announced_version(self.pinned_version)
    }

    pub fn is_learner(&self) -> bool {
        self.state().cluster.member(self.id()).is_some_and(|own| own.is_learner)
    }

    pub fn peers(&self) -> Vec<Member> {
        self.state()
            .cluster
            .membership
            .members
            .values()
            .filter(|member| member.id != self.id())
            .cloned()
            .collect()
    }

    /// Lets the gate open, if a fence has closed it during the start.
    pub fn finish_start(&self) {
        self.gate_control.finish_start();
    }

    pub fn leader_changes(&self) -> watch::Receiver<Option<MemberId>> {
        self.leader.clone()
    }

    /// Has the member make a damaged segment or `.snap` file unneeded.
    pub fn report_damaged_log_file(&self, path: PathBuf) {
        self.scheduler.report_damaged_log_file(path);
    }
}

/// Changes. Each ends within the request timeout.
impl MemberHandle {
    /// Refuses a client's write unless every member would apply it alike.
    pub async fn admit(&self, write: WriteRequest<'_>, caller: Caller<'_>) -> retcd_mvcc::Result<()> {
        self.trace_read(pin!(self.requester.admit(write, caller))).await
    }

    /// Proposes a client's write that has been admitted, under a memory permit.
    pub async fn propose(
        &self,
        change: Box<LoggedChange>,
        caller: Caller<'_>,
    ) -> Result<WriteAnswer, Refusal> {
        let proposal = Proposal::new(&self.shared, *change, caller);
        let bytes = proposal.data.len();
        if bytes > self.request_bytes_max {
            return Err(Refusal::RequestTooLarge);
        }
        let pool = &self.budget.proposals;
        let Some(_permit) = pool.try_acquire(PROPOSAL_COPIES * bytes + CALL_BYTES) else {
            return Err(pool.refusal());
        };
        self.trace_write(self.requester.propose(proposal)).await
    }

    /// Proposes a change that the member makes unasked.
    pub async fn propose_as_root(&self, change: LoggedChange) -> Result<WriteAnswer, Refusal> {
        self.trace_write(self.requester.propose(Proposal::of_root(&self.shared, change))).await
    }

    /// Proposes a decision that only the leader of `term` may take.
    pub async fn propose_as_leader(&self, change: LoggedChange, term: Term) -> Result<WriteAnswer, Refusal> {
        self.trace_write(self.requester.propose_as_leader(change, term)).await
    }

    /// The answer is a `MemberListResponse`.
    pub async fn change_members(&self, change: &MemberChange) -> Result<WriteAnswer, Refusal> {
        self.trace_write(self.requester.propose(Proposal::of_member_change(&self.shared, change))).await
    }

    async fn trace_write(&self, outcome: impl Future<Output = WriteOutcome>) -> Result<WriteAnswer, Refusal> {
        trace::note_proposal(self.now());
        let outcome = outcome.await;
        trace::note_entry(outcome.index);
        outcome.result
    }
}

/// Waiting. Nothing here takes longer than the request timeout, unless it says so.
impl MemberHandle {
    /// Waits until the state holds every write that any member had answered before the call.
    pub async fn linearize(&self) -> Result<(), Refusal> {
        self.trace_read(pin!(self.requester.linearize())).await
    }

    /// Waits, without a time limit, until the member has applied a contested entry that `seen` does not count.
    pub async fn wait_for_contested(&self, seen: Contested) -> Result<(), Refusal> {
        let mut contested = self.contested.clone();
        contested.wait_for(|contested| *contested != seen).await.map_err(|_| Refusal::Stopped)?;
        Ok(())
    }

    /// Waits, without a time limit, until the published state passes the test.
    pub async fn wait_until(&self, holds: impl Fn(&AppliedState) -> bool) -> Result<(), Refusal> {
        self.published
            .clone()
            .wait_for(|()| holds(&self.state()))
            .await
            .map(drop)
            .map_err(|_| Refusal::Stopped)
    }

    /// Waits, without a time limit, until the rows that a compaction at `revision` removes have left the db.
    /// The inner error is the damage that may keep them there for good.
    pub async fn wait_for_physical_compaction(
        &self,
        revision: Revision,
    ) -> Result<Result<(), String>, Refusal> {
        let is_finished = |state: &AppliedState| state.view.committed_db().finished_compaction >= revision;
        loop {
            if let Ok(finished) = timeout(DAMAGE_CHECK_INTERVAL, self.wait_until(is_finished)).await {
                return finished.map(Ok);
            }
            if let Some(damage) = self.shared.damage() {
                return Ok(Err(damage));
            }
            if self.shared.is_fenced() {
                return Err(Refusal::Stopped);
            }
        }
    }

    /// Waits, without a time limit, until a fence has closed the gate.
    pub async fn wait_until_gate_is_closed(&self) -> Result<(), Refusal> {
        let mut changes = self.fence_changed.clone();
        changes.wait_for(|()| self.gate.is_closed()).await.map_err(|_| Refusal::Stopped)?;
        Ok(())
    }

    /// Waits, without a time limit, until the member is not fenced.
    pub async fn wait_until_unfenced(&self) -> Result<(), Refusal> {
        let mut changes = self.fence_changed.clone();
        changes.wait_for(|()| !self.shared.is_fenced()).await.map_err(|_| Refusal::Stopped)?;
        Ok(())
    }

    pub async fn wait_for_leader(&self) -> Result<Member, Refusal> {
        let mut changes = self.leader_changes();
        let elected = timeout(self.request_timeout(), changes.wait_for(Option::is_some)).await;
        let leader = *elected.map_err(|_| Refusal::NoLeader)?.map_err(|_| Refusal::Stopped)?;
        leader.and_then(|id| self.state().cluster.member(id).cloned()).ok_or(Refusal::NoLeader)
    }

    pub async fn transfer_leadership(&self, to: MemberId) -> Result<(), Refusal> {
        let own = self.id();
        let start = Instant::now();
        tracing::info!("local-member-id" = %own, "transferee-member-id" = %to, "leadership transfer starting");
        let mut changes = self.leader_changes();
        let transfer = async {
            loop {
                // Raft gives a transfer up after an election timeout.
                self.scheduler.post_to_raft(RaftInput::TransferLeadership(to));
                if let Ok(led) =
                    timeout(self.election_timeout, changes.wait_for(|leader| *leader == Some(to))).await
                {
                    return led.map(drop).map_err(|_| Refusal::Stopped);
                }
            }
        };
        timeout(self.request_timeout(), transfer).await.unwrap_or(Err(Refusal::TransferTimeout))?;
        tracing::info!("old-leader-member-id" = %own, "new-leader-member-id" = %to, took = ?start.elapsed(), "leadership transfer finished");
        Ok(())
    }

    /// How much of the log each member has. Any member but the leader refuses with `NotLeader`.
    pub async fn progress(&self) -> Result<MatchedIndexes, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.scheduler.post_to_raft(RaftInput::Progress(Box::new(|progress| _ = reply.send(progress))));
        answer.await.map_err(|_| Refusal::Stopped)?.ok_or(Refusal::NotLeader)
    }

    /// Gives the db with every answered write in it. It has no time limit. The error says why there is none.
    pub async fn flush(&self) -> Result<FlushedDb, String> {
        self.requester.flush().await
    }

    /// Gives the segments, and the `.snap` file that a start would read if there is one. It has no time
    /// limit.
    pub async fn log_files(&self) -> Result<(Vec<WrittenSegment>, Option<PathBuf>), Refusal> {
        let (reply, answer) = oneshot::channel();
        self.scheduler.list_log_files(move |segments, snap_file| _ = reply.send((segments, snap_file)));
        answer.await.map_err(|_| Refusal::Stopped)
    }

    /// Defragments the db, without a time limit. The inner error says why the db has been left as it was.
    pub async fn defragment(&self) -> Result<Result<(), String>, Refusal> {
        let (reply, answer) = oneshot::channel();
        let request = BackendRequest::Defragment(Box::new(|outcome| _ = reply.send(outcome)));
        self.scheduler.post_to_apply(ApplyInput::Request(request));
        answer.await.map_err(|_| Refusal::Stopped)
    }
}
