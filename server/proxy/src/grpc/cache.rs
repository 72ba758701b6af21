//! Answers to reads, for later serializable ones.

use std::time::Duration;

use lru::LruCache;
use prost::Message;
use retcd_client::pb::{RangeRequest, RangeResponse};
use retcd_formats::KeyRange;
use retcd_telemetry::metrics::proxy::CACHE_KEYS;
use tokio::time::Instant;

const ENTRIES_MAX: usize = 2048;
const BYTES_MAX: usize = 64 << 20;
/// Writes that bypass the proxy, and leases that run out, are seen after this at the latest.
const AGE_MAX: Duration = Duration::from_secs(10);

pub(super) struct RangeCache {
    entries: LruCache<CacheKey, CacheEntry>,
    bytes: usize,
    /// Counts changes, so that a read which crossed with one is not kept.
    epoch: u64,
}

/// What a user may read is for the cluster to say, so users share nothing.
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

    /// `epoch` is from before the question was asked.
    pub fn insert(&mut self, key: CacheKey, answer: &RangeResponse, epoch: u64) {
        let bytes = answer.encoded_len() + key.request.encoded_len();
        let replaced = match epoch == self.epoch && bytes <= BYTES_MAX / 8 {
            true => {
                self.bytes += bytes;
                self.entries.put(key, CacheEntry { answer: answer.clone(), bytes, since: Instant::now() })
            }
            false => self.entries.pop(&key),
        };
        self.bytes -= replaced.map_or(0, |old| old.bytes);
        while self.entries.len() > ENTRIES_MAX || self.bytes > BYTES_MAX {
            self.bytes -= self.entries.pop_lru().expect("it is not empty").1.bytes;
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
        self.bytes -=
            stale.iter().filter_map(|key| self.entries.pop(key)).map(|entry| entry.bytes).sum::<usize>();
        self.epoch += 1;
        CACHE_KEYS.set(self.entries.len() as i64);
    }

    pub fn clear(&mut self) {
        *self = RangeCache { epoch: self.epoch + 1, ..RangeCache::new() };
        CACHE_KEYS.set(0);
    }
}
