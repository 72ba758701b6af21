//! The v2 store: the JSON in a Raft snapshot, where etcd 3.4 and 3.5 keep their membership.
//!
//! It is rebuilt from the membership for each snapshot, with the bytes etcd 3.6 and 3.7 would give it.
//! Whatever else a snapshot held is its [`V2UserData`].

mod keys;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub use self::keys::V2UserData;
use crate::go_json::{self, empty_as_null, is_false};
use crate::{FormatError, Member, MemberId, Membership};

pub(crate) const VERSION_PATH: &str = "/0/version";
const WHAT: &str = "the v2 store";
/// Go's zero time, which stands for no expiry.
const NEVER: &str = "0001-01-01T00:00:00Z";
const EVENTS_CAPACITY: usize = 1000;

pub(crate) fn attributes_path(member: MemberId) -> String {
    format!("/0/members/{member}/attributes")
}

/// The member whose attributes this path names. etcd looks for the pattern anywhere in a path, so it also
/// matches some keys of clients.
pub(crate) fn member_of_attributes_path(path: &str) -> Option<MemberId> {
    let (dir, name) = path.rsplit_once('/')?;
    let (_, id) = dir.rsplit_once("/0/members/")?;
    id.parse().ok().filter(|_| name.starts_with("attributes"))
}

/// Reads the v2 store of a snapshot.
pub fn parse(json: &[u8]) -> Result<(Membership, V2UserData), FormatError> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase", expecting = "struct Store")]
    struct V2StoreJson<'a> {
        #[serde(borrow)]
        root: V2StoreNode<&'a RawValue>,
        #[serde(default)]
        current_index: u64,
    }
    let store: V2StoreJson = serde_json::from_slice(json).map_err(|cause| FormatError::new(WHAT, cause))?;
    let mut top_level = store.root.children.unwrap_or_default();
    let membership = match top_level.remove("0") {
        Some(cluster) => parse_membership(&go_json::parse(WHAT, cluster.get().as_bytes())?)?,
        None => Membership::default(),
    };
    Ok((membership, V2UserData::parse(top_level, store.current_index)?))
}

fn parse_membership(cluster: &Tree) -> Result<Membership, FormatError> {
    let mut membership = Membership::default();
    for (id, node) in cluster.child("members").into_iter().flat_map(Tree::children) {
        let id = id.parse()?;
        let raft = node
            .child("raftAttributes")
            .ok_or_else(|| FormatError::new(WHAT, format_args!("member {id} has no peer URLs")))?;
        let mut member = Member { id, ..go_json::parse(WHAT, raft.0.value.as_bytes())? };
        if let Some(attributes) = node.child("attributes") {
            member.attributes = go_json::parse(WHAT, attributes.0.value.as_bytes())?;
        }
        membership.add(member);
    }
    for (id, _) in cluster.child("removed_members").into_iter().flat_map(Tree::children) {
        membership.removed.insert(id.parse()?);
    }
    membership.version = cluster.child("version").map(|node| node.0.value.parse()).transpose()?;
    Ok(membership)
}

/// Builds the v2 store for a snapshot.
pub fn encode(membership: &Membership, user_data: &V2UserData) -> String {
    #[derive(Serialize)]
    struct RaftAttributes<'a> {
        #[serde(rename = "peerURLs", serialize_with = "empty_as_null")]
        peer_urls: &'a [String],
        #[serde(rename = "isLearner", skip_serializing_if = "is_false")]
        is_learner: bool,
    }
    let mut writes = Vec::new();
    for (id, member) in &membership.members {
        let raft = RaftAttributes { peer_urls: &member.peer_urls, is_learner: member.is_learner };
        writes.push(("create", format!("/0/members/{id}/raftAttributes"), go_json::to_string(&raft)));
        if !member.attributes.client_urls.is_empty() {
            writes.push(("set", attributes_path(*id), go_json::to_string(&member.attributes)));
        }
    }
    for id in &membership.removed {
        writes.push(("create", format!("/0/removed_members/{id}"), String::new()));
    }
    if let Some(version) = membership.version {
        writes.push(("set", VERSION_PATH.to_owned(), version.to_string()));
    }
    // These writes are numbered as the store's latest, so that its index ends where it does on other members.
    let index = user_data.index.saturating_sub(writes.len() as u64);
    let mut writer = V2StoreWriter { cluster: Tree(V2StoreNode::dir("/0", 0)), events: Vec::new(), index };
    for (action, path, value) in writes {
        writer.write(action, path, value);
    }
    writer.finish(user_data)
}

