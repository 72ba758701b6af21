//! Work that takes milliseconds or more, kept off the threads that serve clients.

use std::sync::Arc;

use retcd_config::Config;
use tokio::sync::Semaphore;
use tokio::task::{JoinError, spawn_blocking};

/// One kind of such work. It gets half of the cores at most, so a flood of it leaves room for the rest.
#[derive(Clone)]
pub struct BlockingPool(Arc<Semaphore>);

impl BlockingPool {
    pub fn new(config: &Config) -> BlockingPool {
        BlockingPool(Arc::new(Semaphore::new(super::threads(config).div_ceil(2))))
    }

    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let turn = Arc::clone(&self.0).acquire_owned().await;
        spawn_blocking(move || (work(), turn).0).await
    }
}
