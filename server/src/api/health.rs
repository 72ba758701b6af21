//! gRPC's own health service. Only the server as a whole, whose name is empty, has a status.

use tokio::sync::watch;

use crate::grpc::{BodyPiece, CallError, Code, GrpcReply, ReplySource, Result};

const SERVING: i32 = 1;
const NOT_SERVING: i32 = 2;
const SERVICE_UNKNOWN: i32 = 3;

#[derive(Clone, prost::Message)]
pub struct HealthRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Clone, prost::Message)]
struct HealthResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

/// The health service. It counts the outages in progress, and reports SERVING while there is none.
#[derive(Clone, Default)]
pub struct HealthService {
    outages: watch::Sender<usize>,
}

/// Makes the health service report NOT_SERVING until it is dropped.
pub struct Outage {
    health: HealthService,
}

/// The stream of a health watch: the current status, and then each change of it.
struct HealthChanges {
    /// `None` for a service that has no status.
    outages: Option<watch::Receiver<usize>>,
    /// The status that was sent last.
    sent: Option<i32>,
}

impl HealthService {
    pub fn begin_outage(&self) -> Outage {
        self.outages.send_modify(|outages| *outages += 1);
        self.log_status();
        Outage { health: self.clone() }
    }

    pub fn log_status(&self) {
        let status = if *self.outages.borrow() == 0 { "SERVING" } else { "NOT_SERVING" };
        tracing::info!(service = "", status, "grpc service status changed");
    }

    pub fn check(&self, request: HealthRequest) -> Result<GrpcReply> {
        match request.service.as_str() {
            "" => Ok(GrpcReply::of(&HealthResponse { status: status(*self.outages.borrow()) })),
            _ => Err(CallError::new(Code::NotFound, "unknown service")),
        }
    }

    pub fn watch(&self, request: HealthRequest) -> GrpcReply {
        HealthChanges { outages: request.service.is_empty().then(|| self.outages.subscribe()), sent: None }
            .into_reply()
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        self.health.outages.send_modify(|outages| *outages -= 1);
        self.health.log_status();
    }
}

impl ReplySource for HealthChanges {
    async fn next(&mut self) -> Result<Option<BodyPiece>> {
        self.sent = match &mut self.outages {
            Some(outages) => {
                let changed = outages.wait_for(|&count| Some(status(count)) != self.sent).await;
                changed.ok().map(|count| status(*count))
            }
            None if self.sent.is_none() => Some(SERVICE_UNKNOWN),
            None => std::future::pending().await,
        };
        Ok(self.sent.map(|status| BodyPiece::of(&HealthResponse { status })))
    }
}

fn status(outages: usize) -> i32 {
    if outages == 0 { SERVING } else { NOT_SERVING }
}
