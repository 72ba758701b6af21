//! One watch of one client. It listens to the shared feed when that has every event it needs, and has its own
//! watch at the cluster while it is behind the feed. Either way it holds only a revision, not a queue.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, stream};
use retcd_client::pb::event::EventType;
use retcd_client::pb::watch_create_request::FilterType;
use retcd_client::pb::{Event, RangeRequest, ResponseHeader, WatchCreateRequest, WatchResponse};
use retcd_client::{Client, Result, Watcher};
use tokio::sync::Notify;

use super::feeds::{FeedKey, FeedListener, Feeds, last_event_revision};
use crate::grpc::ProxyCaller;

/// How long a watch that is behind stays silent before it requests progress. If its keys do not change, only
/// a progress notification shows that it has caught up with the feed.
const CATCH_UP_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct ClientWatch {
    feeds: Feeds,
    client: Client,
    feed_key: FeedKey,
    request: WatchCreateRequest,
    /// All events up to this revision have been passed on, or are not wanted.
    pub delivered: i64,
    source: EventSource,
    pub progress_wanted: Arc<Notify>,
}

enum EventSource {
    Shared(FeedListener),
    Own(Watcher),
}

/// The events that the client wants, if any, and how far that takes the watch.
pub(super) struct WatchUpdate {
    pub header: ResponseHeader,
    pub events: Vec<Event>,
    /// Set for a progress notice.
    pub is_notice: bool,
    pub delivered: i64,
}

impl ClientWatch {
    /// Starts a watch. Also returns the header for the response that confirms its creation.
    pub async fn start(
        feeds: &Feeds,
        caller: &ProxyCaller,
        mut request: WatchCreateRequest,
    ) -> Result<(ClientWatch, ResponseHeader)> {
        if request.key.is_empty() {
            request.key = vec![0].into();
        }
        let client = caller.client.clone();
        let key = request.key.clone();
        let range_end = request.range_end.clone();
        let feed_key =
            FeedKey { token: caller.token.clone(), key: key.clone(), range_end: range_end.clone() };
        // This read gives the current revision. It also makes the cluster check the caller's permissions,
        // which were checked for a feed only when it began.
        let count = RangeRequest { key, range_end, count_only: true, ..Default::default() };
        let header = client.send(count).await?.header.unwrap_or_default();

        let starts_now = request.start_revision == 0;
        let mut delivered =
            if starts_now { header.revision } else { request.start_revision.saturating_sub(1) };
        let listener = if delivered < 0 {
            None
        } else {
            let after = ResponseHeader { revision: delivered.min(header.revision), ..header };
            feeds.listen(&feed_key, &client, after).await
        };
        // A watch without a start revision may begin wherever the feed is.
        if starts_now && let Some(listener) = &listener {
            delivered = delivered.max(listener.after);
        }
        let header = if starts_now { ResponseHeader { revision: delivered, ..header } } else { header };
        let source = match listener.filter(|listener| listener.after <= delivered) {
            Some(listener) => EventSource::Shared(listener),
            None => EventSource::Own(feed_key.watch(&client, delivered + 1).await?),
        };
        let watch = ClientWatch {
            feeds: feeds.clone(),
            client,
            feed_key,
            request,
            delivered,
            source,
            progress_wanted: Arc::default(),
        };
        Ok((watch, header))
    }

    /// Turns the watch into a stream of updates, which ends after the first error.
    pub fn into_updates(self) -> impl Stream<Item = Result<WatchUpdate>> {
        stream::try_unfold(self, |mut client_watch| async {
            let answer = client_watch.next_answer().await?;
            let update = client_watch.advance(&answer);
            client_watch.try_to_share(update.header).await;
            Ok(Some((update, client_watch)))
        })
    }

    async fn next_answer(&mut self) -> Result<Arc<WatchResponse>> {
        loop {
            match &mut self.source {
                EventSource::Shared(listener) => tokio::select! {
                    answer = listener.next() => match answer {
                        Some(answer) => return Ok(answer),
                        None => self.source = EventSource::Own(self.feed_key.watch(&self.client, self.delivered + 1).await?),
                    },
                    () = self.progress_wanted.notified() => listener.request_progress(),
                },
                EventSource::Own(watcher) => tokio::select! {
                    answer = watcher.message() => return answer.map(Arc::new),
                    () = self.progress_wanted.notified() => watcher.request_progress(),
                    () = tokio::time::sleep(CATCH_UP_PAUSE) => watcher.request_progress(),
                },
            }
        }
    }

    /// Selects the new events that the client asked for, and moves `delivered` past the response.
    fn advance(&mut self, answer: &WatchResponse) -> WatchUpdate {
        let header = answer.header.unwrap_or_default();
        let request = &self.request;
        let is_wanted = |event: &&Event| {
            let filter =
                if event.r#type() == EventType::Put { FilterType::Noput } else { FilterType::Nodelete };
            event.kv.as_ref().is_some_and(|pair| pair.mod_revision > self.delivered)
                && !request.filters.contains(&filter.into())
        };
        let as_asked = |event: &Event| Event {
            prev_kv: event.prev_kv.clone().filter(|_| request.prev_kv),
            ..event.clone()
        };
        let events = answer.events.iter().filter(is_wanted).map(as_asked).collect();
        // A progress notification from before the watch's start is withheld, since the client would resume
        // from it.
        let is_notice = answer.events.is_empty() && header.revision >= self.delivered;
        self.delivered = self.delivered.max(last_event_revision(answer).unwrap_or(header.revision));
        WatchUpdate { header, events, is_notice, delivered: self.delivered }
    }

    /// Switches from an own watch to the shared feed, if no event would be missed.
    async fn try_to_share(&mut self, header: ResponseHeader) {
        let after = ResponseHeader { revision: self.delivered, ..header };
        if let EventSource::Own(_) = self.source
            && let Some(listener) = self.feeds.listen(&self.feed_key, &self.client, after).await
            && listener.after <= self.delivered
        {
            self.source = EventSource::Shared(listener);
        }
    }
}
