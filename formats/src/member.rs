//! Members, and changes to them, in the JSON that the db, the log and peers share.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::go_json::{self, empty_as_null, is_false, null_as_empty};
use crate::raftpb::{self, ConfChangeType};
use crate::{Dialect, FormatError, MemberId, Version, etcdserverpb, logpb};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    #[serde(default)]
    pub id: MemberId,
    #[serde(
        rename = "peerURLs",
        default,
        serialize_with = "empty_as_null",
        deserialize_with = "null_as_empty"
    )]
    pub peer_urls: Vec<String>,
    #[serde(rename = "isLearner", default, skip_serializing_if = "is_false")]
    pub is_learner: bool,
    #[serde(flatten)]
    pub attributes: Attributes,
}

/// What a member publishes about itself at each start.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(
        rename = "clientURLs",
        default,
        skip_serializing_if = "Vec::is_empty",
        deserialize_with = "null_as_empty"
    )]
    pub client_urls: Vec<String>,
}

/// The state of a downgrade, as the `cluster` bucket stores it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(expecting = "struct Downgrade")]
pub struct DowngradeState {
    #[serde(rename = "target-version")]
    pub target_version: String,
    pub enabled: bool,
}

/// The cluster's members, the removed ids that may never join again, and the cluster version.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Membership {
    /// The records that clients are shown. They only describe the members, and can be wrong about their
    /// roles: some releases of etcd clear a learner's flag when its URLs change, or keep a removed member.
    pub members: BTreeMap<MemberId, Member>,
    /// Raft's own configuration, which alone decides who counts towards a quorum.
    pub voters: BTreeSet<MemberId>,
    pub learners: BTreeSet<MemberId>,
    pub removed: BTreeSet<MemberId>,
    pub version: Option<Version>,
}

impl Membership {
    /// A membership of these members, each a voter or a learner as its record says.
    pub fn of(members: impl IntoIterator<Item = Member>) -> Membership {
        let mut membership = Membership::default();
        for member in members {
            membership.add(member);
        }
        membership
    }

    pub fn add(&mut self, member: Member) {
        if member.is_learner {
            self.learners.insert(member.id);
        } else {
            self.voters.insert(member.id);
        }
        self.members.insert(member.id, member);
    }

    pub fn promote(&mut self, id: MemberId) {
        self.learners.remove(&id);
        self.voters.insert(id);
        if let Some(member) = self.members.get_mut(&id) {
            member.is_learner = false;
        }
    }

    pub fn remove(&mut self, id: MemberId) {
        self.members.remove(&id);
        self.voters.remove(&id);
        self.learners.remove(&id);
        self.removed.insert(id);
    }

    pub fn conf_state(&self) -> raftpb::ConfState {
        raftpb::ConfState {
            voters: self.voters.iter().map(|id| id.0).collect(),
            learners: self.learners.iter().map(|id| id.0).collect(),
            auto_leave: Some(false),
            ..Default::default()
        }
    }

    /// Takes the roles from Raft. That also corrects the records of promotions which etcd 3.5 failed to
    /// store.
    pub fn set_conf_state(&mut self, state: &raftpb::ConfState) {
        self.learners = state.learners.iter().copied().map(MemberId).collect();
        self.voters.clear();
        for voter in &state.voters {
            self.promote(MemberId(*voter));
        }
    }
}

/// The meaning of a conf change entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MemberChange {
    Add(Member),
    Promote(MemberId),
    Update { id: MemberId, peer_urls: Vec<String> },
    Remove(MemberId),
}

/// The JSON in a conf change's `context` field.
#[derive(Serialize, Deserialize)]
#[serde(expecting = "struct Context")]
struct ConfChangeContext {
    #[serde(flatten)]
    member: Member,
    #[serde(rename = "isPromote", default, skip_serializing_if = "is_false")]
    is_promote: bool,
}

impl MemberChange {
    pub fn id(&self) -> MemberId {
        match self {
            MemberChange::Add(Member { id, .. })
            | MemberChange::Promote(id)
            | MemberChange::Update { id, .. }
            | MemberChange::Remove(id) => *id,
        }
    }

    pub fn parse(change: &raftpb::ConfChange) -> Result<MemberChange, FormatError> {
        const WHAT: &str = "a membership change";
        let id = MemberId(change.node_id());
        let kind = ConfChangeType::try_from(change.r#type.unwrap_or(0))
            .map_err(|cause| FormatError::new(WHAT, cause))?;
        if kind == ConfChangeType::RemoveNode {
            return Ok(MemberChange::Remove(id));
        }
        let ConfChangeContext { member, is_promote } = go_json::parse(WHAT, change.context())?;
        // etcd logs an update of member 0 if a client asks for one, and refuses it only in apply.
        let names_nobody = id.0 == 0 && kind != ConfChangeType::UpdateNode;
        if member.id != id || names_nobody {
            return Err(FormatError::new(
                WHAT,
                format_args!("it is for member {id} but describes {}", member.id),
            ));
        }
        Ok(match kind {
            ConfChangeType::UpdateNode => MemberChange::Update { id, peer_urls: member.peer_urls },
            _ if is_promote => MemberChange::Promote(id),
            _ => MemberChange::Add(member),
        })
    }

    /// Encodes the change for the log. `request_id` is 0 for the changes that bootstrap a cluster.
    pub fn to_conf_change(&self, request_id: u64, dialect: Dialect) -> raftpb::ConfChange {
        let bare = Member { id: self.id(), ..Member::default() };
        let (kind, member) = match self {
            MemberChange::Add(member) if member.is_learner => {
                (ConfChangeType::AddLearnerNode, Some(member.clone()))
            }
            MemberChange::Add(member) => (ConfChangeType::AddNode, Some(member.clone())),
            MemberChange::Promote(_) => (ConfChangeType::AddNode, Some(bare)),
            MemberChange::Update { peer_urls, .. } => {
                (ConfChangeType::UpdateNode, Some(Member { peer_urls: peer_urls.clone(), ..bare }))
            }
            MemberChange::Remove(_) => (ConfChangeType::RemoveNode, None),
        };
        let is_promote = matches!(self, MemberChange::Promote(_));
        raftpb::ConfChange {
            id: dialect.field(request_id),
            r#type: Some(kind.into()),
            node_id: Some(self.id().0),
            context: member
                .map(|member| go_json::to_string(&ConfChangeContext { member, is_promote }).into()),
        }
    }
}

impl From<&Member> for etcdserverpb::Member {
    fn from(member: &Member) -> etcdserverpb::Member {
        etcdserverpb::Member {
            id: member.id.0,
            name: member.attributes.name.clone(),
            peer_ur_ls: member.peer_urls.clone(),
            client_ur_ls: member.attributes.client_urls.clone(),
            is_learner: member.is_learner,
        }
    }
}

impl From<&logpb::MemberAttributes> for Attributes {
    fn from(logged: &logpb::MemberAttributes) -> Attributes {
        Attributes {
            name: go_json::text(&logged.name),
            client_urls: logged.client_urls.iter().map(|url| go_json::text(url)).collect(),
        }
    }
}

impl From<Attributes> for logpb::MemberAttributes {
    fn from(attributes: Attributes) -> logpb::MemberAttributes {
        logpb::MemberAttributes {
            name: attributes.name.into(),
            client_urls: attributes.client_urls.into_iter().map(Into::into).collect(),
        }
    }
}
