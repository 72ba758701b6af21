//! Counts the defragmentations that succeed, on all members together.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use retcd_core::BackendRequest;

/// How many defragmentations have succeeded.
#[derive(Default)]
pub struct Defragmentations(Arc<AtomicU64>);

impl Defragmentations {
    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn request(&self) -> BackendRequest {
        let succeeded = Arc::clone(&self.0);
        BackendRequest::Defragment(Box::new(move |outcome| {
            if outcome.is_ok() {
                succeeded.fetch_add(1, Ordering::Relaxed);
            }
        }))
    }
}
