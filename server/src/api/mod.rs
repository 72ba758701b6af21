//! etcd's gRPC services, one to a module. This file makes the checks that are common to all calls, routes
//! each call to its service, and ends streams when the member stops, is fenced or loses its leader.
//!
//! While the gate of the client ports is closed, only the calls that report on the member are served.

mod accounts;
mod backup;
mod buffered;
mod health;
mod kv;
mod leases;
mod maintenance;
mod members;
mod range;
mod recipes;
mod watch;
mod write_answers;
mod writes;

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use retcd_config::MemberConfig;
use retcd_core::SharedState;
use retcd_formats::etcdserverpb::MemberListRequest;
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::{GrpcMethod, Refusal};
use retcd_net::UnsentBytes;
use retcd_peer::PeerClient;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::accounts::AuthService;
use self::health::HealthService;
use self::kv::KvService;
pub use self::leases::LeaseService;
use self::maintenance::MaintenanceService;
pub use self::maintenance::{defragment, hash_kv};
pub use self::members::ClusterService;
use self::recipes::Recipes;
use self::watch::WatchService;
use crate::auth::{Authenticator, CallCredentials, TokenProvider};
use crate::grpc::{CallError, Code, GrpcReply, RequestReader, Result};
use crate::healing::report;
use crate::limits::MemoryPermit;
use crate::runtime::MemberHandle;

pub struct Api {
    kv: KvService,
    watches: WatchService,
    pub leases: LeaseService,
    pub members: Arc<ClusterService>,
    maintenance: MaintenanceService,
    accounts: AuthService,
    recipes: Recipes,
    health: HealthService,
    pub handle: MemberHandle,
    stopping: CancellationToken,
}

/// What is known about a call from its headers and its connection.
pub struct CallContext {
    pub method: GrpcMethod,
    pub credentials: CallCredentials,
    /// Whether the client wants the call to fail when this member has no leader.
    pub requires_leader: bool,
    /// Counts the response bytes that the connection has yet to send.
    pub unsent: UnsentBytes,
}

/// The size of the largest message that is read at all. One between `--max-request-bytes` and this size is
/// read, so that it can be refused with etcd's own error.
pub fn message_bytes_max(config: &MemberConfig) -> usize {
    config.max_request_bytes.saturating_add(retcd_net::OVERSIZE_BYTES_READ as u64) as usize
}

impl Api {
    /// Cancelling `stopping` ends locks and campaigns, which have no time limit. Streams end when the client
    /// ports begin to stop.
    pub fn new(
        handle: &MemberHandle,
        queries: &PeerClient,
        config: &MemberConfig,
        tokens: TokenProvider,
        stopping: CancellationToken,
    ) -> Api {
        let access = Authenticator::new(handle, tokens, config);
        let kv = KvService::new(handle, &access, config);
        let health = HealthService::new(&handle.gate);
        health.log_status();
        let leases = LeaseService::new(handle, &access, queries);
        Api {
            watches: WatchService::new(handle, &access, config),
            members: Arc::new(ClusterService::new(handle, &access, queries, config)),
            maintenance: MaintenanceService::new(handle, &access, &health, queries, config),
            accounts: AuthService::new(handle, &access, config),
            recipes: Recipes::new(handle, &kv, &leases),
            handle: handle.clone(),
            kv,
            leases,
            health,
            stopping,
        }
    }

    /// Reserves memory for a buffered response. `alternative` is the advice to give if it can never fit.
    pub async fn acquire_for_read(&self, bytes: usize, alternative: &str) -> Result<MemoryPermit> {
        range::acquire_memory(&self.handle, bytes, alternative).await
    }

    /// Runs one call. The three most frequent methods are dispatched here, and the others in `route`.
    pub async fn call(&self, call: &CallContext, requests: RequestReader) -> Result<GrpcReply> {
        let CallContext { method, credentials, requires_leader, unsent } = call;
        if self.handle.gate.is_closed() {
            return Box::pin(self.call_while_fenced(call, requests)).await;
        }
        let learner_serves = matches!(method, GrpcMethod::Range | GrpcMethod::Status | GrpcMethod::Snapshot);
        if !learner_serves && self.handle.is_learner() {
            return Err(Refusal::NotForLearner.into());
        }
        if *requires_leader && self.handle.shared.leader().is_none() {
            return Err(Refusal::NoLeader.into());
        }
        let outcome = match method {
            GrpcMethod::Range => self.kv.range(credentials, requests.only().await?, unsent).await,
            GrpcMethod::Put => self.kv.put(credentials, requests.only().await?, unsent).await,
            GrpcMethod::Txn => self.kv.encoded_txn(credentials, requests.only_encoded().await?, unsent).await,
            // The other methods are boxed, or every call's future would be as large as the largest of theirs.
            _ => Box::pin(self.call_other(call, requests)).await,
        };
        match outcome {
            Ok(GrpcReply::Stream(stream)) => {
                let shared = Arc::clone(&self.handle.shared);
                Ok(GrpcReply::Stream(stream.map_err(move |failure| invite_retry(failure, &shared)).boxed()))
            }
            Ok(buffered) => Ok(buffered),
            Err(failure) => Err(invite_retry(failure, &self.handle.shared)),
        }
    }

