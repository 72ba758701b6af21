//! Reading history for watchers that are behind. A stream does this only when it has little left to
//! send, so a client that does not read costs nothing.
//!
//! A watcher that has missed few events finds them in the revision index, at a cost that does not depend on
//! the length of the history. The others join a pass, which reads each row once for all of its watchers,
//! on whatever streams they are. Each time a stream advances its own pass by a step, it first advances the
//! pass that is furthest behind. Passes merge when they reach the same revision, so the last one tends to
//! catch up with the others, and none has to wait for it.
//!
//! Rows are read with the hub unlocked, since they may have to come from the disk. There are two exceptions.
//! The last stretch is read under the lock, or a steady writer would always stay ahead. So is a pass's step
//! from the revision of the last compaction, so that no watcher joins it without having been checked.
//!
//! A pass cannot tell whose rows a damaged page held, so it ends there. Each of its watchers then gets past
//! that stretch through the index, or fails at a row of its own.

use std::sync::Arc;

use parking_lot::MutexGuard;
use retcd_formats::{KeyRange, Revision, RowKey, RowRevision};

use super::WatchReply;
use super::delivery::Delivery;
use super::events::{EventEncoder, EventRun, EventSelection, RunBuilder};
use super::hub::{CatchUpMethod, WatchHub, WatcherPosition};
use super::passes::PassMerge;
use super::pool::{EncodedEvent, EventPool};
use crate::row::Row;
use crate::{Result, StoreFault, View};

/// These limits bound the work of one turn, so that other tasks get to run.
const STEP_ROWS_MAX: usize = 1024;
const STEP_BYTES_MAX: usize = 256 << 10;
const WATCHERS_IN_A_TURN: usize = 32;

/// The events of some whole revisions, looked up in the index for one watcher.
struct MissedEvents {
    runs: Vec<Arc<EventRun>>,
    /// The first revision that was not read.
    next: Revision,
    rows_read: u64,
}

/// Does a bounded amount of catching up for the stream's watchers. It stops early once the stream has
/// `bytes_wanted` of replies. A fault always concerns one of this stream's own watchers.
pub(super) fn take_turn(
    hub: &mut MutexGuard<'_, WatchHub>,
    stream: usize,
    bytes_wanted: usize,
) -> Result<(), StoreFault> {
    for _ in 0..WATCHERS_IN_A_TURN {
        let Some(slot) = next_behind(hub, stream) else { break };
        let position = hub.watchers[slot].position;
        // The watcher is queued again before the lock is released, because another stream may then cancel it.
        hub.queue_if_behind(slot);
        match position {
            WatcherPosition::Current => {}
            WatcherPosition::Behind(from) => look_up_or_join(hub, slot, from)?,
            WatcherPosition::InPass(pass) => {
                let own = hub.passes.get(pass).next;
                if let Some(lowest) = hub.passes.lowest_revision()
                    && lowest < own
                {
                    step_pass(hub, stream, lowest);
                }
                step_pass(hub, stream, own);
                break;
            }
        }
        if hub.streams[stream].outbox.bytes() >= bytes_wanted {
            break;
        }
    }
    Ok(())
}

/// Takes from the stream's queue the next watcher that is still behind, and returns its slot.
fn next_behind(hub: &mut WatchHub, stream: usize) -> Option<usize> {
    let stream = &mut hub.streams[stream];
    while let Some(id) = stream.behind.pop_front() {
        let Some(&slot) = stream.watchers.get(&id) else { continue };
        let watcher = &mut hub.watchers[slot];
        let was_queued = std::mem::take(&mut watcher.is_queued);
        if was_queued && watcher.position != WatcherPosition::Current {
            return Some(slot);
        }
    }
    None
}

/// Sends the watcher events that the index finds for it, or has it join a pass if there are too many.
fn look_up_or_join(
    hub: &mut MutexGuard<'_, WatchHub>,
    slot: usize,
    from: Revision,
) -> Result<(), StoreFault> {
    if cancel_if_compacted(hub, slot, from)? {
        return Ok(());
    }
    let watcher = &hub.watchers[slot];
    let method = watcher.method;
    if method == CatchUpMethod::Pass {
        let pass = hub.passes.open_at(from);
        hub.set_position(slot, WatcherPosition::InPass(pass));
        return Ok(());
    }
    let stream = watcher.stream;
    let selection = watcher.options.selection;
    let span = hub.groups[watcher.group].span.clone();
    let view = Arc::clone(&hub.view);
    let pool = Arc::clone(&hub.pool);
    let found = MutexGuard::unlocked(hub, || look_up(&view, &pool, span.range(), selection, from, method));
    // Unless the hub starts over, only its own stream removes a watcher that is in no pass. So `slot` is
    // still valid after this check.
    if hub.streams[stream].is_obsolete {
        return Ok(());
    }
    if hub.watchers[slot].position != WatcherPosition::Behind(from) {
        // Its earlier events were evicted meanwhile, which rewound it, and they must be sent first.
        return Ok(());
    }
    let Some(found) = found? else {
        hub.watchers[slot].method = CatchUpMethod::Pass;
        return look_up_or_join(hub, slot, from);
    };
    let next = found.next;
    send_found(hub, slot, found);
    if is_last_stretch(hub, &view, next)
        && let Some(found) = look_up(&hub.view, &pool, span.range(), selection, next, CatchUpMethod::Index)?
    {
        send_found(hub, slot, found);
    }
    hub.end_delivery(Some(stream));
    Ok(())
}

