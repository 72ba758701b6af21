//! What the peer transport may do with its member.

use std::path::Path;
use std::sync::Arc;

use retcd_core::{ApplyInput, RaftInput, SharedState};
use retcd_formats::raftpb::{Message, Snapshot};
use retcd_formats::{EtcdVersion, MemberId, Program};
use tokio::sync::mpsc;

use super::ExitReason;
use super::mailbox::Mailboxes;

pub(super) struct PeerHost {
    pub shared: Arc<SharedState>,
    pub mailboxes: Arc<Mailboxes>,
    pub pinned_version: Option<EtcdVersion>,
    pub exit_reasons: mpsc::UnboundedSender<ExitReason>,
}

impl retcd_peer::Host for PeerHost {
    fn announced_version(&self) -> EtcdVersion {
        self.shared.announced_version(self.pinned_version)
    }

    fn is_removed(&self, member: MemberId) -> bool {
        self.shared.state().cluster.roster.removed.contains(&member)
    }

    fn receive(&self, messages: Vec<Message>) {
        self.mailboxes.raft.post((!messages.is_empty()).then_some(RaftInput::Messages(messages)));
    }

    fn report_program(&self, member: MemberId, program: Program) {
        self.mailboxes.apply.post([ApplyInput::PeerProgram(member, program)]);
    }

    fn report_unreachable(&self, member: MemberId) {
        self.mailboxes.raft.post([RaftInput::Unreachable(member)]);
    }

    fn report_snapshot(&self, to: MemberId, arrived: bool) {
        self.mailboxes.raft.post([RaftInput::SnapshotSent { to, arrived }]);
    }

    fn report_own_removal(&self) {
        _ = self.exit_reasons.send(ExitReason::Removed);
    }

    fn check_snapshot(&self, snapshot: &Snapshot, db: &Path) -> Result<(), String> {
        retcd_core::check_received(&retcd_disk::OsDisk, snapshot, db).map_err(|fatal| fatal.to_string())
    }
}
