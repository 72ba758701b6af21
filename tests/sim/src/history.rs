//! The one true log, and the judge of all that clients see.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use retcd_core::State;
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::raftpb::Entry;
use retcd_formats::{Payload, Refusal};

use crate::calls::{self, LEASE_TTL_SECS};
use crate::coverage::Coverage;
use crate::model::{Answer, Keys, Model};

pub struct History {
    pub model: Model,
    pub coverage: Coverage,
    /// The highest index that any client has seen the effect of. What begins now must come after it.
    pub seen: u64,
    /// No member's clock has gone further than this one.
    pub fastest_clock: Duration,
    log: Vec<Logged>,
    /// By request id.
    applied: BTreeMap<u64, (u64, Result<Answer, Refusal>)>,
    turned_away: BTreeSet<u64>,
    pub expiry_requests: BTreeSet<u64>,
    leases: BTreeMap<i64, LeaseLife>,
}

struct Logged {
    term: u64,
    data: Bytes,
    revision_after: i64,
}

#[derive(Default)]
struct LeaseLife {
    promised_until: Duration,
    expired_at: Option<Duration>,
    ended_at_index: Option<u64>,
}

impl History {
    pub fn new() -> History {
        let (coverage, seen, fastest_clock, log, applied, turned_away, expiry_requests, leases) =
            Default::default();
        History {
            model: Model::new(),
            coverage,
            seen,
            fastest_clock,
            log,
            applied,
            turned_away,
            expiry_requests,
            leases,
        }
    }

    pub fn last_index(&self) -> u64 {
        self.log.len() as u64
    }

    pub fn term_at(&self, index: u64) -> Option<u64> {
        Some(self.log.get(index.checked_sub(1)? as usize)?.term)
    }

    /// Some member takes this entry for committed. No other may ever differ, so no answered write is lost.
    pub fn commit(&mut self, entry: &Entry) {
        let (index, term, data) = (entry.index(), entry.term(), entry.data.clone().unwrap_or_default());
        if let Some(known) = self.log.get(index as usize - 1) {
            assert!((known.term, &known.data) == (term, &data), "entry {index} was committed in two forms");
            return;
        }
        assert_eq!(index, self.last_index() + 1, "an entry was skipped");
        if let Payload::Request(request) = Payload::decode(entry).expect("a sound entry")
            && let Some(store) = &request.store
        {
            self.apply(request.header.expect("a header").id, index, store);
        }
        self.log.push(Logged { term, data, revision_after: self.model.revision });
    }

    fn apply(&mut self, id: u64, index: u64, request: &Store) {
        assert!(!self.turned_away.contains(&id), "entry {index} is of a request that was refused");
        let outcome = self.model.apply(request);
        if let (Store::LeaseRevoke(revoke), Ok(_)) = (request, &outcome) {
            let life = self.leases.entry(revoke.id).or_default();
            life.ended_at_index = Some(index);
            if self.expiry_requests.contains(&id) {
                life.expired_at = Some(self.fastest_clock);
                life.check();
                self.coverage.note("lease expired");
            }
        }
        assert!(self.applied.insert(id, (index, outcome)).is_none(), "entry {index} repeats a request");
    }

    /// `seen_before` is what [`History::seen`] was when the request was made.
    pub fn answered(&mut self, id: u64, seen_before: u64, answer: &Result<Answer, Refusal>) {
        let (index, expected) = self.applied.get(&id).expect("an answer comes from the log");
        assert!(*index > seen_before, "entry {index} is ordered before {seen_before}, which had been seen");
        assert_eq!(answer, expected, "the answer to entry {index}");
        self.seen = self.seen.max(*index);
        self.coverage.note("write answered");
    }

    pub fn turned_away(&mut self, id: u64) {
        assert!(!self.applied.contains_key(&id), "a request was refused, and yet applied");
        self.turned_away.insert(id);
        self.coverage.note("write turned away");
    }

    /// A grant or a renewal that was asked for at `asked` has been answered.
    pub fn lease_promised(&mut self, id: i64, asked: Duration, seen_before: u64) {
        let life = self.leases.entry(id).or_default();
        assert!(
            life.ended_at_index.is_none_or(|ended| ended > seen_before),
            "lease {id} was renewed after its end"
        );
        life.promised_until = life.promised_until.max(asked + Duration::from_secs(LEASE_TTL_SECS as u64));
        life.check();
    }

    /// Any state that a member shows, however old, must be one that the log has passed through.
    /// `revision` 0 is the state's own.
    pub fn check_read(&self, state: &State, keys: &Keys, revision: i64) -> retcd_mvcc::Result<()> {
        let own = state.applied.checked_sub(1).map_or(1, |last| self.log[last as usize].revision_after);
        assert_eq!(state.view.revision(), own, "the revision after entry {}", state.applied);
        let (found, revision) =
            (calls::read(&state.view, keys, revision)?, if revision == 0 { own } else { revision });
        assert!(found == self.model.range(keys, revision), "{keys:?} differ at revision {revision} of {own}");
        Ok(())
    }
}

impl LeaseLife {
    fn check(&self) {
        let LeaseLife { promised_until, expired_at, .. } = self;
        assert!(
            expired_at.is_none_or(|at| at >= *promised_until),
            "a lease expired at {expired_at:?}, before {promised_until:?}"
        );
    }
}
