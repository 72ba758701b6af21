//! Revisions that slow readers still need, which hold physical compaction back for a while.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

#[derive(Clone, Debug, Default)]
pub struct Pins(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    readers: BTreeMap<i64, usize>,
    floor: i64,
}

/// Held by a reader that goes through many views at one revision. It keeps no page in use.
#[derive(Debug)]
pub struct Pin {
    pins: Pins,
    revision: i64,
}

impl Pins {
    /// `None` if that revision is already being removed.
    pub fn pin(&self, revision: i64) -> Option<Pin> {
        let mut state = self.0.lock();
        (revision >= state.floor).then(|| {
            *state.readers.entry(revision).or_default() += 1;
            Pin { pins: self.clone(), revision }
        })
    }

    /// Allows what is below `floor` to be removed, unless a reader needs it and still has time.
    pub(crate) fn raise_floor(&self, floor: i64, readers_are_out_of_time: bool) -> bool {
        let mut state = self.0.lock();
        let allowed = readers_are_out_of_time || state.readers.range(..floor).next().is_none();
        if allowed {
            state.floor = floor;
        }
        allowed
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let readers = &mut self.pins.0.lock().readers;
        match readers.get_mut(&self.revision) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(readers.remove(&self.revision)),
        }
    }
}
