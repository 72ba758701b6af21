//! Serves one client's watch stream: it creates and cancels watches, splits large responses into fragments,
//! and answers progress requests. Each watch is a `client_watch`, which takes its events from one of the
//! shared `feeds` when it can.

mod client_watch;
mod feeds;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, AbortHandle, BoxStream, SelectAll};
use prost::Message;
use retcd_client::pb::watch_request::RequestUnion;
use retcd_client::pb::{Event, ResponseHeader, WatchCreateRequest, WatchRequest, WatchResponse};
use retcd_client::{Error, Refusal};
use tokio::sync::Notify;
use tonic::{Status, Streaming};

use self::client_watch::{ClientWatch, WatchUpdate};
pub(super) use self::feeds::Feeds;
use super::ProxyCaller;
use super::calls::ResponseStream;

/// The watch id of a response that does not belong to a single watch.
const NO_WATCH: i64 = -1;
/// How often the watches are asked for their progress. If writes keep one watch ahead of another for that
/// long, the request goes unanswered, as it does at a member.
const PROGRESS_ROUNDS_MAX: u8 = 10;

/// The state of one stream. It does work only when it is polled, that is, when the client has room for a
/// response.
struct ClientWatchStream {
    feeds: Feeds,
    caller: ProxyCaller,
    /// `None` once the client has closed its side of the stream.
    requests: Option<Streaming<WatchRequest>>,
    watches: HashMap<i64, OpenWatch>,
    updates: SelectAll<BoxStream<'static, (i64, Result<WatchUpdate, Error>)>>,
    next_id: i64,
    /// Responses that wait to be sent.
    ready: VecDeque<WatchResponse>,
    fragment_bytes_max: usize,
    /// The newest header that any watch has seen.
    header: ResponseHeader,
    /// The lowest revision that a progress notification may have. The client resumes every watch from it, so
    /// it must not be below an event that was sent, or below the start of a watch.
    newest_event: i64,
    progress: Option<PendingProgress>,
}

/// A progress request of the client that has not been answered yet.
struct PendingProgress {
    /// The number of watches that have yet to report in this round.
    reports_owed: usize,
    rounds_left: u8,
}

struct OpenWatch {
    end: AbortHandle,
    progress_wanted: Arc<Notify>,
    wants_notices: bool,
    wants_fragments: bool,
    delivered: i64,
    /// Whether the watch has yet to report in the current round of a progress request.
    owes_progress: bool,
}

pub(super) fn serve(
    feeds: Feeds,
    caller: ProxyCaller,
    requests: Streaming<WatchRequest>,
    fragment_bytes_max: usize,
) -> ResponseStream<WatchResponse> {
    let watch_stream = ClientWatchStream {
        feeds,
        caller,
        requests: Some(requests),
        watches: HashMap::new(),
        updates: SelectAll::new(),
        next_id: 0,
        ready: VecDeque::new(),
        fragment_bytes_max,
        header: ResponseHeader::default(),
        newest_event: 0,
        progress: None,
    };
    let next = |mut watch_stream: ClientWatchStream| async {
        Ok(watch_stream.next().await?.map(|answer| (answer, watch_stream)))
    };
    stream::try_unfold(watch_stream, next).boxed()
}

impl ClientWatchStream {
    async fn next(&mut self) -> Result<Option<WatchResponse>, Status> {
        while self.ready.is_empty() {
            tokio::select! {
                Some(request) = async { Some(self.requests.as_mut()?.message().await) } => match request? {
                    Some(request) => self.handle(request).await,
                    None => self.requests = None,
                },
                Some((id, update)) = self.updates.next() => match update {
                    Ok(update) => self.forward(id, update),
                    // Only the client can log in again, and it resumes a watch only if the whole stream has
                    // failed.
                    Err(error) if error.refusal().is_some_and(Refusal::blames_token) => {
                        return Err(Status::unavailable("the proxy cannot resume this watch under its old token"));
                    }
                    Err(error) => self.close(id, self.cancellation(error)),
                },
                else => return Ok(None),
            }
        }
        Ok(self.ready.pop_front())
    }

    async fn handle(&mut self, request: WatchRequest) {
        match request.request_union {
            Some(RequestUnion::CreateRequest(create)) => self.create(create).await,
            Some(RequestUnion::CancelRequest(cancel)) => {
                let last = WatchResponse { header: Some(self.header), ..Default::default() };
                self.close(cancel.watch_id, last);
            }
            Some(RequestUnion::ProgressRequest(_)) => self.ask_for_progress(PROGRESS_ROUNDS_MAX),
            None => {}
        }
    }

