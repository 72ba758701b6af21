//! The replicated state machine. Every member that applies the same entries ends with the same rows.

mod alarms;
mod cluster;
mod kv;

use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use retcd_formats::etcdserverpb::{AuthenticateResponse, MemberListResponse};
use retcd_formats::logpb::logged_request::Admin;
use retcd_formats::logpb::{LoggedRequest, V2Request};
use retcd_formats::{FormatError, MemberChange, Payload, Refusal, raftpb, v2store};
use retcd_mvcc::{Applied, Batch, Committed, Stamp, Store};

pub use self::alarms::Alarms;
pub use self::cluster::{Cluster, UNDECIDED_VERSION};
pub use self::kv::space_needed;
use crate::auth::{Hasher, TokenEffect};
use crate::{Auth, Caller, Halt, Settings, SimpleTokens, State};

pub(crate) struct Machine {
    pub store: Store,
    pub cluster: Arc<Cluster>,
    auth: Arc<Auth>,
    alarms: Arc<Alarms>,
    tokens: SimpleTokens,
    hasher: Hasher,
    settings: Settings,
    pub index: u64,
    term: u64,
}

/// What came of one entry.
pub(crate) enum Outcome {
    Empty,
    Answer { id: u64, result: Result<Vec<u8>, Refusal> },
    Changed { id: u64, answer: Vec<u8>, change: MemberChange },
}

/// Whose requests get answers.
#[derive(Clone, Copy)]
pub(crate) struct Audience(pub Option<Stamp>);

impl Audience {
    /// The low bits of the proposer's id lead each request id.
    pub fn stamp_for(self, id: u64) -> Option<Stamp> {
        self.0.filter(|stamp| stamp.member_id as u16 == (id >> 48) as u16)
    }
}

impl Machine {
    /// `cluster` is the truth as of the db's last entry, which has `term`; the db's own rows may be stale.
    pub fn load(
        base: Arc<Committed>,
        cluster: Cluster,
        term: u64,
        tokens: SimpleTokens,
        settings: &Settings,
        seed: u64,
    ) -> Result<Machine, Halt> {
        let mut store = Store::load(Arc::clone(&base), settings.store_options())?;
        cluster.save_over(&Cluster::load(&base.tables, cluster.assumed)?, store.edits());
        Ok(Machine {
            auth: Arc::new(Auth::load(&base.tables, store.edits())?),
            alarms: Arc::new(Alarms::load(&base.tables)?),
            cluster: Arc::new(cluster),
            store,
            tokens,
            hasher: Hasher::new(settings.bcrypt_cost, seed),
            settings: settings.clone(),
            index: base.applied.index,
            term,
        })
    }

    pub fn apply(
        &mut self,
        entry: &raftpb::Entry,
        audience: Audience,
        now: Duration,
    ) -> Result<Outcome, Halt> {
        let index = entry.index();
        assert_eq!(index, self.index + 1, "entries are applied in order, each once");
        (self.index, self.term) = (index, entry.term());
        match Payload::decode(entry).map_err(|cause| Halt::BadEntry { index, cause })? {
            Payload::Empty => Ok(Outcome::Empty),
            Payload::Request(request) => self.apply_request(&request, audience, now),
            Payload::V2(request) => {
                if let Some(request) = translate_v2(index, &request)? {
                    self.update_cluster(|cluster| cluster.apply(index, &request))?;
                }
                Ok(Outcome::Answer { id: request.id(), result: Ok(Vec::new()) })
            }
            Payload::MemberChange { request_id: id, change } => {
                if let Err(refusal) = self.cluster.check(&change, self.settings.learners_max) {
                    return Ok(Outcome::Answer { id, result: Err(refusal) });
                }
                self.update_cluster(|cluster| cluster.change(&change));
                let members = self.cluster.roster.members.values().map(Into::into).collect();
                let answer = MemberListResponse { header: audience.0.map(|stamp| stamp.header(0)), members };
                Ok(Outcome::Changed { id, answer: answer.encode_to_vec(), change })
            }
        }
    }

    /// Ends the batch of changes to commit.
    pub fn seal(&mut self) -> Batch {
        let term = self.cluster.rules().stores_raft_state().then_some(self.term);
        self.store.seal(Applied { index: self.index, term })
    }

