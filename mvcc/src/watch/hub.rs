//! The hub holds all watchers and streams of a member, behind one lock. It tracks each watcher's position,
//! queues replies for the streams, and keeps the memory of those replies within its limit.
//!
//! A slot is a position in one of the hub's slabs. A watch id is the client's name for a watcher, and is
//! unique only within its stream.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use retcd_formats::Revision;
use slab::Slab;

use super::events::{EventRun, EventSelection};
use super::horizon::CompactionHorizon;
use super::intervals::{Intervals, WatchedRange};
use super::outbox::StreamOutbox;
use super::passes::Passes;
use super::pool::EventPool;
use super::{WatchReply, WatchStats};
use crate::View;

/// Keys of this length take about as much memory as a watcher does.
const SPAN_BYTES_PER_WATCHER: usize = 256;

pub(super) struct WatchHub {
    /// Every current watcher has been sent everything up to this view's revision.
    pub view: Arc<View>,
    pub horizon: CompactionHorizon,
    pub streams: Slab<WatchStreamState>,
    pub watchers: Slab<HubWatcher>,
    pub groups: Slab<WatcherGroup>,
    /// Finds the groups whose range contains a key.
    pub intervals: Intervals,
    pub passes: Passes,
    pub pool: Arc<EventPool>,
    pub memory_bytes_max: usize,
    /// The least memory that has been in use since events were last evicted.
    memory_bytes_kept: usize,
    /// Counts deliveries, and so orders the streams by how long they have been waiting.
    deliveries: u64,
    /// The total length of the keys of all groups' ranges.
    span_bytes: usize,
    watchers_behind: usize,
    events_sent: u64,
    pub history_rows_read: u64,
}

pub(super) struct WatchStreamState {
    /// The slot of each of the stream's watchers, by watch id.
    pub watchers: BTreeMap<i64, usize>,
    /// The watch ids that wait for a turn at catching up. It may still list some that are canceled or
    /// current.
    pub behind: VecDeque<i64>,
    pub outbox: StreamOutbox,
    /// The delivery since which the client has had replies waiting, and has taken none.
    waiting_since: u64,
    pub waker: Option<Waker>,
    /// Whether the hub has started over since the stream was opened. The stream then only fails.
    pub is_obsolete: bool,
}

