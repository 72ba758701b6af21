//! gRPC's own health service. Only the server as a whole, whose name is empty, has a status.

use tokio::sync::watch;

use crate::grpc::{Code, Failure, Frames, Reply, Result, Source};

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

/// Counts the reasons not to serve.
#[derive(Clone, Default)]
pub struct Health(watch::Sender<usize>);

/// Lasts until it is dropped.
pub struct Outage(Health);

struct Changes {
    /// `None` for a service that has no status.
    outages: Option<watch::Receiver<usize>>,
    sent: Option<i32>,
}

impl Health {
    pub fn begin_outage(&self) -> Outage {
        self.0.send_modify(|outages| *outages += 1);
        self.log_status();
        Outage(self.clone())
    }

    pub fn log_status(&self) {
        let status = if *self.0.borrow() == 0 { "SERVING" } else { "NOT_SERVING" };
        tracing::info!(service = "", status, "grpc service status changed");
    }

    pub fn check(&self, request: HealthRequest) -> Result<Reply> {
        match request.service.as_str() {
            "" => Ok(Reply::of(&HealthResponse { status: status(*self.0.borrow()) })),
            _ => Err(Failure::new(Code::NotFound, "unknown service")),
        }
    }

    pub fn watch(&self, request: HealthRequest) -> Reply {
        Changes { outages: request.service.is_empty().then(|| self.0.subscribe()), sent: None }.into_reply()
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        self.0.0.send_modify(|outages| *outages -= 1);
        self.0.log_status();
    }
}

impl Source for Changes {
    async fn next(&mut self) -> Result<Option<Frames>> {
        self.sent = match &mut self.outages {
            Some(outages) => {
                outages.wait_for(|&now| Some(status(now)) != self.sent).await.ok().map(|now| status(*now))
            }
            None if self.sent.is_none() => Some(SERVICE_UNKNOWN),
            None => std::future::pending().await,
        };
        Ok(self.sent.map(|status| Frames::of(&HealthResponse { status })))
    }
}

fn status(outages: usize) -> i32 {
    if outages == 0 { SERVING } else { NOT_SERVING }
}
