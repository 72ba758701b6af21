//! Revisions that slow readers still need.
//!
//! A reader of a large answer takes a fresh view for each piece, so that it keeps no page of the db in
//! use, and its pin holds physical compaction back for a while. When the compaction can wait no longer, or
//! a snapshot replaces the store, the reader is given the last view that has its revision, and goes on.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::View;

#[derive(Clone, Default)]
pub struct Pins(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// By revision. Exactly those below `floor` have a last view.
    readers: BTreeMap<i64, Readers>,
    floor: i64,
}

#[derive(Default)]
struct Readers {
    count: usize,
    last_view: Option<Arc<View>>,
}

/// Held by a reader that goes through many views at one revision.
pub struct Pin {
    pins: Pins,
    revision: i64,
}

impl Pins {
    /// `view` must be able to read `revision`. It is kept only if a compaction has already overtaken it.
    pub fn pin(&self, view: &Arc<View>, revision: i64) -> Pin {
        let mut state = self.0.lock();
        let is_overtaken = revision < state.floor;
        let readers = state.readers.entry(revision).or_default();
        readers.count += 1;
        if is_overtaken && readers.last_view.is_none() {
            readers.last_view = Some(Arc::clone(view));
        }
        Pin { pins: self.clone(), revision }
    }

    /// For apply, which pins only revisions that it has not compacted.
    pub(crate) fn pin_uncompacted(&self, revision: i64) -> Pin {
        let mut state = self.0.lock();
        assert!(revision >= state.floor, "a write's answer reads no compacted revision");
        state.readers.entry(revision).or_default().count += 1;
        Pin { pins: self.clone(), revision }
    }

    /// Leaves the readers with `last_view`, since a snapshot is about to replace their store.
    pub fn retire(&self, last_view: &View) {
        self.raise_floor(i64::MAX, last_view, true);
    }

    /// Allows what is below `floor` to be removed, unless a reader needs it and the compaction can
    /// still wait. `view` is the last one from which nothing of it has been removed.
    pub(crate) fn raise_floor(&self, floor: i64, view: &View, is_overdue: bool) -> bool {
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
