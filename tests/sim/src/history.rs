//! The one true log, and the checks of all that clients see against it. A check that fails is a panic.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use retcd_core::{AppliedState, FatalError, LoggedChange, changes_accounts};
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::mvccpb::KeyValue;
use retcd_formats::raftpb::Entry;
use retcd_formats::{EtcdVersion, LogIndex, Payload, Refusal, Revision, RowKey, Term};

use crate::coverage::Coverage;
use crate::model::{Guards, KeySpan, ModelAnswer, SimCaller, SimModel, USER};
use crate::workload::{self, LEASE_TTL_SECS, WRITE_BYTES_MAX};

pub struct SimHistory {
    pub model: SimModel,
    pub coverage: Coverage,
    /// No member's clock has gone further than this one.
    pub fastest_clock: Duration,
    quota_bytes: u64,
    /// The highest index whose effect any client has seen. A call that begins now must be ordered after it.
    seen: LogIndex,
    /// The entry at each index. There is a blank one at index 0.
    log: Vec<CommittedEntry>,
    /// The index and the expected answer of each request in the log, by its id.
    applied: BTreeMap<u64, (LogIndex, Result<ModelAnswer, Refusal>)>,
    /// The ids of the requests whose clients were told that they are in no log.
    refused: BTreeSet<u64>,
    leases: BTreeMap<i64, LeaseLife>,
}

/// When a call began.
#[derive(Clone, Copy)]
pub struct CallStart {
    time: Duration,
    seen: LogIndex,
}

struct CommittedEntry {
    term: Term,
    data: Bytes,
    revision_after: Revision,
    guards_after: Rc<Guards>,
}

#[derive(Default)]
struct LeaseLife {
    granted_at_index: Option<LogIndex>,
    ended_at_index: Option<LogIndex>,
    promised_until: Duration,
    expired_at: Option<Duration>,
}

/// The log.
impl SimHistory {
    pub fn new(version: EtcdVersion, quota_bytes: u64) -> SimHistory {
        let model = SimModel::new(version);
        let blank = CommittedEntry {
            term: Term::ZERO,
            data: Bytes::new(),
            revision_after: Revision::FIRST,
            guards_after: Rc::clone(&model.guards),
        };
        SimHistory {
            model,
            coverage: Coverage::default(),
            fastest_clock: Duration::ZERO,
            quota_bytes,
            seen: LogIndex::ZERO,
            log: vec![blank],
            applied: BTreeMap::new(),
            refused: BTreeSet::new(),
            leases: BTreeMap::new(),
        }
    }

    pub fn last_index(&self) -> LogIndex {
        LogIndex(self.log.len() as u64 - 1)
    }

    /// Some member has applied this entry. No member may ever apply another at its index, so no answered write is lost.
    pub fn commit(&mut self, entry: &Entry) {
        let index = entry.log_index();
        let term = entry.raft_term();
        let data = entry.data.clone().unwrap_or_default();
        if let Some(known) = self.log.get(index.0 as usize) {
            assert!(known.term == term && known.data == data, "entry {index} was committed in two forms");
            return;
        }
        assert_eq!(index, self.last_index() + 1, "an entry was skipped");
        if let Payload::Request(request) = Payload::decode(entry).expect("a sound entry") {
            self.apply(index, &request);
        }
        let guards_after = Rc::clone(&self.model.guards);
        self.log.push(CommittedEntry { term, data, revision_after: self.model.revision, guards_after });
    }

