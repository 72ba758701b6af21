//! The replicated state machine. Every member that applies the same entries ends with the same rows.
//!
//! A write first passes admission, which checks alarms and permissions, and is then executed on the store,
//! the accounts or the cluster. A refused request is an outcome like any other. An error is a fault of this
//! member, and never becomes an entry's outcome.

mod admission;
mod alarms;
mod applied_state;
mod cluster;
mod contested;
mod decisions;
mod kv;
mod log_lines;
mod operation;

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use retcd_formats::etcdserverpb::{AuthenticateResponse, MemberListResponse};
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::logpb::{LoggedRequest, V2Request};
use retcd_formats::{
    FormatError, LogIndex, MemberChange, MemberId, Payload, Refusal, Revision, Term, raftpb,
};
use retcd_mvcc::{Applied, Batch, CommittedDb, HeaderFields, Store, WriteAnswer};

pub use self::admission::space_needed;
pub use self::alarms::Alarms;
pub use self::applied_state::AppliedState;
pub(crate) use self::cluster::MemberRules;
pub use self::cluster::{Cluster, UNDECIDED_VERSION};
pub use self::contested::{Contested, PeerPrograms};
use self::decisions::WriteDecision;
pub use self::log_lines::log_refusal;
use crate::auth::{PasswordHasher, TokenEffect, changes_accounts};
use crate::{AuthStore, Caller, FatalError, SimpleTokens, StageSettings, WriteRequest};

pub(crate) struct StateMachine {
    pub store: Store,
    pub cluster: Arc<Cluster>,
    pub auth: Arc<AuthStore>,
    pub alarms: Arc<Alarms>,
    pub contested: Contested,
    pub tokens: SimpleTokens,
    hasher: PasswordHasher,
    settings: StageSettings,
    /// The index of the last applied entry.
    pub index: LogIndex,
    /// The term of that entry.
    pub term: Term,
}

/// The result of applying one entry.
pub(crate) enum ApplyOutcome {
    /// The entry holds no request, like the first entry of each leader.
    Empty,
    /// The entry does not concern the cluster, and the member only follows the log.
    Skipped,
    /// A request has been executed or refused.
    Answer {
        id: u64,
        /// etcd's name for the kind of request, unless it is a v2 request or a change of members.
        operation: Option<&'static str>,
        result: Result<WriteAnswer, Refusal>,
    },
    /// A change of members has been accepted, and Raft must be told.
    Changed { id: u64, answer: Vec<u8>, change: MemberChange },
    /// The entry is contested, and has not been applied. It must be given again once the peers are known.
    AwaitsPeers,
}

/// What an entry's outcome and answer depend on, besides the state.
#[derive(Clone, Copy, Default)]
pub(crate) struct ApplyContext<'a> {
    /// The fields of this member's response headers. `None` in a replay, which answers no requests.
    pub header_fields: Option<HeaderFields>,
    /// What the peers run, or `None` while that is not yet known.
    pub peers: Option<&'a PeerPrograms>,
    pub now: Duration,
    /// Whether to apply only the entries that concern the cluster, as a fenced member does.
    pub only_follows: bool,
}

impl ApplyContext<'_> {
    /// The header fields for the answer to a request, or `None` if no client of this member waits for it.
    pub fn header_fields_for(self, request_id: u64) -> Option<HeaderFields> {
        self.header_fields
            .filter(|header_fields| is_proposed_by(request_id, MemberId(header_fields.member_id)))
    }
}

/// Whether `member` proposed the request. A request id begins with the low 16 bits of its proposer's id.
fn is_proposed_by(request_id: u64, member: MemberId) -> bool {
    member.0 as u16 == (request_id >> 48) as u16
}

impl StateMachine {
    /// Loads the state from a db. `cluster` is the cluster as of the db's last entry, and `term` is that
    /// entry's term. The db's own membership rows may be stale, and are corrected from `cluster`.
    pub fn load(
        base: Arc<CommittedDb>,
        cluster: Cluster,
        term: Term,
        tokens: SimpleTokens,
        settings: &StageSettings,
        seed: u64,
    ) -> Result<StateMachine, FatalError> {
        let store = Store::load(base, settings.store_options())?;
        StateMachine::around(store, cluster, term, tokens, settings, seed)
    }

    /// Like [`StateMachine::load`], for a store that has just been loaded from its db.
    pub fn around(
        mut store: Store,
        cluster: Cluster,
        term: Term,
        tokens: SimpleTokens,
        settings: &StageSettings,
        seed: u64,
    ) -> Result<StateMachine, FatalError> {
        let reader = store.view().committed_db().reader.clone();
        let index = store.view().committed_db().applied.index;
        let stored_cluster = Cluster::load(&reader, cluster.assumed)?;
        cluster.save_over(&stored_cluster, store.edits());
        Ok(StateMachine {
            auth: Arc::new(AuthStore::load(&reader, store.edits())?),
            alarms: Arc::new(Alarms::load(&reader)?),
            contested: Contested::default(),
            cluster: Arc::new(cluster),
            store,
            tokens,
            hasher: PasswordHasher::new(settings.bcrypt_cost, seed),
            settings: settings.clone(),
            index,
            term,
        })
    }

