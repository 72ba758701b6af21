//! etcd's JSON gateway: each request under `/v3/` becomes a gRPC call within the process, and its
//! answer becomes JSON. It knows the API only through its descriptors. Internal to retcd.
//!
//! ```
//! use std::sync::Arc;
//!
//! use http::{Request, Response};
//! use retcd_gateway::JsonGateway;
//! use retcd_net::{Body, Handler, Remote};
//!
//! struct Leaderless;
//! impl retcd_gateway::GatewayBackend for Leaderless {}
//! impl Handler for Leaderless {
//!     async fn handle(&self, _: Request<Body>, _: &Remote) -> Response<Body> {
//!         let refusal = Response::builder().header("grpc-status", 14).header("grpc-message", "no%20leader");
//!         refusal.body(Body::default()).unwrap()
//!     }
//! }
//! # tokio::runtime::Runtime::new()?.block_on(async {
//! let request = Request::post("/v3/kv/range").body(r#"{"key": "YQ=="}"#.into())?;
//! let response = JsonGateway::new(Arc::new(Leaderless), 1 << 20).handle(request, &Remote::default()).await;
//! assert_eq!(response.status(), 503);
//! assert_eq!(response.into_body().collect(100).await?, r#"{"code":14,"message":"no leader"}"#);
//! # Ok::<(), Box<dyn std::error::Error>>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod answers;
mod call;
mod requests;
mod routes;
mod scalars;
mod status;
mod transcode;
mod websocket;

use std::sync::Arc;

use http::{Method, Request, Response, StatusCode};
use retcd_net::{Body, Handler, Remote};
use tonic::Code;

use self::call::GatewayCall;
use self::requests::JsonRequestReader;
pub use self::routes::covers;
use self::status::GrpcStatus;

/// The gRPC service to which the gateway passes its calls.
pub trait GatewayBackend: Handler {
    /// Waits for a permit to use this much memory. The permit lasts until the result is dropped.
    fn reserve(&self, _bytes: usize) -> impl Future<Output = Result<Box<dyn Send + Sync>, String>> + Send {
        std::future::ready(Ok(Box::new(()) as _))
    }
}

pub struct JsonGateway<H> {
    grpc: Arc<H>,
    json_bytes_max: usize,
}

impl<H: GatewayBackend> JsonGateway<H> {
    /// `message_bytes_max` is the largest message that `grpc` takes.
    pub fn new(grpc: Arc<H>, message_bytes_max: usize) -> JsonGateway<H> {
        // Base64 adds a third. The rest is for field names and white space.
        JsonGateway { grpc, json_bytes_max: message_bytes_max.saturating_mul(2) }
    }

    async fn translate(&self, request: Request<Body>, remote: &Remote) -> Result<Response<Body>, GrpcStatus> {
        let method =
            routes::find(request.uri().path()).ok_or(GrpcStatus::new(Code::NotFound, "Not Found"))?;
        let call = GatewayCall::new(Arc::clone(&self.grpc), method, request.headers(), remote)?;
        if websocket::is_requested(&request) {
            return websocket::accept(request, call, self.json_bytes_max);
        }
        if request.method() != Method::POST {
            return Err(GrpcStatus::new(Code::Unimplemented, "Method Not Allowed"));
        }
        Ok(call.run(JsonRequestReader::new(request.into_body(), self.json_bytes_max).read_to_its_end()).await)
    }
}

impl<H: GatewayBackend> Handler for JsonGateway<H> {
    async fn handle(&self, request: Request<Body>, remote: &Remote) -> Response<Body> {
        self.translate(request, remote).await.unwrap_or_else(|status| status.response())
    }
}

fn json_response(status: StatusCode, body: impl Into<Body>) -> Response<Body> {
    let mut response = retcd_net::respond::ok(retcd_net::respond::JSON, body);
    *response.status_mut() = status;
    response
}
