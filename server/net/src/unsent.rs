//! What a connection's client has yet to take. HTTP/2 queues a whole answer whatever the client's window.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use tokio::sync::Notify;

const BYTES_MAX: usize = 64 << 20;
/// Smaller answers cost no more than their calls did.
const COUNTED_BYTES_MIN: usize = 4 << 10;

#[derive(Clone, Debug, Default)]
pub struct Unsent(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    bytes: AtomicUsize,
    drained: Notify,
}

struct Counted(Bytes, Unsent);

impl Unsent {
    pub fn has_room(&self) -> bool {
        self.0.bytes.load(Ordering::Acquire) < BYTES_MAX
    }

    pub async fn room(&self) {
        loop {
            let drained = self.0.drained.notified();
            if self.has_room() {
                return;
            }
            drained.await;
        }
    }

    /// Until the result is dropped.
    pub(crate) fn count(&self, answer: Bytes) -> Bytes {
        if answer.len() < COUNTED_BYTES_MIN {
            return answer;
        }
        self.0.bytes.fetch_add(answer.len(), Ordering::AcqRel);
        Bytes::from_owner(Counted(answer, self.clone()))
    }
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        let Counted(answer, Unsent(shared)) = self;
        // Not at once, so that those who wait are woken once for many answers.
        let before = shared.bytes.fetch_sub(answer.len(), Ordering::AcqRel);
        if before >= BYTES_MAX / 2 && before - answer.len() < BYTES_MAX / 2 {
            shared.drained.notify_waiters();
        }
    }
}