    async fn create(&mut self, request: WatchCreateRequest) {
        let asked_id = request.watch_id;
        let wants_notices = request.progress_notify;
        let wants_fragments = request.fragment;
        let started = if asked_id != 0 && self.watches.contains_key(&asked_id) {
            Err(Error::Invalid("mvcc: duplicate watch ID provided on the WatchStream".into()))
        } else {
            ClientWatch::start(&self.feeds, &self.caller, request).await
        };
        let (client_watch, header) = match started {
            Ok(started) => started,
            Err(error) => {
                let refusal = WatchResponse {
                    watch_id: NO_WATCH,
                    created: true,
                    canceled: true,
                    ..self.cancellation(error)
                };
                self.ready.push_back(refusal);
                return;
            }
        };
        let id = if asked_id != 0 { asked_id } else { self.unused_id() };
        let progress_wanted = Arc::clone(&client_watch.progress_wanted);
        let delivered = client_watch.delivered;
        self.newest_event = self.newest_event.max(delivered.min(header.revision));
        let (updates, end) = stream::abortable(client_watch.into_updates().map(move |update| (id, update)));
        self.updates.push(updates.boxed());
        self.watches.insert(
            id,
            OpenWatch {
                end,
                progress_wanted,
                wants_notices,
                wants_fragments,
                delivered,
                owes_progress: false,
            },
        );
        self.record_header(header);
        self.ready.push_back(WatchResponse {
            header: Some(header),
            watch_id: id,
            created: true,
            ..Default::default()
        });
    }

    fn unused_id(&mut self) -> i64 {
        let id = (self.next_id..)
            .find(|id| !self.watches.contains_key(id))
            .expect("there are fewer watches than ids");
        self.next_id = id + 1;
        id
    }

    fn close(&mut self, id: i64, last: WatchResponse) {
        if let Some(open) = self.watches.remove(&id) {
            open.end.abort();
            self.ready.push_back(WatchResponse { watch_id: id, canceled: true, ..last });
            if open.owes_progress {
                self.count_report();
            }
        }
    }

    /// The last response of a watch that failed. Clients recognise a stale token by its text, so a status is
    /// worded as Go prints it.
    fn cancellation(&self, error: Error) -> WatchResponse {
        let cancel_reason = match error {
            Error::WatchCanceled(last) => return WatchResponse { created: false, ..*last },
            Error::Invalid(reason) => reason,
            other => {
                let status = Status::from(other);
                format!("rpc error: code = {:?} desc = {}", status.code(), status.message())
            }
        };
        WatchResponse { header: Some(self.header), cancel_reason, ..Default::default() }
    }

    /// Queues the responses for an update. Any update counts as the progress report that its watch owes.
    fn forward(&mut self, id: i64, WatchUpdate { header, events, is_notice, delivered }: WatchUpdate) {
        self.record_header(header);
        let Some(open) = self.watches.get_mut(&id) else { return };
        let was_owed = std::mem::take(&mut open.owes_progress);
        open.delivered = delivered;
        let answer = WatchResponse { header: Some(header), watch_id: id, ..Default::default() };
        if !events.is_empty() {
            self.newest_event = self.newest_event.max(delivered);
            let bytes_max = if open.wants_fragments { self.fragment_bytes_max } else { usize::MAX };
            self.queue_events(answer, events, bytes_max);
        } else if is_notice && open.wants_notices && !was_owed {
            self.ready.push_back(answer);
        }
        if was_owed {
            self.count_report();
        }
    }

    /// Queues `answer` with these events, in fragments if they are larger than `bytes_max`.
    fn queue_events(&mut self, mut answer: WatchResponse, events: Vec<Event>, bytes_max: usize) {
        let mut bytes = 0;
        for event in events {
            bytes += event.encoded_len();
            if bytes > bytes_max && !answer.events.is_empty() {
                let events = std::mem::take(&mut answer.events);
                self.ready.push_back(WatchResponse { events, fragment: true, ..answer.clone() });
                bytes = event.encoded_len();
            }
            answer.events.push(event);
        }
        self.ready.push_back(answer);
    }

    fn ask_for_progress(&mut self, rounds: u8) {
        for open in self.watches.values_mut() {
            open.owes_progress = true;
            open.progress_wanted.notify_one();
        }
        self.progress = Some(PendingProgress { reports_owed: self.watches.len(), rounds_left: rounds });
    }

    /// Counts one watch's progress report. After the last of a round, answers the client or starts another round.
    fn count_report(&mut self) {
        let Some(PendingProgress { reports_owed, rounds_left }) = self.progress.take() else { return };
        if reports_owed > 1 {
            self.progress = Some(PendingProgress { reports_owed: reports_owed - 1, rounds_left });
            return;
        }
        // A watch that starts in the future has got no further than the cluster.
        match self.watches.values().map(|open| open.delivered.min(self.header.revision)).min() {
            Some(revision) if revision >= self.newest_event => {
                let header = Some(ResponseHeader { revision, ..self.header });
                self.ready.push_back(WatchResponse { header, watch_id: NO_WATCH, ..Default::default() });
            }
            Some(_) if rounds_left > 1 => self.ask_for_progress(rounds_left - 1),
            _ => {}
        }
    }

    fn record_header(&mut self, header: ResponseHeader) {
        if header.revision >= self.header.revision {
            self.header = header;
        }
    }
}
