//! Probes whether the cluster has a leader, for callers that send the `hasleader` header. The proxy's own
//! streams wait for a new leader without reporting an error, so they cannot tell. Probes are sent only while
//! some caller needs the answer, or the last probe failed.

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
/// The leader counts as lost after this many failed probes in a row, or one for each endpoint if that is
/// more. An election takes less time.
const FAILED_PROBES_MAX: usize = 3;

pub(super) struct LeaderMonitor {
    is_lost: watch::Sender<bool>,
    /// Whether a call has required a leader since the last probe. That call may have ended already.
    was_asked: Arc<AtomicBool>,
}

impl LeaderMonitor {
    /// Starts the task that probes. It ends once the monitor is dropped.
    pub fn spawn(client: &Client) -> LeaderMonitor {
        let is_lost = watch::Sender::new(false);
        let was_asked = Arc::<AtomicBool>::default();
        tokio::spawn(probe_while_monitored(client.clone(), is_lost.clone(), Arc::clone(&was_asked)));
        LeaderMonitor { is_lost, was_asked }
    }

    /// Fails if the leader is lost now. Otherwise returns a future that completes when it is lost. For a
    /// caller that needs no leader, this never fails and the future never completes.
    pub fn lost(&self, is_needed: bool) -> Result<impl Future<Output = Status> + Send + use<>, Status> {
        self.was_asked.fetch_or(is_needed, Ordering::Relaxed);
        let is_lost = if is_needed { Some(self.is_lost.subscribe()) } else { None };
        if is_lost.as_ref().is_some_and(|is_lost| *is_lost.borrow()) {
            return Err(retcd_rpc::status(Refusal::NoLeader));
        }
        Ok(async move {
            if let Some(mut is_lost) = is_lost {
                _ = is_lost.wait_for(|is_lost| *is_lost).await;
            } else {
                std::future::pending::<()>().await;
            }
            retcd_rpc::status(Refusal::NoLeader)
        })
    }
}

async fn probe_while_monitored(client: Client, is_lost: watch::Sender<bool>, was_asked: Arc<AtomicBool>) {
    let mut failures = 0;
    // The monitor holds the other sender.
    while is_lost.sender_count() > 1 {
        tokio::time::sleep(PROBE_PAUSE).await;
        let was_asked_recently = was_asked.swap(false, Ordering::Relaxed);
        let is_wanted = was_asked_recently || is_lost.receiver_count() > 0 || failures > 0;
        if is_wanted && !has_leader(&client).await {
            failures += 1;
        } else {
            failures = 0;
        }
        is_lost.send_if_modified(|published| {
            let is_lost_now = failures >= FAILED_PROBES_MAX.max(client.endpoints().len());
            let has_changed = *published != is_lost_now;
            *published = is_lost_now;
            has_changed
        });
    }
}

/// Sends one probe. A member checks for a leader before it checks the caller, so any status but `Unavailable`
/// means that it has one.
async fn has_leader(client: &Client) -> bool {
    let mut probe =
        tonic::Request::new(RangeRequest { key: "health".into(), serializable: true, ..Default::default() });
    probe.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
    let answer = tokio::time::timeout(PROBE_PAUSE, KvClient::new(client.transport()).range(probe)).await;
    answer.is_ok_and(|answer| answer.err().is_none_or(|status| status.code() != tonic::Code::Unavailable))
}
