//! What the peer transport may ask of its member and tell it. Nothing here blocks, except the check of a snapshot.

use std::path::Path;
use std::sync::Arc;

use retcd_core::{ApplyInput, RaftInput, Scheduler};
use retcd_formats::raftpb::{Message, Snapshot};
use retcd_formats::{EtcdVersion, MemberId, Program};
use tokio::sync::mpsc;

use super::ExitReason;

pub(super) struct PeerHost {
    pub scheduler: Arc<Scheduler>,
    pub pinned_version: Option<EtcdVersion>,
    pub exit_reasons: mpsc::UnboundedSender<ExitReason>,
}

impl retcd_peer::TransportHost for PeerHost {
    fn announced_version(&self) -> EtcdVersion {
        self.scheduler.shared().announced_version(self.pinned_version)
    }

    fn is_removed(&self, member: MemberId) -> bool {
        self.scheduler.shared().state().cluster.membership.removed.contains(&member)
    }

    fn receive(&self, messages: Vec<Message>) {
        if !messages.is_empty() {
            self.scheduler.post_to_raft(RaftInput::Messages(messages));
        }
    }

    fn report_program(&self, member: MemberId, program: Program) {
        self.scheduler.post_to_apply(ApplyInput::PeerProgram(member, program));
    }

    fn report_disconnection(&self, member: MemberId) {
        self.scheduler.post_to_apply(ApplyInput::PeerDisconnected(member));
    }

    fn report_unreachable(&self, member: MemberId) {
        self.scheduler.post_to_raft(RaftInput::Unreachable(member));
    }

    fn report_snapshot(&self, to: MemberId, arrived: bool) {
        self.scheduler.post_to_raft(RaftInput::SnapshotSent { to, arrived });
    }

    fn report_own_removal(&self) {
        _ = self.exit_reasons.send(ExitReason::Removed);
    }

    fn check_snapshot(&self, snapshot: &Snapshot, db: &Path) -> Result<(), String> {
        retcd_core::check_received(&retcd_disk::OsDisk, snapshot, db).map_err(|fatal| fatal.to_string())
    }
}
