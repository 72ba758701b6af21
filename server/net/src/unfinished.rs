//! A bound on the memory that half-sent requests hold, over all connections of the process.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, timeout_at};

use crate::Body;

const TOTAL_BYTES_MAX: usize = 256 << 20;
/// This much of each request is not counted, so that small requests pass however much others hold.
const FREE_BYTES: usize = 16 << 10;

/// How long a request that is counted may take to arrive. Without a limit, clients that have gone silent
/// would keep all others out.
const TIME_MAX: Duration = Duration::from_secs(60);

static TOTAL_BYTES: AtomicUsize = AtomicUsize::new(0);

/// One request's share of the total. Dropping it releases that share.
#[derive(Default)]
pub struct PartialRequestQuota {
    bytes: usize,
    deadline: Option<Instant>,
}

impl PartialRequestQuota {
    /// Like [`Body::chunk`], for a reader that already holds `bytes` of a request. The total may reach at
    /// least four requests of `bytes_max`. Past that, or on a timeout, the error is
    /// [`io::ErrorKind::QuotaExceeded`].
    pub async fn next_chunk(
        &mut self,
        body: &mut Body,
        bytes: usize,
        bytes_max: usize,
    ) -> io::Result<Option<Bytes>> {
        let refusal = |cause: &str| io::Error::new(io::ErrorKind::QuotaExceeded, cause);
        let total = self.count(bytes.saturating_sub(FREE_BYTES));
        if total > TOTAL_BYTES_MAX.max(bytes_max.saturating_mul(4)) {
            return Err(refusal("too many large requests are being sent at once; try again"));
        }
        let Some(deadline) = self.deadline else { return body.chunk().await };
        let late = |_| refusal("this request has taken over a minute to send; try again");
        Box::pin(timeout_at(deadline, body.chunk())).await.map_err(late)?
    }

    /// Sets this request's share to `bytes`. Returns the new total if the share has grown, and otherwise 0.
    fn count(&mut self, bytes: usize) -> usize {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes < before {
            // The previous request is complete, and these bytes belong to the next one.
            self.deadline = None;
            TOTAL_BYTES.fetch_sub(before - bytes, Ordering::Relaxed);
        }
        if bytes > 0 {
            self.deadline.get_or_insert_with(|| Instant::now() + TIME_MAX);
        }
        if bytes > before {
            TOTAL_BYTES.fetch_add(bytes - before, Ordering::Relaxed) + bytes - before
        } else {
            0
        }
    }
}

impl Drop for PartialRequestQuota {
    fn drop(&mut self) {
        self.count(0);
    }
}
