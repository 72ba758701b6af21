//! The HTTP routes of the client, peer and metrics ports. A client port passes gRPC requests to
//! `grpc_handler`, and serves the JSON gateway, the health checks, the metrics and the debug pages beside them.

pub mod debug;
mod gateway_backend;
mod grpc_handler;
mod health;
mod metrics;
mod origins;
mod peers;
pub mod profile;

use std::sync::Arc;

use futures_util::future::Either;
use http::{Method, Request, Response, StatusCode};
use retcd_config::MemberConfig;
use retcd_formats::go_json;
use retcd_gateway::JsonGateway;
use retcd_net::{Body, Handler, Remote, respond};
use retcd_peer::queries::Versions;

use self::gateway_backend::GrpcForGateway;
pub use self::grpc_handler::Grpc;
use self::metrics::Scraper;
use self::origins::Origins;
pub use self::peers::PeerRoutes;
use crate::healing::report;
use crate::listeners::{ConnectionLimits, MemberTls};
use crate::runtime::MemberHandle;

/// The routes of a client port. It serves only one of the two if `--listen-client-http-urls` has split them.
pub struct ClientRoutes {
    pub grpc: Option<Arc<Grpc>>,
    pub web: Option<Arc<WebRoutes>>,
}

/// The routes of a client port other than gRPC.
pub struct WebRoutes {
    monitoring: Arc<MonitoringRoutes>,
    origins: Origins,
    gateway: Option<JsonGateway<GrpcForGateway>>,
    trusts_common_names: bool,
    serves_profiles: bool,
}

/// The metrics and health checks, which are all that a metrics port serves. They need no authentication.
pub struct MonitoringRoutes {
    handle: MemberHandle,
    scraper: Scraper,
}

impl Handler for ClientRoutes {
    fn handle(&self, request: Request<Body>, remote: &Remote) -> impl Future<Output = Response<Body>> + Send {
        if let Some(grpc) = &self.grpc
            && retcd_net::is_grpc(&request)
        {
            Either::Left(grpc.handle(request, remote))
        } else {
            Either::Right(Box::pin(async {
                match &self.web {
                    Some(web) => web.handle(request, remote).await,
                    None => respond::not_found(),
                }
            }))
        }
    }
}

impl WebRoutes {
    pub fn new(monitoring: &Arc<MonitoringRoutes>, grpc: &Arc<Grpc>, config: &MemberConfig) -> WebRoutes {
        WebRoutes {
            monitoring: Arc::clone(monitoring),
            origins: Origins::new(config),
            gateway: config.enable_grpc_gateway.then(|| {
                JsonGateway::new(Arc::new(GrpcForGateway(Arc::clone(grpc))), grpc.message_bytes_max)
            }),
            trusts_common_names: config.client_cert_auth,
            serves_profiles: config.enable_pprof || config.log_level == "debug",
        }
    }

    async fn handle(&self, request: Request<Body>, remote: &Remote) -> Response<Body> {
        if let Some(refusal) = self.origins.refuse_host(&request, remote) {
            return refusal;
        }
        let handle = &self.monitoring.handle;
        let cors_headers = self.origins.cors_headers(&request);
        let mut response = match request.uri().path() {
            _ if request.method() == Method::OPTIONS => Response::default(),
            "/version" => versions(handle, &request),
            path if path.starts_with("/debug/") && handle.gate.is_closed() => {
                respond::error(StatusCode::SERVICE_UNAVAILABLE, report::why_not_serving(&handle.shared))
            }
            "/debug/vars" => debug::vars(handle),
            path if self.serves_profiles && path.starts_with(profile::PREFIX) => {
                profile::handle(request.into_parts().0.uri).await
            }
            path if retcd_gateway::covers(path) => self.through_gateway(request, remote).await,
            _ => self.monitoring.handle(request, remote).await,
        };
        response.headers_mut().extend(cors_headers);
        response
    }

    async fn through_gateway(&self, request: Request<Body>, remote: &Remote) -> Response<Body> {
        let Some(gateway) = &self.gateway else { return respond::not_found() };
        let expects_login =
            self.trusts_common_names && remote.common_name.as_ref().is_some_and(|name| !name.is_empty());
        if expects_login && self.monitoring.handle.state().auth.is_enabled() {
            let cause = "CommonName of client sending a request against gateway will be ignored and not used as expected";
            return respond::error(StatusCode::BAD_REQUEST, cause);
        }
        gateway.handle(request, remote).await
    }
}

impl MonitoringRoutes {
    pub fn new(
        handle: &MemberHandle,
        config: &MemberConfig,
        connection_limits: ConnectionLimits,
        tls: MemberTls,
    ) -> MonitoringRoutes {
        MonitoringRoutes {
            handle: handle.clone(),
            scraper: Scraper::new(handle, config, connection_limits, tls),
        }
    }
}

impl Handler for MonitoringRoutes {
    async fn handle(&self, request: Request<Body>, _: &Remote) -> Response<Body> {
        match request.uri().path() {
            "/metrics" => self.scraper.scrape().await,
            _ => health::handle(&self.handle, &request.into_parts().0).await,
        }
    }
}

/// Answers `/version`, on a client or a peer port.
fn versions(handle: &MemberHandle, request: &Request<Body>) -> Response<Body> {
    if request.method() != Method::GET {
        return respond::only_allows("GET");
    }
    let announced = handle.announced_version();
    let cluster = handle.state().cluster.clone();
    let stored = cluster.version().and_then(|version| version.storage_version());
    let versions = Versions {
        etcdserver: announced.announced().to_owned(),
        etcdcluster: cluster
            .membership
            .version
            .map_or("not_decided".to_owned(), |version| version.to_string()),
        storage: announced
            .storage_version()
            .map(|_| stored.map_or("unknown".to_owned(), |version| version.to_string())),
        retcd: None,
    };
    respond::ok(respond::JSON, go_json::to_string(&versions))
}
