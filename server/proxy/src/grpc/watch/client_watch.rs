//! One client's watch. It listens to the shared feed where that has all it needs, and has a watch of its
//! own while it is behind. Either way it holds a revision, not a queue.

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

/// Only a notice tells a watch of quiet keys that it has caught up.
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
    /// With the header of the moment at which it began.
    pub async fn start(
        feeds: &Feeds,
        caller: &ProxyCaller,
        mut request: WatchCreateRequest,
    ) -> Result<(ClientWatch, ResponseHeader)> {
        if request.key.is_empty() {
            request.key = vec![0].into();
        }
        let (client, key, range_end) =
            (caller.client.clone(), request.key.clone(), request.range_end.clone());
        let feed_key =
            FeedKey { token: caller.token.clone(), key: key.clone(), range_end: range_end.clone() };
        // This also has the cluster check the caller's rights, which a feed did only when it began.
        let count = RangeRequest { key, range_end, count_only: true, ..Default::default() };
        let header = client.send(count).await?.header.unwrap_or_default();

        let mut delivered = if request.start_revision == 0 {
            header.revision
        } else {
            request.start_revision.saturating_sub(1)
        };
        let listener = if delivered < 0 {
            None
        } else {
            feeds
                .listen(
                    &feed_key,
                    &client,
                    ResponseHeader { revision: delivered.min(header.revision), ..header },
                )
                .await
        };
        if let Some(listener) = listener.as_ref().filter(|_| request.start_revision == 0) {
            delivered = delivered.max(listener.after);
        }
        let header = ResponseHeader {
            revision: if request.start_revision == 0 { delivered } else { header.revision },
            ..header
        };
        let source = match listener.filter(|listener| listener.after <= delivered) {
            Some(listener) => EventSource::Shared(listener),
            None => EventSource::Own(feed_key.watch(&client, delivered + 1).await?),
        };
        let (feeds, progress_wanted) = (feeds.clone(), Arc::default());
        Ok((ClientWatch { feeds, client, feed_key, request, delivered, source, progress_wanted }, header))
    }

    /// An error is the last item.
    pub fn into_updates(self) -> impl Stream<Item = Result<WatchUpdate>> {
        stream::try_unfold(self, |mut client_watch| async {
            let answer = client_watch.next_answer().await?;
            let update = client_watch.take(&answer);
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

    fn take(&mut self, answer: &WatchResponse) -> WatchUpdate {
        let (header, request) = (answer.header.unwrap_or_default(), &self.request);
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
        // A notice from before the start would make the client resume there.
        let is_notice = answer.events.is_empty() && header.revision >= self.delivered;
        self.delivered = self.delivered.max(last_event_revision(answer).unwrap_or(header.revision));
        WatchUpdate { header, events, is_notice, delivered: self.delivered }
    }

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
