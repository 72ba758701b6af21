//! Keys and accounts of the v2 API.
//!
//! retcd does not serve that API, but etcd 3.5 beside it may. Its writes are then in the shared log, and
//! must be applied here too: this member's snapshots go to etcd members, and etcd may take its files back.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Bound;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::value::RawValue;

use super::{NEVER, V2StoreNode, WHAT};
use crate::logpb::V2Request;
use crate::{FormatError, go_json};

/// The top-level directory of the cluster's own records, which are kept in a [`crate::Membership`].
const CLUSTER_DIR: &str = "/0";
/// The top-level directory of clients' keys. It always exists, and cannot be changed itself.
const KEYS_DIR: &str = "/1";
/// A new key that would expire before the year 2000 is permanent.
const EXPIRY_MIN: Timestamp = Timestamp::constant(946_684_800, 0);

/// A normalized path. Each name follows a slash, and the root is the empty string. A directory sorts directly
/// before its contents.
#[derive(Clone, Debug, PartialEq, Eq)]
struct V2Path(String);

/// Everything in the v2 store except the cluster's own records.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct V2UserData {
    /// The keys and directories. They are shared, because the cluster's state is copied each time it changes.
    items: Arc<BTreeMap<V2Path, V2Item>>,
    /// Counts every change to the store, the cluster's records included. Clients compare and swap by it.
    pub(super) index: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct V2Item {
    /// `None` for a directory.
    value: Option<String>,
    created_index: u64,
    modified_index: u64,
    expiry: Option<Timestamp>,
}

impl Default for V2UserData {
    fn default() -> V2UserData {
        V2UserData { items: Arc::new([(V2Path(KEYS_DIR.to_owned()), V2Item::default())].into()), index: 0 }
    }
}

/// Applying requests. A request that etcd would refuse changes nothing. No error is returned for it, because
/// no client of this member waits for one.
impl V2UserData {
    pub fn is_empty(&self) -> bool {
        self.items.len() == 1
    }

    /// Moves the index past writes to the cluster's records.
    pub fn count_cluster_writes(&mut self, count: u64) {
        self.index = self.index.saturating_add(count);
    }

    pub fn apply(&mut self, request: &V2Request) {
        let path = V2Path::clean(request.path());
        let compares = request.prev_index() > 0 || !request.prev_value().is_empty();
        match (request.method(), request.prev_exist) {
            ("POST", _) => {
                let path = path.join(&format!("{:020}", self.next_index()));
                self.create(path, request, go_json::text(request.value()));
            }
            ("PUT", Some(false)) if self.items.contains_key(&path) => {}
            ("PUT", Some(false)) => self.create(path, request, go_json::text(request.value())),
            ("PUT", None) if !compares => self.set(path, request),
            ("PUT", _) => self.update(&path, request),
            ("DELETE", _) => self.delete(&path, request, compares),
            ("SYNC", _) => self.expire(timestamp(request.time())),
            _ => {}
        }
    }

    fn set(&mut self, path: V2Path, request: &V2Request) {
        let value = match self.items.get(&path) {
            Some(V2Item { value: None, .. }) => return,
            Some(V2Item { value: Some(kept), .. }) if request.refresh() => kept.clone(),
            None if request.refresh() => return,
            _ => go_json::text(request.value()),
        };
        self.create(path, request, value);
    }

    /// Creates a key or a directory, and its missing parents. It replaces a key that is already there.
    fn create(&mut self, path: V2Path, request: &V2Request, value: String) {
        let is_key = |parent| self.items.get(&parent).is_some_and(|item| item.value.is_some());
        if path.is_read_only() || path.parents().any(is_key) {
            return;
        }
        self.index = self.next_index();
        let dir = V2Item { value: None, created_index: self.index, modified_index: self.index, expiry: None };
        let items = Arc::make_mut(&mut self.items);
        for parent in path.parents() {
            items.entry(parent).or_insert_with(|| dir.clone());
        }
        let value = (!request.dir()).then_some(value);
        let expiry = expiry_of(request).filter(|expiry| *expiry >= EXPIRY_MIN);
        items.insert(path, V2Item { value, expiry, ..dir });
    }

    fn update(&mut self, path: &V2Path, request: &V2Request) {
        let index = self.next_index();
        let items = Arc::make_mut(&mut self.items);
        let Some(item) = items.get_mut(path).filter(|item| item.is_key_as_expected(request)) else {
            return;
        };
        if !request.refresh() {
            item.value = Some(go_json::text(request.value()));
        }
        item.modified_index = index;
        item.expiry = expiry_of(request);
        self.index = index;
    }

    fn delete(&mut self, path: &V2Path, request: &V2Request, compares: bool) {
        let Some(item) = self.items.get(path) else { return };
        let is_allowed = if compares || item.value.is_some() {
            item.is_key_as_expected(request)
        } else {
            request.recursive() || (request.dir() && self.paths_within(path).next().is_none())
        };
        if is_allowed && !path.is_read_only() {
            self.remove(path);
        }
    }

    /// Removes what has expired by `now`. Each removal counts as a change, except for an item whose directory
    /// expired before it.
    fn expire(&mut self, now: Timestamp) {
        let mut expired = Vec::new();
        for (path, item) in self.items.iter() {
            if let Some(expiry) = item.expiry.filter(|expiry| *expiry <= now) {
                expired.push((expiry, path.clone()));
            }
        }
        expired.sort();
        for (_, path) in expired {
            if self.items.contains_key(&path) {
                self.remove(&path);
            }
        }
    }

    fn remove(&mut self, path: &V2Path) {
        let contents: Vec<V2Path> = self.paths_within(path).cloned().collect();
        let items = Arc::make_mut(&mut self.items);
        for inner in &contents {
            items.remove(inner);
        }
        items.remove(path);
        self.index = self.next_index();
    }

