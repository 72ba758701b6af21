//! gRPC's own health service. Only the server as a whole, whose name is empty, has a status.

use retcd_net::ConnectionGate;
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

/// The health service. It counts the outages in progress, and reports SERVING while there is none and the
/// gate of the client ports is open.
#[derive(Clone)]
pub struct HealthService {
    outages: watch::Sender<usize>,
    gate: ConnectionGate,
}

/// Makes the health service report NOT_SERVING until it is dropped.
pub struct Outage {
    health: HealthService,
}

/// The stream of a health watch: the current status, and then each change of it.
struct HealthChanges {
    /// `None` for a service that has no status.
    outages: Option<watch::Receiver<usize>>,
    /// The stream ends if this closes, so only its opening has to be followed.
    gate: ConnectionGate,
    /// The status that was sent last.
    sent: Option<i32>,
}

impl HealthService {
    pub fn new(gate: &ConnectionGate) -> HealthService {
        HealthService { outages: watch::Sender::new(0), gate: gate.clone() }
    }

    pub fn begin_outage(&self) -> Outage {
        self.outages.send_modify(|outages| *outages += 1);
        self.log_status();
        Outage { health: self.clone() }
    }

    pub fn log_status(&self) {
        let status = if self.status() == SERVING { "SERVING" } else { "NOT_SERVING" };
        tracing::info!(service = "", status, "grpc service status changed");
    }

    pub fn check(&self, request: HealthRequest) -> Result<GrpcReply> {
        match request.service.as_str() {
            "" => Ok(GrpcReply::of(&HealthResponse { status: self.status() })),
            _ => Err(CallError::new(Code::NotFound, "unknown service")),
        }
    }

    pub fn watch(&self, request: HealthRequest) -> GrpcReply {
        let outages = request.service.is_empty().then(|| self.outages.subscribe());
        HealthChanges { outages, gate: self.gate.clone(), sent: None }.into_reply()
    }

    fn status(&self) -> i32 {
        if self.gate.is_closed() { NOT_SERVING } else { status(*self.outages.borrow()) }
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
            Some(_) if self.sent.is_none() && self.gate.is_closed() => Some(NOT_SERVING),
            Some(outages) => {
                self.gate.wait_until_open().await;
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
