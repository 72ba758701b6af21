//! Watches that survive the loss of a connection or a member. A watch remembers the first revision that it
//! has not delivered, and resumes from there, so no event is lost or repeated.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::stream::{self, Stream, StreamExt};
use tokio::sync::Notify;

use crate::backoff::Backoff;
use crate::client::ended_early;
use crate::pb::watch_create_request::FilterType;
use crate::pb::watch_request::RequestUnion;
use crate::pb::{WatchCreateRequest, WatchProgressRequest, WatchRequest, WatchResponse};
use crate::request::Repeat;
use crate::{Answers, Client, Error, Keys, Result};

/// What to watch, for [`Client::watch`].
#[derive(Clone, Debug)]
#[must_use]
pub struct Watch(WatchCreateRequest);

/// A running watch. Each answer has the events of whole revisions, in order, or is a progress notice.
///
/// If its member fails or is cut off from the leader, it goes on at another, waiting for as long as
/// that takes. It ends only with an error, or when dropped. One that is not read holds up no other call.
#[derive(Debug)]
#[must_use = "dropping it ends the watch"]
pub struct Watcher {
    answers: Answers<WatchResponse>,
    progress_wanted: Arc<Notify>,
}

/// The state from which a watch resumes. Each watch has its own gRPC stream, so that HTTP/2's flow control is
/// its only buffer.
struct ResumableWatch {
    client: Client,
    /// Its start revision is the first that has not been delivered.
    request: WatchCreateRequest,
    progress_wanted: Arc<Notify>,
}

impl Client {
    /// Begins a watch. Once this returns, no later change is missed.
    pub async fn watch(&self, Watch(mut request): Watch) -> Result<Watcher> {
        self.namespace.add_prefix(&mut request.key, &mut request.range_end);
        let progress_wanted = Arc::new(Notify::new());
        let mut resumable =
            ResumableWatch { client: self.clone(), request, progress_wanted: Arc::clone(&progress_wanted) };
        let stream = resumable.open().await?;
        let answers = stream::try_unfold((resumable, stream), |(mut resumable, mut stream)| async {
            let answer = resumable.next(&mut stream).await?;
            Ok(Some((answer, (resumable, stream))))
        });
        Ok(Watcher { answers: Answers::new(answers), progress_wanted })
    }
}

impl Watch {
    /// All changes to these keys from now on.
    pub fn new(keys: impl Into<Keys>) -> Watch {
        let (key, range_end) = keys.into().into_bounds();
        Watch(WatchCreateRequest { key, range_end, ..Default::default() })
    }

    /// Begins with the changes of this revision.
    pub fn start_revision(self, start_revision: i64) -> Watch {
        Watch(WatchCreateRequest { start_revision, ..self.0 })
    }

    /// Also reports what each key held before.
    pub fn prev_kv(self) -> Watch {
        Watch(WatchCreateRequest { prev_kv: true, ..self.0 })
    }

    /// Has the member send its revision now and then while nothing changes. That also keeps the point
    /// from which a quiet watch resumes ahead of compaction.
    pub fn progress_notify(self) -> Watch {
        Watch(WatchCreateRequest { progress_notify: true, ..self.0 })
    }

    /// Leaves out puts, or deletions.
    pub fn filter(mut self, filter: FilterType) -> Watch {
        self.0.push_filters(filter);
        self
    }
}

impl Watcher {
    /// The next answer. Dropping the future loses nothing.
    pub async fn message(&mut self) -> Result<WatchResponse> {
        self.answers
            .message()
            .await?
            .ok_or_else(|| Error::Invalid("the watch has ended; begin another".into()))
    }

    /// Asks for an answer without events, up to whose revision everything has been delivered. A member
    /// ignores this while the watch is catching up.
    pub fn request_progress(&self) {
        self.progress_wanted.notify_one();
    }
}

impl Stream for Watcher {
    type Item = Result<WatchResponse>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.answers.poll_next_unpin(cx)
    }
}

impl ResumableWatch {
    /// Opens a stream, with retries. A watch without a start revision gets one here, so that it can resume.
    async fn open(&mut self) -> Result<Answers<WatchResponse>> {
        let (revision, stream) = self.client.retrying(Repeat::Freely, || self.create()).await?;
        if self.request.start_revision == 0 {
            self.mark_delivered(revision);
        }
        Ok(stream)
    }

    /// Makes one attempt to create the watch. Returns the revision at which it was created, and its
    /// responses.
    async fn create(&self) -> Result<(i64, Answers<WatchResponse>)> {
        let progress = stream::unfold(Arc::clone(&self.progress_wanted), |wanted| async {
            wanted.notified().await;
            Some((RequestUnion::ProgressRequest(WatchProgressRequest {}), wanted))
        });
        // The request stream must end when the responses are dropped, or the call would stay open at the
        // member. So the response stream owns `reading`, and dropping that completes `abandoned`.
        let (reading, abandoned) = tokio::sync::oneshot::channel::<()>();
        let requests = stream::iter([RequestUnion::CreateRequest(self.request.clone())])
            .chain(progress.take_until(abandoned))
            .map(|request| WatchRequest { request_union: Some(request) });
        // The call requires a leader, because a member without one would look as if no key changed.
        let needs_leader = true;
        let (created, rest) =
            self.client.open("/etcdserverpb.Watch/Watch", requests.boxed(), needs_leader).await?;
        let created = unless_canceled(created)?;
        let rest = rest.inspect(move |_| {
            let _held = &reading;
        });
        Ok((created.header.unwrap_or_default().revision, Answers::new(rest)))
    }

    /// Returns the next response. After a transient error it reopens the stream, however long that takes.
    async fn next(&mut self, stream: &mut Answers<WatchResponse>) -> Result<WatchResponse> {
        let mut backoff = Backoff::new();
        let mut answer = loop {
            match stream.next().await.unwrap_or_else(|| Err(ended_early())) {
                Ok(answer) => break unless_canceled(answer)?,
                Err(error) if error.is_transient() => {
                    tracing::warn!(%error, "a watch was cut off from its member, and will resume");
                }
                Err(error) => return Err(error),
            }
            backoff.pause().await;
            // The old stream is closed before the wait for a new one.
            *stream = Answers::new(stream::empty());
            self.client = self.client.with_timeout(None);
            *stream = self.open().await?;
        };
        let newest = answer.events.last().and_then(|event| event.kv.as_ref());
        self.mark_delivered(
            newest.map_or(answer.header.unwrap_or_default().revision, |pair| pair.mod_revision),
        );
        let pairs = answer.events.iter_mut().flat_map(|event| event.kv.iter_mut().chain(&mut event.prev_kv));
        self.client.namespace.strip_prefix(pairs);
        Ok(answer)
    }

    fn mark_delivered(&mut self, revision: i64) {
        self.request.start_revision = self.request.start_revision.max(revision.saturating_add(1));
    }
}

fn unless_canceled(answer: WatchResponse) -> Result<WatchResponse> {
    if answer.canceled || answer.compact_revision != 0 {
        return Err(Error::WatchCanceled(Box::new(answer)));
    }
    Ok(answer)
}