    /// Applies the next entry. Every entry that etcd can log has an outcome, so an error means damage, or an
    /// entry of a newer etcd.
    pub fn apply(
        &mut self,
        entry: &raftpb::Entry,
        context: ApplyContext<'_>,
    ) -> Result<ApplyOutcome, FatalError> {
        let index = entry.log_index();
        assert_eq!(index, self.index + 1, "entries are applied in order, each once");
        let revision_before = self.revision();
        let applied = Payload::visit(entry, |payload| match payload {
            Payload::Empty => Ok(ApplyOutcome::Empty),
            Payload::Request(request) => self.apply_request(index, request, context),
            Payload::V2(request) => self.apply_v2(index, request),
            Payload::MemberChange { request_id, change } => {
                Ok(self.change_members(index, *request_id, change, context))
            }
        });
        let outcome = applied.map_err(|cause| FatalError::BadEntry { index, cause })??;
        debug_assert!(self.revision() >= revision_before, "the revision of the store never falls");
        if matches!(outcome, ApplyOutcome::AwaitsPeers) {
            assert!(context.peers.is_none(), "an entry waits only while the peers are unknown");
        } else {
            self.index = index;
            self.term = entry.raft_term();
        }
        Ok(outcome)
    }

    /// Ends the current batch of changes, and returns it for the backend to commit.
    pub fn seal(&mut self) -> Batch {
        let term = self.cluster.effective_version().stores_raft_state().then_some(self.term);
        self.store.seal(Applied { index: self.index, term })
    }

    /// The state to publish to readers. It is valid only just after [`StateMachine::seal`].
    pub fn state(&self) -> AppliedState {
        AppliedState {
            applied: self.index,
            applied_term: self.term,
            view: Arc::new(self.store.view().clone()),
            auth: Arc::clone(&self.auth),
            cluster: Arc::clone(&self.cluster),
            alarms: Arc::clone(&self.alarms),
            contested: self.contested,
            counters: self.store.counters,
            leases: self.store.leases().clone(),
            pins: self.store.pins().clone(),
        }
    }

    /// The part of a snapshot that is not the db.
    pub fn snapshot(&self) -> raftpb::Snapshot {
        let metadata = raftpb::SnapshotMetadata {
            conf_state: Some(self.cluster.membership.conf_state()),
            index: Some(self.index.0),
            term: Some(self.term.0),
        };
        raftpb::Snapshot { data: Some(self.cluster.v2_store().into()), metadata: Some(metadata) }
    }

    fn apply_request(
        &mut self,
        index: LogIndex,
        request: &LoggedRequest,
        context: ApplyContext<'_>,
    ) -> Result<ApplyOutcome, FatalError> {
        let header = request.header.as_ref();
        let id = if request.id != 0 { request.id } else { header.map_or(0, |header| header.id) };
        let caller = header.map_or_else(Caller::default, |header| Caller {
            name: &header.username,
            auth_revision: header.auth_revision,
        });
        let write = match (&request.store_request, &request.admin_request) {
            (Some(request), _) => WriteRequest::Store(request),
            (None, Some(request)) if Cluster::is_concerned_by(request) => {
                self.apply_to_cluster(index, request)?;
                let operation = Some(operation::name_of(WriteRequest::Admin(request)));
                return Ok(ApplyOutcome::Answer { id, operation, result: Ok(WriteAnswer::default()) });
            }
            (None, Some(request)) => WriteRequest::Admin(request),
            (None, None) => {
                let cause = FormatError::new("its request", "it is of no known kind");
                return Err(FatalError::BadEntry { index, cause });
            }
        };
        if context.only_follows {
            return Ok(ApplyOutcome::Skipped);
        }
        let ApplyContext { peers, now, .. } = context;
        let accounts_before = (self.auth.revision(), self.auth.is_enabled());
        let result = match self.decide_write(index, id, write, caller, peers)? {
            WriteDecision::AwaitsPeers => return Ok(ApplyOutcome::AwaitsPeers),
            WriteDecision::Refused(refusal) => Err(refusal),
            WriteDecision::Admitted => self.execute(index, write, context.header_fields_for(id), now)?,
            // The caller failed a check, so it may not see what the write read. But the write has been
            // applied, so the caller must not be told that it failed. A timeout says neither.
            WriteDecision::AdmittedUnchecked => {
                self.execute(index, write, None, now)?.and(Err(Refusal::Timeout))
            }
        };
        // Only a running member has header fields. A replay logs nothing, since its entries are not new.
        if context.header_fields.is_some() {
            let has_changed_accounts = accounts_before != (self.auth.revision(), self.auth.is_enabled());
            match (write, &result) {
                (WriteRequest::Admin(request), _) if has_changed_accounts => {
                    log_lines::log_account_change(request, caller, &self.auth)
                }
                // Apply gives a timeout only for a write that it has admitted unchecked.
                (_, Ok(_) | Err(Refusal::Timeout)) => {}
                (_, Err(refusal)) => log_refusal(write, caller, *refusal),
            }
        }
        Ok(ApplyOutcome::Answer { id, operation: Some(operation::name_of(write)), result })
    }

