//! The gRPC proxy. This module starts it and routes each call: `kv` caches reads, `watch` and `renewals`
//! share streams to the cluster among clients, `members` answers for the member list, and `web` serves health
//! and metrics. All other calls are forwarded to a member as bytes.

mod cache;
mod calls;
mod flags;
mod kv;
mod leader;
mod members;
mod renewals;
mod watch;
mod web;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::{Request, Response, Uri};
use retcd_client::Client;
use retcd_client::pb::*;
use retcd_net::{Body, Handler, Remote, Shutdown};
use tonic::Status;

use self::calls::IncomingCall;
pub use self::flags::GrpcProxy;
use self::kv::KvProxy;
use self::leader::LeaderMonitor;
use self::members::ProxyMembers;
use self::renewals::SharedRenewals;
use self::watch::Feeds;
use self::web::HttpRoutes;

/// Answers the requests below `/debug/pprof`.
pub type PprofHandler = fn(Uri) -> BoxFuture<'static, Response<Body>>;

struct ProxyRoutes {
    /// The client for the cluster, which adds the prefix of `--namespace` to all keys.
    client: Client,
    kv: KvProxy,
    feeds: Feeds,
    renewals: SharedRenewals,
    members: Arc<ProxyMembers>,
    leader: LeaderMonitor,
    web: Arc<HttpRoutes>,
    request_bytes_max: usize,
    logs_calls: bool,
}

/// One caller of the proxy: a client that presents the caller's token, and whether the caller requires a
/// leader.
#[derive(Clone)]
struct ProxyCaller {
    client: Client,
    token: Option<String>,
    needs_leader: bool,
}

impl GrpcProxy {
    /// Serves until the future is dropped. Calls `on_ready` once the ports are open.
    pub async fn run(self, pprof: PprofHandler, on_ready: impl FnOnce()) -> io::Result<()> {
        self.check()?;
        let (main, metrics) = self.listeners()?;
        let client = self.client().await?.namespace(&self.namespace);
        let members = Arc::new(ProxyMembers::new(&client, &self));
        let web = Arc::new(HttpRoutes::new(&client, self.dialing(), self.enable_pprof.then_some(pprof))?);
        let routes = ProxyRoutes {
            kv: KvProxy::new(self.experimental_serializable_ordering),
            feeds: Feeds::default(),
            renewals: SharedRenewals::default(),
            members: Arc::clone(&members),
            leader: LeaderMonitor::spawn(&client),
            web: Arc::clone(&web),
            request_bytes_max: self.max_send_bytes,
            logs_calls: self.experimental_enable_grpc_logging,
            client: client.clone(),
        };
        tracing::info!(address = %main.url(), endpoints = ?client.endpoints(), "started gRPC proxy");
        let shutdown = Shutdown::default();
        let _closes_ports = shutdown.when_dropped();
        main.serve(Arc::new(routes), self.serve_options(), &shutdown)?;
        if let Some(metrics) = metrics {
            metrics.serve(web, self.serve_options(), &shutdown)?;
        }
        on_ready();
        tokio::join!(members.stay_registered(), sync_endpoints(&client, self.endpoints_auto_sync_interval));
        std::future::pending().await
    }
}

impl Handler for ProxyRoutes {
    async fn handle(&self, request: Request<Body>, remote: &Remote) -> Response<Body> {
        if !retcd_net::is_grpc(&request) {
            return self.web.handle(request, remote).await;
        }
        if self.logs_calls {
            tracing::info!(method = request.uri().path(), remote = ?remote.address, "received a call");
        }
        calls::serve(request, |request| self.call(request)).await
    }
}

impl ProxyRoutes {
    async fn call(&self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let caller = &self.caller(&request)?;
        let uri = request.uri().clone();
        let call = IncomingCall::new(request, self.request_bytes_max);
        let leaderless = self.leader.lost(caller.needs_leader)?;
        let packages = ["/etcdserverpb.", "/v3lockpb.", "/v3electionpb."];
        let method = packages.iter().find_map(|package| uri.path().strip_prefix(package)).unwrap_or_default();
        match method {
            "KV/Range" => call.unary(|range| self.kv.range(caller, range)).await,
            "KV/Put" => call.unary(|put| self.kv.put(caller, put)).await,
            "KV/DeleteRange" => call.unary(|delete| self.kv.delete(caller, delete)).await,
            "KV/Txn" => call.unary(|txn| self.kv.txn(caller, txn)).await,
            "KV/RangeStream" => call.server_streaming(|range| kv::range_stream(caller, range)).await,
            "Watch/Watch" => {
                let bytes_max = self.request_bytes_max;
                call.bidi_streaming(
                    |requests| watch::serve(self.feeds.clone(), caller.clone(), requests, bytes_max),
                    leaderless,
                )
                .await
            }
            "Lease/LeaseKeepAlive" => {
                call.bidi_streaming(|requests| self.renewals.serve(caller.clone(), requests), leaderless)
                    .await
            }
            "Lease/LeaseTimeToLive" => {
                call.unary(|asked: LeaseTimeToLiveRequest| caller.client.send(asked)).await
            }
            "Cluster/MemberList" if self.members.is_advertised() => {
                call.unary(|_: MemberListRequest| self.members.list()).await
            }
            // These may change any cached answer.
            "KV/Compact" | "Lease/LeaseRevoke" | "Lock/Lock" | "Lock/Unlock" | "Election/Campaign"
            | "Election/Proclaim" | "Election/Resign" => {
                self.kv.clearing_cache(call.forward(&self.client)).await
            }
            _ if changes_auth(method) => self.kv.clearing_cache(call.forward(&self.client)).await,
            _ => call.forward(&self.client).await,
        }
    }

    fn caller(&self, request: &Request<Body>) -> Result<ProxyCaller, Status> {
        let header = |name| {
            request.headers().get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).into_owned())
        };
        let token = header("token").or_else(|| header("authorization"));
        let client = match &token {
            Some(token) => self.client.with_token(token)?,
            None => self.client.clone(),
        };
        Ok(ProxyCaller { client, token, needs_leader: header("hasleader").as_deref() == Some("true") })
    }
}

/// Whether the method may change what a user is allowed to read.
fn changes_auth(method: &str) -> bool {
    let reads = ["Get", "List", "Status", "Authenticate"];
    method.starts_with("Auth/") && !reads.iter().any(|read| method.ends_with(read))
}

/// Takes the endpoints from the member list at each interval. Returns at once if the interval is zero.
async fn sync_endpoints(client: &Client, interval: Duration) {
    while !interval.is_zero() {
        tokio::time::sleep(interval).await;
        if let Err(error) = client.with_timeout(interval.max(Duration::from_secs(5))).sync_endpoints().await {
            tracing::warn!(%error, "cannot take the endpoints from the member list");
        }
    }
}