/// Finds a range's events from the revision `from` on in the index. Returns `None` if there are too many. It
/// stops before a revision that it cannot read, and fails only if there is no earlier one to deliver.
fn look_up(
    view: &View,
    pool: &Arc<EventPool>,
    range: KeyRange<'_>,
    selection: EventSelection,
    from: Revision,
    method: CatchUpMethod,
) -> Result<Option<MissedEvents>, StoreFault> {
    let mut next = view.revision.next();
    let mut count_max = STEP_ROWS_MAX;
    if method == CatchUpMethod::IndexPastDamage {
        // A revision has a row or more, so this reaches as far as the step of a pass that failed.
        next = next.min(from + STEP_ROWS_MAX as i64);
        count_max = usize::MAX;
    }
    let Some(mut changes) = view.index.changes_in(range, from..next, count_max) else { return Ok(None) };
    changes.retain(|&change| selection.wants(change));
    let encoder = EventEncoder { view, pool, oldest: view.compacted };
    let mut events = RunBuilder::default();
    let mut rows_read = 0;
    let mut bytes = 0;
    'revisions: for changes in changes.chunk_by(|a, b| a.revision.main == b.revision.main) {
        let revision = changes[0].revision.main;
        if bytes >= STEP_BYTES_MAX {
            next = revision;
            break;
        }
        let is_first = rows_read == 0;
        for &change in changes {
            rows_read += 1;
            match read_event(&encoder, range, change, selection.prev_kv) {
                Ok(Some(event)) => {
                    bytes += event.encoded.len();
                    events.push(event, pool);
                }
                Ok(None) => {}
                Err(fault) if is_first => return Err(fault),
                Err(_) => {
                    events.abandon(revision);
                    next = revision;
                    break 'revisions;
                }
            }
        }
    }
    Ok(Some(MissedEvents { runs: events.finish(Some(next.previous()), pool), next, rows_read }))
}

/// The event of a row that the index has for a key in `range`. It is `None` if the compaction has removed the
/// row, and then `cancel_if_compacted` has found that the watcher does not need it.
fn read_event(
    encoder: &EventEncoder<'_>,
    range: KeyRange<'_>,
    change: RowKey,
    prev_kv: bool,
) -> Result<Option<Arc<EncodedEvent>>, StoreFault> {
    let view = encoder.view;
    if change.revision.main == view.compacted && matches!(view.has_row(change), Ok(false)) {
        return Ok(None);
    }
    let row = view.row_in(range, change)?;
    encoder.event(&row, prev_kv).map(Some)
}

/// Sends a watcher that is behind the events that were looked up for it, and moves it past them.
fn send_found(hub: &mut WatchHub, slot: usize, found: MissedEvents) {
    if let Some(first) = found.runs.first() {
        let position = hub.watchers[slot].position;
        assert!(
            matches!(position, WatcherPosition::Behind(from) if from <= first.first_revision),
            "a watcher is never sent a revision twice"
        );
    }
    hub.history_rows_read += found.rows_read;
    hub.watchers[slot].method = CatchUpMethod::Index;
    hub.send_events(slot, &found.runs);
    let is_current = found.next > hub.view.revision;
    hub.set_position(
        slot,
        if is_current { WatcherPosition::Current } else { WatcherPosition::Behind(found.next) },
    );
}