    /// Executes an admitted write. `header_fields` is `None` if no client of this member waits for the
    /// answer.
    fn execute(
        &mut self,
        index: LogIndex,
        write: WriteRequest<'_>,
        header_fields: Option<HeaderFields>,
        now: Duration,
    ) -> Result<Result<WriteAnswer, Refusal>, FatalError> {
        match write {
            WriteRequest::Store(request) => split_off_fault(self.apply_to_store(request, header_fields, now)),
            WriteRequest::Admin(request) => {
                let answer = self.apply_to_auth(index, request, header_fields.unwrap_or_default(), now);
                Ok(answer.map(WriteAnswer::from))
            }
        }
    }

    fn apply_to_auth(
        &mut self,
        index: LogIndex,
        request: &AdminRequest,
        header_fields: HeaderFields,
        now: Duration,
    ) -> Result<Vec<u8>, Refusal> {
        let mut response = AuthenticateResponse {
            header: Some(header_fields.header(self.revision())),
            token: String::new(),
        };
        let version = self.cluster.effective_version();
        if let AdminRequest::Authenticate(login) = request {
            self.auth.permit_login(&login.name)?;
            if !login.simple_token.is_empty() {
                response.token = format!("{}.{}", login.simple_token, version.token_index(index));
                self.tokens.insert(&response.token, &login.name, now);
            }
        } else if changes_accounts(request) {
            let auth = Arc::make_mut(&mut self.auth);
            let revision_before = auth.revision();
            let effect = auth.apply(request, &mut self.hasher, version, self.store.edits());
            // The subtraction wraps, because a damaged db can hold any revision.
            let step = auth.revision().wrapping_sub(revision_before);
            assert!(step <= 1, "the auth revision never falls, and rises by at most one for each entry");
            assert!(effect.is_ok() || step == 0, "a refused request leaves the auth revision as it was");
            match effect? {
                TokenEffect::None => {}
                TokenEffect::RevokeUser(name) => self.tokens.revoke(|user| user == name),
                TokenEffect::RevokeAll => self.tokens.revoke(|_| true),
            }
        }
        // With no token this is a bare header, which is what all the other responses are.
        Ok(response.encode_to_vec())
    }

    fn apply_v2(&mut self, index: LogIndex, request: &V2Request) -> Result<ApplyOutcome, FatalError> {
        match request.to_admin().map_err(|cause| FatalError::BadEntry { index, cause })? {
            Some(request) => self.apply_to_cluster(index, &request)?,
            None if request.is_write() => Arc::make_mut(&mut self.cluster).v2_data.apply(request),
            None => {}
        }
        Ok(ApplyOutcome::Answer { id: request.id(), operation: None, result: Ok(WriteAnswer::default()) })
    }

    fn apply_to_cluster(&mut self, index: LogIndex, request: &AdminRequest) -> Result<(), FatalError> {
        if let AdminRequest::MemberAttributesSet(set) = request {
            Arc::make_mut(&mut self.alarms).note_start(MemberId(set.member_id));
        }
        self.update_cluster(|cluster| cluster.apply(index, request))
    }

    fn change_members(
        &mut self,
        index: LogIndex,
        id: u64,
        change: &MemberChange,
        context: ApplyContext<'_>,
    ) -> ApplyOutcome {
        let Some(rules) = self.rules_for_change(index, id, change, context.peers) else {
            return ApplyOutcome::AwaitsPeers;
        };
        if let Err(refusal) = self.update_cluster(|cluster| cluster.change(change, rules)) {
            return ApplyOutcome::Answer { id, operation: None, result: Err(refusal) };
        }
        let members = self.cluster.membership.members.values().map(Into::into).collect();
        let answer = MemberListResponse {
            header: context.header_fields.map(|header_fields| header_fields.header(Revision::ZERO)),
            members,
        };
        ApplyOutcome::Changed { id, answer: answer.encode_to_vec(), change: change.clone() }
    }

    /// Runs `update` on the cluster, and stages the rows that it has changed.
    fn update_cluster<T>(&mut self, update: impl FnOnce(&mut Cluster) -> T) -> T {
        let before = Arc::clone(&self.cluster);
        let result = update(Arc::make_mut(&mut self.cluster));
        self.cluster.save_over(&before, self.store.edits());
        result
    }

    fn revision(&self) -> Revision {
        self.store.view().revision()
    }
}

/// Separates the store's two kinds of error. A refusal, the inner error, is an entry's outcome, which every
/// member reaches alike. A fault, the outer error, fences or stops this member.
fn split_off_fault<T>(result: retcd_mvcc::Result<T>) -> Result<Result<T, Refusal>, FatalError> {
    match result {
        Ok(value) => Ok(Ok(value)),
        Err(retcd_mvcc::Error::Refused(refusal)) => Ok(Err(refusal)),
        Err(retcd_mvcc::Error::Fault(fault)) => Err(FatalError::Store(*fault)),
    }
}
