//! The leader revokes leases that have run out, and, if asked to, logs what is left of the others.

use std::time::Duration;

use futures_util::future::join_all;
use retcd_formats::etcdserverpb::LeaseRevokeRequest;
use retcd_formats::logpb::logged_request::Store;

use super::next_turn_as_leader;
use crate::api::Leases;
use crate::runtime::{Change, Node};

const EXPIRY_INTERVAL: Duration = Duration::from_millis(100);
/// Clients' writes get into the log between such batches.
const EXPIRIES_AT_ONCE: usize = 500;
/// A lease that has been idle for one interval is noted at the end of the next, so a crash gives it back
/// two at most.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(140);

pub async fn expire(node: Node) {
    let mut applied_term = 0;
    loop {
        let term = next_turn_as_leader(&node, EXPIRY_INTERVAL).await;
        // Until apply has reached this term, the deadlines may be those of an earlier one.
        if applied_term != term && node.linearize().await.is_err() {
            continue;
        }
        applied_term = term;
        while node.leading_term() == Some(term) {
            let expired = node.state().leases.expired(node.now(), EXPIRIES_AT_ONCE);
            if expired.is_empty() {
                break;
            }
            // Bound to the term: a leader that was paused has missed the renewals at its successor.
            let revoke = |id: &retcd_formats::LeaseId| {
                Change::Store(Store::LeaseRevoke(LeaseRevokeRequest { id: id.0 }))
            };
            let revoked = join_all(expired.iter().map(|id| node.propose_as_leader(revoke(id), term))).await;
            let revoked_count = revoked.iter().flatten().count();
            retcd_telemetry::metrics::events::LEASES_EXPIRED.inc_by(revoked_count as u64);
            // A CORRUPT alarm refuses them all at once, and would again straight away.
            if revoked_count == 0 {
                break;
            }
        }
    }
}

pub async fn checkpoint(node: Node, leases: Leases) {
    loop {
        let term = next_turn_as_leader(&node, CHECKPOINT_INTERVAL).await;
        leases.checkpoint(term, CHECKPOINT_INTERVAL).await;
    }
}
