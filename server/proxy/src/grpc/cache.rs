//! A cache of range responses, from which later serializable reads are answered. A write through this proxy
//! invalidates the entries that it affects. Entries also expire, and the cache is bounded in entries and in
//! bytes.

use std::time::Duration;

use lru::LruCache;
use prost::Message;
use retcd_client::pb::{RangeRequest, RangeResponse};
use retcd_formats::KeyRange;
use retcd_telemetry::metrics::proxy::CACHE_KEYS;
use tokio::time::Instant;

const ENTRIES_MAX: usize = 2048;
const BYTES_MAX: usize = 64 << 20;
/// How long an entry is used. Writes that bypass the proxy, and expired leases, are seen after this at the
/// latest.
const AGE_MAX: Duration = Duration::from_secs(10);

pub(super) struct RangeCache {
    entries: LruCache<CacheKey, CacheEntry>,
    bytes: usize,
    /// Counts invalidations, so that the response to a read that overlapped with a write is not cached.
    epoch: u64,
}

/// The key includes the token, because only the cluster can decide what a user may read.
#[derive(PartialEq, Eq, Hash, Clone)]
pub(super) struct CacheKey {
    pub token: Option<String>,
    pub request: RangeRequest,
}

struct CacheEntry {
    answer: RangeResponse,
    bytes: usize,
    since: Instant,
}

impl RangeCache {
    pub fn new() -> RangeCache {
        RangeCache { entries: LruCache::unbounded(), bytes: 0, epoch: 0 }
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn get(&mut self, key: &CacheKey) -> Option<RangeResponse> {
        self.entries
            .get(key)
            .filter(|entry| entry.since.elapsed() < AGE_MAX)
            .map(|entry| entry.answer.clone())
    }

    /// Caches a response. `epoch` is the value from before the request was sent. If it has changed since, or
    /// the response is too large, the entry for this key is removed instead.
    pub fn insert(&mut self, key: CacheKey, answer: &RangeResponse, epoch: u64) {
        let bytes = answer.encoded_len() + key.request.encoded_len();
        let replaced = if epoch == self.epoch && bytes <= BYTES_MAX / 8 {
            self.bytes += bytes;
            self.entries.put(key, CacheEntry { answer: answer.clone(), bytes, since: Instant::now() })
        } else {
            self.entries.pop(&key)
        };
        self.bytes -= replaced.map_or(0, |old| old.bytes);
        while self.entries.len() > ENTRIES_MAX || self.bytes > BYTES_MAX {
            let (_, evicted) = self.entries.pop_lru().expect("it is not empty");
            self.bytes -= evicted.bytes;
        }
        CACHE_KEYS.set(self.entries.len() as i64);
    }

    /// Drops the answers that a change to these keys would alter.
    pub fn invalidate(&mut self, changed: &[KeyRange<'_>]) {
        let is_touched = |CacheKey { request, .. }: &&CacheKey| {
            let asked = KeyRange::new(&request.key, &request.range_end);
            request.revision <= 0 && changed.iter().any(|keys| keys.overlaps(asked))
        };
        let stale = Vec::from_iter(self.entries.iter().map(|(key, _)| key).filter(is_touched).cloned());
        for key in &stale {
            if let Some(entry) = self.entries.pop(key) {
                self.bytes -= entry.bytes;
            }
        }
        self.epoch += 1;
        CACHE_KEYS.set(self.entries.len() as i64);
    }

    pub fn clear(&mut self) {
        *self = RangeCache { epoch: self.epoch + 1, ..RangeCache::new() };
        CACHE_KEYS.set(0);
    }
}
