//! The Lock and Election services, built on the KV service with the caller's own permissions. Both use a
//! [`ContenderQueue`] whose keys are laid out as the Go client lays them out, so callers of these services
//! and users of that client can contend with each other.

mod queue;

use std::collections::VecDeque;

use bytes::Bytes;
use prost::Message;
use retcd_formats::etcdserverpb::{DeleteRangeRequest, LeaseGrantRequest, LeaseGrantResponse};
use retcd_formats::mvccpb::event::EventType;
use retcd_formats::v3electionpb::{
    CampaignRequest, CampaignResponse, LeaderKey, LeaderRequest, LeaderResponse, ProclaimRequest,
    ProclaimResponse, ResignRequest, ResignResponse,
};
use retcd_formats::v3lockpb::{LockRequest, LockResponse, UnlockRequest, UnlockResponse};
use retcd_formats::{LeaseId, Refusal, Revision};

use self::queue::{ContenderQueue, InternalWatch, QueuePlace};
use super::{KvService, LeaseService};
use crate::auth::CallCredentials;
use crate::grpc::{BodyPiece, CallError, Code, GrpcReply, ReplySource, Result};
use crate::runtime::MemberHandle;

/// The TTL of the lease that is granted to a caller who names none.
const DEFAULT_TTL_SECS: i64 = 60;

pub struct Recipes {
    handle: MemberHandle,
    kv: KvService,
    leases: LeaseService,
}

impl Recipes {
    pub fn new(handle: &MemberHandle, kv: &KvService, leases: &LeaseService) -> Recipes {
        Recipes { handle: handle.clone(), kv: kv.clone(), leases: leases.clone() }
    }

    pub async fn lock(&self, who: &CallCredentials, request: LockRequest) -> Result<GrpcReply> {
        let queue = self.queue(who, &request.name);
        let lease = self.lease(who, LeaseId(request.lease)).await?;
        let (place, _) = queue.enter(lease, None).await?;
        let header = queue.wait_for_turn(&place).await?.ok_or(Refusal::SessionExpired)?;
        Ok(GrpcReply::of(&LockResponse { header: Some(header), key: place.key }))
    }

    pub async fn unlock(&self, who: &CallCredentials, request: UnlockRequest) -> Result<GrpcReply> {
        let delete = DeleteRangeRequest { key: request.key, ..Default::default() };
        let reply =
            self.kv.delete_range(who, delete, &Default::default()).await.map_err(with_unknown_code)?;
        Ok(GrpcReply::of(&decoded::<UnlockResponse>(reply.into_message().await?)))
    }

    pub async fn campaign(&self, who: &CallCredentials, request: CampaignRequest) -> Result<GrpcReply> {
        let queue = self.queue(who, &request.name);
        let lease = self.lease(who, LeaseId(request.lease)).await?;
        let (place, header) = queue.enter(lease, Some(request.value)).await?;
        queue.wait_for_turn(&place).await?.ok_or(Refusal::NotElected)?;
        let leader =
            LeaderKey { name: request.name, key: place.key, rev: place.created.0, lease: place.lease.0 };
        Ok(GrpcReply::of(&CampaignResponse { header, leader: Some(leader) }))
    }

    pub async fn proclaim(&self, who: &CallCredentials, request: ProclaimRequest) -> Result<GrpcReply> {
        let leader = request.leader.ok_or(Refusal::LeaderKeyMissing)?;
        let lease = self.lease(who, LeaseId(leader.lease)).await?;
        let place = QueuePlace { lease, key: leader.key, created: Revision(leader.rev) };
        let header = self.queue(who, &leader.name).set_value(&place, request.value).await?;
        Ok(GrpcReply::of(&ProclaimResponse { header }))
    }

