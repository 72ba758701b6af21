//! What the server does around the core, without its sockets and tasks: it submits calls, confirms reads
//! and renewals, and expires leases. All that it returns goes before the history.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use retcd_core::{Proposal, RaftInput, SharedState, State};
use retcd_formats::etcdserverpb::LeaseRevokeRequest;
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::logpb::{LoggedRequest, RequestHeader};
use retcd_formats::raftpb::EntryType;
use retcd_formats::{LeaseId, MemberChange, Refusal, RequestIds};
use retcd_mvcc::{Fault, Renewal, WriteAnswer};

use crate::calls;
use crate::history::History;
use crate::model::Keys;

pub struct Front {
    shared: Arc<SharedState>,
    ids: RequestIds,
    writes: BTreeMap<u64, (Asked, Store)>,
    /// By the id of their round, and then with the index that it has given.
    unconfirmed: BTreeMap<u64, (Asked, Question)>,
    confirmed: Vec<(u64, Asked, Question)>,
    /// States that slow readers keep, and until when.
    pub held: Vec<(Duration, Arc<State>)>,
}

#[derive(Clone, Copy)]
struct Asked {
    at: Duration,
    seen: u64,
}

/// What needs a confirmed leader.
pub enum Question {
    Read(Keys),
    Renewal { lease: i64, term: u64 },
}

impl Front {
    pub fn new(shared: Arc<SharedState>, started: Duration) -> Front {
        let (ids, (writes, unconfirmed, confirmed, held)) =
            (RequestIds::new(shared.identity.member, started.as_millis() as u64), Default::default());
        Front { shared, ids, writes, unconfirmed, confirmed, held }
    }

    pub fn write(&mut self, request: Store, history: &History) -> RaftInput {
        let proposal = self.proposal(LoggedRequest { store: Some(request.clone()), ..Default::default() });
        self.writes.insert(proposal.id, (Asked::now(history), request));
        RaftInput::Propose(vec![proposal])
    }

    pub fn proposal(&self, request: LoggedRequest) -> Proposal {
        let id = self.ids.next();
        let request = LoggedRequest { header: Some(RequestHeader { id, ..Default::default() }), ..request };
        Proposal { id, kind: EntryType::EntryNormal, data: request.encode_to_vec().into() }
    }

    pub fn change_members(&self, change: &MemberChange) -> RaftInput {
        let (id, dialect) = (self.ids.next(), self.shared.state().cluster.effective_version().dialect());
        let data = change.to_conf_change(id, dialect).encode_to_vec().into();
        RaftInput::Propose(vec![Proposal { id, kind: EntryType::EntryConfChange, data }])
    }

    pub fn ask(&mut self, question: Question, history: &History) -> Option<RaftInput> {
        if let Some(index) = self.shared.local_read_index() {
            self.confirmed.push((index, Asked::now(history), question));
            return None;
        }
        let id = self.ids.next();
        self.unconfirmed.insert(id, (Asked::now(history), question));
        Some(RaftInput::ReadIndex(id))
    }

    pub fn leading_term(&self) -> Option<u64> {
        self.shared.is_leader().then(|| self.shared.term())
    }

    pub fn expire_leases(&self, clock: Duration, history: &mut History) -> Vec<RaftInput> {
        // As in the server: until apply has reached this term, the deadlines may be those of an earlier one.
        let is_caught_up = |term: &u64| history.term_at(self.shared.state().applied) == Some(*term);
        let Some(term) = self.leading_term().filter(is_caught_up) else { return Vec::new() };
        let revoke = |LeaseId(id)| {
            let store = Some(Store::LeaseRevoke(LeaseRevokeRequest { id }));
            let proposal = self.proposal(LoggedRequest { store, ..Default::default() });
            history.expiry_requests.insert(proposal.id);
            RaftInput::ProposeAsLeader { term, proposal }
        };
        self.shared.state().leases.expired(clock, 10).into_iter().map(revoke).collect()
    }

    pub fn encode(&self, answer: WriteAnswer) -> Result<Vec<u8>, Fault> {
        answer.encode(&self.shared.state().view).map_err(|error| match error {
            retcd_mvcc::Error::Fault(fault) => *fault,
            retcd_mvcc::Error::Refused(refusal) => {
                panic!("the answer to an applied write is refused: {refusal}")
            }
        })
    }

    pub fn take_answer(
        &mut self,
        id: u64,
        is_logged: bool,
        result: Result<Vec<u8>, Refusal>,
        history: &mut History,
    ) {
        let Some((asked, request)) = self.writes.remove(&id) else { return };
        if !is_logged {
            return history.turned_away(id);
        }
        let answer = result.map(|response| calls::decode_answer(matches!(request, Store::Txn(_)), &response));
        history.answered(id, asked.seen, &answer);
        if let (Store::LeaseGrant(grant), Ok(_)) = (request, answer) {
            history.lease_promised(grant.id, asked.at, asked.seen);
        }
    }

    pub fn confirm(&mut self, id: u64, index: u64) {
        self.confirmed.extend(self.unconfirmed.remove(&id).map(|(asked, question)| (index, asked, question)));
    }

    pub fn answer_questions(&mut self, clock: Duration, history: &mut History) -> retcd_mvcc::Result<()> {
        let (state, leading_term) = (self.shared.state(), self.leading_term());
        let is_ready = |(index, _, question): &mut (u64, Asked, Question)| {
            state.applied >= *index
                || matches!(question, Question::Renewal { lease, .. } if state.leases.contains(LeaseId(*lease)) && state.applied >= self.shared.revocations.settled_at(LeaseId(*lease)))
        };
        for (_, asked, question) in self.confirmed.extract_if(.., is_ready) {
            match question {
                Question::Read(keys) => {
                    assert!(
                        state.applied >= asked.seen,
                        "a read at {} is stale: {} had been seen",
                        state.applied,
                        asked.seen
                    );
                    history.check_read(&state, &keys, 0)?;
                    history.seen = history.seen.max(state.applied);
                    history.coverage.note("linearizable read");
                }
                Question::Renewal { lease, term } if leading_term == Some(term) => {
                    if let Renewal::Renewed { .. } = state.leases.renew(LeaseId(lease), clock) {
                        history.lease_promised(lease, asked.at, asked.seen);
                        history.coverage.note("lease renewed");
                    }
                }
                Question::Renewal { .. } => {}
            }
        }
        Ok(())
    }
}

impl Asked {
    fn now(history: &History) -> Asked {
        Asked { at: history.fastest_clock, seen: history.seen }
    }
}
