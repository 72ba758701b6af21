//! The single order of all writes, as reported by whichever watcher receives a revision first. Later watchers
//! and the answers to clients are checked against it. Revisions that every watcher passed long ago are
//! dropped.

use std::collections::BTreeMap;

use bytes::Bytes;
use retcd_formats::etcdserverpb::WatchResponse;
use retcd_formats::mvccpb::{Event, KeyValue};

/// How many revisions are kept below the slowest watcher, since an answer may be recorded long after its
/// revision.
const REVISIONS_KEPT: i64 = 5000;

type Keyspace = BTreeMap<Bytes, KeyValue>;

/// What the answer to a call says about the store at the answer's revision.
#[derive(Debug)]
pub enum Claim {
    /// A write succeeded on a key whose mod revision was `guard`. It was a delete if there is no value.
    Wrote {
        key: Bytes,
        guard: i64,
        value: Option<Bytes>,
    },
    /// A write was not made, because the key's mod revision was not `guard`.
    Conflict {
        key: Bytes,
        guard: i64,
    },
    Listed(Vec<KeyValue>),
}

pub struct History {
    /// The highest revision that any client has been told of.
    pub seen: i64,
    /// The last revision that each watcher has received.
    pub watched: Vec<i64>,
    /// The events of each revision, and all keys as they were after it.
    revisions: BTreeMap<i64, (Vec<Event>, Keyspace)>,
    /// The claims about revisions that no watcher has received yet.
    claims: Vec<(i64, Claim)>,
}

impl History {
    pub fn new(watchers: usize) -> History {
        History {
            seen: 1,
            watched: vec![1; watchers],
            revisions: [(1, Default::default())].into(),
            claims: Vec::new(),
        }
    }

    pub fn watched_by_all(&self) -> i64 {
        self.watched.iter().copied().min().unwrap_or(1)
    }

    /// A revision that is safe to compact at, since no watcher needs anything before it.
    pub fn compactable(&self) -> i64 {
        (self.watched_by_all() - 20).max(1)
    }

    /// `seen_before` is what `seen` was when the call began.
    pub fn answered(&mut self, seen_before: i64, revision: i64, claim: Claim) {
        let least = seen_before + i64::from(matches!(claim, Claim::Wrote { .. }));
        assert!(revision >= least, "revision {revision} came after {seen_before} had been seen: {claim:?}");
        self.seen = self.seen.max(revision);
        self.claims.push((revision, claim));
        self.check_claims();
    }

    pub fn received(&mut self, watcher: usize, response: WatchResponse) {
        assert!(!response.canceled, "a watch was cancelled: {response:?}");
        if response.events.is_empty() && !response.created {
            let told = response.header.unwrap_or_default().revision;
            assert!(
                told <= self.watched[watcher],
                "progress to {told} overtook events after {}",
                self.watched[watcher]
            );
        }
        for events in response.events.chunk_by(|a, b| kv(a).mod_revision == kv(b).mod_revision) {
            self.watched[watcher] += 1;
            let revision = self.watched[watcher];
            assert_eq!(kv(&events[0]).mod_revision, revision, "a watcher has missed or repeated a revision");
            match self.revisions.get(&revision) {
                Some((known, _)) => assert_eq!(events, known, "two watchers differ"),
                None => self.extend(revision, events),
            }
        }
        self.check_claims();
        self.revisions = self.revisions.split_off(&(self.watched_by_all() - REVISIONS_KEPT));
    }

    fn extend(&mut self, revision: i64, events: &[Event]) {
        let mut state = self.revisions[&(revision - 1)].1.clone();
        for event in events {
            // The bytes are copied, since a slice would keep the connection's whole buffer alive.
            let kv = KeyValue {
                key: kv(event).key.to_vec().into(),
                value: kv(event).value.to_vec().into(),
                ..*kv(event)
            };
            let before =
                if kv.version == 0 { state.remove(&kv.key) } else { state.insert(kv.key.clone(), kv) };
            assert_eq!(event.prev_kv, before, "the value before revision {revision}");
        }
        self.seen = self.seen.max(revision);
        self.revisions.insert(revision, (events.to_vec(), state));
    }

    /// Checks and removes each claim whose revision some watcher has now received.
    fn check_claims(&mut self) {
        let newest = self.watched.iter().copied().max().unwrap_or(1);
        for (revision, claim) in self.claims.extract_if(.., |(revision, _)| *revision <= newest) {
            let (events, state) = &self.revisions[&revision];
            let holds = match &claim {
                Claim::Wrote { key, guard, value } => {
                    matches!(&events[..], [event] if kv(event).key == key && event.prev_kv.as_ref().map_or(0, |kv| kv.mod_revision) == *guard)
                        && state.get(key).map(|kv| &kv.value) == value.as_ref()
                }
                Claim::Conflict { key, guard } => state.get(key).map_or(0, |kv| kv.mod_revision) != *guard,
                Claim::Listed(kvs) => state.values().eq(kvs),
            };
            assert!(holds, "revision {revision} is {events:?}, but a client was told {claim:?}");
        }
    }
}

fn kv(event: &Event) -> &KeyValue {
    event.kv.as_ref().expect("an event has a key")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(revision: i64) -> WatchResponse {
        let kv = Some(KeyValue {
            key: format!("k{revision}").into(),
            mod_revision: revision,
            version: 1,
            ..Default::default()
        });
        WatchResponse { events: vec![Event { kv, ..Default::default() }], ..Default::default() }
    }

    #[test]
    #[should_panic(expected = "missed or repeated")]
    fn a_gap_is_found() {
        History::new(1).received(0, put(3));
    }

    #[test]
    #[should_panic(expected = "but a client was told")]
    fn a_lost_write_is_found() {
        let mut history = History::new(1);
        history.answered(1, 2, Claim::Wrote { key: "lost".into(), guard: 0, value: Some("v".into()) });
        history.received(0, put(2));
    }
}
