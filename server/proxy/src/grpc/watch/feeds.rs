//! One watch at the cluster for each range of keys and token, whoever listens.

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

/// A listener that falls further behind goes on with a watch of its own.
const BACKLOG_MAX: usize = 256;
/// A member gives no notice to a watch that starts after its revision, as a feed of an idle cluster does.
const PROGRESS_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub(in crate::grpc) struct Feeds(Arc<Mutex<HashMap<Topic, Weak<Feed>>>>);

/// What a user may watch is for the cluster to say, so users share nothing.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Topic {
    pub token: Option<String>,
    pub key: Bytes,
    pub range_end: Bytes,
}

/// It lives as long as its listeners.
struct Feed {
    topic: Topic,
    all: Feeds,
    state: Arc<Mutex<State>>,
    progress_wanted: Arc<Notify>,
    is_open: watch::Receiver<bool>,
    pump: AbortHandle,
}

struct State {
    /// Every event after this revision is yet to be sent.
    sent_through: i64,
    /// `None` once the watch has ended.
    listeners: Option<broadcast::Sender<Arc<WatchResponse>>>,
}

pub(super) struct Listener {
    feed: Arc<Feed>,
    answers: broadcast::Receiver<Arc<WatchResponse>>,
    /// It gets every event after this revision.
    pub after: i64,
}

impl Topic {
    /// With all that any listener could ask for.
    pub async fn watch(&self, client: &Client, start_revision: i64) -> Result<Watcher> {
        let keys = Keys::between(&self.key, &self.range_end);
        client.watch(Watch::new(keys).start_revision(start_revision).prev_kv().progress_notify()).await
    }
}

impl Feeds {
    /// Listens to the topic's feed, which begins after the revision of `after` if there is none yet.
    /// `None` if the cluster has refused the feed; a watch of one's own will say why.
    pub(super) async fn listen(
        &self,
        topic: &Topic,
        client: &Client,
        after: ResponseHeader,
    ) -> Option<Listener> {
        let listener =
            self.find(topic).and_then(Listener::of).unwrap_or_else(|| self.add(topic, client, after));
        let is_open = listener.feed.is_open.clone().wait_for(|is_open| *is_open).await.is_ok();
        is_open.then_some(listener)
    }

    fn find(&self, topic: &Topic) -> Option<Arc<Feed>> {
        self.0.lock().get(topic)?.upgrade()
    }

    fn add(&self, topic: &Topic, client: &Client, after: ResponseHeader) -> Listener {
        // Another may have got there first. Feeds are dropped outside the lock, which that takes.
        let other;
        let mut feeds = self.0.lock();
        other = feeds.get(topic).and_then(Weak::upgrade);
        if let Some(listener) = other.clone().and_then(Listener::of) {
            return listener;
        }
        let listeners = broadcast::Sender::new(BACKLOG_MAX);
        let answers = listeners.subscribe();
        let state = Arc::new(Mutex::new(State { sent_through: after.revision, listeners: Some(listeners) }));
        let (progress_wanted, (opened, is_open)) = (Arc::<Notify>::default(), watch::channel(false));
        // It opens the watch on its own task. A listener that did might never be polled again.
        let pump =
            Pump { state: Arc::clone(&state), progress_wanted: Arc::clone(&progress_wanted), place: after };
        let pump = tokio::spawn(pump.run(topic.clone(), client.clone(), opened)).abort_handle();
        let feed =
            Arc::new(Feed { topic: topic.clone(), all: self.clone(), state, progress_wanted, is_open, pump });
        feeds.insert(topic.clone(), Arc::downgrade(&feed));
        Listener { feed, answers, after: after.revision }
    }
}

impl Listener {
    fn of(feed: Arc<Feed>) -> Option<Listener> {
        let (answers, after) = {
            let state = feed.state.lock();
            let listeners = state.listeners.as_ref()?;
            WATCHERS_COALESCED.add((listeners.receiver_count() > 0).into());
            (listeners.subscribe(), state.sent_through)
        };
        Some(Listener { feed, answers, after })
    }

    /// `None` if it has fallen behind, or the feed has ended.
    pub async fn next(&mut self) -> Option<Arc<WatchResponse>> {
        self.answers.recv().await.ok()
    }

    pub fn request_progress(&self) {
        self.feed.progress_wanted.notify_one();
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let state = self.feed.state.lock();
        WATCHERS_COALESCED
            .sub(state.listeners.as_ref().is_some_and(|listeners| listeners.receiver_count() > 1).into());
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.pump.abort();
        let mut feeds = self.all.0.lock();
        if feeds.get(&self.topic).is_some_and(|feed| feed.strong_count() == 0) {
            feeds.remove(&self.topic);
        }
    }
}

/// What fills a feed.
struct Pump {
    state: Arc<Mutex<State>>,
    progress_wanted: Arc<Notify>,
    /// Every event up to its revision has been sent.
    place: ResponseHeader,
}

impl Pump {
    /// The watcher itself moves on to another member when one fails.
    async fn run(mut self, topic: Topic, client: Client, opened: watch::Sender<bool>) {
        if let Ok(mut watcher) = topic.watch(&client, self.place.revision + 1).await {
            opened.send_replace(true);
            while let Ok(answer) = self.next_answer(&mut watcher).await {
                self.send(answer);
            }
        }
        // Each listener then finds out for itself what the end means for it.
        let mut state = self.state.lock();
        WATCHERS_COALESCED.sub(state.others() as i64);
        state.listeners = None;
    }

    async fn next_answer(&self, watcher: &mut Watcher) -> Result<WatchResponse> {
        let mut notice_due = None;
        loop {
            tokio::select! {
                answer = watcher.message() => return answer,
                () = self.progress_wanted.notified() => {
                    watcher.request_progress();
                    notice_due.get_or_insert(Instant::now() + PROGRESS_PATIENCE);
                }
                Some(()) = OptionFuture::from(notice_due.map(sleep_until)) => {
                    return Ok(WatchResponse { header: Some(self.place), ..Default::default() });
                }
            }
        }
    }

    fn send(&mut self, answer: WatchResponse) {
        let (header, newest_event) = (answer.header.unwrap_or_default(), last_event_revision(&answer));
        let revision = self.place.revision.max(newest_event.unwrap_or(header.revision));
        self.place = ResponseHeader { revision, ..header };
        let mut state = self.state.lock();
        EVENTS_COALESCED.inc_by((answer.events.len() * state.others()) as u64);
        state.sent_through = state.sent_through.max(newest_event.unwrap_or(0));
        if let Some(listeners) = &state.listeners {
            _ = listeners.send(Arc::new(answer));
        }
    }
}

impl State {
    /// The listeners beyond the first.
    fn others(&self) -> usize {
        self.listeners.as_ref().map_or(0, |listeners| listeners.receiver_count().saturating_sub(1))
    }
}

pub(super) fn last_event_revision(answer: &WatchResponse) -> Option<i64> {
    Some(answer.events.last()?.kv.as_ref()?.mod_revision)
}
