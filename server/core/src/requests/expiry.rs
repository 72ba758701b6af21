//! The leader revokes leases that have run out.
//!
//! Each revocation is bound to the term in which the leader saw the deadline pass. A leader that was paused has
//! missed the renewals at its successor, so its revocations must never be forwarded to that successor.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;
use retcd_formats::etcdserverpb::LeaseRevokeRequest;
use retcd_formats::logpb::logged_request::StoreRequest;

use super::proposals::{Proposals, take_outcome};
use crate::inputs::WriteOutcome;
use crate::{Counter, LoggedChange, Notice, Outbox, SharedState};

/// Leases are revoked in batches of this size, so that clients' writes get into the log between them.
const BATCH_LEASES_MAX: usize = 500;

pub(super) struct Expiry {
    shared: Arc<SharedState>,
    /// The revocations of the current batch that have no outcome yet.
    batch: VecDeque<oneshot::Receiver<WriteOutcome>>,
    /// Whether the current batch has revoked any lease.
    has_revoked: bool,
    is_stopped: bool,
}

impl Expiry {
    pub fn new(shared: Arc<SharedState>) -> Expiry {
        Expiry { shared, batch: VecDeque::new(), has_revoked: false, is_stopped: false }
    }

    pub fn stop(&mut self) {
        self.is_stopped = true;
    }

    /// Collects the outcomes of the current batch, and proposes the next batch if that is due.
    pub fn advance(&mut self, is_tick: bool, now: Duration, proposals: &mut Proposals, out: &mut Outbox) {
        while let Some(revocation) = self.batch.front_mut() {
            let Some(result) = take_outcome(revocation) else { return };
            self.batch.pop_front();
            if result.is_ok() {
                self.has_revoked = true;
                out.notices.push(Notice::Count(Counter::LeasesExpired));
            }
        }
        // A batch that revoked nothing is followed only at the next tick. A CORRUPT alarm refuses every
        // revocation, and would do so again at once.
        let is_due = is_tick || self.has_revoked;
        self.has_revoked = false;
        if !is_due || self.is_stopped {
            return;
        }
        let Some(term) = self.shared.leading_term() else { return };
        let state = self.shared.state();
        // Until apply has reached this term, the deadlines may be those of an earlier one.
        if state.applied_term != term {
            return;
        }
        for lease in state.leases.expired(now, BATCH_LEASES_MAX) {
            let revocation =
                LoggedChange::Store(StoreRequest::LeaseRevoke(LeaseRevokeRequest { id: lease.0 }));
            self.batch.push_back(proposals.submit_as_leader(revocation, term, now));
        }
    }
}
