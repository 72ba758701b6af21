//! One client's watch stream. It creates and cancels watches, answers progress requests, and hands out the
//! queued replies in order. Progress is reported only for watchers that have been sent every earlier event.

use std::collections::BTreeMap;
use std::task::{Context, Poll};

use retcd_formats::etcdserverpb::WatchCreateRequest;
use retcd_formats::etcdserverpb::watch_create_request::FilterType;
use retcd_formats::{KeyRange, Refusal, Revision};

use super::events::EventSelection;
use super::hub::{HubWatcher, WatcherOptions, WatcherPosition};
use super::intervals::WatchedRange;
use super::{WatchReply, Watches, catch_up};
use crate::{Result, StoreFault};

/// The server's side of one Watch call. Dropping it cancels its watches.
pub struct WatchStream {
    watches: Watches,
    slot: usize,
    next_id: i64,
    fragment_bytes: usize,
    /// A fault that the next poll returns, because the replies before it have been handed out first.
    fault: Option<StoreFault>,
}

impl WatchStream {
    pub(super) fn new(watches: Watches, fragment_bytes: usize) -> WatchStream {
        let slot = watches.0.lock().add_stream();
        WatchStream { watches, slot, next_id: 0, fragment_bytes, fault: None }
    }

    /// Creates a watch and queues the reply. `permit` may refuse the watch's range, with the reason that the
    /// client is given.
    pub fn create(
        &mut self,
        request: &WatchCreateRequest,
        permit: impl FnOnce(KeyRange<'_>) -> Result<(), String>,
    ) {
        let key = if request.key.is_empty() { &b"\0"[..] } else { &request.key };
        let span = WatchedRange {
            key: key.into(),
            range_end: (!request.range_end.is_empty()).then(|| request.range_end[..].into()),
        };
        let checked = check_request(request, span.range(), permit);
        let mut hub = self.watches.0.lock();
        let taken = &hub.streams[self.slot].watchers;
        let id = match checked {
            Ok(()) => choose_watch_id(request.watch_id, taken, &mut self.next_id),
            Err(reason) => Err(reason),
        };
        let created = WatchReply { revision: hub.view.revision, created: true, ..WatchReply::default() };
        let reply = match id {
            Ok(watch_id) => {
                hub.add(self.slot, watch_id, span, options_of(request));
                WatchReply { watch_id, ..created }
            }
            Err(reason) => {
                let cancel_reason = reason.into();
                WatchReply { watch_id: WatchReply::NO_WATCH, canceled: true, cancel_reason, ..created }
            }
        };
        hub.send(self.slot, reply);
    }

    pub fn cancel(&mut self, watch_id: i64) {
        let mut hub = self.watches.0.lock();
        if let Some(&slot) = hub.streams[self.slot].watchers.get(&watch_id) {
            hub.remove(slot);
            let revision = hub.view.revision;
            hub.send(self.slot, WatchReply { revision, watch_id, canceled: true, ..WatchReply::default() });
        }
    }

    /// Tells the client the current revision, if every watch has been sent everything up to it.
    pub fn request_progress(&mut self) {
        let mut hub = self.watches.0.lock();
        let revision = hub.view.revision;
        let slots = &hub.streams[self.slot].watchers;
        if !slots.is_empty() && slots.values().all(|&slot| is_current(&hub.watchers[slot], revision)) {
            hub.send(
                self.slot,
                WatchReply { revision, watch_id: WatchReply::NO_WATCH, ..WatchReply::default() },
            );
        }
    }

    /// Sends progress to the watches that asked for it and have had no events since the last tick.
    pub fn tick_progress(&mut self) {
        let hub = &mut *self.watches.0.lock();
        let revision = hub.view.revision;
        let mut due = Vec::new();
        for (&id, &slot) in &hub.streams[self.slot].watchers {
            let watcher = &mut hub.watchers[slot];
            let was_idle = std::mem::replace(&mut watcher.idle, true);
            if was_idle && watcher.options.progress_notify && is_current(watcher, revision) {
                due.push(id);
            }
        }
        for watch_id in due {
            hub.send(self.slot, WatchReply { revision, watch_id, ..WatchReply::default() });
        }
    }

    /// Takes about `bytes_max` of the queued replies. If fewer are queued, it first reads history for the
    /// watches that are behind, so that a busy watch cannot starve them. If it would have to do so and
    /// `may_read_history` is false, it returns an empty list.
    ///
    /// It fails if a watch needs a row that cannot be read, or after [`Watches::start_over`].
    pub fn poll_replies(
        &mut self,
        context: &mut Context<'_>,
        bytes_max: usize,
        may_read_history: bool,
    ) -> Poll<Result<Vec<WatchReply>, StoreFault>> {
        if let Some(fault) = self.fault.take() {
            return Poll::Ready(Err(fault));
        }
        let mut hub = self.watches.0.lock();
        let stream = &hub.streams[self.slot];
        let mut turn = Ok(());
        if stream.outbox.bytes() < bytes_max && !stream.behind.is_empty() && !stream.is_obsolete {
            if !may_read_history {
                return Poll::Ready(Ok(Vec::new()));
            }
            turn = catch_up::take_turn(&mut hub, self.slot, bytes_max);
        }
        // A turn releases the lock, so the hub may have started over during it.
        if hub.streams[self.slot].is_obsolete {
            return Poll::Ready(Err(StoreFault::HistoryReplaced));
        }
        if let Err(fault) = turn {
            let last_replies = hub.take_replies(self.slot, usize::MAX, self.fragment_bytes);
            if last_replies.is_empty() {
                return Poll::Ready(Err(fault));
            }
            self.fault = Some(fault);
            return Poll::Ready(Ok(last_replies));
        }
        let replies = hub.take_replies(self.slot, bytes_max, self.fragment_bytes);
        if !replies.is_empty() {
            return Poll::Ready(Ok(replies));
        }
        let stream = &mut hub.streams[self.slot];
        if stream.behind.is_empty() {
            stream.behind.shrink_to_fit();
            stream.waker = Some(context.waker().clone());
        } else {
            context.waker().wake_by_ref();
        }
        Poll::Pending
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

/// Returns the reason to give the client if the watch is refused.
fn check_request(
    request: &WatchCreateRequest,
    range: KeyRange<'_>,
    permit: impl FnOnce(KeyRange<'_>) -> Result<(), String>,
) -> Result<(), String> {
    if request.start_revision < 0 {
        return Err(Refusal::Compacted.to_string());
    }
    permit(range)?;
    if matches!(range, KeyRange::Between(start, end) if start >= end) {
        return Err("mvcc: watcher range is empty".to_owned());
    }
    Ok(())
}

/// Returns the id that the client asked for, or the next free one if it asked for 0.
fn choose_watch_id(wanted: i64, taken: &BTreeMap<i64, usize>, next_id: &mut i64) -> Result<i64, String> {
    if wanted == 0 {
        let id = (*next_id..).find(|id| !taken.contains_key(id)).unwrap_or_default();
        *next_id = id + 1;
        return Ok(id);
    }
    if taken.contains_key(&wanted) {
        return Err("mvcc: duplicate watch ID provided on the WatchStream".to_owned());
    }
    Ok(wanted)
}

/// Whether the watcher has started, and has been sent everything up to the hub's `revision`.
fn is_current(watcher: &HubWatcher, revision: Revision) -> bool {
    watcher.position == WatcherPosition::Current && watcher.options.start_revision <= revision
}

fn options_of(request: &WatchCreateRequest) -> WatcherOptions {
    let wants = |filter: FilterType| !request.filters.contains(&filter.into());
    WatcherOptions {
        start_revision: Revision(request.start_revision),
        selection: EventSelection {
            puts: wants(FilterType::Noput),
            deletes: wants(FilterType::Nodelete),
            prev_kv: request.prev_kv,
        },
        fragment: request.fragment,
        progress_notify: request.progress_notify,
    }
}