    /// Serves what is needed to learn of the fence, and refuses all else.
    async fn call_while_fenced(&self, call: &CallContext, requests: RequestReader) -> Result<GrpcReply> {
        let who = &call.credentials;
        match call.method {
            GrpcMethod::Status => self.maintenance.status(who).await,
            // The list needs a login if auth is on, and a member without its db cannot tell whether it is.
            GrpcMethod::MemberList if !report::lacks_db(&self.handle.shared) => {
                let request: MemberListRequest = requests.only().await?;
                if request.linearizable {
                    return Err(self.not_serving());
                }
                self.members.list(who, request).await
            }
            GrpcMethod::HealthCheck => self.health.check(requests.only().await?),
            GrpcMethod::HealthWatch => {
                let closing = self.handle.gate.next_closing();
                let changes = self.health.watch(requests.only().await?);
                let requires_leader = false;
                Ok(changes.until(interruption(closing, self.handle.clone(), requires_leader)))
            }
            _ => Err(self.not_serving()),
        }
    }

    fn not_serving(&self) -> CallError {
        let cause = report::why_not_serving(&self.handle.shared);
        CallError::Unprocessed(format!("etcdserver: {cause}; ask another member"))
    }

    async fn call_other(&self, call: &CallContext, requests: RequestReader) -> Result<GrpcReply> {
        // The gate is looked at again with the token in hand, so that no stream misses a closing.
        let closing = self.handle.gate.next_closing();
        if self.handle.gate.is_closed() {
            return Err(self.not_serving());
        }
        let routed = self.route(call, requests);
        let reply = if call.method.waits_for_other_client() {
            self.stopping.run_until_cancelled(routed).await.ok_or(Refusal::Stopped)??
        } else {
            routed.await?
        };
        if matches!(reply, GrpcReply::Buffered(_)) {
            return Ok(reply);
        }
        Ok(reply.until(interruption(closing, self.handle.clone(), call.requires_leader)))
    }

