//! The Maintenance service: alarms, status, defragmentation, hashes, backups, leadership transfer and
//! downgrades. The background jobs hash and defragment through this module too.

use std::sync::Arc;
use std::time::Instant;

use futures_util::future::join_all;
use retcd_config::{Gate, MemberConfig};
use retcd_core::{Cluster, FlushedDb, LoggedChange};
use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::downgrade_request::DowngradeAction;
use retcd_formats::etcdserverpb::{
    AlarmRequest, AlarmResponse, AlarmType, DefragmentResponse, DowngradeInfo, DowngradeRequest,
    DowngradeResponse, HashKvRequest, HashKvResponse, HashResponse, MoveLeaderRequest, MoveLeaderResponse,
    ResponseHeader, StatusResponse,
};
use retcd_formats::logpb::SetDowngrade;
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::{EtcdVersion, MemberId, Refusal, Revision, Version};
use retcd_mvcc::KvHash;
use retcd_peer::PeerClient;
use retcd_telemetry::metrics::events as metrics;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{HealthService, backup, writes};
use crate::auth::{Authenticator, CallCredentials};
use crate::grpc::{CallError, Code, GrpcReply, Result};
use crate::healing::report;
use crate::runtime::MemberHandle;

pub struct MaintenanceService {
    handle: MemberHandle,
    access: Authenticator,
    queries: PeerClient,
    /// Set if the health service is to report NOT_SERVING during a defragmentation.
    health: Option<HealthService>,
    quota_bytes: u64,
}

/// Returns the hash of the keys at `revision`, where 0 means the newest, and the store's current revision.
pub async fn hash_kv(handle: &MemberHandle, revision: Revision) -> Result<(KvHash, Revision)> {
    let view = Arc::clone(&handle.state().view);
    let _timer = metrics::HASH_KV_SECONDS.start_timer();
    spawn_blocking(move || Ok((view.hash_kv(revision)?, view.revision()))).await?
}

/// Defragments the db, with etcd's log lines and metrics.
pub async fn defragment(handle: &MemberHandle) -> Result<()> {
    let size = || handle.state().view.committed_db().reader.size_bytes();
    let start = Instant::now();
    let before = size();
    tracing::info!("starting defragment");
    let in_use = || handle.state().view.committed_db().reader.in_use_bytes();
    tracing::info!(
        "current-db-size-bytes" = before,
        "current-db-size-in-use-bytes" = in_use(),
        "defragmenting"
    );
    metrics::DEFRAGMENTING.inc();
    let outcome = handle.defragment().await;
    metrics::DEFRAGMENTING.dec();
    if let Err(error) = outcome? {
        tracing::warn!(error, effect = "the db is as it was", "failed to defragment");
        return Err(CallError::new(Code::Unknown, error));
    }
    let took = start.elapsed();
    metrics::DEFRAGMENT_SECONDS.observe(took.as_secs_f64());
    tracing::info!(
        "current-db-size-bytes-diff" = size() as i64 - before as i64,
        "current-db-size-bytes" = size(),
        "current-db-size-in-use-bytes" = in_use(),
        ?took,
        "finished defragmenting directory"
    );
    tracing::info!("finished defragment");
    Ok(())
}

impl MaintenanceService {
    pub fn new(
        handle: &MemberHandle,
        access: &Authenticator,
        health: &HealthService,
        queries: &PeerClient,
        config: &MemberConfig,
    ) -> MaintenanceService {
        let health = config.gate(Gate::StopGRPCServiceOnDefrag).then(|| health.clone());
        MaintenanceService {
            handle: handle.clone(),
            access: access.clone(),
            queries: queries.clone(),
            health,
            quota_bytes: config.quota_backend_bytes,
        }
    }

