//! The pauses between attempts, for calls, connections and watches.

use std::time::Duration;

const PAUSE_FIRST: Duration = Duration::from_millis(10);
const PAUSE_MAX: Duration = Duration::from_secs(1);

/// Exponential backoff. The pauses are jittered, so that clients do not all retry at once.
pub(crate) struct Backoff(Duration);

impl Backoff {
    pub fn new() -> Backoff {
        Backoff(PAUSE_FIRST)
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.0.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        self.0 = PAUSE_MAX.min(self.0 * 2);
    }
}
