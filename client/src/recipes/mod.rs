//! Coordination built from keys, leases and watches.
//!
//! The keys are those of etcd's Go client, `etcdctl` and the Lock and Election services, so all of them
//! can contend with each other.
//!
//! | Recipe | Keys |
//! |---|---|
//! | [`Mutex`], [`Election`] | `NAME/LEASE`, the lease in hex. The oldest holds or leads |
//! | [`RwLock`] | `NAME/read/TIME` and `NAME/write/TIME`, in nanoseconds |
//! | [`Barrier`] | `NAME` |
//! | [`DoubleBarrier`] | `NAME/waiters/TIME` and `NAME/ready` |
//! | [`Queue`] | `NAME/TIME` |
//! | [`PriorityQueue`] | `NAME/PRIORITY/SEQUENCE` and `__NAME/PRIORITY` |

mod barrier;
mod claim;
mod election;
mod lock;
mod queue;
mod session;
mod stm;

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use bytes::Bytes;

pub use self::barrier::{Barrier, DoubleBarrier, Entered};
pub use self::claim::Guard;
pub use self::election::{Election, Leadership};
pub use self::lock::{Mutex, RwLock};
pub use self::queue::{PriorityQueue, Queue};
pub use self::session::Session;
pub use self::stm::{Isolation, Stm};
use crate::keys::join;
use crate::pb::range_request::{SortOrder, SortTarget};
use crate::pb::watch_create_request::FilterType;
use crate::pb::{KeyValue, ResponseHeader};
use crate::{Client, Get, Keys, Refusal, Result, Watch};

/// Waits for a change after the revision of `seen`. It also returns if that revision was compacted, so
/// callers must read again.
async fn wait_for_change(client: &Client, watch: Watch, seen: Option<ResponseHeader>) -> Result<()> {
    let mut watcher = client.watch(watch.start_revision(seen.unwrap_or_default().revision + 1)).await?;
    match watcher.message().await {
        Err(error) if error.refusal() != Some(Refusal::Compacted) => Err(error),
        _ => Ok(()),
    }
}

/// Waits until `get` finds nothing, watching only the key that it found first.
async fn wait_until_none(client: &Client, get: Get) -> Result<()> {
    loop {
        let found = client.send(get.clone().limit(1).keys_only()).await?;
        let Some(KeyValue { key, .. }) = found.kvs.first() else { return Ok(()) };
        wait_for_change(client, Watch::new(key).filter(FilterType::Noput), found.header).await?;
    }
}

fn oldest_first(keys: Keys) -> Get {
    Get::new(keys).sort(SortTarget::Create, SortOrder::Ascend)
}

/// A key `PREFIX/TIME`, with the time in nanoseconds. This process never makes the same one twice.
fn timed_key(prefix: &[u8]) -> Bytes {
    static LAST: AtomicU64 = AtomicU64::new(0);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    LAST.fetch_max(now, Ordering::Relaxed);
    join(prefix, format!("/{}", LAST.fetch_add(1, Ordering::Relaxed)))
}