    fn apply(&mut self, index: LogIndex, request: &LoggedRequest) {
        let change = match (&request.store_request, &request.admin_request) {
            (Some(store), _) => LoggedChange::Store(store.clone()),
            (None, Some(admin)) if changes_accounts(admin) => LoggedChange::Admin(admin.clone()),
            // The model knows nothing of members and versions.
            (None, _) => return,
        };
        let header = request.header.as_ref().expect("a header");
        assert!(!self.refused.contains(&header.id), "entry {index} is of a request that was refused");
        let caller = SimCaller { name: header.username.clone(), auth_revision: header.auth_revision };
        let answer = self.model.apply(&change, &caller);
        match (&change, &answer) {
            (LoggedChange::Store(StoreRequest::LeaseGrant(grant)), Ok(_)) => {
                self.leases.entry(grant.id).or_default().granted_at_index = Some(index)
            }
            (LoggedChange::Store(StoreRequest::LeaseRevoke(revoke)), Ok(_)) => {
                self.end_lease(revoke.id, index, &caller)
            }
            (LoggedChange::Store(StoreRequest::LeaseCheckpoint(_)), Ok(_)) => {
                self.coverage.note("lease checkpointed")
            }
            (LoggedChange::Admin(_), Ok(_)) => self.coverage.note("accounts changed"),
            (_, Err(Refusal::Timeout)) => self.coverage.note("forbidden write applied as etcd does"),
            (_, Err(Refusal::PermissionDenied | Refusal::AuthOldRevision)) => {
                self.coverage.note("refused in apply: auth")
            }
            (_, Err(Refusal::NoSpace | Refusal::Corrupt)) => self.coverage.note("refused in apply: alarm"),
            _ => {}
        }
        let earlier = self.applied.insert(header.id, (index, answer));
        assert!(earlier.is_none(), "entry {index} repeats a request");
    }

    fn end_lease(&mut self, lease: i64, index: LogIndex, caller: &SimCaller) {
        let life = self.leases.entry(lease).or_default();
        life.ended_at_index = Some(index);
        // Clients revoke leases only under this name, and a leader never acts under it.
        if caller.name != USER {
            life.expired_at = Some(self.fastest_clock);
            life.check_expiry();
            self.coverage.note("lease expired");
        }
    }
}

/// What clients see.
impl SimHistory {
    pub fn begin_call(&self) -> CallStart {
        CallStart { time: self.fastest_clock, seen: self.seen }
    }

    pub fn answered(
        &mut self,
        start: CallStart,
        id: u64,
        index: LogIndex,
        answer: &Result<ModelAnswer, Refusal>,
    ) {
        let (logged_at, expected) = self.applied.get(&id).expect("an answer comes from the log");
        assert_eq!(index, *logged_at, "the index of a write");
        assert!(index > start.seen, "entry {index} is ordered before {}, which had been seen", start.seen);
        assert_eq!(answer, expected, "the answer to entry {index}");
        self.seen = self.seen.max(index);
        self.coverage.note("write answered");
    }

    /// Only a write that has timed out may be in the log, now or later.
    pub fn ended_without_entry(&mut self, id: u64, refusal: Refusal) {
        if matches!(refusal, Refusal::Timeout | Refusal::TimeoutAfterElection) {
            return self.coverage.note("write timed out");
        }
        assert!(!self.applied.contains_key(&id), "a request was refused, and yet applied");
        self.refused.insert(id);
        self.coverage.note("write refused by Raft");
    }

    /// The refusal must have been right at some moment during the call.
    pub fn refused_unproposed(
        &mut self,
        start: CallStart,
        change: &LoggedChange,
        caller: &SimCaller,
        refusal: Refusal,
    ) {
        let mut during_call = self.log[start.seen.0 as usize..].iter();
        let was_right = during_call.any(|entry| entry.guards_after.could_refuse(change, caller, refusal));
        assert!(
            was_right,
            "a write is refused with `{refusal}`, which has not held since entry {}",
            start.seen
        );
        let is_alarm = matches!(refusal, Refusal::NoSpace | Refusal::Corrupt);
        self.coverage.note(if is_alarm {
            "refused before the log: alarm"
        } else {
            "refused before the log: auth"
        });
    }

    pub fn refused_over_quota(&mut self, db_bytes: u64) {
        assert!(db_bytes + WRITE_BYTES_MAX >= self.quota_bytes, "a db of {db_bytes} bytes is taken for full");
        self.coverage.note("refused before the log: quota");
    }

    pub fn read_linearizably(
        &mut self,
        start: CallStart,
        state: &AppliedState,
        keys: &KeySpan,
    ) -> retcd_mvcc::Result<()> {
        assert!(
            state.applied >= start.seen,
            "a read at {} is stale: {} had been seen",
            state.applied,
            start.seen
        );
        self.check_read(state, keys, Revision::CURRENT)?;
        self.seen = self.seen.max(state.applied);
        self.coverage.note("linearizable read");
        Ok(())
    }