    pub async fn alarm(&self, who: &CallCredentials, request: AlarmRequest) -> Result<GrpcReply> {
        if request.action == AlarmAction::Get as i32 {
            self.access.require_user(who).await?;
            self.handle.linearize().await?;
            let alarms = self.handle.state().alarms.list(request.alarm);
            return Ok(GrpcReply::of(&AlarmResponse { header: self.header(), alarms }));
        }
        let user = self.access.require_root(who).await?;
        // etcd's members crash on applying an action or an alarm that they do not know.
        AlarmAction::try_from(request.action).and(AlarmType::try_from(request.alarm)).map_err(|error| {
            CallError::new(Code::InvalidArgument, format_args!("etcdserver: alarm request has an {error}"))
        })?;
        writes::propose_small(&self.handle, LoggedChange::Store(StoreRequest::Alarm(request)), user.caller())
            .await
            .map(GrpcReply::encoded)
    }

    pub async fn status(&self, who: &CallCredentials) -> Result<GrpcReply> {
        let user = self.access.require_user(who).await?;
        let state = self.handle.state();
        let shared = &self.handle.shared;
        let reader = &state.view.committed_db().reader;
        let leader = shared.leader();
        let mut errors = Vec::new();
        if leader.is_none() {
            errors.push(Refusal::NoLeader.to_string());
        }
        for alarm in state.alarms.list(0) {
            errors.push(format!("memberID:{} alarm:{}", alarm.member_id, alarm.alarm().as_str_name()));
        }
        let is_root = state.auth.permit_admin(user.caller()).is_ok();
        errors.extend(report::status_errors(shared.condition.status(), shared.damage(), is_root));
        let downgrade = state.cluster.downgrade.clone().unwrap_or_default();
        let storage_version = state.cluster.version().and_then(EtcdVersion::storage_version);
        Ok(GrpcReply::of(&StatusResponse {
            header: self.header(),
            version: self.handle.announced_version().announced().to_owned(),
            db_size: reader.size_bytes() as i64,
            db_size_in_use: reader.in_use_bytes() as i64,
            db_size_quota: self.quota_bytes as i64,
            leader: leader.unwrap_or_default().0,
            raft_index: shared.commit().0,
            raft_term: shared.term().0,
            raft_applied_index: state.applied.0,
            errors,
            is_learner: self.handle.is_learner(),
            storage_version: storage_version.map(|version| version.to_string()).unwrap_or_default(),
            downgrade_info: Some(DowngradeInfo {
                enabled: downgrade.enabled,
                target_version: downgrade.target_version,
            }),
        }))
    }

    pub async fn defragment(&self, who: &CallCredentials) -> Result<GrpcReply> {
        self.access.require_root(who).await?;
        let handle = self.handle.clone();
        let health = self.health.clone();
        // The defragmentation goes on if the client cancels the call, so its metrics and the health status
        // are kept on a task of their own.
        let defragmented = tokio::spawn(async move {
            // A client that has just compacted expects that space back, so the compaction must finish first.
            let compacted = handle.state().view.compacted();
            handle.wait_for_physical_compaction(compacted).await?.map_err(CallError::Damage)?;
            let _outage = health.as_ref().map(HealthService::begin_outage);
            defragment(&handle).await
        });
        defragmented.await??;
        Ok(GrpcReply::of(&DefragmentResponse::default()))
    }

    pub async fn hash(&self, who: &CallCredentials) -> Result<GrpcReply> {
        self.access.require_root(who).await?;
        let FlushedDb { reader, revision } = self.flush().await?;
        let _timer = metrics::HASH_SECONDS.start_timer();
        let hash = spawn_blocking(move || reader.hash()).await??;
        Ok(GrpcReply::of(&HashResponse {
            header: Some(self.handle.shared.header_fields().header(revision)),
            hash,
        }))
    }

    pub async fn hash_kv(&self, who: &CallCredentials, request: HashKvRequest) -> Result<GrpcReply> {
        self.access.require_root(who).await?;
        let (KvHash { hash, revision, compact_revision }, current) =
            hash_kv(&self.handle, Revision(request.revision)).await?;
        let header = Some(self.handle.shared.header_fields().header(current));
        Ok(GrpcReply::of(&HashKvResponse {
            header,
            hash,
            compact_revision: compact_revision.0,
            hash_revision: revision.0,
        }))
    }

