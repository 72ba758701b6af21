//! Runs work that takes milliseconds or more on blocking threads, away from those that serve clients.

use std::sync::Arc;

use retcd_config::MemberConfig;
use tokio::sync::Semaphore;
use tokio::task::{JoinError, spawn_blocking};

/// Runs one kind of blocking work on at most half of the cores, so a flood of it leaves room for the rest.
#[derive(Clone)]
pub struct BlockingPool(Arc<Semaphore>);

impl BlockingPool {
    pub fn new(config: &MemberConfig) -> BlockingPool {
        BlockingPool(Arc::new(Semaphore::new(super::threads(config).div_ceil(2))))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let permit = Arc::clone(&self.0).acquire_owned().await;
        // The permit moves into the task, because the work goes on even if the caller is cancelled.
        let task = spawn_blocking(move || {
            let _permit = permit;
            work()
        });
        task.await
    }
}
