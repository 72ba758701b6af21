//! One client's stream of watches: its requests, its replies, and catching up on its own time.

use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::MutexGuard;
use retcd_formats::etcdserverpb::WatchCreateRequest;
use retcd_formats::etcdserverpb::watch_create_request::FilterType;
use retcd_formats::{KeyRange, Refusal, Revision};

use super::events::{Encoder, Run, Selection};
use super::hub::{Hub, Stream, WatchOptions, Watcher};
use super::intervals::Span;
use super::{WatchReply, Watches};
use crate::{Fault, Result, View};

/// Bounds one step of catching up, so that other tasks get their turn.
const CATCH_UP_ROWS_MAX: usize = 4096;
/// The room that a drained stream keeps, whatever a burst has needed.
const IDLE_OUTBOX_REPLIES: usize = 16;

/// Dropping it cancels its watches.
pub struct WatchStream {
    watches: Watches,
    slot: usize,
    next_id: i64,
    fragment_bytes: usize,
}

impl WatchStream {
    pub(super) fn new(watches: Watches, fragment_bytes: usize) -> WatchStream {
        let slot = watches.0.lock().streams.insert(Stream::default());
        WatchStream { watches, slot, next_id: 0, fragment_bytes }
    }

    /// `permit` may turn the request down, with the reason to give.
    pub fn create(
        &mut self,
        request: &WatchCreateRequest,
        permit: impl FnOnce(KeyRange<'_>) -> Result<(), String>,
    ) {
        let key = if request.key.is_empty() { &b"\0"[..] } else { &request.key };
        let span = Span {
            key: key.into(),
            range_end: (!request.range_end.is_empty()).then(|| request.range_end[..].into()),
        };
        let checked = match span.range() {
            _ if request.start_revision < 0 => Err(Refusal::Compacted.to_string()),
            KeyRange::Between(start, end) if start >= end => {
                permit(span.range()).and(Err("mvcc: watcher range is empty".to_owned()))
            }
            range => permit(range),
        };
        let mut hub = self.watches.0.lock();
        let taken = &hub.streams[self.slot].watchers;
        let id = checked.and_then(|()| match request.watch_id {
            0 => {
                let id = (self.next_id..).find(|id| !taken.contains_key(id)).unwrap_or_default();
                self.next_id = id + 1;
                Ok(id)
            }
            id if taken.contains_key(&id) => {
                Err("mvcc: duplicate watch ID provided on the WatchStream".to_owned())
            }
            id => Ok(id),
        });
        let created = WatchReply { revision: hub.view.revision, created: true, ..WatchReply::default() };
        let reply = match id {
            Ok(watch_id) => {
                hub.add(self.slot, watch_id, span, options_of(request));
                WatchReply { watch_id, ..created }
            }
            Err(cancel_reason) => {
                WatchReply { watch_id: WatchReply::NO_WATCH, canceled: true, cancel_reason, ..created }
            }
        };
        hub.streams[self.slot].send(reply);
    }

    pub fn cancel(&mut self, watch_id: i64) {
        let mut hub = self.watches.0.lock();
        if let Some(&slot) = hub.streams[self.slot].watchers.get(&watch_id) {
            hub.remove(slot);
            let revision = hub.view.revision;
            hub.streams[self.slot].send(WatchReply {
                revision,
                watch_id,
                canceled: true,
                ..WatchReply::default()
            });
        }
    }

    /// Tells the client the current revision, if every watch has been sent everything up to it.
    pub fn request_progress(&mut self) {
        let Hub { view, streams, watchers, .. } = &mut *self.watches.0.lock();
        let stream = &mut streams[self.slot];
        if !stream.watchers.is_empty()
            && stream.watchers.values().all(|&slot| is_current(&watchers[slot], view))
        {
            stream.send(WatchReply {
                revision: view.revision,
                watch_id: WatchReply::NO_WATCH,
                ..WatchReply::default()
            });
        }
    }

    /// Sends progress to the watches that asked for it and have had no events since the last tick.
    pub fn tick_progress(&mut self) {
        let Hub { view, streams, watchers, .. } = &mut *self.watches.0.lock();
        let stream = &mut streams[self.slot];
        let due: Vec<i64> = (stream.watchers.iter())
            .filter(|&(_, &slot)| {
                let watcher = &mut watchers[slot];
                std::mem::replace(&mut watcher.idle, true)
                    && watcher.options.progress_notify
                    && is_current(watcher, view)
            })
            .map(|(&id, _)| id)
            .collect();
        for watch_id in due {
            stream.send(WatchReply { revision: view.revision, watch_id, ..WatchReply::default() });
        }
    }

    /// Takes waiting replies, about `bytes_max` of them. With none waiting, it reads history for a
    /// watch that is behind, so a client that does not read costs nothing. If that is due and not
    /// allowed, it gives no replies.
    pub fn poll_replies(
        &mut self,
        context: &mut Context<'_>,
        bytes_max: usize,
        may_read_history: bool,
    ) -> Poll<Result<Vec<WatchReply>, Fault>> {
        let mut hub = self.watches.0.lock();
        let Stream { outbox, behind, .. } = &hub.streams[self.slot];
        if outbox.is_empty() && !behind.is_empty() {
            if !may_read_history {
                return Poll::Ready(Ok(Vec::new()));
            }
            self.catch_up(&mut hub)?;
        }
        let stream = &mut hub.streams[self.slot];
        let (mut replies, mut bytes) = (Vec::new(), 0);
        while bytes < bytes_max
            && let Some(mut reply) = stream.outbox.pop_front()
        {
            bytes += reply.size_bytes();
            replies.extend(std::iter::from_fn(|| reply.split_fragment(self.fragment_bytes)));
            replies.push(reply);
        }
        stream.outbox_bytes -= bytes;
        if stream.outbox.is_empty() {
            stream.outbox.shrink_to(IDLE_OUTBOX_REPLIES);
        }
        if !replies.is_empty() {
            return Poll::Ready(Ok(replies));
        }
        match stream.behind.is_empty() {
            true => stream.waker = Some(context.waker().clone()),
            false => context.waker().wake_by_ref(),
        }
        Poll::Pending
    }

    fn catch_up(&self, hub: &mut MutexGuard<'_, Hub>) -> Result<(), Fault> {
        let Some(id) = hub.streams[self.slot].behind.pop_front() else { return Ok(()) };
        let Some(&slot) = hub.streams[self.slot].watchers.get(&id) else { return Ok(()) };
        let Watcher { group, options, behind_at: Some(from), .. } = hub.watchers[slot] else { return Ok(()) };
        let (span, view) = (hub.groups[group].span.clone(), Arc::clone(&hub.view));
        if from < view.compacted {
            hub.remove(slot);
            let compacted = WatchReply {
                watch_id: id,
                canceled: true,
                compact_revision: view.compacted,
                ..WatchReply::default()
            };
            hub.streams[self.slot].send(compacted);
            return Ok(());
        }
        // Only this stream removes its watchers, so `slot` stays valid while the lock is released.
        let (mut runs, mut next) =
            MutexGuard::unlocked(hub, || read_history(&view, &span, options.selection, from))?;
        if next > view.revision && next <= hub.view.revision && next >= hub.view.compacted {
            // The last stretch is read under the lock, or a steady writer would always stay ahead.
            let (last_runs, after) = read_history(&hub.view, &span, options.selection, next)?;
            runs.extend(last_runs);
            next = after;
        }
        let Hub { view, streams, watchers, events_sent, .. } = &mut **hub;
        let (stream, watcher) = (&mut streams[self.slot], &mut watchers[slot]);
        *events_sent += stream.send_events(watcher, &runs);
        watcher.behind_at = None;
        if next <= view.revision {
            stream.fall_behind(watcher, next);
        }
        Ok(())
    }
}

impl Drop for WatchStream {
    fn drop(&mut self) {
        let mut hub = self.watches.0.lock();
        for slot in std::mem::take(&mut hub.streams[self.slot].watchers).into_values() {
            hub.remove(slot);
        }
        hub.streams.remove(self.slot);
    }
}

/// Some whole revisions' events from `from` on, and the first revision not read.
fn read_history(view: &View, span: &Span, selection: Selection, from: i64) -> Result<(Vec<Run>, i64), Fault> {
    let (mut encoder, mut next) = (Encoder::new(view, selection, view.compacted), view.revision + 1);
    if view.index.changed_since(span.range(), from) {
        let mut current = from;
        for (seen, row) in view.rows(Revision::first_of(from)).enumerate() {
            let row = row?;
            if row.main() > current && (seen >= CATCH_UP_ROWS_MAX || encoder.has_full_run()) {
                next = row.main();
                break;
            }
            current = row.main();
            if span.range().contains(row.fields.key) {
                encoder.push(&row)?;
            }
        }
    }
    let mut runs = encoder.finish();
    if let Some(last) = runs.last_mut() {
        last.revision = next - 1;
    }
    Ok((runs, next))
}

fn is_current(watcher: &Watcher, view: &View) -> bool {
    watcher.behind_at.is_none() && watcher.options.start_revision <= view.revision
}

fn options_of(request: &WatchCreateRequest) -> WatchOptions {
    let wants = |filter: FilterType| !request.filters.contains(&filter.into());
    WatchOptions {
        start_revision: request.start_revision,
        selection: Selection {
            puts: wants(FilterType::Noput),
            deletes: wants(FilterType::Nodelete),
            prev_kv: request.prev_kv,
        },
        fragment: request.fragment,
        progress_notify: request.progress_notify,
    }
}