    pub async fn backup(&self, who: &CallCredentials) -> Result<GrpcReply> {
        self.access.require_root(who).await?;
        // A backup would fail at the damaged page, and by then no client can take it from another member.
        if let Some(damage) = self.handle.shared.damage()
            && self.handle.shared.expects_healing()
        {
            return Err(CallError::Damage(damage));
        }
        backup::send(self.flush().await?.reader)
    }

    pub async fn move_leader(&self, who: &CallCredentials, request: MoveLeaderRequest) -> Result<GrpcReply> {
        self.access.require_root(who).await?;
        let target = MemberId(request.target_id);
        if !self.handle.shared.is_leader() {
            return Err(Refusal::NotLeader.into());
        }
        if !self.handle.state().cluster.membership.voters.contains(&target) {
            return Err(Refusal::BadLeaderTransferee.into());
        }
        self.handle.requester.checkpoint_before_handing_over().await;
        self.handle.transfer_leadership(target).await?;
        Ok(GrpcReply::of(&MoveLeaderResponse::default()))
    }

    pub async fn downgrade(&self, who: &CallCredentials, request: DowngradeRequest) -> Result<GrpcReply> {
        self.access.require_root(who).await?;
        let action = DowngradeAction::try_from(request.action).map_err(|_| Refusal::UnknownMethod)?;
        let target = if action == DowngradeAction::Cancel {
            None
        } else {
            Some(request.version.parse::<Version>().map_err(|_| Refusal::WrongDowngradeVersionFormat)?)
        };
        self.handle.linearize().await?;
        let cluster = Arc::clone(&self.handle.state().cluster);
        let current = cluster.version().ok_or(Refusal::ClusterVersionUnavailable)?;
        let is_under_way = cluster.downgrade_target().is_some();
        let change = if let Some(target) = target {
            if Some(target) != current.downgrade_target().map(EtcdVersion::version) {
                return Err(Refusal::InvalidDowngradeTarget.into());
            }
            if is_under_way {
                return Err(Refusal::DowngradeInProgress.into());
            }
            // The Validate action only makes the checks above.
            (action == DowngradeAction::Enable)
                .then(|| SetDowngrade { enabled: true, version: target.to_string() })
        } else {
            // Once all members have downgraded, it is too late to cancel. etcd reports a success then, though
            // the cluster stays at the lower version.
            if !is_under_way || self.has_everyone_downgraded(&cluster).await {
                return Err(Refusal::NoDowngradeInProgress.into());
            }
            Some(SetDowngrade::default())
        };
        if let Some(change) = change {
            self.handle.propose_as_root(LoggedChange::Admin(AdminRequest::DowngradeSet(change))).await?;
        }
        Ok(GrpcReply::of(&DowngradeResponse { header: self.header(), version: current.to_string() }))
    }

    /// Whether every member announces the downgrade's target version. Members that are not pinned to a
    /// version follow a downgrade at once, so it can be over some seconds before the leader logs its end.
    async fn has_everyone_downgraded(&self, cluster: &Cluster) -> bool {
        let target = cluster.downgrade_target();
        if Some(self.handle.announced_version().version()) != target {
            return false;
        }
        let peers = self.handle.peers();
        let ask = |urls| timeout(self.handle.election_timeout, self.queries.versions(urls));
        let answers = join_all(peers.iter().map(|peer| ask(&peer.peer_urls))).await;
        answers.into_iter().all(|answer| matches!(answer, Ok(Ok(it)) if it.etcdserver.parse().ok() == target))
    }

    async fn flush(&self) -> Result<FlushedDb> {
        match self.handle.flush().await {
            Ok(flushed) => Ok(flushed),
            Err(cause) if self.handle.shared.damage().is_some() => Err(CallError::Damage(cause)),
            Err(cause) => Err(CallError::new(Code::Unavailable, cause)),
        }
    }

    fn header(&self) -> Option<ResponseHeader> {
        Some(self.handle.shared.header_fields().header(self.handle.state().view.revision()))
    }
}