    /// A renewal or a TimeToLive call has ended. A lease is said to live, or not to, only if that was so at some
    /// moment during the call.
    pub fn lease_answered(&mut self, start: CallStart, lease: i64, ttl_secs: Result<i64, Refusal>) {
        let life = self.leases.entry(lease).or_default();
        let had_begun = life.granted_at_index.is_some_and(|index| index <= start.seen);
        let had_ended = life.ended_at_index.is_some_and(|index| index <= start.seen);
        match ttl_secs {
            Ok(ttl_secs) => {
                assert_eq!(ttl_secs, LEASE_TTL_SECS);
                assert!(
                    life.granted_at_index.is_some() && !had_ended,
                    "lease {lease} is said to live after its end"
                );
            }
            Err(Refusal::LeaseNotFound) => {
                assert!(
                    !had_begun || life.ended_at_index.is_some(),
                    "lease {lease} is denied while it lives"
                );
                self.coverage.note("lease not found");
            }
            Err(Refusal::NotLeader | Refusal::Timeout | Refusal::TimeoutAfterElection | Refusal::Stopped) => {
            }
            Err(other) => panic!("a call about lease {lease} is refused with `{other}`"),
        }
    }

    /// A grant or a renewal has been answered, so the lease must live for its TTL from the start of that call.
    pub fn lease_promised(&mut self, start: CallStart, lease: i64) {
        let life = self.leases.entry(lease).or_default();
        life.promised_until =
            life.promised_until.max(start.time + Duration::from_secs(LEASE_TTL_SECS as u64));
        life.check_expiry();
    }

    /// Any state that a member shows, however old, must be one that the log has passed through. A `revision` of 0
    /// is the state's own.
    pub fn check_read(
        &self,
        state: &AppliedState,
        keys: &KeySpan,
        revision: Revision,
    ) -> retcd_mvcc::Result<()> {
        let applied = state.applied;
        let CommittedEntry { revision_after, guards_after, .. } = &self.log[applied.0 as usize];
        assert_eq!(state.view.revision(), *revision_after, "the revision after entry {applied}");
        assert_eq!(
            state.auth.revision(),
            guards_after.auth_revision,
            "the auth revision after entry {applied}"
        );
        assert_eq!(state.auth.is_enabled(), guards_after.is_auth_enabled, "auth after entry {applied}");
        let alarms: BTreeSet<_> =
            state.alarms.list(0).iter().map(|alarm| (alarm.alarm(), alarm.member_id)).collect();
        assert_eq!(alarms, guards_after.alarms, "the alarms after entry {applied}");

        let found = workload::read(&state.view, keys, revision)?;
        let revision = if revision == Revision::CURRENT { *revision_after } else { revision };
        assert!(
            found == self.model.range(keys, revision),
            "{keys:?} differ at revision {revision} of {revision_after}"
        );
        Ok(())
    }

    /// A db that has applied the entry at `applied` must be at the revision after it, and each of its `rows`
    /// must be a change that the model has made.
    pub fn check_rows(&self, applied: LogIndex, revision: Revision, rows: Vec<(RowKey, KeyValue)>) {
        assert_eq!(
            revision, self.log[applied.0 as usize].revision_after,
            "the revision of a db at {applied}"
        );
        let all_keys = workload::all_keys();
        for (key, mut row) in rows {
            let main = key.revision.main;
            // The row of a deletion holds only the key.
            if key.tombstone {
                row.mod_revision = main.0;
            }
            let changes = self.model.changes(&all_keys, main..=main);
            assert!(changes.get(key.revision.sub as usize) == Some(&row), "a db has a wrong row at {key:?}");
        }
    }
}

impl LeaseLife {
    fn check_expiry(&self) {
        if let Some(expired_at) = self.expired_at {
            let promised_until = self.promised_until;
            assert!(
                expired_at >= promised_until,
                "a lease expired at {expired_at:?}, before {promised_until:?}"
            );
        }
    }
}

/// A failure of the disk ends the member, unless it is rot. No read that the simulation makes may be refused.
pub fn as_fatal(error: retcd_mvcc::Error) -> FatalError {
    match error {
        retcd_mvcc::Error::Fault(fault) => (*fault).into(),
        retcd_mvcc::Error::Refused(refusal) => panic!("a read was refused: {refusal}"),
    }
}
