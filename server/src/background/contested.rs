//! Counts and logs contested entries. Those are entries that releases of etcd apply differently, so that
//! their outcome was only inferred from the peers' versions. The core's comparer checks that inference.

use std::time::Duration;

use retcd_core::Contested;
use retcd_telemetry::metrics::events as metrics;

use crate::runtime::MemberHandle;

/// The least time between two reports. Any client of an etcd member can cause contested entries.
const PAUSE: Duration = Duration::from_secs(5);

/// Runs until the member stops.
pub async fn report(handle: MemberHandle) {
    let mut seen = Contested::default();
    while handle.wait_for_contested(seen).await.is_ok() {
        let contested = handle.state().contested;
        let count = contested.count - seen.count;
        seen = contested;
        metrics::CONTESTED_ENTRIES.inc_by(count);
        tracing::warn!(
            count,
            "last-index" = contested.last_index.0,
            "applied entries that releases of etcd do not all apply alike, as this cluster's etcd members would"
        );
        tokio::time::sleep(PAUSE).await;
    }
}
