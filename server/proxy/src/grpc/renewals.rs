//! The lease renewals of all clients with one token, on one stream to the cluster.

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

/// Of one client's stream. That also bounds the queues here.
const IN_FLIGHT_MAX: usize = 256;
const IDLE_TIME_MAX: Duration = Duration::from_secs(60);
/// Then another member is tried.
const SILENCE_MAX: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

type RenewalResult = Result<LeaseKeepAliveResponse, Status>;
type RenewalRequest = (i64, oneshot::Sender<RenewalResult>);

/// By token.
#[derive(Clone, Default)]
pub(super) struct SharedRenewals(Arc<Mutex<HashMap<Option<String>, mpsc::UnboundedSender<RenewalRequest>>>>);

/// The task behind one token.
struct Renewer {
    client: Client,
    asked: mpsc::UnboundedReceiver<RenewalRequest>,
    /// Members answer in order.
    sent: VecDeque<i64>,
    waiting: HashMap<i64, LeaseWaiters>,
}

/// A client counts a lease's time from when it asked, so it shares only a renewal that is sent afterwards.
#[derive(Default)]
struct LeaseWaiters {
    current: Vec<oneshot::Sender<RenewalResult>>,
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

    fn ask(&self, caller: &ProxyCaller, id: i64) -> oneshot::Receiver<RenewalResult> {
        let ((sender, answer), mut renewers) = (oneshot::channel(), self.0.lock());
        let renewer = renewers.entry(caller.token.clone()).or_insert_with(|| {
            let (renewer, asked) = mpsc::unbounded_channel();
            let (sent, waiting) = Default::default();
            tokio::spawn(
                Renewer { client: caller.client.clone(), asked, sent, waiting }
                    .run(self.clone(), caller.token.clone()),
            );
            renewer
        });
        _ = renewer.send((id, sender));
        answer
    }
}

impl Renewer {
    async fn run(mut self, all: SharedRenewals, token: Option<String>) {
        loop {
            match self.run_stream().await {
                // Under the lock, so that no renewal arrives between the look and the removal.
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
                Err(status) => _ = self.answer(Err(status)),
            }
            // All are sent again.
            self.waiting.retain(|_, LeaseWaiters { current, next }| {
                current.append(next);
                current.retain(|waiter| !waiter.is_closed());
                !current.is_empty()
            });
            self.sent.retain(|id| self.waiting.contains_key(id));
        }
    }

    /// One stream, until it fails or has long been idle.
    async fn run_stream(&mut self) -> Result<(), Status> {
        let (requests, queued) = mpsc::unbounded_channel();
        self.sent.iter().for_each(|&id| _ = requests.send(LeaseKeepAliveRequest { id }));
        let mut leases = LeaseClient::new(self.client.transport());
        let opened = async move { leases.lease_keep_alive(UnboundedReceiverStream::new(queued)).await };
        let mut answers = stream::once(opened).map_ok(tonic::Response::into_inner).try_flatten().boxed();
        let mut last_activity = Instant::now();
        loop {
            let wait = if self.sent.is_empty() { IDLE_TIME_MAX } else { SILENCE_MAX };
            tokio::select! {
                Some((id, waiter)) = self.asked.recv() => match self.waiting.entry(id) {
                    Entry::Occupied(shared) => shared.into_mut().next.push(waiter),
                    Entry::Vacant(first) => {
                        first.insert(LeaseWaiters::default()).current.push(waiter);
                        last_activity = if self.sent.is_empty() { Instant::now() } else { last_activity };
                        self.sent.push_back(id);
                        _ = requests.send(LeaseKeepAliveRequest { id });
                    }
                },
                answer = answers.next(), if !self.sent.is_empty() => {
                    let answer = answer.unwrap_or_else(|| Err(Status::unavailable("the member ended the stream")));
                    let again = self.answer(Ok(answer.map_err(|status| Status::from(Error::from(status)))?));
                    again.into_iter().for_each(|id| _ = requests.send(LeaseKeepAliveRequest { id }));
                    last_activity = Instant::now();
                }
                () = sleep_until(last_activity + wait) => {
                    return if self.sent.is_empty() { Ok(()) } else { Err(Status::unavailable("the member is silent")) };
                }
            }
        }
    }

    /// Gives the lease's id if it is to be renewed again.
    fn answer(&mut self, answer: RenewalResult) -> Option<i64> {
        let id = self.sent.pop_front()?;
        let LeaseWaiters { current, next } = self.waiting.remove(&id)?;
        current.into_iter().for_each(|waiter| _ = waiter.send(answer.clone()));
        if next.is_empty() {
            return None;
        }
        self.waiting.insert(id, LeaseWaiters { current: next, ..LeaseWaiters::default() });
        self.sent.push_back(id);
        Some(id)
    }
}
