//! A bound on the memory that half-sent requests hold, over all connections of the process.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use tokio::time::{Instant, timeout_at};

use crate::Body;

const TOTAL_BYTES_MAX: usize = 256 << 20;
/// So much of each request is not counted, so that small ones pass whatever others hold.
const FREE_BYTES: usize = 16 << 10;

/// For one that is counted, or clients that have gone silent would keep all others out.
const TIME_MAX: Duration = Duration::from_secs(60);

static TOTAL_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What one request has been counted for. Dropping it takes that off.
#[derive(Default)]
pub struct Unfinished {
    bytes: usize,
    deadline: Option<Instant>,
}

impl Unfinished {
    /// [`Body::chunk`], for a reader that holds `bytes` of a request. The bound is at least four requests of
    /// `bytes_max`, and past it the error is [`io::ErrorKind::QuotaExceeded`].
    pub async fn next_chunk(
        &mut self,
        body: &mut Body,
        bytes: usize,
        bytes_max: usize,
    ) -> io::Result<Option<Bytes>> {
        let refusal = |cause: &str| io::Error::new(io::ErrorKind::QuotaExceeded, cause);
        if self.count(bytes.saturating_sub(FREE_BYTES)) > TOTAL_BYTES_MAX.max(bytes_max.saturating_mul(4)) {
            return Err(refusal("too many large requests are being sent at once; try again"));
        }
        let Some(deadline) = self.deadline else { return body.chunk().await };
        let late = |_| refusal("this request has taken over a minute to send; try again");
        Box::pin(timeout_at(deadline, body.chunk())).await.map_err(late)?
    }

    /// Returns the total if this has added to it, and otherwise 0.
    fn count(&mut self, bytes: usize) -> usize {
        let before = std::mem::replace(&mut self.bytes, bytes);
        if bytes < before {
            // That request is whole, and these bytes are of the next.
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

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.count(0);
    }
}
