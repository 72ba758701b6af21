//! The Cluster service. Apply decides whether a change of members is valid. Before one is proposed, this
//! module checks that the cluster would keep a working quorum, and that the peers' releases of etcd can apply
//! it.

use std::time::{Duration, SystemTime};

use prost::Message;
use retcd_config::{MemberConfig, Url};
use retcd_formats::etcdserverpb::{
    self, MemberAddRequest, MemberAddResponse, MemberListRequest, MemberListResponse, MemberPromoteRequest,
    MemberRemoveRequest, MemberUpdateRequest,
};
use retcd_formats::{Member, MemberChange, MemberId, Refusal, Revision};
use retcd_mvcc::WriteAnswer;
use retcd_peer::{PeerClient, QueryError};
use retcd_telemetry::metrics::events as metrics;
use tokio::sync::Mutex;

use crate::auth::{Authenticator, CallCredentials};
use crate::grpc::{CallError, Code, GrpcReply, Result};
use crate::runtime::MemberHandle;

/// How long a peer must have been connected to count towards a quorum.
const STEADY_AFTER: Duration = Duration::from_secs(5);
/// The part of the leader's log that a learner must have before it can be promoted.
const LEARNER_PROGRESS_MIN: f64 = 0.9;
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct ClusterService {
    handle: MemberHandle,
    access: Authenticator,
    queries: PeerClient,
    is_strict: bool,
    /// Serialises changes, because Raft silently drops one that is proposed while another is under way.
    one_at_a_time: Mutex<()>,
}

impl ClusterService {
    pub(super) fn new(
        handle: &MemberHandle,
        access: &Authenticator,
        queries: &PeerClient,
        config: &MemberConfig,
    ) -> ClusterService {
        ClusterService {
            handle: handle.clone(),
            access: access.clone(),
            queries: queries.clone(),
            is_strict: config.strict_reconfig_check,
            one_at_a_time: Mutex::new(()),
        }
    }

    pub(super) async fn list(&self, who: &CallCredentials, request: MemberListRequest) -> Result<GrpcReply> {
        if request.linearizable {
            self.handle.linearize().await?;
        }
        self.access.require_user(who).await?;
        Ok(self.reply_with(self.handle.state().cluster.membership.members.values()))
    }