/// A key or a directory, as the JSON has it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", expecting = "struct Node")]
struct V2StoreNode<Child> {
    #[serde(default)]
    path: String,
    #[serde(default)]
    created_index: u64,
    #[serde(default)]
    modified_index: u64,
    #[serde(default)]
    expire_time: String,
    #[serde(default)]
    value: String,
    /// `None` for a key.
    children: Option<BTreeMap<String, Child>>,
}

impl<Child> V2StoreNode<Child> {
    fn dir(path: &str, index: u64) -> V2StoreNode<Child> {
        V2StoreNode {
            path: path.to_owned(),
            created_index: index,
            modified_index: index,
            expire_time: NEVER.to_owned(),
            value: String::new(),
            children: Some(BTreeMap::new()),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Tree(V2StoreNode<Tree>);

impl Tree {
    fn child(&self, name: &str) -> Option<&Tree> {
        self.0.children.as_ref()?.get(name)
    }

    fn children(&self) -> impl Iterator<Item = (&String, &Tree)> {
        self.0.children.iter().flatten()
    }
}

/// Replays the writes that would build the `/0` subtree, since the JSON also holds their history.
struct V2StoreWriter {
    cluster: Tree,
    /// The action and the JSON of each write's event.
    events: Vec<(&'static str, String)>,
    index: u64,
}

impl V2StoreWriter {
    fn write(&mut self, action: &'static str, path: String, value: String) {
        self.index = self.index.saturating_add(1);
        let index = self.index;
        let mut node = &mut self.cluster.0;
        for name in path.split('/').skip(2) {
            let child = Tree(V2StoreNode::dir(&format!("{}/{name}", node.path), index));
            node = &mut node.children.get_or_insert_default().entry(name.to_owned()).or_insert(child).0;
        }
        let quoted = go_json::to_string(&value);
        node.value = value;
        node.children = None;
        let node =
            format!(r#"{{"key":"{path}","value":{quoted},"modifiedIndex":{index},"createdIndex":{index}}}"#);
        self.events.push((action, format!(r#"{{"action":"{action}","node":{node}}}"#)));
    }

    fn finish(self, user_data: &V2UserData) -> String {
        let mut top_level = format!(r#""0":{}"#, go_json::to_string(&self.cluster));
        user_data.write_json(&mut top_level);
        let root = format!(
            r#"{{"Path":"/","CreatedIndex":0,"ModifiedIndex":0,"ExpireTime":"{NEVER}","Value":"","Children":{{{top_level}}}}}"#
        );

        let sets = self.events.iter().filter(|(action, _)| *action == "set").count();
        let creates = self.events.len() - sets;
        let recent = &self.events[self.events.len().saturating_sub(EVENTS_CAPACITY - 1)..];
        let mut ring: Vec<&str> = recent.iter().map(|(_, event)| event.as_str()).collect();
        ring.resize(EVENTS_CAPACITY, "null");
        let ring = ring.join(",");
        let size = recent.len();
        let last = self.index;
        let first = last - (size as u64).saturating_sub(1).min(last);
        [
            format!(r#"{{"Root":{root},"WatcherHub":{{"EventHistory":{{"Queue":{{"Events":[{ring}],"#),
            format!(r#""Size":{size},"Front":0,"Back":{size},"Capacity":{EVENTS_CAPACITY}}},"#),
            format!(r#""StartIndex":{first},"LastIndex":{last}}}}},"CurrentIndex":{last},"#),
            format!(r#""Stats":{{"getsSuccess":0,"getsFail":1,"setsSuccess":{sets},"setsFail":0,"#),
            r#""deleteSuccess":0,"deleteFail":0,"updateSuccess":0,"updateFail":0,"#.to_owned(),
            format!(r#""createSuccess":{creates},"createFail":0,"compareAndSwapSuccess":0,"compareAndSwapFail":0,"#),
            r#""compareAndDeleteSuccess":0,"compareAndDeleteFail":0,"expireCount":0,"watchers":0},"#.to_owned(),
            r#""CurrentVersion":2}"#.to_owned(),
        ]
        .concat()
    }
}
