//! The gRPC service as the JSON gateway calls it. A closing gate fails the waiting calls of an HTTP/2
//! connection by itself. The gateway's may have come over HTTP/1 or a WebSocket, so they are failed here.

use std::sync::Arc;

use http::{Request, Response};
use retcd_gateway::GatewayBackend;
use retcd_net::{Body, Handler, Remote};

use super::grpc_handler::{Grpc, failure_response};
use crate::grpc::{CallError, Code};

pub struct GrpcForGateway(pub Arc<Grpc>);

impl Handler for GrpcForGateway {
    async fn handle(&self, request: Request<Body>, remote: &Remote) -> Response<Body> {
        let gate = &self.0.api.handle.gate;
        let closing = gate.next_closing();
        let fenced = async {
            closing.cancelled().await;
            if gate.is_stopping() {
                // At a stop, the calls under way get some time to finish.
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            biased;
            response = self.0.handle(request, remote) => response,
            () = fenced => failure_response(&CallError::new(Code::Unavailable, retcd_net::grpc::INTERRUPTED)),
        }
    }
}

impl GatewayBackend for GrpcForGateway {
    async fn reserve(&self, bytes: usize) -> Result<Box<dyn Send + Sync>, String> {
        let permit = self.0.api.acquire_for_read(bytes, "use gRPC").await;
        Ok(Box::new(permit.map_err(|failure| failure.to_string())?))
    }
}
