//! A waker that only notes that it has been woken. Simulated threads and calls sleep on one, so a wake-up that the
//! core forgets shows as a cluster that does not get on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};

pub struct WakeFlag {
    is_woken: Arc<IsWoken>,
    pub waker: Waker,
}

struct IsWoken(AtomicBool);

impl WakeFlag {
    /// It starts out woken.
    pub fn new() -> WakeFlag {
        let is_woken = Arc::new(IsWoken(AtomicBool::new(true)));
        WakeFlag { waker: Waker::from(Arc::clone(&is_woken)), is_woken }
    }

    pub fn is_woken(&self) -> bool {
        self.is_woken.0.load(Ordering::Relaxed)
    }

    /// Says whether it has been woken since this was last called.
    pub fn take(&self) -> bool {
        self.is_woken.0.swap(false, Ordering::Relaxed)
    }
}

impl Wake for IsWoken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}
