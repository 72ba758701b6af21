//! Shared watches. A feed is one watch at the cluster for a range of keys and a token. It broadcasts each
//! response to all clients that watch that range, and ends when its last listener is dropped.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use retcd_client::pb::{ResponseHeader, WatchResponse};
use retcd_client::{Client, Keys, Result, Watch, Watcher};
use retcd_telemetry::metrics::proxy::{EVENTS_COALESCED, WATCHERS_COALESCED};
use tokio::sync::{Notify, broadcast, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until};

/// How many responses a listener may fall behind. One that is slower continues with a watch of its own.
const BACKLOG_MAX: usize = 256;
/// How long to wait for a progress notification before the feed reports its own position. A member sends none
/// to a watch that starts after the member's revision, as the feed of an idle cluster does.
const PROGRESS_TIMEOUT: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub(in crate::grpc) struct Feeds(Arc<Mutex<HashMap<FeedKey, Weak<Feed>>>>);

/// Identifies a feed. It includes the token, because only the cluster can decide what a user may watch.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct FeedKey {
    pub token: Option<String>,
    pub key: Bytes,
    pub range_end: Bytes,
}

/// One shared watch. Its listeners own it, so it lives as long as they do.
struct Feed {
    feed_key: FeedKey,
    all: Feeds,
    state: Arc<Mutex<FeedState>>,
    progress_wanted: Arc<Notify>,
    is_open: watch::Receiver<bool>,
    task: AbortHandle,
}

struct FeedState {
    /// Every event after this revision is yet to be sent.
    sent_through: i64,
    /// `None` once the watch has ended.
    listeners: Option<broadcast::Sender<Arc<WatchResponse>>>,
}

pub(super) struct FeedListener {
    feed: Arc<Feed>,
    answers: broadcast::Receiver<Arc<WatchResponse>>,
    /// The listener gets every event after this revision.
    pub after: i64,
}

impl FeedKey {
    /// Opens a watch at the cluster with every option that a listener could ask for.
    pub async fn watch(&self, client: &Client, start_revision: i64) -> Result<Watcher> {
        let keys = Keys::between(&self.key, &self.range_end);
        client.watch(Watch::new(keys).start_revision(start_revision).prev_kv().progress_notify()).await
    }
}

impl Feeds {
    /// Listens to the feed for this key. If there is none yet, starts one that begins after the revision of
    /// `after`. Returns `None` if the cluster refused the feed; the caller learns why by opening its own
    /// watch.
    pub(super) async fn listen(
        &self,
        feed_key: &FeedKey,
        client: &Client,
        after: ResponseHeader,
    ) -> Option<FeedListener> {
        let listener = self
            .find(feed_key)
            .and_then(FeedListener::of)
            .unwrap_or_else(|| self.add(feed_key, client, after));
        let is_open = listener.feed.is_open.clone().wait_for(|is_open| *is_open).await.is_ok();
        if is_open { Some(listener) } else { None }
    }

    fn find(&self, feed_key: &FeedKey) -> Option<Arc<Feed>> {
        self.0.lock().get(feed_key)?.upgrade()
    }

    fn add(&self, feed_key: &FeedKey, client: &Client, after: ResponseHeader) -> FeedListener {
        // Another task may have added the feed since `find`. Dropping a feed takes this lock, so `other` is
        // declared before the guard, and is dropped after it.
        let other;
        let mut feeds = self.0.lock();
        other = feeds.get(feed_key).and_then(Weak::upgrade);
        if let Some(listener) = other.clone().and_then(FeedListener::of) {
            return listener;
        }
        let listeners = broadcast::Sender::new(BACKLOG_MAX);
        let answers = listeners.subscribe();
        let state =
            Arc::new(Mutex::new(FeedState { sent_through: after.revision, listeners: Some(listeners) }));
        let progress_wanted = Arc::<Notify>::default();
        let (opened, is_open) = watch::channel(false);
        // The watch is opened on a task of its own, because a listener that opened it might never be polled
        // again.
        let task = FeedTask {
            state: Arc::clone(&state),
            progress_wanted: Arc::clone(&progress_wanted),
            position: after,
        };
        let task = tokio::spawn(task.run(feed_key.clone(), client.clone(), opened)).abort_handle();
        let feed = Arc::new(Feed {
            feed_key: feed_key.clone(),
            all: self.clone(),
            state,
            progress_wanted,
            is_open,
            task,
        });
        feeds.insert(feed_key.clone(), Arc::downgrade(&feed));
        FeedListener { feed, answers, after: after.revision }
    }
}

