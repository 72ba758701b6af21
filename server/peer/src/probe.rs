//! Measures the round trip to a peer, and how far its clock is off. The results go only to metrics and the
//! log.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::{Method, Response};
use jiff::{SignedDuration, Timestamp};
use retcd_net::{Body, respond};
use serde::{Deserialize, Serialize};

use crate::link::PeerLink;

pub(crate) const PATH: &str = "/raft/probing";
const INTERVAL: Duration = Duration::from_secs(4);
const DRIFT_MAX: SignedDuration = SignedDuration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Answer {
    #[serde(rename = "OK")]
    ok: bool,
    #[serde(rename = "Now")]
    now: String,
}

pub(crate) fn answer() -> Response<Body> {
    let answer = Answer { ok: true, now: Timestamp::now().to_string() };
    respond::ok(respond::JSON, retcd_formats::go_json::to_string(&answer))
}

pub(crate) async fn probe_forever(link: Arc<PeerLink>) {
    let round_trips =
        retcd_telemetry::metrics::peers::ROUND_TRIP_SECONDS.with_label_values(&[link.id.to_string()]);
    let mut was_drifting = false;
    let mut was_healthy = true;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let start = Instant::now();
        let sent_at = Timestamp::now();
        let answer = tokio::time::timeout(INTERVAL, probe(&link)).await.map_err(io::Error::from).flatten();
        if was_healthy && let Err(error) = &answer {
            tracing::warn!("remote-peer-id" = %link.id, %error, "prober detected unhealthy status");
        }
        was_healthy = answer.is_ok();
        let Ok(their_time) = answer else { continue };
        round_trips.observe(start.elapsed().as_secs_f64());
        // With equal clocks, the peer's time would lie between the sending of the probe and now.
        let drift = sent_at.duration_since(their_time).max(their_time.duration_since(Timestamp::now()));
        if drift > DRIFT_MAX && !was_drifting {
            tracing::warn!("remote-peer-id" = %link.id, "clock-drift" = format!("{drift:#}"), "prober found high clock drift");
        }
        was_drifting = drift > DRIFT_MAX;
    }
}

async fn probe(link: &PeerLink) -> io::Result<Timestamp> {
    let response = link.exchange(link.local.request(Method::GET, PATH, Body::default())).await?;
    let answer: Answer = serde_json::from_slice(&response.into_body().collect(4096).await?)?;
    answer.now.parse().map_err(io::Error::other)
}