/// Takes the pass that is at `from` one step further, if there still is one. Its watchers may belong to other
/// streams, so a fault is dropped here, for those that it concerns to meet again by themselves.
fn step_pass(hub: &mut MutexGuard<'_, WatchHub>, stream: usize, from: Revision) {
    if from <= hub.view.compacted
        && let Some(pass) = hub.passes.at(from)
    {
        for slot in hub.passes.get(pass).slots() {
            if cancel_if_compacted(hub, slot, from).is_err() {
                hub.leave_at_damage(slot, from);
            }
        }
    }
    if hub.passes.at(from).is_none() {
        return;
    }
    let view = Arc::clone(&hub.view);
    let until = hub.passes.revision_after(from);
    let read = || read_rows(&view, from, until);
    // At the compaction's revision the lock is kept, so that no watcher joins the pass meanwhile. Only those
    // that were just checked may get this view's rows.
    let stretch = if from == view.compacted { read() } else { MutexGuard::unlocked(hub, read) };
    if hub.streams[stream].is_obsolete {
        // The rows may be of the old history, and any pass that is at `from` now is of the new one.
        return;
    }
    let Ok((rows, end)) = stretch else {
        end_pass_at_damage(hub, from);
        return;
    };
    let next = deliver_rows(hub, &view, from, &rows, end);
    if is_last_stretch(hub, &view, next) && hub.passes.at(next).is_some() {
        let view = Arc::clone(&hub.view);
        let stretch = read_rows(&view, next, hub.passes.revision_after(next));
        if let Ok((rows, end)) = stretch {
            deliver_rows(hub, &view, next, &rows, end);
        } else {
            end_pass_at_damage(hub, next);
        }
    }
    hub.end_delivery(Some(stream));
}

/// Ends the pass that is at `from`, if there still is one, because its next rows cannot be read.
fn end_pass_at_damage(hub: &mut WatchHub, from: Revision) {
    let Some(pass) = hub.passes.at(from) else { return };
    for slot in hub.passes.get(pass).slots() {
        hub.leave_at_damage(slot, from);
    }
}

/// Reads whole revisions from `from` on and before `until`. Also returns the first revision not read.
fn read_rows(
    view: &View,
    from: Revision,
    until: Option<Revision>,
) -> Result<(Vec<Row<'_>>, Revision), StoreFault> {
    let until = until.unwrap_or(Revision::MAX).min(view.revision.next());
    let mut rows: Vec<Row<'_>> = Vec::new();
    let mut bytes = 0;
    for row in view.rows(RowRevision::first_of(from)) {
        let row = row?;
        if row.main() >= until {
            break;
        }
        let is_full = rows.len() >= STEP_ROWS_MAX || bytes >= STEP_BYTES_MAX;
        if is_full && rows.last().is_some_and(|last| last.main() != row.main()) {
            return Ok((rows, row.main()));
        }
        bytes += row.encoded.len();
        rows.push(row);
    }
    Ok((rows, until))
}

/// Delivers the rows from `from` up to `end` to the pass at `from`. Returns the first revision that the pass
/// has not been sent.
fn deliver_rows(
    hub: &mut WatchHub,
    view: &View,
    from: Revision,
    rows: &[Row<'_>],
    end: Revision,
) -> Revision {
    hub.history_rows_read += rows.len() as u64;
    // Another thread may have taken this step meanwhile.
    let Some(pass) = hub.passes.at(from) else { return from };
    let encoder = EventEncoder { view, pool: &hub.pool, oldest: view.compacted };
    let delivery = Delivery::collect(hub, Some(pass), &encoder, rows.iter().copied(), STEP_BYTES_MAX);
    let next = delivery.stopped_at.unwrap_or(end);
    hub.deliver(delivery, Some(next.previous()));
    if hub.passes.at(from).is_none() {
        // Every watcher was left behind.
        return next;
    }
    if next > hub.view.revision {
        move_all(hub, pass, WatcherPosition::Current);
    } else if let Some(PassMerge { smaller, larger }) = hub.passes.move_to(pass, next) {
        move_all(hub, smaller, WatcherPosition::InPass(larger));
    }
    next
}

fn move_all(hub: &mut WatchHub, pass: usize, position: WatcherPosition) {
    for slot in hub.passes.get(pass).slots() {
        hub.set_position(slot, position);
    }
}

/// Whether all of `view` has been read, and only what was written meanwhile is left.
fn is_last_stretch(hub: &WatchHub, view: &View, next: Revision) -> bool {
    next > view.revision && next <= hub.view.revision && next > hub.view.compacted
}

/// Cancels the watch if it could miss an event by resuming at `from`. Returns whether it did.
fn cancel_if_compacted(hub: &mut WatchHub, slot: usize, from: Revision) -> Result<bool, StoreFault> {
    let watcher = &hub.watchers[slot];
    let range = hub.groups[watcher.group].span.range();
    let Some(compact_revision) =
        hub.horizon.compact_revision_if_missed(&hub.view, from, range, watcher.options.selection)?
    else {
        return Ok(false);
    };
    let stream = watcher.stream;
    let reply =
        WatchReply { watch_id: watcher.id, canceled: true, compact_revision, ..WatchReply::default() };
    hub.remove(slot);
    hub.send(stream, reply);
    Ok(true)
}
