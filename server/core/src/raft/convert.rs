//! Converts between etcd's Raft messages and those of raft-rs, field by field.
//!
//! The two disagree on some field and enum numbers, so no raft-rs value is ever parsed or serialised.
//! Functions named `_in` convert to the types of raft-rs, and those named `_out` to etcd's.

use raft::eraftpb;
use retcd_formats::raftpb::{self, EntryType, MessageType};
use retcd_formats::{Dialect, LogIndex, Member, MemberChange, Term};

/// Gives raft-rs's messages the typed accessors that etcd's have.
pub(super) trait IndexAndTerm {
    fn log_index(&self) -> LogIndex;
    fn raft_term(&self) -> Term;
}

impl IndexAndTerm for eraftpb::Entry {
    fn log_index(&self) -> LogIndex {
        LogIndex(self.index)
    }

    fn raft_term(&self) -> Term {
        Term(self.term)
    }
}

impl IndexAndTerm for eraftpb::SnapshotMetadata {
    fn log_index(&self) -> LogIndex {
        LogIndex(self.index)
    }

    fn raft_term(&self) -> Term {
        Term(self.term)
    }
}

/// raft-rs parses the data of a conf change, and would misread etcd's. So it travels in the context.
pub(super) fn entry_in(entry: raftpb::Entry) -> eraftpb::Entry {
    let mut converted = eraftpb::Entry { term: entry.term(), index: entry.index(), ..Default::default() };
    if entry.r#type() == EntryType::EntryNormal {
        converted.data = entry.data.unwrap_or_default();
    } else {
        converted.entry_type = eraftpb::EntryType::EntryConfChange;
        converted.context = entry.data.unwrap_or_default();
    }
    converted
}

pub(super) fn entry_out(entry: eraftpb::Entry, dialect: Dialect) -> raftpb::Entry {
    match entry.entry_type {
        eraftpb::EntryType::EntryNormal => {
            dialect.entry(EntryType::EntryNormal, entry.raft_term(), entry.log_index(), entry.data)
        }
        _ => dialect.entry(EntryType::EntryConfChange, entry.raft_term(), entry.log_index(), entry.context),
    }
}

pub(super) fn hard_state_out(state: &eraftpb::HardState) -> raftpb::HardState {
    raftpb::HardState { term: Some(state.term), vote: Some(state.vote), commit: Some(state.commit) }
}

pub(super) fn conf_state_in(state: raftpb::ConfState) -> eraftpb::ConfState {
    eraftpb::ConfState { voters: state.voters, learners: state.learners, ..Default::default() }
}

pub(super) fn snapshot_out(snapshot: &eraftpb::Snapshot) -> raftpb::Snapshot {
    let metadata = snapshot.get_metadata();
    let members = metadata.get_conf_state();
    let conf_state = Some(raftpb::ConfState {
        voters: members.voters.clone(),
        learners: members.learners.clone(),
        auto_leave: Some(false),
        ..Default::default()
    });
    let metadata =
        raftpb::SnapshotMetadata { conf_state, index: Some(metadata.index), term: Some(metadata.term) };
    raftpb::Snapshot { data: Some(snapshot.data.clone()), metadata: Some(metadata) }
}

fn snapshot_in(snapshot: raftpb::Snapshot) -> eraftpb::Snapshot {
    let mut converted = eraftpb::Snapshot { data: snapshot.data.unwrap_or_default(), ..Default::default() };
    let from = snapshot.metadata.unwrap_or_default();
    let to = converted.mut_metadata();
    to.index = from.index();
    to.term = from.term();
    to.set_conf_state(conf_state_in(from.conf_state.unwrap_or_default()));
    converted
}

/// Returns `None` for an update of peer URLs, which does not concern Raft.
pub(super) fn conf_change(change: &MemberChange) -> Option<eraftpb::ConfChange> {
    let change_type = match change {
        MemberChange::Add(Member { is_learner: true, .. }) => eraftpb::ConfChangeType::AddLearnerNode,
        MemberChange::Add(_) | MemberChange::Promote(_) => eraftpb::ConfChangeType::AddNode,
        MemberChange::Remove(_) => eraftpb::ConfChangeType::RemoveNode,
        MemberChange::Update { .. } => return None,
    };
    Some(eraftpb::ConfChange { change_type, node_id: change.id().0, ..Default::default() })
}

/// The kinds of message that pass between members.
const KINDS: [(MessageType, eraftpb::MessageType); 14] = {
    use eraftpb::MessageType as Theirs;
    [
        (MessageType::MsgApp, Theirs::MsgAppend),
        (MessageType::MsgAppResp, Theirs::MsgAppendResponse),
        (MessageType::MsgProp, Theirs::MsgPropose),
        (MessageType::MsgHeartbeat, Theirs::MsgHeartbeat),
        (MessageType::MsgHeartbeatResp, Theirs::MsgHeartbeatResponse),
        (MessageType::MsgReadIndex, Theirs::MsgReadIndex),
        (MessageType::MsgReadIndexResp, Theirs::MsgReadIndexResp),
        (MessageType::MsgVote, Theirs::MsgRequestVote),
        (MessageType::MsgVoteResp, Theirs::MsgRequestVoteResponse),
        (MessageType::MsgPreVote, Theirs::MsgRequestPreVote),
        (MessageType::MsgPreVoteResp, Theirs::MsgRequestPreVoteResponse),
        (MessageType::MsgSnap, Theirs::MsgSnapshot),
        (MessageType::MsgTransferLeader, Theirs::MsgTransferLeader),
        (MessageType::MsgTimeoutNow, Theirs::MsgTimeoutNow),
    ]
};

/// Returns `None` for a kind of message that no peer may send, and for a `MsgSnap` without a snapshot.
pub(super) fn message_in(mut message: raftpb::Message) -> Option<eraftpb::Message> {
    let &(kind, msg_type) = KINDS.iter().find(|(kind, _)| message.r#type == Some(*kind as i32))?;
    let mut converted = eraftpb::Message {
        msg_type,
        to: message.to(),
        from: message.from(),
        term: message.term(),
        log_term: message.log_term(),
        index: message.index(),
        commit: message.commit(),
        reject: message.reject(),
        reject_hint: message.reject_hint(),
        context: message.context.take().unwrap_or_default(),
        entries: message.entries.into_iter().map(entry_in).collect(),
        ..Default::default()
    };
    // etcd 3.5 puts an empty snapshot in every message.
    if kind == MessageType::MsgSnap {
        converted.set_snapshot(snapshot_in(message.snapshot?));
    }
    Some(converted)
}

/// The snapshot of a `MsgSnap` is left for the apply stage to fill in.
pub(super) fn message_out(message: eraftpb::Message) -> Option<raftpb::Message> {
    let &(kind, _) = KINDS.iter().find(|(_, theirs)| *theirs == message.msg_type)?;
    // Every version of etcd reads both dialects, and this one is shorter. It does not decide what a retcd
    // member stores, since entries are converted again, in the cluster's dialect, on their way to the WAL.
    let dialect = Dialect::Google;
    Some(raftpb::Message {
        r#type: Some(kind.into()),
        to: Some(message.to),
        from: Some(message.from),
        term: dialect.field(message.term),
        log_term: dialect.field(message.log_term),
        index: dialect.field(message.index),
        commit: dialect.field(message.commit),
        reject: dialect.field(message.reject),
        reject_hint: dialect.field(message.reject_hint),
        context: dialect.field(message.context),
        entries: message.entries.into_iter().map(|entry| entry_out(entry, dialect)).collect(),
        snapshot: None,
    })
}
