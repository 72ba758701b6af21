//! Clients' calls while they are under way. Each is a future of the core's `Requester`, as in the server, and
//! whatever it ends with goes before the history.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use retcd_core::{FatalError, LoggedChange, Proposal, Requester, SharedState, WriteOutcome};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{LeaseId, Refusal};

use crate::history::{CallStart, SimHistory, as_fatal};
use crate::model::{KeySpan, SimCaller};
use crate::pending_call::{CallEnd, PendingCall};
use crate::process::SimProcess;
use crate::wake_flag::WakeFlag;
use crate::workload;

impl SimProcess {
    pub fn write(&mut self, change: LoggedChange, caller: SimCaller, history: &SimHistory) {
        let future = write(self.requester.clone(), Arc::clone(self.shared()), change, caller);
        self.begin(future, history);
    }

    pub fn read(&mut self, keys: KeySpan, history: &SimHistory) {
        let requester = self.requester.clone();
        let shared = Arc::clone(self.shared());
        let future = async move {
            let linearized = requester.linearize().await;
            CallEnd::Read { keys, state: linearized.map(|()| Arc::clone(&shared.state())) }
        };
        self.begin(future, history);
    }

    pub fn renew(&mut self, lease: i64, now: Duration, history: &SimHistory) {
        let requester = self.requester.clone();
        let clock = self.clock(now);
        let future =
            async move { CallEnd::Renewal { lease, ttl_secs: requester.renew(LeaseId(lease), clock).await } };
        self.begin(future, history);
    }

    pub fn ask_time_to_live(&mut self, lease: i64, history: &SimHistory) {
        let requester = self.requester.clone();
        let future = async move {
            let response = requester.time_to_live(LeaseId(lease), true).await;
            CallEnd::TimeToLive { lease, granted_secs: response.map(|response| response.granted_ttl) }
        };
        self.begin(future, history);
    }

    /// Keeps a call of the operator's going until it ends.
    pub fn run_unchecked<T>(&mut self, future: impl Future<Output = T> + 'static, history: &SimHistory) {
        let future = async move {
            future.await;
            CallEnd::Unchecked
        };
        self.begin(future, history);
    }

    /// Polls the calls that have been woken, and shows the history those that have ended.
    pub fn poll_calls(&mut self, history: &mut SimHistory) -> Result<(), FatalError> {
        for mut call in std::mem::take(&mut self.calls) {
            if !call.wake_flag.take() {
                self.calls.push(call);
                continue;
            }
            match call.future.as_mut().poll(&mut Context::from_waker(&call.wake_flag.waker)) {
                Poll::Ready(end) => {
                    if let Err(fatal) = check(end, call.start, self.shared(), history) {
                        self.checks.excuse(fatal, history)?;
                    }
                }
                Poll::Pending => self.calls.push(call),
            }
        }
        Ok(())
    }

    fn begin(&mut self, future: impl Future<Output = CallEnd> + 'static, history: &SimHistory) {
        self.calls.push(PendingCall {
            start: history.begin_call(),
            future: Box::pin(future),
            wake_flag: WakeFlag::new(),
        });
    }
}

async fn write(
    requester: Requester,
    shared: Arc<SharedState>,
    change: LoggedChange,
    caller: SimCaller,
) -> CallEnd {
    if let LoggedChange::Store(request) = &change {
        let db_bytes = shared.state().view.committed_db().reader.size_bytes();
        if requester.check_quota(request).await.is_err() {
            return CallEnd::OverQuota { db_bytes };
        }
    }
    if let Err(error) = requester.admit(change.as_write(), caller.as_caller()).await {
        return CallEnd::NotAdmitted { change, caller, error };
    }
    let proposal = Proposal::new(&shared, change.clone(), caller.as_caller());
    let id = proposal.id;
    CallEnd::Proposed { id, change, outcome: requester.propose(proposal).await }
}

fn check(
    end: CallEnd,
    start: CallStart,
    shared: &SharedState,
    history: &mut SimHistory,
) -> Result<(), FatalError> {
    match end {
        CallEnd::NotAdmitted { error: retcd_mvcc::Error::Refused(Refusal::Stopped), .. }
        | CallEnd::Read { state: Err(Refusal::Stopped), .. } => {
            assert!(shared.condition.status().fences > 0, "only a fence ends a call as a stop does")
        }
        CallEnd::OverQuota { db_bytes } => history.refused_over_quota(db_bytes),
        CallEnd::NotAdmitted { error: retcd_mvcc::Error::Refused(Refusal::Timeout), .. } => {
            history.coverage.note("read timed out")
        }
        CallEnd::NotAdmitted { error: retcd_mvcc::Error::Refused(refusal), change, caller } => {
            history.refused_unproposed(start, &change, &caller, refusal)
        }
        CallEnd::NotAdmitted { error, .. } => return Err(as_fatal(error)),
        CallEnd::Proposed { id, outcome: WriteOutcome { index: None, result }, .. } => {
            history.ended_without_entry(id, result.err().expect("a write without an entry has no answer"))
        }
        CallEnd::Proposed { id, change, outcome: WriteOutcome { index: Some(index), result } } => {
            let answer = match result {
                Ok(answer) => {
                    let response = answer.encode(&shared.state().view).map_err(as_fatal)?;
                    Ok(workload::decode_response(&change, &response))
                }
                Err(refusal) => Err(refusal),
            };
            history.answered(start, id, index, &answer);
            if let LoggedChange::Store(StoreRequest::LeaseGrant(grant)) = change
                && answer.is_ok()
            {
                history.lease_promised(start, grant.id);
            }
        }
        CallEnd::Read { keys, state: Ok(state) } => {
            history.read_linearizably(start, &state, &keys).map_err(as_fatal)?
        }
        CallEnd::Read { state: Err(refusal), .. } => {
            assert_eq!(refusal, Refusal::Timeout, "a read of a member that serves can only time out");
            history.coverage.note("read timed out");
        }
        CallEnd::Renewal { lease, ttl_secs } => {
            history.lease_answered(start, lease, ttl_secs);
            if ttl_secs.is_ok() {
                history.lease_promised(start, lease);
                history.coverage.note("lease renewed");
            }
        }
        CallEnd::TimeToLive { lease, granted_secs } => history.lease_answered(start, lease, granted_secs),
        CallEnd::Unchecked => {}
    }
    Ok(())
}
