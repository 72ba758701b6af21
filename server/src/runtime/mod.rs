//! The drivers of a member's stages, and the handle through which everything else uses them.

mod dispatch;
mod drive;
mod launch;
mod log_lines;
mod mailbox;
mod peer_host;
mod proposals;
mod reads;
mod trace;

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_channel::oneshot;
use prost::Message;
use retcd_core::{
    ApplyInput, Caller, FatalError, Progress, Proposal, ROOT, RaftInput, Request, SharedState, State, Write,
};
use retcd_formats::logpb::logged_request::{Admin, Store};
use retcd_formats::logpb::{LoggedRequest, RequestHeader, V2Request};
use retcd_formats::raftpb::EntryType;
use retcd_formats::{EtcdVersion, Member, MemberChange, MemberId, Refusal, Release, RequestIds};
use retcd_mvcc::{Tables, WriteAnswer};
use retcd_peer::Transport;
use tokio::sync::watch;
use tokio::time::timeout;

use self::dispatch::Event;
pub use self::launch::{Running, launch};
pub use self::log_lines::log_added_member;
use self::mailbox::Mailboxes;
use self::proposals::Submission;
use self::trace::Waiting;
pub use self::trace::{CallNotes, Waits, note_call, note_request};
use crate::limits::{Budget, MemoryPermit};

/// A proposal is held as a request, as an entry and as a row, beside the state of its call.
const PROPOSAL_COPIES: usize = 3;
const CALL_BYTES: usize = 1024;

#[derive(Clone)]
pub struct Node(Arc<Shared>);

pub struct Shared {
    pub shared: Arc<SharedState>,
    pub transport: Arc<Transport>,
    pub ids: RequestIds,
    pub budget: Budget,
    /// Set while the member has put off defragmenting itself: it failed, gained nothing or lacks disk.
    pub cannot_defragment: watch::Sender<bool>,
    pub election_timeout: Duration,
    mailboxes: Arc<Mailboxes>,
    epoch: Instant,
    published: watch::Receiver<()>,
    leader: watch::Receiver<Option<MemberId>>,
    request_bytes_max: usize,
    pinned_version: Option<EtcdVersion>,
}

/// Why a member no longer runs.
pub enum ExitReason {
    /// As it was asked to, or because it has applied its own removal.
    Stopped,
    /// So a peer says.
    Removed,
    Fatal(FatalError),
}

/// A request for the log, of either kind.
pub enum Change {
    Store(Store),
    Admin(Admin),
}

impl Change {
    pub fn as_write(&self) -> Write<'_> {
        match self {
            Change::Store(request) => Write::Store(request),
            Change::Admin(request) => Write::Admin(request),
        }
    }
}

impl Deref for Node {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

/// What needs no waiting.
impl Node {
    pub fn id(&self) -> MemberId {
        self.shared.identity.member
    }

    /// Never hold it across a wait.
    pub fn state(&self) -> impl Deref<Target = Arc<State>> + use<> {
        self.shared.state()
    }

    /// The stages' clock.
    pub fn now(&self) -> Duration {
        self.epoch.elapsed()
    }

    /// Long enough for a slow disk and two elections.
    pub fn request_timeout(&self) -> Duration {
        Duration::from_secs(5) + 2 * self.election_timeout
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
            .roster
            .members
            .values()
            .filter(|member| member.id != self.id())
            .cloned()
            .collect()
    }

    /// Whether another member runs a release of etcd that passes the test, or that cannot be ruled out.
    pub fn peer_might_run(&self, test: impl Fn(Release) -> bool) -> bool {
        self.shared.peer_programs().might_run(&self.state().cluster, self.id(), test)
    }

    /// The term in which this member leads, if it does.
    pub fn leading_term(&self) -> Option<u64> {
        let term = self.shared.term();
        (self.shared.is_leader() && self.shared.term() == term).then_some(term)
    }

    pub fn leader_changes(&self) -> watch::Receiver<Option<MemberId>> {
        self.leader.clone()
    }
}

/// Changes. Each is submitted at the call, in call order.
impl Node {
    pub fn propose(&self, change: Change, caller: Caller<'_>) -> impl Future<Output = Answer> + use<> {
        let proposal = self.entry(change, caller);
        let (bytes, pool) = (proposal.data.len(), &self.budget.proposals);
        let admitted = match bytes <= self.request_bytes_max {
            true => pool.try_acquire(PROPOSAL_COPIES * bytes + CALL_BYTES).ok_or_else(|| pool.refusal()),
            false => Err(Refusal::RequestTooLarge),
        };
        self.submit(admitted.map(|permit| (proposal, Some(permit))), None)
    }

    /// For the member's own background work.
    pub fn propose_as_root(&self, change: Change) -> impl Future<Output = Answer> + use<> {
        self.submit(Ok((self.entry(change, self.root()), None)), None)
    }

    /// For decisions that only the leader of `term` may take.
    pub fn propose_as_leader(&self, change: Change, term: u64) -> impl Future<Output = Answer> + use<> {
        // Under CORRUPT, etcd 3.5 members may differ on whether they apply an expiry or a compaction.
        let proposal = match self.state().admit(change.as_write(), self.root()) {
            Err(retcd_mvcc::Error::Refused(Refusal::Corrupt)) => Err(Refusal::Corrupt),
            _ => Ok((self.entry(change, self.root()), None)),
        };
        self.submit(proposal, Some(term))
    }

    /// The response is a `MemberListResponse`.
    pub fn change_members(&self, change: &MemberChange) -> impl Future<Output = Answer> + use<> {
        let id = self.ids.next();
        let data = change
            .to_conf_change(id, self.state().cluster.effective_version().dialect())
            .encode_to_vec()
            .into();
        self.submit(Ok((Proposal { id, kind: EntryType::EntryConfChange, data }, None)), None)
    }

