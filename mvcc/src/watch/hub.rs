//! All watchers of a member, and the delivery of new events to those that are up to date.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use retcd_formats::Revision;
use slab::Slab;

use super::events::{Encoder, Run, Selection};
use super::intervals::{Intervals, Span};
use super::{WatchReply, WatchStats};
use crate::{Fault, Result, View};

/// A stream that has this much unsent gets no more events until it has drained.
const OUTBOX_BYTES_MAX: usize = 1 << 20;
/// Keys of this length take about as much memory as a watcher does.
const SPAN_BYTES_PER_WATCHER: usize = 256;

pub(super) struct Hub {
    /// Every watcher that is not behind has been sent everything up to this view's revision.
    pub view: Arc<View>,
    pub streams: Slab<Stream>,
    pub watchers: Slab<Watcher>,
    pub groups: Slab<Group>,
    intervals: Intervals,
    /// Of the groups' keys.
    span_bytes: usize,
    pub events_sent: u64,
}

#[derive(Default)]
pub(super) struct Stream {
    /// By watch id.
    pub watchers: BTreeMap<i64, usize>,
    /// The ids of watchers to catch up, in turn. It may still name some that were canceled.
    pub behind: VecDeque<i64>,
    pub outbox: VecDeque<WatchReply>,
    pub outbox_bytes: usize,
    pub waker: Option<Waker>,
}

pub(super) struct Watcher {
    pub stream: usize,
    pub id: i64,
    pub group: usize,
    place_in_group: usize,
    pub options: WatchOptions,
    /// The first revision that it has not been sent, while it is behind.
    pub behind_at: Option<i64>,
    /// Whether it has had no events since the last progress tick.
    pub idle: bool,
}

#[derive(Clone, Copy)]
pub(super) struct WatchOptions {
    pub start_revision: i64,
    pub selection: Selection,
    pub fragment: bool,
    pub progress_notify: bool,
}

/// The watchers of one range.
pub(super) struct Group {
    pub span: Span,
    members: Vec<usize>,
}

impl Hub {
    pub fn new(view: Arc<View>) -> Hub {
        let (streams, watchers, groups, intervals) = Default::default();
        Hub { view, streams, watchers, groups, intervals, span_bytes: 0, events_sent: 0 }
    }

    pub fn weight(&self) -> usize {
        self.watchers.len() + self.span_bytes / SPAN_BYTES_PER_WATCHER
    }

    pub fn add(&mut self, stream: usize, id: i64, span: Span, options: WatchOptions) {
        let group = self.intervals.get(&span).unwrap_or_else(|| {
            let group = self.groups.insert(Group { span: span.clone(), members: Vec::with_capacity(1) });
            self.span_bytes += span.size_bytes();
            self.intervals.insert(span, group);
            group
        });
        let members = &mut self.groups[group].members;
        let watcher = Watcher {
            stream,
            id,
            group,
            place_in_group: members.len(),
            options,
            behind_at: None,
            idle: true,
        };
        let slot = self.watchers.insert(watcher);
        members.push(slot);
        self.streams[stream].watchers.insert(id, slot);
        if (1..=self.view.revision).contains(&options.start_revision) {
            self.streams[stream].fall_behind(&mut self.watchers[slot], options.start_revision);
        }
    }

    pub fn remove(&mut self, slot: usize) {
        let Watcher { stream, id, group, place_in_group, .. } = self.watchers.remove(slot);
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

    /// Sends the events between the hub's view and `view`.
    pub fn advance(&mut self, view: Arc<View>) -> Result<(), Fault> {
        let first = std::mem::replace(&mut self.view, Arc::clone(&view)).revision + 1;
        if self.watchers.is_empty() || first > view.revision {
            return Ok(());
        }
        let mut matches = Vec::new();
        let rows = view.rows(Revision::first_of(first)).collect::<Result<Vec<_>, _>>()?;
        for (at, row) in rows.iter().enumerate() {
            self.intervals.holding(row.fields.key, &mut |group| matches.push((group, at)));
        }
        matches.sort_unstable();

        let mut encoded: Vec<(Selection, Vec<Run>)> = Vec::new();
        for matches in matches.chunk_by(|a, b| a.0 == b.0) {
            let (group, first_match) = (matches[0].0, rows[matches[0].1].main());
            encoded.clear();
            for &slot in &self.groups[group].members {
                let watcher = &mut self.watchers[slot];
                let WatchOptions { start_revision, selection, .. } = watcher.options;
                if watcher.behind_at.is_some() || start_revision > view.revision {
                    continue;
                }
                let stream = &mut self.streams[watcher.stream];
                if start_revision > first_match || stream.outbox_bytes >= OUTBOX_BYTES_MAX {
                    stream.fall_behind(watcher, first_match.max(start_revision));
                    continue;
                }
                let at = encoded.iter().position(|(known, _)| *known == selection).unwrap_or(encoded.len());
                if at == encoded.len() {
                    let mut encoder = Encoder::new(&view, selection, view.floor);
                    matches.iter().try_for_each(|&(_, row)| encoder.push(&rows[row]))?;
                    encoded.push((selection, encoder.finish()));
                }
                self.events_sent += stream.send_events(watcher, &encoded[at].1);
            }
        }
        Ok(())
    }

    pub fn jump(&mut self, view: Arc<View>) {
        let first = std::mem::replace(&mut self.view, view).revision + 1;
        for (_, watcher) in &mut self.watchers {
            let from = first.max(watcher.options.start_revision);
            if watcher.behind_at.is_none() && from <= self.view.revision {
                self.streams[watcher.stream].fall_behind(watcher, from);
            }
        }
    }

    pub fn stats(&self) -> WatchStats {
        let streams = || self.streams.iter().map(|(_, stream)| stream);
        WatchStats {
            streams: self.streams.len(),
            watchers: self.watchers.len(),
            watchers_behind: streams().map(|stream| stream.behind.len()).sum(),
            replies_pending: streams().map(|stream| stream.outbox.len()).sum(),
            events_sent: self.events_sent,
        }
    }
}

impl Stream {
    pub fn send(&mut self, reply: WatchReply) {
        self.outbox_bytes += reply.size_bytes();
        self.outbox.push_back(reply);
        self.wake();
    }

    /// Returns the number of events.
    pub fn send_events(&mut self, watcher: &mut Watcher, runs: &[Run]) -> u64 {
        for Run { revision, events, .. } in runs.iter().cloned() {
            let (watch_id, may_fragment) = (watcher.id, watcher.options.fragment);
            self.send(WatchReply { revision, watch_id, events, may_fragment, ..WatchReply::default() });
            watcher.idle = false;
        }
        runs.iter().map(|run| run.count as u64).sum()
    }

    pub fn fall_behind(&mut self, watcher: &mut Watcher, revision: i64) {
        watcher.behind_at = Some(revision);
        self.behind.push_back(watcher.id);
        self.wake();
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