pub(super) struct HubWatcher {
    pub stream: usize,
    pub id: i64,
    pub group: usize,
    place_in_group: usize,
    pub options: WatcherOptions,
    /// Changed only by [`WatchHub::set_position`].
    pub position: WatcherPosition,
    /// Whether its stream's `behind` queue lists it.
    pub is_queued: bool,
    /// How it reads history at its next turn, if it is behind.
    pub method: CatchUpMethod,
    /// Whether it has had no events since the last progress tick.
    pub idle: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WatcherPosition {
    /// The watcher has been sent everything up to the hub's revision.
    Current,
    /// The watcher is behind. This is the first revision that it has not been sent.
    Behind(Revision),
    /// The watcher is behind, and takes part in the pass with this id.
    InPass(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CatchUpMethod {
    /// The watcher looks up its events in the index, unless they turn out to be too many.
    Index,
    /// It has missed too many events for that, and joins a pass.
    Pass,
    /// Damage has kept it from being served with others. It looks up its events of the next revisions in the
    /// index, however many those are, and so either gets past the damage or meets it itself.
    IndexPastDamage,
}

#[derive(Clone, Copy)]
pub(super) struct WatcherOptions {
    pub start_revision: Revision,
    pub selection: EventSelection,
    pub fragment: bool,
    pub progress_notify: bool,
}

/// The watchers of one range.
pub(super) struct WatcherGroup {
    pub span: WatchedRange,
    pub members: Vec<usize>,
}

impl WatchHub {
    pub fn new(view: Arc<View>) -> WatchHub {
        WatchHub {
            horizon: CompactionHorizon::of_loaded(&view),
            view,
            streams: Slab::new(),
            watchers: Slab::new(),
            groups: Slab::new(),
            intervals: Intervals::default(),
            passes: Passes::default(),
            pool: Arc::default(),
            memory_bytes_max: usize::MAX,
            memory_bytes_kept: 0,
            deliveries: 0,
            span_bytes: 0,
            watchers_behind: 0,
            events_sent: 0,
            history_rows_read: 0,
        }
    }

    pub fn weight(&self) -> usize {
        self.watchers.len() + self.span_bytes / SPAN_BYTES_PER_WATCHER
    }

    pub fn add_stream(&mut self) -> usize {
        self.streams.insert(WatchStreamState {
            watchers: BTreeMap::new(),
            behind: VecDeque::new(),
            outbox: StreamOutbox::new(self.pool.charge(0)),
            waiting_since: 0,
            waker: None,
            is_obsolete: false,
        })
    }

    pub fn add(&mut self, stream: usize, id: i64, span: WatchedRange, options: WatcherOptions) {
        let group = match self.intervals.get(&span) {
            Some(group) => group,
            None => self.add_group(span),
        };
        let members = &mut self.groups[group].members;
        let watcher = HubWatcher {
            stream,
            id,
            group,
            place_in_group: members.len(),
            options,
            position: WatcherPosition::Current,
            is_queued: false,
            method: CatchUpMethod::Index,
            idle: true,
        };
        let slot = self.watchers.insert(watcher);
        members.push(slot);
        self.streams[stream].watchers.insert(id, slot);
        if (Revision::FIRST..=self.view.revision).contains(&options.start_revision) {
            self.set_position(slot, WatcherPosition::Behind(options.start_revision));
        }
    }

    fn add_group(&mut self, span: WatchedRange) -> usize {
        let group = self.groups.insert(WatcherGroup { span: span.clone(), members: Vec::with_capacity(1) });
        self.span_bytes += span.size_bytes();
        self.intervals.insert(span, group);
        group
    }

    pub fn remove(&mut self, slot: usize) {
        self.set_position(slot, WatcherPosition::Current);
        let HubWatcher { stream, id, group, place_in_group, .. } = self.watchers.remove(slot);
        self.streams[stream].watchers.remove(&id);
        let members = &mut self.groups[group].members;
        members.swap_remove(place_in_group);
        if let Some(&moved) = members.get(place_in_group) {
            self.watchers[moved].place_in_group = place_in_group;
        } else if members.is_empty() {
            let span = self.groups.remove(group).span;
            self.span_bytes -= span.size_bytes();
            self.intervals.remove(&span);
        }
    }

    /// Moves a watcher, and updates the passes, the count of watchers that are behind and its stream's queue.
    pub fn set_position(&mut self, slot: usize, position: WatcherPosition) {
        let watcher = &mut self.watchers[slot];
        let span = &self.groups[watcher.group].span;
        let old_position = std::mem::replace(&mut watcher.position, position);
        match old_position {
            WatcherPosition::Current => self.watchers_behind += 1,
            WatcherPosition::Behind(_) => {}
            WatcherPosition::InPass(pass) => self.passes.leave(pass, slot, watcher.group, span),
        }
        match position {
            WatcherPosition::Current => {
                self.watchers_behind -= 1;
                watcher.method = CatchUpMethod::Index;
            }
            WatcherPosition::Behind(_) => {}
            WatcherPosition::InPass(pass) => self.passes.join(pass, slot, watcher.group, span),
        }
        self.queue_if_behind(slot);
    }

    /// Sets a watcher back to `from`, because damage keeps it from being sent that revision with others.
    pub fn leave_at_damage(&mut self, slot: usize, from: Revision) {
        self.set_position(slot, WatcherPosition::Behind(from));
        self.watchers[slot].method = CatchUpMethod::IndexPastDamage;
    }

    /// Gives the watcher a turn at catching up, after the others of its stream.
    pub fn queue_if_behind(&mut self, slot: usize) {
        let watcher = &mut self.watchers[slot];
        if watcher.position != WatcherPosition::Current && !watcher.is_queued {
            watcher.is_queued = true;
            let stream = &mut self.streams[watcher.stream];
            stream.behind.push_back(watcher.id);
            stream.wake();
        }
    }

    /// Switches to a view of the same history from another db. Current watchers fall behind, at the first
    /// revision that they lack, if there is one.
    pub fn jump(&mut self, view: Arc<View>) {
        if view.revision < self.view.revision {
            // Watchers have been sent revisions that this db has yet to fill, perhaps with other events.
            self.start_over(view);
            return;
        }
        let first = self.view.revision.next();
        // What is known of the compaction's revision holds for any db with this history, and a loaded db may
        // not tell as much.
        if view.compacted != self.view.compacted || matches!(self.horizon, CompactionHorizon::Unknown) {
            self.horizon = CompactionHorizon::of_loaded(&view);
        }
        self.view = view;
        self.leave_current_behind(first);
    }

    /// Switches to a view of another history. The streams lose their watchers and their queued replies.
    pub fn start_over(&mut self, view: Arc<View>) {
        for slot in self.slots() {
            self.remove(slot);
        }
        // The pool finds events by their revision, and replies that are being sent still hold old ones.
        self.pool = Arc::default();
        for (_, stream) in &mut self.streams {
            stream.is_obsolete = true;
            stream.behind.clear();
            stream.outbox = StreamOutbox::new(self.pool.charge(0));
            stream.wake();
        }
        self.horizon = CompactionHorizon::of_loaded(&view);
        self.view = view;
    }

    /// Has the current watchers read the revisions from `first` on as history.
    pub fn leave_current_behind(&mut self, first: Revision) {
        for slot in self.slots() {
            let watcher = &self.watchers[slot];
            let from = first.max(watcher.options.start_revision);
            if watcher.position == WatcherPosition::Current && from <= self.view.revision {
                self.set_position(slot, WatcherPosition::Behind(from));
            }
        }
    }

    fn slots(&self) -> Vec<usize> {
        self.watchers.iter().map(|(slot, _)| slot).collect()
    }

    pub fn send_events(&mut self, slot: usize, runs: &[Arc<EventRun>]) {
        for run in runs {
            let watcher = &mut self.watchers[slot];
            watcher.idle = false;
            let stream = watcher.stream;
            let reply = WatchReply::of_events(watcher.id, run, watcher.options.fragment);
            self.send(stream, reply);
            self.events_sent += run.events.len() as u64;
        }
    }

    pub fn send(&mut self, stream: usize, reply: WatchReply) {
        let stream = &mut self.streams[stream];
        if stream.outbox.is_empty() {
            stream.waiting_since = self.deliveries;
        }
        stream.outbox.push(reply);
        stream.wake();
    }

    pub fn take_replies(
        &mut self,
        stream: usize,
        bytes_max: usize,
        fragment_bytes: usize,
    ) -> Vec<WatchReply> {
        let stream = &mut self.streams[stream];
        stream.waiting_since = self.deliveries;
        stream.outbox.take(bytes_max, fragment_bytes)
    }

    /// Enforces the limit on memory. Every watcher's position must be up to date, because this may set it
    /// back. `reader` is the stream that is catching up. It keeps its replies, or it might never make
    /// progress.
    pub fn end_delivery(&mut self, reader: Option<usize>) {
        let used_bytes = self.pool.used_bytes();
        self.memory_bytes_kept = self.memory_bytes_kept.min(used_bytes);
        // Replies that are being sent cannot be evicted, and may exceed the limit by themselves. The
        // streams that read must not lose their queues for that at every delivery.
        let margin = self.memory_bytes_max / 4;
        if used_bytes > self.memory_bytes_max && used_bytes - self.memory_bytes_kept > margin {
            self.evict_events(self.memory_bytes_max - margin, reader);
            self.memory_bytes_kept = self.pool.used_bytes();
        }
        self.deliveries += 1;
    }

    pub fn stats(&self) -> WatchStats {
        WatchStats {
            streams: self.streams.len(),
            watchers: self.watchers.len(),
            watchers_behind: self.watchers_behind,
            replies_pending: self.streams.iter().map(|(_, stream)| stream.outbox.len()).sum(),
            events_sent: self.events_sent,
            memory_bytes: self.pool.used_bytes(),
            history_rows_read: self.history_rows_read,
        }
    }

    /// Drops the queued events of the streams whose clients have taken nothing for longest, until only
    /// `bytes_wanted` are in use. Their watchers fall behind. A client that has had no chance to take its
    /// events keeps them.
    fn evict_events(&mut self, bytes_wanted: usize, reader: Option<usize>) {
        let mut stalled = Vec::new();
        for (number, stream) in &self.streams {
            if !stream.outbox.is_empty() && stream.waiting_since < self.deliveries && reader != Some(number) {
                stalled.push((stream.waiting_since, number));
            }
        }
        stalled.sort_unstable();
        for (_, stream) in stalled {
            if self.pool.used_bytes() <= bytes_wanted {
                break;
            }
            for (id, revision) in self.streams[stream].outbox.evict_events() {
                let slot = self.streams[stream].watchers[&id];
                self.set_position(slot, WatcherPosition::Behind(revision));
            }
        }
    }
}

impl WatchStreamState {
    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
