//! The budget for the memory that clients can make a member use.
//!
//! It is divided into fixed pools for reads, watches and proposals, so that no number of readers can stop a
//! write. A read or a proposal holds a permit from its pool for as long as it uses the memory.

use std::sync::Arc;

use retcd_config::{MEMORY_BUDGET_BYTES_MIN, MemberConfig};
use retcd_formats::Refusal;
use retcd_telemetry::metrics::events::BUDGET_REFUSALS;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// A pool counts memory in units of this size, because a semaphore's permit can hold at most `u32::MAX`
/// units.
const UNIT_BYTES: usize = 1024;

pub struct Budget {
    pub reads: MemoryPool,
    /// The share of the watches. It needs no permits, because the watches count their queued events and stay
    /// within it by themselves.
    pub watch_bytes: usize,
    pub proposals: MemoryPool,
}

#[derive(Clone)]
pub struct MemoryPool {
    pub name: &'static str,
    units: u32,
    free: Arc<Semaphore>,
}

/// The right to use some memory. Dropping the permit returns the memory to its pool.
pub struct MemoryPermit(OwnedSemaphorePermit);

impl Budget {
    pub fn new(config: &MemberConfig) -> Budget {
        let bytes = match config.memory_budget_bytes {
            0 => (super::machine::memory_bytes() / 4).max(MEMORY_BUDGET_BYTES_MIN),
            given => given,
        };
        Budget {
            reads: MemoryPool::new("reads", bytes / 2),
            watch_bytes: usize::try_from(bytes / 4).unwrap_or(usize::MAX),
            proposals: MemoryPool::new("proposals", bytes / 4),
        }
    }

    pub fn pools(&self) -> [&MemoryPool; 2] {
        [&self.reads, &self.proposals]
    }
}

impl MemoryPool {
    fn new(name: &'static str, bytes: u64) -> MemoryPool {
        let units = u32::try_from(bytes / UNIT_BYTES as u64).unwrap_or(u32::MAX);
        MemoryPool { name, units, free: Arc::new(Semaphore::new(units as usize)) }
    }

    pub fn bytes(&self) -> usize {
        self.units as usize * UNIT_BYTES
    }

    pub fn bytes_in_use(&self) -> usize {
        self.bytes() - self.free.available_permits() * UNIT_BYTES
    }

    /// Waits until `bytes` are free, behind those who asked earlier. A request for more than the pool holds
    /// takes the whole pool.
    pub async fn acquire(&self, bytes: usize) -> MemoryPermit {
        let permit = Arc::clone(&self.free).acquire_many_owned(self.units_of(bytes)).await;
        MemoryPermit(permit.expect("the semaphore is never closed"))
    }

    pub fn try_acquire(&self, bytes: usize) -> Option<MemoryPermit> {
        Arc::clone(&self.free).try_acquire_many_owned(self.units_of(bytes)).ok().map(MemoryPermit)
    }

    /// Counts a refused request in the metrics, and returns etcd's error for an overload.
    pub fn refusal(&self) -> Refusal {
        BUDGET_REFUSALS.with_label_values(&[self.name]).inc();
        Refusal::TooManyRequests
    }

    fn units_of(&self, bytes: usize) -> u32 {
        bytes.div_ceil(UNIT_BYTES).min(self.units as usize) as u32
    }
}

impl MemoryPermit {
    /// Returns all but `bytes` to the pool.
    pub fn shrink_to(&mut self, bytes: usize) {
        let surplus_units = self.0.num_permits().saturating_sub(bytes.div_ceil(UNIT_BYTES));
        drop(self.0.split(surplus_units));
    }
}