    async fn route(&self, call: &CallContext, requests: RequestReader) -> Result<GrpcReply> {
        let CallContext { method, credentials: who, unsent, .. } = call;
        let Api { kv, watches, leases, members, maintenance, accounts, recipes, health, .. } = self;
        match method {
            GrpcMethod::Range | GrpcMethod::Put | GrpcMethod::Txn => unreachable!("these have a shorter way"),
            GrpcMethod::RangeStream => kv.range_stream(who, requests.only().await?).await,
            GrpcMethod::DeleteRange => kv.delete_range(who, requests.only().await?, unsent).await,
            GrpcMethod::Compact => kv.compact(who, requests.only().await?).await,
            GrpcMethod::Watch => Ok(watches.open(who, requests)),

            GrpcMethod::LeaseGrant => leases.grant(who, requests.only().await?).await.map(GrpcReply::encoded),
            GrpcMethod::LeaseRevoke => leases.revoke(who, requests.only().await?).await,
            GrpcMethod::LeaseKeepAlive => Ok(leases.keep_alive(who, requests)),
            GrpcMethod::LeaseTimeToLive => leases.time_to_live(who, requests.only().await?).await,
            GrpcMethod::LeaseLeases => leases.list(who).await,

            GrpcMethod::MemberAdd => members.add(who, requests.only().await?).await,
            GrpcMethod::MemberRemove => members.remove(who, requests.only().await?).await,
            GrpcMethod::MemberUpdate => members.update(who, requests.only().await?).await,
            GrpcMethod::MemberList => members.list(who, requests.only().await?).await,
            GrpcMethod::MemberPromote => members.promote(who, requests.only().await?).await,

            GrpcMethod::Alarm => maintenance.alarm(who, requests.only().await?).await,
            GrpcMethod::Status => maintenance.status(who).await,
            GrpcMethod::Defragment => maintenance.defragment(who).await,
            GrpcMethod::Hash => maintenance.hash(who).await,
            GrpcMethod::HashKV => maintenance.hash_kv(who, requests.only().await?).await,
            GrpcMethod::Snapshot => maintenance.backup(who).await,
            GrpcMethod::MoveLeader => maintenance.move_leader(who, requests.only().await?).await,
            GrpcMethod::Downgrade => maintenance.downgrade(who, requests.only().await?).await,

            GrpcMethod::AuthStatus => accounts.status(who).await,
            GrpcMethod::Authenticate => accounts.log_in(requests.only().await?).await,
            GrpcMethod::UserAdd => accounts.add_user(who, requests.only().await?).await,
            GrpcMethod::UserChangePassword => accounts.change_password(who, requests.only().await?).await,
            GrpcMethod::UserGet => accounts.user(who, requests.only().await?).await,
            GrpcMethod::UserList => accounts.users(who).await,
            GrpcMethod::RoleAdd => accounts.add_role(who, requests.only().await?).await,
            GrpcMethod::RoleGet => accounts.role(who, requests.only().await?).await,
            GrpcMethod::RoleList => accounts.roles(who).await,
            GrpcMethod::AuthEnable => {
                accounts.change(who, AdminRequest::AuthEnable(requests.only().await?)).await
            }
            GrpcMethod::AuthDisable => {
                accounts.change(who, AdminRequest::AuthDisable(requests.only().await?)).await
            }
            GrpcMethod::UserDelete => {
                accounts.change(who, AdminRequest::UserDelete(requests.only().await?)).await
            }
            GrpcMethod::UserGrantRole => {
                accounts.change(who, AdminRequest::UserGrantRole(requests.only().await?)).await
            }
            GrpcMethod::UserRevokeRole => {
                accounts.change(who, AdminRequest::UserRevokeRole(requests.only().await?)).await
            }
            GrpcMethod::RoleDelete => {
                accounts.change(who, AdminRequest::RoleDelete(requests.only().await?)).await
            }
            GrpcMethod::RoleGrantPermission => accounts.grant_permission(who, requests.only().await?).await,
            GrpcMethod::RoleRevokePermission => {
                accounts.change(who, AdminRequest::RoleRevokePermission(requests.only().await?)).await
            }

            GrpcMethod::Lock => recipes.lock(who, requests.only().await?).await,
            GrpcMethod::Unlock => recipes.unlock(who, requests.only().await?).await,
            GrpcMethod::Campaign => recipes.campaign(who, requests.only().await?).await,
            GrpcMethod::Proclaim => recipes.proclaim(who, requests.only().await?).await,
            GrpcMethod::Leader => recipes.leader(who, requests.only().await?).await,
            GrpcMethod::Observe => Ok(recipes.observe(who, requests.only().await?)),
            GrpcMethod::Resign => recipes.resign(who, requests.only().await?).await,

            GrpcMethod::HealthCheck => health.check(requests.only().await?),
            GrpcMethod::HealthWatch => Ok(health.watch(requests.only().await?)),
        }
    }
}

/// Turns a failure for damage into Unavailable while healing is expected. Go clients repeat a read or a watch
/// on another member after that, and never after DataLoss.
fn invite_retry(failure: CallError, shared: &SharedState) -> CallError {
    match failure {
        CallError::Damage(cause) if shared.expects_healing() => CallError::Other(Code::Unavailable, cause),
        failure => failure,
    }
}

/// Resolves when a stream must end early: when the member stops or is fenced, which both cancel `closing`,
/// or, if the client requires a leader, when the member has had none for three election timeouts. A
/// partitioned member would otherwise look like a cluster in which nothing happens.
async fn interruption(closing: CancellationToken, handle: MemberHandle, requires_leader: bool) -> CallError {
    let leaderless = async {
        if !requires_leader {
            return std::future::pending().await;
        }
        let mut leader = handle.leader_changes();
        while leader.wait_for(Option::is_none).await.is_ok() {
            if timeout(3 * handle.election_timeout, leader.wait_for(Option::is_some)).await.is_err() {
                return Refusal::NoLeader;
            }
        }
        Refusal::Stopped
    };
    match closing.run_until_cancelled(leaderless).await {
        Some(refusal) => refusal.into(),
        None if handle.gate.is_stopping() => Refusal::Stopped.into(),
        None => {
            let cause = report::why_not_serving(&handle.shared);
            CallError::new(Code::Unavailable, format_args!("etcdserver: {cause}; ask another member"))
        }
    }
}