    pub async fn resign(&self, who: &CallCredentials, request: ResignRequest) -> Result<GrpcReply> {
        let leader = request.leader.ok_or(Refusal::LeaderKeyMissing)?;
        let place =
            QueuePlace { lease: LeaseId(leader.lease), key: leader.key, created: Revision(leader.rev) };
        let header = self.queue(who, &leader.name).leave(&place).await?;
        Ok(GrpcReply::of(&ResignResponse { header }))
    }

    pub async fn leader(&self, who: &CallCredentials, request: LeaderRequest) -> Result<GrpcReply> {
        let (header, first) = self.queue(who, &request.name).first().await?;
        let leader = first.ok_or(Refusal::NobodyElected)?;
        Ok(GrpcReply::of(&LeaderResponse { header: Some(header), kv: Some(leader) }))
    }

    pub fn observe(&self, who: &CallCredentials, request: LeaderRequest) -> GrpcReply {
        LeaderObserver { queue: self.queue(who, &request.name), leader: None, unsent: VecDeque::new() }
            .into_reply()
    }

    fn queue(&self, who: &CallCredentials, name: &[u8]) -> ContenderQueue {
        ContenderQueue {
            handle: self.handle.clone(),
            kv: self.kv.clone(),
            who: who.clone(),
            prefix: [name, b"/"].concat().into(),
        }
    }

    /// Returns the lease that the request names, or grants a new one if it names none.
    async fn lease(&self, who: &CallCredentials, named: LeaseId) -> Result<LeaseId> {
        if named != LeaseId::NONE {
            return Ok(named);
        }
        let request = LeaseGrantRequest { ttl: DEFAULT_TTL_SECS, id: 0 };
        let granted = self.leases.grant(who, request).await.map_err(with_unknown_code)?;
        Ok(LeaseId(decoded::<LeaseGrantResponse>(granted).id))
    }
}

/// The stream of an Observe call. It sends each new leader, and each new value that a leader proclaims.
struct LeaderObserver {
    queue: ContenderQueue,
    /// The watch on the current leader's key, or `None` while the leader has yet to be found.
    leader: Option<InternalWatch>,
    unsent: VecDeque<LeaderResponse>,
}

impl ReplySource for LeaderObserver {
    async fn next(&mut self) -> Result<Option<BodyPiece>> {
        while self.unsent.is_empty() {
            match &mut self.leader {
                Some(events) => {
                    let response = events.next().await?;
                    let mut is_watch_over = response.canceled;
                    for event in response.events {
                        if event.r#type() != EventType::Put {
                            is_watch_over = true;
                            break;
                        }
                        self.unsent.push_back(LeaderResponse { header: response.header, kv: event.kv });
                    }
                    if is_watch_over {
                        self.leader = None;
                    }
                }
                None => self.find_leader().await?,
            }
        }
        Ok(self.unsent.pop_front().map(|response| BodyPiece::of(&response)))
    }
}

impl LeaderObserver {
    /// Queues a response for the current leader, waiting for one if need be, and starts to watch its key.
    async fn find_leader(&mut self) -> Result<()> {
        let (mut header, mut first) = self.queue.first().await?;
        if first.is_none() {
            // The key is taken from the event, not from another read, since this leader may already have resigned.
            let arrivals = self.queue.arrivals_after(Revision(header.revision)).next().await?;
            first = arrivals.events.into_iter().next().and_then(|event| event.kv);
            header.revision = first.as_ref().map_or(0, |first| first.mod_revision);
        }
        if let Some(first) = first {
            self.leader = Some(self.queue.changes_after(&first.key, Revision(header.revision)));
            self.unsent.push_back(LeaderResponse { header: Some(header), kv: Some(first) });
        }
        Ok(())
    }
}

/// Replaces a failure's code with `Unknown`. etcd serves these calls through a client of its own, which keeps
/// an error's text but not its code.
fn with_unknown_code(failure: CallError) -> CallError {
    CallError::new(Code::Unknown, failure)
}

fn decoded<M: Message + Default>(answer: Vec<u8>) -> M {
    M::decode(Bytes::from(answer)).expect("this member encoded it")
}
