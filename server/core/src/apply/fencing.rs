//! Fences the member when apply cannot go on, or must not.
//!
//! The state machine may have stopped in the middle of an entry, so its store is never sealed or published
//! again. Apply goes on *following* the log: it applies the entries that concern the cluster, and skips the
//! rest. So Raft and the transport learn of changes of members, and the member can vote and campaign. The
//! published state keeps its index, so no linearizable read is answered from it.

use std::sync::Arc;
use std::time::Duration;

use super::{Applier, OVERLAY_BYTES_MAX, Wait, announce_state};
use crate::inputs::BackendInput;
use crate::{AppliedState, Fence, FenceCause, Notice, Outbox};

impl Applier {
    pub(super) fn fence(&mut self, fence: Fence, now: Duration, out: &mut Outbox) {
        if self.only_follows {
            return;
        }
        if fence.cause == FenceCause::Divergence {
            out.backend.push(BackendInput::RecordFence(fence.detail.clone()));
        }
        self.begin_following(fence);
        out.notices.push(Notice::FenceChanged);
        // A batch that was held back is never exposed, but Raft must still get its changes of members.
        if let Some(Wait::DbCommit(batch)) = self.wait.take_if(|wait| matches!(wait, Wait::DbCommit(_))) {
            self.expose(batch, now, out);
        }
    }

    /// The part of fencing that a member which starts fenced needs too.
    pub(crate) fn begin_following(&mut self, fence: Fence) {
        self.only_follows = true;
        self.machine.store.leases().demote();
        // A replacement db can turn out damaged before the fence for the old one is lifted. That fence stays,
        // since it may demand more of the healing.
        if self.shared.is_fenced() {
            return;
        }
        tracing::error!(
            cause = %fence,
            "applied-index" = self.shared.state().applied.0,
            "fenced this member: it serves no clients until it is healed, and goes on voting"
        );
        self.shared.condition.set_fence(Some(fence));
    }

    /// Fences the member if apply waits for a commit that the backend cannot make.
    pub(super) fn fence_if_stalled(&mut self, now: Duration, out: &mut Outbox) {
        let needs_commit =
            self.overlay_bytes >= OVERLAY_BYTES_MAX || matches!(self.wait, Some(Wait::DbCommit(_)));
        if needs_commit
            && !self.only_follows
            && let Some(detail) = self.shared.condition.status().unwritable
        {
            self.fence(Fence { cause: FenceCause::Damage, detail }, now, out);
        }
    }

    /// Publishes the cluster that a fenced member has followed, beside the rest of its last sound state.
    pub(super) fn publish_cluster(&self, out: &mut Outbox) {
        let published = self.shared.state();
        if !Arc::ptr_eq(&published.cluster, &self.machine.cluster) {
            let cluster = Arc::clone(&self.machine.cluster);
            self.shared.publish(AppliedState { cluster, ..AppliedState::clone(&published) });
            announce_state(out);
        }
    }

    /// Exposes the state of a machine that has replaced the old one, and lifts any fence.
    pub(super) fn serve_from_new_db(&mut self, out: &mut Outbox) {
        self.machine.tokens = self.shared.tokens.clone();
        let state = self.machine.state();
        let fence = self.shared.condition.status().fence;
        let has_diverged = fence.as_ref().is_some_and(|fence| fence.cause == FenceCause::Divergence);
        // Any of the entries that this member has skipped may have revoked a token: a user may even have been
        // deleted and added again. Each such entry raises the auth revision. Clients just log in again.
        if has_diverged || state.auth.revision() != self.shared.state().auth.revision() {
            self.shared.tokens.revoke(|_| true);
        }
        let view = Arc::clone(&state.view);
        if has_diverged {
            self.shared.watches.start_over(view, || self.shared.publish(state));
        } else {
            self.shared.watches.jump(view, || self.shared.publish(state));
        }
        announce_state(out);
        self.next_compaction_step = Some(Duration::ZERO);
        if fence.is_some() {
            self.shared.condition.set_fence(None);
            out.notices.push(Notice::FenceChanged);
            tracing::info!(
                "applied-index" = self.machine.index.0,
                "lifted the fence; this member serves again"
            );
        }
    }
}
