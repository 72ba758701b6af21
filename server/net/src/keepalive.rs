//! Detects that an HTTP/2 client is gone.
//!
//! As in Go, only a silent client is pinged, and anything that it then sends counts as the answer. The ping itself
//! can wait a long time behind the data of a busy connection.

use std::task::{Context, Waker};
use std::time::Duration;

use tokio::time::{Instant, sleep};

/// Returns once the client has been silent for `interval`, and then for `patience` after a ping.
pub(crate) async fn until_silent(
    mut pings: h2::PingPong,
    interval: Duration,
    patience: Duration,
    last_heard: impl Fn() -> Instant,
) {
    loop {
        let heard = last_heard();
        sleep(interval.saturating_sub(heard.elapsed())).await;
        if last_heard() != heard {
            continue;
        }
        // h2 allows one ping at a time. If the last is still unanswered, it stands for this one.
        _ = pings.poll_pong(&mut Context::from_waker(Waker::noop()));
        _ = pings.send_ping(h2::Ping::opaque());
        let pinged = Instant::now();
        while last_heard() == heard {
            let time_left = patience.saturating_sub(pinged.elapsed());
            if time_left.is_zero() {
                return;
            }
            sleep(time_left.min(interval)).await;
        }
    }
}
