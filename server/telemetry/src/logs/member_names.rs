//! The names of members, by id. Most code knows a member only by its id, so the log adds the name as it
//! formats a line.

use std::collections::BTreeMap;

use parking_lot::RwLock;

/// A removed member's name stays, since lines still mention it.
static NAMES: RwLock<BTreeMap<String, String>> = RwLock::new(BTreeMap::new());

/// From now on a field such as `remote-peer-id = %id` is followed by `remote-peer-name`.
pub fn name_member(id: impl ToString, name: &str) {
    if !name.is_empty() {
        NAMES.write().insert(id.to_string(), name.to_owned());
    }
}

pub(crate) fn name_of(id: &str) -> Option<String> {
    NAMES.read().get(id).cloned()
}