    fn root(&self) -> Caller<'static> {
        let auth = &self.state().auth;
        if auth.is_enabled() {
            Caller { name: ROOT.as_bytes(), auth_revision: auth.revision() }
        } else {
            Caller::default()
        }
    }

    fn entry(&self, change: Change, caller: Caller<'_>) -> Proposal {
        let (id, rules) = (self.ids.next(), self.state().cluster.effective_version());
        let header = Some(RequestHeader {
            id,
            username: caller.name.to_vec().into(),
            auth_revision: caller.auth_revision,
        });
        let encode =
            |store, admin| rules.dialect().encode_request(&LoggedRequest { id: 0, store, header, admin });
        let data = match change {
            Change::Store(request) => encode(Some(request), None),
            Change::Admin(request) => match V2Request::from_admin(id, &request) {
                Some(v2) if !rules.logs_cluster_requests() => v2.encode_to_vec(),
                _ => encode(None, Some(request)),
            },
        };
        Proposal { id, kind: EntryType::EntryNormal, data: data.into() }
    }

    fn submit(
        &self,
        proposal: Result<(Proposal, Option<MemoryPermit>), Refusal>,
        leading_term: Option<u64>,
    ) -> impl Future<Output = Answer> + use<> {
        let (reply, answer) = oneshot::channel();
        match proposal {
            Ok((proposal, _permit)) => {
                trace::note_proposal(self.now());
                self.mailboxes.dispatcher.post([Event::Propose(Submission {
                    proposal,
                    leading_term,
                    reply,
                    _permit,
                })])
            }
            Err(refusal) => _ = reply.send((None, Err(refusal))),
        }
        async {
            let (index, answer) = answer.await.unwrap_or((None, Err(Refusal::Stopped)));
            trace::note_entry(index);
            answer
        }
    }
}

type Answer = Result<WriteAnswer, Refusal>;

/// Waiting. Nothing here takes longer than the request timeout, unless it says so.
impl Node {
    /// Afterwards the state holds every write that was answered, by any member, before the call.
    pub async fn linearize(&self) -> Result<(), Refusal> {
        let index = self.read_index().await?;
        if self.state().applied >= index {
            return Ok(());
        }
        let (applied, _waiting) = (self.wait_until(|state| state.applied >= index), Waiting::for_apply());
        Box::pin(timeout(self.request_timeout(), applied)).await.unwrap_or(Err(Refusal::Timeout))
    }

    /// The commit index, from a leader whom a quorum has confirmed since the call.
    pub async fn read_index(&self) -> Result<u64, Refusal> {
        if let Some(index) = self.shared.local_read_index() {
            return Ok(index);
        }
        let ((reply, answer), _waiting) = (oneshot::channel(), Waiting::for_network());
        self.mailboxes.dispatcher.post([Event::Read(reply)]);
        answer.await.unwrap_or(Err(Refusal::Stopped))
    }

    /// Has no time limit.
    pub async fn wait_until(&self, holds: impl Fn(&State) -> bool) -> Result<(), Refusal> {
        self.published
            .clone()
            .wait_for(|()| holds(&self.state()))
            .await
            .map(drop)
            .map_err(|_| Refusal::Stopped)
    }

    /// Until the rows that a compaction at `revision` removes have left the db.
    pub async fn wait_for_sweep(&self, revision: i64) -> Result<(), Refusal> {
        self.wait_until(|state| state.view.committed().swept >= revision).await
    }

    pub async fn wait_for_leader(&self) -> Result<Member, Refusal> {
        let mut changes = self.leader_changes();
        let elected = timeout(self.request_timeout(), changes.wait_for(Option::is_some)).await;
        let leader = *elected.map_err(|_| Refusal::NoLeader)?.map_err(|_| Refusal::Stopped)?;
        leader.and_then(|id| self.state().cluster.member(id).cloned()).ok_or(Refusal::NoLeader)
    }

    pub async fn transfer_leadership(&self, to: MemberId) -> Result<(), Refusal> {
        let (own, start) = (self.id(), Instant::now());
        tracing::info!("local-member-id" = %own, "transferee-member-id" = %to, "leadership transfer starting");
        let mut changes = self.leader_changes();
        let transfer = async {
            loop {
                // Raft gives a transfer up after an election timeout.
                self.mailboxes.raft.post([RaftInput::TransferLeadership(to)]);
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

    /// Only a leader knows.
    pub async fn progress(&self) -> Result<Progress, Refusal> {
        let (reply, answer) = oneshot::channel();
        self.mailboxes.raft.post([RaftInput::Progress(Box::new(|progress| _ = reply.send(progress)))]);
        answer.await.map_err(|_| Refusal::Stopped)?.ok_or(Refusal::NotLeader)
    }

    /// The db with every answered write in it, and its revision. Has no time limit.
    pub async fn flush(&self) -> Result<(Tables, i64), Refusal> {
        let (reply, answer) = oneshot::channel();
        let request = Request::Flush(Box::new(|tables, revision| _ = reply.send((tables, revision))));
        self.mailboxes.apply.post([ApplyInput::Request(request)]);
        answer.await.map_err(|_| Refusal::Stopped)
    }

    /// Has no time limit.
    pub async fn defragment(&self) -> Result<Result<(), String>, Refusal> {
        let (reply, answer) = oneshot::channel();
        let request = Request::Defragment(Box::new(|outcome| _ = reply.send(outcome)));
        self.mailboxes.apply.post([ApplyInput::Request(request)]);
        answer.await.map_err(|_| Refusal::Stopped)
    }
}