    /// Valid just after [`Machine::seal`].
    pub fn state(&self) -> State {
        State {
            applied: self.index,
            view: Arc::new(self.store.view().clone()),
            auth: Arc::clone(&self.auth),
            cluster: Arc::clone(&self.cluster),
            alarms: Arc::clone(&self.alarms),
            tally: self.store.tally,
            leases: self.store.leases().clone(),
            pins: self.store.pins().clone(),
        }
    }

    /// The part of a snapshot that is not the db.
    pub fn snapshot(&self) -> raftpb::Snapshot {
        let Cluster { roster, v2_data, .. } = &*self.cluster;
        let metadata = raftpb::SnapshotMetadata {
            conf_state: Some(roster.conf_state()),
            index: Some(self.index),
            term: Some(self.term),
        };
        raftpb::Snapshot { data: Some(v2store::encode(roster, v2_data).into()), metadata: Some(metadata) }
    }

    fn apply_request(
        &mut self,
        request: &LoggedRequest,
        audience: Audience,
        now: Duration,
    ) -> Result<Outcome, Halt> {
        let header = request.header.as_ref();
        let id = if request.id != 0 { request.id } else { header.map_or(0, |header| header.id) };
        let caller = header.map_or_else(Caller::default, |header| Caller {
            name: &header.username,
            auth_revision: header.auth_revision,
        });
        let (index, answer) = (self.index, audience.stamp_for(id));
        let result = match (&request.store, &request.admin) {
            (Some(request), _) => match self.apply_to_store(request, caller, answer, now) {
                Ok(answer) => Ok(answer),
                Err(retcd_mvcc::Error::Refused(refusal)) => Err(refusal),
                Err(retcd_mvcc::Error::Fault(fault)) => return Err(Halt::Store(*fault)),
            },
            (
                _,
                Some(
                    request @ (Admin::ClusterVersionSet(_)
                    | Admin::MemberAttributesSet(_)
                    | Admin::DowngradeSet(_)),
                ),
            ) => Ok(self.update_cluster(|cluster| cluster.apply(index, request)).map(|()| Vec::new())?),
            (_, Some(request)) => self.apply_to_auth(request, caller, answer.unwrap_or_default(), now),
            (None, None) => {
                return Err(Halt::BadEntry {
                    index,
                    cause: FormatError::new("its request", "it is of no known kind"),
                });
            }
        };
        Ok(Outcome::Answer { id, result })
    }

    fn apply_to_auth(
        &mut self,
        request: &Admin,
        caller: Caller<'_>,
        stamp: Stamp,
        now: Duration,
    ) -> Result<Vec<u8>, Refusal> {
        let mut response =
            AuthenticateResponse { header: Some(stamp.header(self.revision())), token: String::new() };
        let rules = self.cluster.rules();
        if let Admin::Authenticate(login) = request {
            self.auth.permit_login(&login.name)?;
            if !login.simple_token.is_empty() {
                response.token = format!("{}.{}", login.simple_token, rules.token_index(self.index));
                self.tokens.insert(&response.token, &login.name, now);
            }
        } else {
            match Auth::apply(&mut self.auth, request, caller, &mut self.hasher, rules, self.store.edits())? {
                TokenEffect::None => {}
                TokenEffect::RevokeUser(name) => self.tokens.revoke(|user| user == name),
                TokenEffect::RevokeAll => self.tokens.revoke(|_| true),
            }
        }
        // With no token this is a bare header, which is what all the other responses are.
        Ok(response.encode_to_vec())
    }

    fn update_cluster<T>(&mut self, update: impl FnOnce(&mut Cluster) -> T) -> T {
        let before = Arc::clone(&self.cluster);
        let result = update(Arc::make_mut(&mut self.cluster));
        self.cluster.save_over(&before, self.store.edits());
        result
    }

    fn revision(&self) -> i64 {
        self.store.view().revision()
    }
}

/// Of the v2 API only the two requests that concern the cluster are applied. Reads change nothing.
pub(crate) fn translate_v2(index: u64, request: &V2Request) -> Result<Option<Admin>, Halt> {
    match request.to_admin().map_err(|cause| Halt::BadEntry { index, cause })? {
        None if request.is_write() => Err(Halt::V2Write { index }),
        translated => Ok(translated),
    }
}
