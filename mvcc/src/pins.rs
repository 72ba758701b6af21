//! Pins mark the revisions that slow readers still need.
//!
//! A reader of a large answer takes a fresh view for each piece, so that it keeps no page of the db in
//! use, and its pin holds physical compaction back for a while. When the compaction can wait no longer, or
//! a snapshot replaces the store, the reader is given the last view that has its revision, and goes on.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use retcd_formats::Revision;

use crate::View;

/// The pinned revisions of one store, shared between its writer and its readers.
#[derive(Clone, Default)]
pub struct Pins(Arc<Mutex<PinTable>>);

#[derive(Default)]
struct PinTable {
    /// The readers of each pinned revision. Exactly those below `floor` have a last view.
    readers: BTreeMap<Revision, PinnedRevision>,
    /// Physical compaction may remove the revisions below this one.
    floor: Revision,
}

#[derive(Default)]
struct PinnedRevision {
    count: usize,
    /// The view that these readers must use, because newer ones may lack their revision.
    last_view: Option<Arc<View>>,
}

/// Held by a reader that goes through many views at one revision.
pub struct Pin {
    pins: Pins,
    revision: Revision,
}

impl Pins {
    /// Pins `revision`, which `view` must be able to read. The view is kept only if a physical compaction has
    /// already passed that revision.
    pub fn pin(&self, view: &Arc<View>, revision: Revision) -> Pin {
        let mut state = self.0.lock();
        let is_overtaken = revision < state.floor;
        let readers = state.readers.entry(revision).or_default();
        readers.count += 1;
        if is_overtaken && readers.last_view.is_none() {
            readers.last_view = Some(Arc::clone(view));
        }
        Pin { pins: self.clone(), revision }
    }

    /// Pins a revision that is known not to be compacted, so no view is needed. Apply uses it for its
    /// answers.
    pub(crate) fn pin_uncompacted(&self, revision: Revision) -> Pin {
        let mut state = self.0.lock();
        assert!(revision >= state.floor, "a write's answer reads no compacted revision");
        state.readers.entry(revision).or_default().count += 1;
        Pin { pins: self.clone(), revision }
    }

    /// Leaves the readers with `last_view`, since a snapshot is about to replace their store.
    pub fn retire(&self, last_view: &View) {
        let is_overdue = true;
        self.raise_floor(Revision::MAX, last_view, is_overdue);
    }

    /// Allows the revisions below `floor` to be removed, and returns true. If a reader still needs one of
    /// them, it returns false instead, unless the compaction `is_overdue`. Such readers are then given
    /// `view`, which must be the last one from which none of those revisions has been removed.
    pub(crate) fn raise_floor(&self, floor: Revision, view: &View, is_overdue: bool) -> bool {
        let mut state = self.0.lock();
        let mut last_view = None;
        for (_, readers) in state.readers.range_mut(..floor) {
            if readers.last_view.is_some() {
                continue;
            }
            if !is_overdue {
                return false;
            }
            let shared = last_view.get_or_insert_with(|| Arc::new(view.clone()));
            readers.last_view = Some(Arc::clone(shared));
        }
        state.floor = floor;
        true
    }
}

impl Pin {
    /// A view that can read the pinned revision. `newest` is the one that was last published.
    pub fn view(&self, newest: &Arc<View>) -> Arc<View> {
        let state = self.pins.0.lock();
        Arc::clone(state.readers[&self.revision].last_view.as_ref().unwrap_or(newest))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut state = self.pins.0.lock();
        let readers = state.readers.get_mut(&self.revision).expect("a pin is counted until it is dropped");
        readers.count -= 1;
        if readers.count == 0 {
            let unused = state.readers.remove(&self.revision);
            // Freeing a view may take long, and apply must not wait for the lock meanwhile.
            drop(state);
            drop(unused);
        }
    }
}
