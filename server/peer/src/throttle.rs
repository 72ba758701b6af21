//! Limits how often a line is logged. A refused peer dials again twenty times a second, and would otherwise
//! flood the log.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub const fn new() -> Throttle {
        Throttle(Mutex::new(None))
    }

    /// Whether a line may be logged now. If so, the next must wait.
    pub fn try_acquire(&self) -> bool {
        let mut last = self.0.lock();
        let is_due = last.is_none_or(|last| last.elapsed() >= INTERVAL);
        if is_due {
            *last = Some(Instant::now());
        }
        is_due
    }
}
