//! The proxy's HTTP routes. `/metrics` relays the metrics of a member, and `/proxy/metrics` has the proxy's
//! own. `/health` and `/proxy/health` both report whether a read reaches a quorum.

use std::io;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode};
use retcd_client::{Client, Error, Refusal};
use retcd_config::Url;
use retcd_net::{Body, Handler, Remote, SocketOptions, respond};
use retcd_tls::{Connector, DialOptions};
use serde_json::json;

use super::PprofHandler;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(1);
const METRICS_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct HttpRoutes {
    client: Client,
    http: retcd_net::HttpClient,
    /// The URL scheme for endpoints that were given without one.
    scheme: &'static str,
    pprof: Option<PprofHandler>,
}

impl HttpRoutes {
    pub fn new(
        client: &Client,
        dialing: Option<DialOptions>,
        pprof: Option<PprofHandler>,
    ) -> io::Result<HttpRoutes> {
        let scheme = if dialing.is_some() { "https" } else { "http" };
        let http = retcd_net::HttpClient::new(SocketOptions::default())
            .with_tls(Some(Connector::for_http1(&dialing.unwrap_or_default())?));
        Ok(HttpRoutes { client: client.with_timeout(HEALTH_TIMEOUT), http, scheme, pprof })
    }

    /// Whether a read reaches a quorum. The proxy has no user, so a refusal for that is as good as an answer.
    async fn health(&self) -> Response<Body> {
        let (status, health) = match self.client.get("a").await {
            Ok(_) | Err(Error::Refused(Refusal::PermissionDenied | Refusal::UserEmpty)) => {
                (StatusCode::OK, json!({"health": "true", "reason": ""}))
            }
            Err(error) => (
                StatusCode::SERVICE_UNAVAILABLE,
                json!({"health": "false", "reason": format!("GET ERROR:{error}")}),
            ),
        };
        let mut response = respond::ok(respond::JSON, health.to_string());
        *response.status_mut() = status;
        response
    }

    /// Relays the metrics of the first member that answers.
    async fn metrics(&self) -> Response<Body> {
        let mut cause = String::new();
        for endpoint in self.client.endpoints() {
            let ask = async {
                let url = if endpoint.contains("://") {
                    endpoint.parse()
                } else {
                    format!("{}://{endpoint}", self.scheme).parse()
                };
                let url: Url = url.map_err(io::Error::other)?;
                self.http
                    .send(&url, Request::get("/metrics").body(Body::default()).expect("the path is valid"))
                    .await
            };
            match tokio::time::timeout(METRICS_TIMEOUT, ask).await.unwrap_or_else(|late| Err(late.into())) {
                Ok(response) if response.status().is_success() => {
                    return respond::ok(retcd_telemetry::metrics::CONTENT_TYPE, response.into_body());
                }
                Ok(response) => cause = format!("{endpoint} answers {}", response.status()),
                Err(error) => cause = format!("{endpoint}: {error}"),
            }
        }
        respond::error(StatusCode::BAD_GATEWAY, format_args!("no member gives its metrics; {cause}"))
    }
}

impl Handler for HttpRoutes {
    async fn handle(&self, request: Request<Body>, _: &Remote) -> Response<Body> {
        match (request.uri().path(), self.pprof) {
            ("/health" | "/proxy/health", _) if request.method() != Method::GET => {
                respond::only_allows("GET")
            }
            ("/health" | "/proxy/health", _) => self.health().await,
            ("/metrics", _) => self.metrics().await,
            ("/proxy/metrics", _) => respond::ok(
                retcd_telemetry::metrics::CONTENT_TYPE,
                retcd_telemetry::metrics::render_for_proxy(),
            ),
            (path, Some(pprof)) if path.starts_with("/debug/pprof") => pprof(request.uri().clone()).await,
            _ => respond::not_found(),
        }
    }
}
