//! Works out where a slow call's time has gone: to the disk, to the network or to apply.
//!
//! Each call leaves a few notes in a task-local trace as it goes. Only if it turns out slow are they compared
//! with the log's timeline, so a fast call pays next to nothing.

use std::cell::RefCell;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use retcd_core::EntryTimes;
use retcd_formats::LogIndex;

use super::MemberHandle;

tokio::task_local! {
    static REQUEST_TRACE: RefCell<RequestTrace>;
}

#[derive(Default)]
struct RequestTrace {
    /// When the call made its last proposal.
    proposed: Option<Duration>,
    /// The index of that proposal's entry, once it is known.
    index: Option<LogIndex>,
    /// When the longest of the call's waits for a linearizable state began and ended.
    longest_read: Option<Range<Duration>>,
    notes: CallNotes,
}

/// What the log says about a call if it turns out slow.
#[derive(Default)]
pub struct CallNotes {
    /// The waits are worked out only for a call that has turned out slow.
    pub waits: Waits,
    pub request: Option<String>,
    pub request_bytes: usize,
    pub is_read: bool,
    pub user: Option<Arc<[u8]>>,
    /// How many keys the answer to a Range holds.
    pub response_count: Option<i64>,
}

/// How long a call has waited, and for what. The rest of its time was spent in queues, or on the call's own
/// work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Waits {
    /// The wait for this member's log to be synced.
    pub disk: Duration,
    /// The wait for the other members, beyond the wait for the disk.
    pub network: Duration,
    /// The wait for committed entries to be applied.
    pub apply: Duration,
}

/// A wait for a linearizable state. It is noted as it is dropped, so that a cancelled call has it too.
struct ReadWait<'a> {
    handle: &'a MemberHandle,
    began: Duration,
}

/// Works out a call's waits when it is dropped, since the slowest calls end by being cancelled.
struct WaitsGuard<'a> {
    handle: &'a MemberHandle,
    slow_after: Option<Instant>,
    notes: &'a mut CallNotes,
}

impl MemberHandle {
    /// Runs a call, and fills in its notes however it ends. The waits are worked out only if it ends after
    /// `slow_after`.
    pub fn trace_call<'a, F: Future>(
        &'a self,
        call: Pin<&'a mut F>,
        slow_after: Option<Instant>,
        notes: &'a mut CallNotes,
    ) -> impl Future<Output = F::Output> {
        REQUEST_TRACE.scope(RefCell::default(), async move {
            let _guard = WaitsGuard { handle: self, slow_after, notes };
            call.await
        })
    }

    /// Runs a future that may wait for a linearizable state. Most do not, and for those no clock is read.
    pub async fn trace_read<F: Future>(&self, mut read: Pin<&mut F>) -> F::Output {
        if let Poll::Ready(output) = poll_fn(|context| Poll::Ready(read.as_mut().poll(context))).await {
            return output;
        }
        let _wait = ReadWait { handle: self, began: self.now() };
        read.await
    }
}

/// Changes the notes of the current call. Outside a client's call, `change` is not run.
pub fn note_call(change: impl FnOnce(&mut CallNotes)) {
    note(|trace| change(&mut trace.notes));
}

/// Notes what the current call asks for. A call that makes several requests is described by its first.
pub fn note_request(describe: impl FnOnce() -> String) {
    note_call(|notes| {
        if notes.request.is_none() {
            notes.request = Some(describe());
        }
    });
}

pub(super) fn note_proposal(now: Duration) {
    note(|trace| {
        trace.proposed = Some(now);
        trace.index = None;
    });
}

pub(super) fn note_entry(index: Option<LogIndex>) {
    note(|trace| trace.index = index);
}

/// Changes the trace of the current call. It does nothing in the member's background work, which has no
/// trace.
fn note(change: impl FnOnce(&mut RequestTrace)) {
    _ = REQUEST_TRACE.try_with(|trace| change(&mut trace.borrow_mut()));
}

impl Drop for ReadWait<'_> {
    fn drop(&mut self) {
        let read = self.began..self.handle.now();
        let length = |read: &Range<Duration>| read.end - read.start;
        note(|trace| {
            if trace.longest_read.as_ref().is_none_or(|longest| length(longest) < length(&read)) {
                trace.longest_read = Some(read);
            }
        });
    }
}

impl Drop for WaitsGuard<'_> {
    fn drop(&mut self) {
        let RequestTrace { proposed, index, longest_read, notes } =
            REQUEST_TRACE.try_with(RefCell::take).unwrap_or_default();
        *self.notes = notes;
        if self.slow_after.is_none_or(|time| Instant::now() <= time) {
            return;
        }
        let shared = &self.handle.shared;
        if let Some(read) = longest_read {
            let is_sole_voter = shared.is_sole_leader();
            let confirmed = if is_sole_voter {
                Some(read.start)
            } else {
                shared.timeline.confirmation_of_read(read.start)
            };
            let confirmed = confirmed.unwrap_or(read.end).clamp(read.start, read.end);
            self.notes.waits.network += confirmed - read.start;
            self.notes.waits.apply += read.end - confirmed;
        }
        if let Some(proposed) = proposed {
            let times = match index {
                Some(index) => shared.timeline.of_entry(index),
                None => shared.timeline.of_first_entry_since(proposed),
            };
            let is_forwarded = shared.leader().is_some() && !shared.is_leader();
            self.notes.waits.add_proposal(proposed, times, self.handle.now(), is_forwarded);
        }
    }
}

impl Waits {
    /// Splits the time since a proposal among the waits. The first step that its entry has not passed is
    /// charged all the time that is left.
    fn add_proposal(&mut self, proposed: Duration, times: EntryTimes, now: Duration, is_forwarded: bool) {
        let appended = times.appended.unwrap_or(now).max(proposed);
        let synced = times.synced.unwrap_or(now).max(appended);
        let committed = times.committed.unwrap_or(now).max(synced);
        if is_forwarded {
            // The proposal went to the leader, and came back as an entry.
            self.network += appended - proposed;
        }
        self.disk += synced - appended;
        self.network += committed - synced;
        self.apply += now.saturating_sub(committed);
    }
}

#[test]
fn each_stretch_of_a_proposal_is_counted_once() {
    let secs = Duration::from_secs;
    let split = |[appended, synced, committed]: [Option<u64>; 3], is_forwarded| {
        let [appended, synced, committed] = [appended, synced, committed].map(|time| time.map(secs));
        let mut waits = Waits::default();
        waits.add_proposal(secs(10), EntryTimes { appended, synced, committed }, secs(25), is_forwarded);
        [waits.disk, waits.network, waits.apply].map(|wait| wait.as_secs())
    };
    assert_eq!(split([Some(11), Some(13), Some(17)], false), [2, 4, 8]);
    assert_eq!(split([Some(11), Some(13), Some(17)], true), [2, 5, 8]);
    assert_eq!(split([Some(9), None, None], false), [15, 0, 0]);
    assert_eq!(split([None; 3], false), [0, 0, 0]);
}
