//! Counts the response bytes that a connection's client has yet to take. h2 queues a whole response whatever
//! the client's window, so handlers use this count to stop producing more.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use tokio::sync::Notify;

const BYTES_MAX: usize = 64 << 20;
/// Smaller responses are not counted, since they take no more memory than their calls did.
const COUNTED_BYTES_MIN: usize = 4 << 10;

/// The count for one connection. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct UnsentBytes(Arc<UnsentCounter>);

#[derive(Debug, Default)]
struct UnsentCounter {
    bytes: AtomicUsize,
    drained: Notify,
}

/// A response's bytes, which are subtracted from the count when they are dropped.
struct CountedResponse(Bytes, UnsentBytes);

impl UnsentBytes {
    pub fn has_room(&self) -> bool {
        self.0.bytes.load(Ordering::Acquire) < BYTES_MAX
    }

    /// Waits until [`UnsentBytes::has_room`] holds.
    pub async fn room(&self) {
        loop {
            let drained = self.0.drained.notified();
            if self.has_room() {
                return;
            }
            drained.await;
        }
    }

    /// Counts `answer` as unsent until the returned bytes are dropped.
    pub(crate) fn count(&self, answer: Bytes) -> Bytes {
        if answer.len() < COUNTED_BYTES_MIN {
            return answer;
        }
        self.0.bytes.fetch_add(answer.len(), Ordering::AcqRel);
        Bytes::from_owner(CountedResponse(answer, self.clone()))
    }
}

impl AsRef<[u8]> for CountedResponse {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for CountedResponse {
    fn drop(&mut self) {
        let CountedResponse(answer, UnsentBytes(shared)) = self;
        // Waiters are woken only when the count falls below half the limit, and so once for many responses.
        let before = shared.bytes.fetch_sub(answer.len(), Ordering::AcqRel);
        if before >= BYTES_MAX / 2 && before - answer.len() < BYTES_MAX / 2 {
            shared.drained.notify_waiters();
        }
    }
}
