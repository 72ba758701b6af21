//! Sends the lease renewals of all clients that have the same token on one stream to the cluster. Each lease
//! has at most one renewal in flight. Requests that arrive meanwhile share the next one.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use retcd_client::pb::{LeaseKeepAliveRequest, LeaseKeepAliveResponse};
use retcd_client::{Client, Error};
use retcd_rpc::lease_client::LeaseClient;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status, Streaming};

use super::ProxyCaller;
use super::calls::ResponseStream;

/// The most unanswered renewals on one client's stream. This also bounds the queues in this module.
const IN_FLIGHT_MAX: usize = 256;
/// A token's stream and task end after this long without a renewal.
const IDLE_TIME_MAX: Duration = Duration::from_secs(60);
/// If a member leaves renewals unanswered for this long, another member is tried.
const SILENCE_MAX: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

type RenewalResult = Result<LeaseKeepAliveResponse, Status>;

struct RenewalRequest {
    id: i64,
    waiter: oneshot::Sender<RenewalResult>,
}

/// The queue of each token's [`Renewer`].
#[derive(Clone, Default)]
pub(super) struct SharedRenewals(Arc<Mutex<HashMap<Option<String>, mpsc::UnboundedSender<RenewalRequest>>>>);

/// The task that sends the renewals of one token.
struct Renewer {
    client: Client,
    asked: mpsc::UnboundedReceiver<RenewalRequest>,
    /// The leases with a renewal in flight, oldest first. Members answer in this order.
    sent: VecDeque<i64>,
    waiting: HashMap<i64, LeaseWaiters>,
}

/// The clients that wait for one lease. A client counts the lease's time from when it asked, so it may share
/// only a renewal that is sent after that.
#[derive(Default)]
struct LeaseWaiters {
    /// These get the response to the renewal that is in flight.
    current: Vec<oneshot::Sender<RenewalResult>>,
    /// These asked after that renewal was sent, and need another.
    next: Vec<oneshot::Sender<RenewalResult>>,
}

impl SharedRenewals {
    pub fn serve(
        &self,
        caller: ProxyCaller,
        requests: Streaming<LeaseKeepAliveRequest>,
    ) -> ResponseStream<LeaseKeepAliveResponse> {
        let renewals = self.clone();
        let renew = move |request: LeaseKeepAliveRequest| {
            let answer = renewals.ask(&caller, request.id);
            async { answer.await.unwrap_or_else(|_| Err(Status::unavailable("the proxy is stopping"))) }
        };
        requests.map_ok(renew).try_buffered(IN_FLIGHT_MAX).boxed()
    }

    /// Queues a renewal with the task for the caller's token, and starts that task if there is none.
    fn ask(&self, caller: &ProxyCaller, id: i64) -> oneshot::Receiver<RenewalResult> {
        let (waiter, answer) = oneshot::channel();
        let mut renewers = self.0.lock();
        let renewer = renewers.entry(caller.token.clone()).or_insert_with(|| {
            let (renewer, asked) = mpsc::unbounded_channel();
            let task = Renewer {
                client: caller.client.clone(),
                asked,
                sent: VecDeque::new(),
                waiting: HashMap::new(),
            };
            tokio::spawn(task.run(self.clone(), caller.token.clone()));
            renewer
        });
        _ = renewer.send(RenewalRequest { id, waiter });
        answer
    }
}

impl Renewer {
    async fn run(mut self, all: SharedRenewals, token: Option<String>) {
        loop {
            match self.run_stream().await {
                // The stream was idle. The lock ensures that no renewal arrives between the check and the
                // removal.
                Ok(()) => {
                    let mut renewers = all.0.lock();
                    if self.asked.is_empty() {
                        renewers.remove(&token);
                        return;
                    }
                }
                Err(status) if matches!(status.code(), Code::Unavailable | Code::Cancelled) => {
                    sleep(RETRY_PAUSE).await
                }
                // A refusal ends the stream, but concerns only the lease whose turn it was.
                Err(status) => {
                    self.answer(Err(status));
                }
            }
            self.prepare_to_resend();
        }
    }

    /// The next stream sends every unanswered renewal again, so all waiters of a lease can share it. Leases
    /// that nobody waits for any more are forgotten.
    fn prepare_to_resend(&mut self) {
        for waiters in self.waiting.values_mut() {
            waiters.current.append(&mut waiters.next);
            waiters.current.retain(|waiter| !waiter.is_closed());
        }
        self.waiting.retain(|_, waiters| !waiters.current.is_empty());
        self.sent.retain(|id| self.waiting.contains_key(id));
    }

    /// Runs one stream to a member. Returns `Ok` once it has been idle for [`IDLE_TIME_MAX`].
    async fn run_stream(&mut self) -> Result<(), Status> {
        let (requests, queued) = mpsc::unbounded_channel();
        for &id in &self.sent {
            _ = requests.send(LeaseKeepAliveRequest { id });
        }
        let mut leases = LeaseClient::new(self.client.transport());
        let opened = async move { leases.lease_keep_alive(UnboundedReceiverStream::new(queued)).await };
        let mut answers = stream::once(opened).map_ok(tonic::Response::into_inner).try_flatten().boxed();
        let mut last_activity = Instant::now();
        loop {
            let wait = if self.sent.is_empty() { IDLE_TIME_MAX } else { SILENCE_MAX };
            tokio::select! {
                Some(RenewalRequest { id, waiter }) = self.asked.recv() => match self.waiting.entry(id) {
                    Entry::Occupied(shared) => shared.into_mut().next.push(waiter),
                    Entry::Vacant(first) => {
                        first.insert(LeaseWaiters::default()).current.push(waiter);
                        if self.sent.is_empty() {
                            last_activity = Instant::now();
                        }
                        self.sent.push_back(id);
                        _ = requests.send(LeaseKeepAliveRequest { id });
                    }
                },
                answer = answers.next(), if !self.sent.is_empty() => {
                    let answer = answer.unwrap_or_else(|| Err(Status::unavailable("the member ended the stream")));
                    let answer = answer.map_err(|status| Status::from(Error::from(status)))?;
                    if let Some(id) = self.answer(Ok(answer)) {
                        _ = requests.send(LeaseKeepAliveRequest { id });
                    }
                    last_activity = Instant::now();
                }
                () = sleep_until(last_activity + wait) => {
                    return if self.sent.is_empty() { Ok(()) } else { Err(Status::unavailable("the member is silent")) };
                }
            }
        }
    }

    /// Answers the waiters of the oldest renewal in flight. Returns the lease's id if later waiters need it
    /// to be renewed again.
    fn answer(&mut self, answer: RenewalResult) -> Option<i64> {
        let id = self.sent.pop_front()?;
        let LeaseWaiters { current, next } = self.waiting.remove(&id)?;
        for waiter in current {
            _ = waiter.send(answer.clone());
        }
        if next.is_empty() {
            return None;
        }
        self.waiting.insert(id, LeaseWaiters { current: next, ..LeaseWaiters::default() });
        self.sent.push_back(id);
        Some(id)
    }
}
