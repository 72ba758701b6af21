//! Closes the gate of the client ports at each fence, and opens it when the member may serve again.
//!
//! A member that is fenced before it has finished its start keeps the gate closed until it has done that too.

use std::sync::Arc;

use parking_lot::Mutex;
use retcd_core::SharedState;
use retcd_net::ConnectionGate;

pub(super) struct GateControl {
    gate: ConnectionGate,
    shared: Arc<SharedState>,
    progress: Mutex<GateProgress>,
}

#[derive(Default)]
struct GateProgress {
    /// How many fences the gate has been closed for.
    fences: u64,
    has_started: bool,
}

impl GateControl {
    pub fn new(gate: &ConnectionGate, shared: &Arc<SharedState>) -> GateControl {
        GateControl { gate: gate.clone(), shared: Arc::clone(shared), progress: Mutex::default() }
    }

    pub fn finish_start(&self) {
        self.progress.lock().has_started = true;
        self.follow_fence();
    }

    /// Brings the gate in line with the member's condition.
    pub fn follow_fence(&self) {
        // The condition is read under the lock, so that an older one never overrides a newer.
        let mut progress = self.progress.lock();
        let status = self.shared.condition.status();
        // The fences are counted, because one that is lifted already must still end the calls that it met.
        if status.fences != progress.fences {
            progress.fences = status.fences;
            self.gate.close();
        }
        if status.fence.is_none() && progress.has_started {
            self.gate.open();
        }
    }
}