    pub(super) async fn add(&self, who: &CallCredentials, request: MemberAddRequest) -> Result<GrpcReply> {
        let peer_urls = normalised(&request.peer_ur_ls)?;
        self.access.require_root(who).await?;
        if request.is_learner
            && self.handle.shared.peer_might_run(|etcd| !etcd.apply_rules().has_learner_limit_setting)
        {
            // Such a member would refuse a second learner, whatever --max-learners is here.
            self.handle.linearize().await?;
            if self.handle.state().cluster.membership.members.values().any(|member| member.is_learner) {
                return Err(Refusal::TooManyLearners.into());
            }
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let id = MemberId::derive(&peer_urls, &now.to_string());
        let member = Member { id, peer_urls, is_learner: request.is_learner, ..Member::default() };
        let added = Some(etcdserverpb::Member::from(&member));
        let answer = self.change(MemberChange::Add(member)).await?;
        let MemberListResponse { header, members } = Message::decode(&*answer).expect("apply encoded it");
        Ok(GrpcReply::of(&MemberAddResponse { header, member: added, members }))
    }

    pub(super) async fn remove(
        &self,
        who: &CallCredentials,
        request: MemberRemoveRequest,
    ) -> Result<GrpcReply> {
        self.access.require_root(who).await?;
        Ok(GrpcReply::encoded(self.change(MemberChange::Remove(MemberId(request.id))).await?))
    }

    pub(super) async fn update(
        &self,
        who: &CallCredentials,
        request: MemberUpdateRequest,
    ) -> Result<GrpcReply> {
        // etcd logs these URLs without checking them, and its members then crash on an invalid one.
        let peer_urls = normalised(&request.peer_ur_ls)?;
        self.access.require_root(who).await?;
        let id = MemberId(request.id);
        if self.handle.shared.peer_might_run(|etcd| !etcd.apply_rules().keeps_learner_flag) {
            self.handle.linearize().await?;
            if self.handle.state().cluster.member(id).is_some_and(|member| member.is_learner) {
                let cause = "etcdserver: a member may run etcd before 3.5.31 or 3.6.12, where an updated learner \
                             can never be promoted; remove the learner, and add it again with its new URLs";
                return Err(CallError::new(Code::FailedPrecondition, cause));
            }
        }
        Ok(GrpcReply::encoded(self.change(MemberChange::Update { id, peer_urls }).await?))
    }

    pub(super) async fn promote(
        &self,
        who: &CallCredentials,
        request: MemberPromoteRequest,
    ) -> Result<GrpcReply> {
        let learner = MemberId(request.id);
        self.access.require_root(who).await?;
        let promote = async {
            loop {
                let leader = self.handle.wait_for_leader().await?;
                let outcome = if leader.id == self.handle.id() {
                    self.promote_here(who, learner).await.map_err(QueryError::Refused)
                } else {
                    self.queries.promote(&leader.peer_urls, learner, who.token.as_ref()).await
                };
                match outcome {
                    Ok(members) => return Ok(self.reply_with(&members)),
                    Err(QueryError::Refused(Refusal::NotLeader)) => {}
                    Err(QueryError::Refused(refusal)) => return Err(refusal),
                    Err(QueryError::Unanswered(error)) => {
                        tracing::warn!(%error, "failed to ask the leader for a promotion")
                    }
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        };
        let outcome = tokio::time::timeout(self.handle.request_timeout(), promote).await;
        Ok(outcome.unwrap_or(Err(Refusal::Timeout))?)
    }

    /// Promotes a learner, and returns the members afterwards. It fails unless this member is the leader,
    /// because only the leader knows how much of the log a learner has.
    pub async fn promote_here(
        &self,
        who: &CallCredentials,
        learner: MemberId,
    ) -> Result<Vec<Member>, Refusal> {
        self.access.require_root(who).await?;
        self.handle.linearize().await?;
        let progress = self.handle.progress().await?;
        let promoted = async {
            let matched = |id| progress.get(&id).map(|&index| index.0 as f64).ok_or(Refusal::MemberNotFound);
            if matched(learner)? < matched(self.handle.id())? * LEARNER_PROGRESS_MIN {
                tracing::warn!("requested-member-id" = %learner, "rejecting promote learner: learner is not ready");
                return Err(Refusal::LearnerNotReady);
            }
            self.change(MemberChange::Promote(learner)).await
        };
        if let Err(refusal) = promoted.await {
            metrics::PROMOTION_FAILURES.with_label_values(&[refusal.to_string()]).inc();
            return Err(refusal);
        }
        metrics::PROMOTIONS.inc();
        Ok(self.handle.state().cluster.membership.members.values().cloned().collect())
    }

    /// Checks and proposes a change. Returns the encoded `MemberListResponse` from apply.
    async fn change(&self, change: MemberChange) -> Result<Vec<u8>, Refusal> {
        let _guard = self.one_at_a_time.lock().await;
        if let Err(refusal) = self.check_quorum(&change) {
            log_rejection(&change, refusal);
            return Err(refusal);
        }
        let answer = self.handle.change_members(&change).await;
        log_outcome(&change, &answer);
        match answer? {
            WriteAnswer::Complete(members) => Ok(members),
            WriteAnswer::Outline(_) => unreachable!("a change of members reads no keys"),
        }
    }

    fn check_quorum(&self, change: &MemberChange) -> Result<(), Refusal> {
        let voters = {
            let membership = &self.handle.state().cluster.membership;
            let record = |id: &MemberId| {
                membership.members.get(id).cloned().unwrap_or(Member { id: *id, ..Member::default() })
            };
            membership.voters.iter().map(record).collect()
        };
        let active_since = |id| self.handle.transport.active_since(id);
        let is_steady = |id| {
            id == self.handle.id() || active_since(id).is_some_and(|since| since.elapsed() >= STEADY_AFTER)
        };
        let is_down = |id| id != self.handle.id() && active_since(id).is_none();
        let quorum = QuorumCheck { voters, is_strict: self.is_strict, is_steady, is_down };
        quorum.check(change)
    }

    fn reply_with<'a>(&self, members: impl IntoIterator<Item = &'a Member>) -> GrpcReply {
        let members = members.into_iter().map(Into::into).collect();
        GrpcReply::of(&MemberListResponse {
            header: Some(self.handle.shared.header_fields().header(Revision::ZERO)),
            members,
        })
    }
}

fn log_outcome(change: &MemberChange, answer: &Result<WriteAnswer, Refusal>) {
    let kind = match change {
        MemberChange::Add(member) if member.is_learner => "ConfChangeAddLearnerNode",
        MemberChange::Add(_) | MemberChange::Promote(_) => "ConfChangeAddNode",
        MemberChange::Update { .. } => "ConfChangeUpdateNode",
        MemberChange::Remove(_) => "ConfChangeRemoveNode",
    };
    match answer {
        Ok(_) => tracing::info!(
            "raft-conf-change" = kind,
            "raft-conf-change-node-id" = %change.id(),
            "applied a configuration change through raft"
        ),
        Err(error) => tracing::warn!(
            "raft-conf-change" = kind,
            "raft-conf-change-node-id" = %change.id(),
            %error,
            "a change of members failed"
        ),
    }
}

fn log_rejection(change: &MemberChange, error: Refusal) {
    let message = match (change, error) {
        (MemberChange::Add(_), Refusal::NotEnoughStarted) => {
            "rejecting member add request; not enough healthy members"
        }
        (MemberChange::Add(_), Refusal::Unhealthy) => {
            "rejecting member add request; local member has not been connected to majority peers, reconfigure breaks \
             active quorum"
        }
        (MemberChange::Promote(_), Refusal::NotEnoughStarted) => {
            "rejecting member promote request; not enough healthy members"
        }
        (MemberChange::Remove(_), Refusal::NotEnoughStarted) => {
            "rejecting member remove request; not enough healthy members"
        }
        (MemberChange::Remove(_), Refusal::Unhealthy) => {
            "rejecting member remove request; local member has not been connected to all peers, reconfigure breaks \
             active quorum"
        }
        _ => "refused a change of members",
    };
    tracing::warn!("requested-member-id" = %change.id(), %error, "{message}");
}

/// Parses and sorts a member's peer URLs. There must be at least one, and all must be valid.
fn normalised(urls: &[String]) -> Result<Vec<String>, Refusal> {
    let parsed = urls.iter().map(|url| url.parse()).collect::<Result<Vec<Url>, _>>();
    let mut urls = parsed.map_err(|_| Refusal::BadMemberUrls)?;
    if urls.is_empty() {
        return Err(Refusal::BadMemberUrls);
    }
    urls.sort();
    Ok(urls.iter().map(Url::to_string).collect())
}

/// Decides whether the cluster would still have a working quorum after a change.
struct QuorumCheck<Steady, Down> {
    voters: Vec<Member>,
    /// The value of `--strict-reconfig-check`.
    is_strict: bool,
    /// Whether a voter is this member, or has been connected for [`STEADY_AFTER`].
    is_steady: Steady,
    /// Whether a voter is a peer that is not connected.
    is_down: Down,
}

impl<Steady: Fn(MemberId) -> bool, Down: Fn(MemberId) -> bool> QuorumCheck<Steady, Down> {
    fn check(&self, change: &MemberChange) -> Result<(), Refusal> {
        let id = change.id();
        let size = self.voters.len();
        let others = || self.voters.iter().filter(move |voter| voter.id != id);
        // Raft uses id 0 to mean no member, and an entry that named it could not be applied.
        if id == MemberId::default() {
            return Err(Refusal::MemberNotFound);
        }
        if matches!(change, MemberChange::Remove(_)) && others().count() == 0 {
            return Err(Refusal::NotEnoughStarted);
        }
        if !self.is_strict {
            return Ok(());
        }

        // A member has a name once it has started for the first time.
        let started = others().filter(|voter| !voter.attributes.name.is_empty()).count();
        let steady = self.voters.iter().filter(|voter| (self.is_steady)(voter.id)).count();
        match change {
            // There is no other way to get from one member to two.
            MemberChange::Add(_) if size == 1 => Ok(()),
            MemberChange::Add(new) => {
                if !new.is_learner {
                    require_majority(started, size + 1, Refusal::NotEnoughStarted)?;
                }
                require_majority(steady, size + 1, Refusal::Unhealthy)
            }
            MemberChange::Promote(_) => require_majority(started + 1, size + 1, Refusal::NotEnoughStarted),
            MemberChange::Remove(_) if others().count() < size => {
                require_majority(started, size - 1, Refusal::NotEnoughStarted)?;
                if (self.is_down)(id) {
                    return Ok(());
                }
                require_majority(steady.saturating_sub(1), size - 1, Refusal::Unhealthy)
            }
            // These leave the set of voters as it is.
            MemberChange::Remove(_) | MemberChange::Update { .. } => Ok(()),
        }
    }
}

fn require_majority(count: usize, voters: usize, refusal: Refusal) -> Result<(), Refusal> {
    if count > voters / 2 { Ok(()) } else { Err(refusal) }
}

#[cfg(test)]
mod tests {
    use retcd_formats::Attributes;

    use super::*;

    /// One letter a voter, with ids from 1: `u` is up, `d` has gone down, `n` has never started.
    fn check(voters: &str, change: MemberChange) -> Result<(), Refusal> {
        let letter = |id: MemberId| voters.as_bytes()[id.0 as usize - 1];
        let voter = |id| {
            let name = if letter(MemberId(id)) == b'n' { "" } else { "named" }.to_owned();
            Member {
                id: MemberId(id),
                attributes: Attributes { name, ..Default::default() },
                ..Default::default()
            }
        };
        let is_steady = |id| letter(id) == b'u';
        let is_down = |id| letter(id) != b'u';
        QuorumCheck {
            voters: (1..=voters.len() as u64).map(voter).collect(),
            is_strict: true,
            is_steady,
            is_down,
        }
        .check(&change)
    }

    #[test]
    fn changes_that_would_lose_the_quorum_are_refused() {
        let add = || MemberChange::Add(Member { id: MemberId(9), ..Default::default() });
        let remove = |id| MemberChange::Remove(MemberId(id));
        assert_eq!(check("u", add()), Ok(()));
        assert_eq!(check("uuu", add()), Ok(()));
        assert_eq!(check("uun", add()), Err(Refusal::NotEnoughStarted));
        assert_eq!(check("uud", add()), Err(Refusal::Unhealthy));
        assert_eq!(check("uud", remove(3)), Ok(()));
        assert_eq!(check("uud", remove(2)), Err(Refusal::Unhealthy));
        assert_eq!(check("uun", remove(2)), Err(Refusal::NotEnoughStarted));
        assert_eq!(check("u", remove(1)), Err(Refusal::NotEnoughStarted));
        assert_eq!(check("uuu", remove(0)), Err(Refusal::MemberNotFound));
    }
}
