//! One watch at the cluster for each range of keys and token, whoever listens.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use retcd_client::pb::WatchResponse;
use retcd_client::{Client, Keys, Result, Watch, Watcher};
use retcd_metrics::proxy::{EVENTS_COALESCED, WATCHERS_COALESCED};
use tokio::sync::{Notify, OnceCell, broadcast};
use tokio::task::AbortHandle;

/// A listener that falls further behind goes on with a watch of its own.
const BACKLOG_MAX: usize = 256;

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
    pump: OnceCell<AbortHandle>,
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
    /// Listens to the topic's feed, which begins after the revision `after` if there is none yet.
    pub(super) async fn listen(&self, topic: &Topic, client: &Client, after: i64) -> Result<Listener> {
        let listener = self.find(topic).and_then(Listener::of).unwrap_or_else(|| self.add(topic, after));
        let feed = &listener.feed;
        let start = async || {
            let start_revision = feed.state.lock().sent_through + 1;
            let watcher = topic.watch(client, start_revision).await?;
            Result::<_>::Ok(
                tokio::spawn(pump(watcher, Arc::clone(&feed.state), Arc::clone(&feed.progress_wanted)))
                    .abort_handle(),
            )
        };
        feed.pump.get_or_try_init(start).await?;
        Ok(listener)
    }

    fn find(&self, topic: &Topic) -> Option<Arc<Feed>> {
        self.0.lock().get(topic)?.upgrade()
    }

    fn add(&self, topic: &Topic, after: i64) -> Listener {
        let state = Arc::new(Mutex::new(State {
            sent_through: after,
            listeners: Some(broadcast::Sender::new(BACKLOG_MAX)),
        }));
        let (progress_wanted, pump) = Default::default();
        let new = Arc::new(Feed { topic: topic.clone(), all: self.clone(), state, progress_wanted, pump });
        // Another may have got there first. Feeds are dropped outside the lock, which that takes.
        let other = {
            let mut feeds = self.0.lock();
            let other = feeds.get(topic).and_then(Weak::upgrade);
            if other.as_ref().is_none_or(|other| other.state.lock().listeners.is_none()) {
                feeds.insert(topic.clone(), Arc::downgrade(&new));
            }
            other
        };
        other.and_then(Listener::of).or_else(|| Listener::of(new)).expect("a new feed has not ended")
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
        self.pump.get().into_iter().for_each(AbortHandle::abort);
        let mut feeds = self.all.0.lock();
        if feeds.get(&self.topic).is_some_and(|feed| feed.strong_count() == 0) {
            feeds.remove(&self.topic);
        }
    }
}

/// The watcher itself moves on to another member when one fails.
async fn pump(mut watcher: Watcher, state: Arc<Mutex<State>>, progress_wanted: Arc<Notify>) {
    loop {
        let answer = tokio::select! {
            answer = watcher.message() => answer,
            () = progress_wanted.notified() => {
                watcher.request_progress();
                continue;
            }
        };
        let mut state = state.lock();
        let others =
            state.listeners.as_ref().map_or(0, |listeners| listeners.receiver_count().saturating_sub(1));
        // Each listener then finds out for itself what the end means for it.
        let Ok(answer) = answer else {
            WATCHERS_COALESCED.sub(others as i64);
            state.listeners = None;
            return;
        };
        EVENTS_COALESCED.inc_by((answer.events.len() * others) as u64);
        state.sent_through = state.sent_through.max(last_event_revision(&answer).unwrap_or(0));
        state.listeners.iter().for_each(|listeners| _ = listeners.send(Arc::new(answer.clone())));
    }
}

pub(super) fn last_event_revision(answer: &WatchResponse) -> Option<i64> {
    Some(answer.events.last()?.kv.as_ref()?.mod_revision)
}
