//! A client's watch stream.

mod client_watch;
mod feeds;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, AbortHandle, BoxStream, SelectAll};
use prost::Message;
use retcd_client::pb::watch_request::RequestUnion;
use retcd_client::pb::{ResponseHeader, WatchCreateRequest, WatchRequest, WatchResponse};
use retcd_client::{Error, Refusal};
use tokio::sync::Notify;
use tonic::{Status, Streaming};

use self::client_watch::{ClientWatch, WatchUpdate};
pub(super) use self::feeds::Feeds;
use super::ProxyCaller;
use super::calls::ResponseStream;

/// The id of an answer that is about no one watch.
const NO_WATCH: i64 = -1;
/// While writes keep some watch ahead of another, a request for progress is given up, as at a member.
const PROGRESS_ROUNDS_MAX: u8 = 10;

/// Nothing runs unless the client has room for an answer.
struct ClientWatchStream {
    feeds: Feeds,
    caller: ProxyCaller,
    /// `None` once the client has no more to say.
    requests: Option<Streaming<WatchRequest>>,
    watches: HashMap<i64, OpenWatch>,
    updates: SelectAll<BoxStream<'static, (i64, Result<WatchUpdate, Error>)>>,
    next_id: i64,
    ready: VecDeque<WatchResponse>,
    fragment_bytes_max: usize,
    /// The newest that any watch has seen.
    header: ResponseHeader,
    /// The client takes a notice for every watch's place, so none may be below an event that it has, or a
    /// watch's start.
    newest_event: i64,
    /// The watches that have yet to report on a request for progress, and the rounds that are left.
    progress: Option<(usize, u8)>,
}

struct OpenWatch {
    end: AbortHandle,
    progress_wanted: Arc<Notify>,
    wants_notices: bool,
    wants_fragments: bool,
    delivered: i64,
    owes_progress: bool,
}

pub(super) fn serve(
    feeds: Feeds,
    caller: ProxyCaller,
    requests: Streaming<WatchRequest>,
    fragment_bytes_max: usize,
) -> ResponseStream<WatchResponse> {
    let (watches, updates, next_id, ready, header, newest_event, progress) = Default::default();
    let requests = Some(requests);
    let watch_stream = ClientWatchStream {
        feeds,
        caller,
        requests,
        watches,
        updates,
        next_id,
        ready,
        fragment_bytes_max,
        header,
        newest_event,
        progress,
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
                    Some(WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }) => self.create(create).await,
                    Some(WatchRequest { request_union: Some(RequestUnion::CancelRequest(cancel)) }) => {
                        self.close(cancel.watch_id, WatchResponse { header: Some(self.header), ..Default::default() });
                    }
                    Some(WatchRequest { request_union: Some(RequestUnion::ProgressRequest(_)) }) => self.ask_for_progress(PROGRESS_ROUNDS_MAX),
                    Some(_) => {}
                    None => self.requests = None,
                },
                Some((id, update)) = self.updates.next() => match update {
                    Ok(update) => self.forward(id, update),
                    // Only the client can log in again, and it resumes only what a broken stream has ended.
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

    async fn create(&mut self, request: WatchCreateRequest) {
        let (asked_id, wants_notices, wants_fragments) =
            (request.watch_id, request.progress_notify, request.fragment);
        let started = match asked_id != 0 && self.watches.contains_key(&asked_id) {
            true => Err(Error::Invalid("mvcc: duplicate watch ID provided on the WatchStream".into())),
            false => ClientWatch::start(&self.feeds, &self.caller, request).await,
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
                return self.ready.push_back(refusal);
            }
        };
        let id = if asked_id != 0 { asked_id } else { self.unused_id() };
        let (progress_wanted, delivered) =
            (Arc::clone(&client_watch.progress_wanted), client_watch.delivered);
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
            self.count_report(open.owes_progress);
        }
    }

    /// Clients tell a stale token by the text that Go gives a status.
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

    fn forward(&mut self, id: i64, WatchUpdate { header, events, is_notice, delivered }: WatchUpdate) {
        self.record_header(header);
        let Some(open) = self.watches.get_mut(&id) else { return };
        let was_owed = std::mem::take(&mut open.owes_progress);
        open.delivered = delivered;
        let mut answer = WatchResponse { header: Some(header), watch_id: id, ..Default::default() };
        if !events.is_empty() {
            self.newest_event = self.newest_event.max(delivered);
            let (bytes_max, mut bytes) =
                (if open.wants_fragments { self.fragment_bytes_max } else { usize::MAX }, 0);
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
        } else if is_notice && open.wants_notices && !was_owed {
            self.ready.push_back(answer);
        }
        self.count_report(was_owed);
    }

    fn ask_for_progress(&mut self, rounds: u8) {
        for open in self.watches.values_mut() {
            open.owes_progress = true;
            open.progress_wanted.notify_one();
        }
        self.progress = Some((self.watches.len(), rounds));
    }

    fn count_report(&mut self, is_report: bool) {
        let Some((owed, rounds)) = self.progress.take_if(|_| is_report) else { return };
        if owed > 1 {
            self.progress = Some((owed - 1, rounds));
            return;
        }
        // A watch that starts in the future has got no further than the cluster.
        match self.watches.values().map(|open| open.delivered.min(self.header.revision)).min() {
            Some(revision) if revision >= self.newest_event => {
                let header = Some(ResponseHeader { revision, ..self.header });
                self.ready.push_back(WatchResponse { header, watch_id: NO_WATCH, ..Default::default() });
            }
            Some(_) if rounds > 1 => self.ask_for_progress(rounds - 1),
            _ => {}
        }
    }

    fn record_header(&mut self, header: ResponseHeader) {
        if header.revision >= self.header.revision {
            self.header = header;
        }
    }
}
