//! What the peer transport may do with its member.

use std::path::Path;
use std::sync::Arc;

use retcd_core::{ApplyInput, Board, RaftInput};
use retcd_formats::raftpb::{Message, Snapshot};
use retcd_formats::{EtcdVersion, MemberId, Program};
use tokio::sync::mpsc;

use super::Ending;
use super::mailbox::Mail;

pub(super) struct PeerHost {
    pub board: Arc<Board>,
    pub mail: Arc<Mail>,
    pub pinned_version: Option<EtcdVersion>,
    pub endings: mpsc::UnboundedSender<Ending>,
}

impl retcd_peer::Host for PeerHost {
    fn announced_version(&self) -> EtcdVersion {
        self.board.announced_version(self.pinned_version)
    }

    fn is_removed(&self, member: MemberId) -> bool {
        self.board.state().cluster.roster.removed.contains(&member)
    }

    fn receive(&self, messages: Vec<Message>) {
        self.mail.raft.post((!messages.is_empty()).then_some(RaftInput::Messages(messages)));
    }

    fn report_program(&self, member: MemberId, program: Program) {
        self.mail.apply.post([ApplyInput::PeerProgram(member, program)]);
    }

    fn report_unreachable(&self, member: MemberId) {
        self.mail.raft.post([RaftInput::Unreachable(member)]);
    }

    fn report_snapshot(&self, to: MemberId, arrived: bool) {
        self.mail.raft.post([RaftInput::SnapshotSent { to, arrived }]);
    }

    fn report_own_removal(&self) {
        _ = self.endings.send(Ending::Removed);
    }

    fn check_snapshot(&self, snapshot: &Snapshot, db: &Path) -> Result<(), String> {
        retcd_core::check_received(&retcd_disk::OsDisk, snapshot, db).map_err(|halt| halt.to_string())
    }
}