    fn paths_within<'a>(&'a self, dir: &'a V2Path) -> impl Iterator<Item = &'a V2Path> {
        let after = self.items.range::<V2Path, _>((Bound::Excluded(dir), Bound::Unbounded));
        after.map(|(path, _)| path).take_while(move |path| path.is_within(dir))
    }

    fn next_index(&self) -> u64 {
        self.index.saturating_add(1)
    }
}

/// The JSON of a snapshot. Clients choose how deep it nests, so neither direction recurses.
impl V2UserData {
    /// `top_level` holds the directories under the root, except the cluster's.
    pub(super) fn parse(
        top_level: BTreeMap<String, &RawValue>,
        index: u64,
    ) -> Result<V2UserData, FormatError> {
        let mut data = V2UserData { index, ..V2UserData::default() };
        let mut pending: Vec<_> =
            top_level.into_iter().map(|(name, json)| (V2Path(format!("/{name}")), json)).collect();
        while let Some((path, json)) = pending.pop() {
            let parent = path.parents().next_back();
            if parent.is_some_and(|parent| data.items.get(&parent).is_none_or(|item| item.value.is_some())) {
                return Err(FormatError::new(WHAT, format_args!("{:?} is in no directory", path.0)));
            }
            if path.0 != KEYS_DIR && data.items.contains_key(&path) {
                return Err(FormatError::new(WHAT, format_args!("{:?} is there twice", path.0)));
            }
            let node: V2StoreNode<&RawValue> =
                serde_json::from_str(json.get()).map_err(|cause| FormatError::new(WHAT, cause))?;
            let expiry = match node.expire_time.as_str() {
                "" | NEVER => None,
                time => Some(time.parse().map_err(|cause| FormatError::new(WHAT, cause))?),
            };
            let item = V2Item {
                value: node.children.is_none().then_some(node.value),
                created_index: node.created_index,
                modified_index: node.modified_index,
                expiry,
            };
            for (name, child) in node.children.into_iter().flatten() {
                pending.push((path.join(&name), child));
            }
            Arc::make_mut(&mut data.items).insert(path, item);
        }
        Ok(data)
    }

    /// Appends the top-level directories as members of a JSON object that already has one.
    pub(super) fn write_json(&self, out: &mut String) {
        let mut open_dirs = 0;
        for (path, item) in self.items.iter() {
            let (parent, name) = path.0.rsplit_once('/').expect("the root is no item");
            let parent_count = parent.matches('/').count();
            out.push_str(&"}}".repeat(open_dirs - parent_count));
            open_dirs = parent_count;
            if !out.ends_with('{') {
                out.push(',');
            }
            let name = go_json::to_string(&name);
            let path = go_json::to_string(&path.0);
            let expiry = item.expiry.map_or(NEVER.to_owned(), |expiry| expiry.to_string());
            let value = go_json::to_string(&item.value.as_deref().unwrap_or_default());
            let V2Item { created_index, modified_index, .. } = item;
            _ = write!(out, r#"{name}:{{"Path":{path},"CreatedIndex":{created_index},"#);
            _ = write!(out, r#""ModifiedIndex":{modified_index},"ExpireTime":"{expiry}","Value":{value},"#);
            if item.value.is_some() {
                out.push_str(r#""Children":null}"#);
            } else {
                out.push_str(r#""Children":{"#);
                open_dirs += 1;
            }
        }
        out.push_str(&"}}".repeat(open_dirs));
    }
}

impl V2Item {
    /// Whether it is a key, and has the value and index that the request names, if it names any.
    fn is_key_as_expected(&self, request: &V2Request) -> bool {
        let Some(value) = &self.value else { return false };
        let has_index = request.prev_index() == 0 || request.prev_index() == self.modified_index;
        let has_value = request.prev_value().is_empty() || go_json::text(request.prev_value()) == *value;
        has_index && has_value
    }
}

impl V2Path {
    /// Normalizes a request's path: drops empty names and `.`, and resolves `..`.
    fn clean(path: &[u8]) -> V2Path {
        let mut clean = String::new();
        for name in go_json::text(path).split('/') {
            match name {
                "" | "." => {}
                ".." => clean.truncate(clean.rfind('/').unwrap_or(0)),
                name => clean.extend(["/", name]),
            }
        }
        V2Path(clean)
    }

    fn join(&self, name: &str) -> V2Path {
        V2Path(format!("{}/{name}", self.0))
    }

    /// The directories above this path, from the top down, without the root.
    fn parents(&self) -> impl DoubleEndedIterator<Item = V2Path> {
        let ends = self.0.match_indices('/').map(|(end, _)| end).filter(|end| *end > 0);
        ends.map(|end| V2Path(self.0[..end].to_owned()))
    }

    fn is_within(&self, dir: &V2Path) -> bool {
        self.0.strip_prefix(&dir.0).is_some_and(|rest| rest.starts_with('/'))
    }

    fn is_read_only(&self) -> bool {
        ["", KEYS_DIR, CLUSTER_DIR].contains(&&*self.0) || self.is_within(&V2Path(CLUSTER_DIR.to_owned()))
    }
}

impl Ord for V2Path {
    fn cmp(&self, other: &V2Path) -> Ordering {
        self.0.split('/').cmp(other.0.split('/'))
    }
}

impl PartialOrd for V2Path {
    fn partial_cmp(&self, other: &V2Path) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

fn expiry_of(request: &V2Request) -> Option<Timestamp> {
    (request.expiration() != 0).then(|| timestamp(request.expiration()))
}

fn timestamp(unix_nanos: i64) -> Timestamp {
    Timestamp::from_nanosecond(unix_nanos.into()).expect("64 bits of nanoseconds span only some centuries")
}
