//! Whether the cluster has a leader, for the callers that require one. The proxy's own streams would
//! wait out any loss in silence.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use retcd_client::pb::RangeRequest;
use retcd_client::{Client, Refusal};
use retcd_rpc::kv_client::KvClient;
use tokio::sync::watch;
use tonic::Status;
use tonic::metadata::MetadataValue;

const PROBE_PAUSE: Duration = Duration::from_secs(1);
/// In a row, and at least one for each member. An election is over sooner.
const FAILED_PROBES_MAX: usize = 3;

pub(super) struct LeaderMonitor {
    is_lost: watch::Sender<bool>,
    /// Since the last probe, by a call that may have ended.
    was_asked: Arc<AtomicBool>,
}

impl LeaderMonitor {
    pub fn spawn(client: &Client) -> LeaderMonitor {
        let (is_lost, client) = (watch::Sender::new(false), client.clone());
        let was_asked = Arc::<AtomicBool>::default();
        let leader = LeaderMonitor { is_lost: is_lost.clone(), was_asked: Arc::clone(&was_asked) };
        tokio::spawn(async move {
            let mut failures = 0;
            while is_lost.sender_count() > 1 {
                tokio::time::sleep(PROBE_PAUSE).await;
                let is_wanted =
                    was_asked.swap(false, Ordering::Relaxed) || is_lost.receiver_count() > 0 || failures > 0;
                failures = if is_wanted && !has_leader(&client).await { failures + 1 } else { 0 };
                is_lost.send_if_modified(|was| {
                    let is = failures >= FAILED_PROBES_MAX.max(client.endpoints().len());
                    std::mem::replace(was, is) != is
                });
            }
        });
        leader
    }

    /// Fails if there is none now. The future ends when there is none any more.
    pub fn lost(&self, is_needed: bool) -> Result<impl Future<Output = Status> + Send + use<>, Status> {
        self.was_asked.fetch_or(is_needed, Ordering::Relaxed);
        let (refusal, is_lost) =
            (|| retcd_rpc::status(Refusal::NoLeader), is_needed.then(|| self.is_lost.subscribe()));
        if is_lost.as_ref().is_some_and(|is_lost| *is_lost.borrow()) {
            return Err(refusal());
        }
        Ok(async move {
            match is_lost {
                Some(mut is_lost) => _ = is_lost.wait_for(|is_lost| *is_lost).await,
                None => std::future::pending().await,
            }
            refusal()
        })
    }
}

/// A member checks for a leader before it checks who asks, so any other refusal means that it has one.
async fn has_leader(client: &Client) -> bool {
    let mut probe =
        tonic::Request::new(RangeRequest { key: "health".into(), serializable: true, ..Default::default() });
    probe.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    let answer = tokio::time::timeout(PROBE_PAUSE, KvClient::new(client.transport()).range(probe)).await;
    answer.is_ok_and(|answer| answer.err().is_none_or(|status| status.code() != tonic::Code::Unavailable))
}