impl FeedListener {
    /// Subscribes to a feed. Returns `None` if its watch has ended.
    fn of(feed: Arc<Feed>) -> Option<FeedListener> {
        let (answers, after) = {
            let state = feed.state.lock();
            let listeners = state.listeners.as_ref()?;
            let is_shared = listeners.receiver_count() > 0;
            WATCHERS_COALESCED.add(is_shared.into());
            (listeners.subscribe(), state.sent_through)
        };
        Some(FeedListener { feed, answers, after })
    }

    /// Returns the next response, or `None` if this listener has fallen behind or the feed has ended.
    pub async fn next(&mut self) -> Option<Arc<WatchResponse>> {
        self.answers.recv().await.ok()
    }

    pub fn request_progress(&self) {
        self.feed.progress_wanted.notify_one();
    }
}

impl Drop for FeedListener {
    fn drop(&mut self) {
        let state = self.feed.state.lock();
        let was_shared = state.extra_listeners() > 0;
        WATCHERS_COALESCED.sub(was_shared.into());
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.task.abort();
        let mut feeds = self.all.0.lock();
        if feeds.get(&self.feed_key).is_some_and(|feed| feed.strong_count() == 0) {
            feeds.remove(&self.feed_key);
        }
    }
}

/// The task that reads a feed's watch and broadcasts its responses.
struct FeedTask {
    state: Arc<Mutex<FeedState>>,
    progress_wanted: Arc<Notify>,
    /// Every event up to its revision has been sent.
    position: ResponseHeader,
}

impl FeedTask {
    /// Runs until the watch ends with an error. If a member fails, the watcher itself resumes at another.
    async fn run(mut self, feed_key: FeedKey, client: Client, opened: watch::Sender<bool>) {
        if let Ok(mut watcher) = feed_key.watch(&client, self.position.revision + 1).await {
            opened.send_replace(true);
            while let Ok(answer) = self.next_answer(&mut watcher).await {
                self.send(answer);
            }
        }
        // Closing the channel makes each listener open a watch of its own, which tells it what the error
        // means for it.
        let mut state = self.state.lock();
        WATCHERS_COALESCED.sub(state.extra_listeners() as i64);
        state.listeners = None;
    }

    async fn next_answer(&self, watcher: &mut Watcher) -> Result<WatchResponse> {
        let mut notice_due = None;
        loop {
            tokio::select! {
                answer = watcher.message() => return answer,
                () = self.progress_wanted.notified() => {
                    watcher.request_progress();
                    notice_due.get_or_insert(Instant::now() + PROGRESS_TIMEOUT);
                }
                Some(()) = OptionFuture::from(notice_due.map(sleep_until)) => {
                    return Ok(WatchResponse { header: Some(self.position), ..Default::default() });
                }
            }
        }
    }

    fn send(&mut self, answer: WatchResponse) {
        let header = answer.header.unwrap_or_default();
        let newest_event = last_event_revision(&answer);
        let revision = self.position.revision.max(newest_event.unwrap_or(header.revision));
        self.position = ResponseHeader { revision, ..header };
        let mut state = self.state.lock();
        EVENTS_COALESCED.inc_by((answer.events.len() * state.extra_listeners()) as u64);
        state.sent_through = state.sent_through.max(newest_event.unwrap_or(0));
        if let Some(listeners) = &state.listeners {
            _ = listeners.send(Arc::new(answer));
        }
    }
}

impl FeedState {
    /// The number of listeners beyond the first, which the metrics count as coalesced.
    fn extra_listeners(&self) -> usize {
        self.listeners.as_ref().map_or(0, |listeners| listeners.receiver_count().saturating_sub(1))
    }
}

pub(super) fn last_event_revision(answer: &WatchResponse) -> Option<i64> {
    Some(answer.events.last()?.kv.as_ref()?.mod_revision)
}
