//! Keeps one connection to each endpoint, and sends requests round robin over those that are up. A task for
//! each endpoint reconnects with backoff. A request moves to another connection only if it was never sent.
//!
//! A member that says that it serves no clients is passed over while any other does. If none does, it gets
//! the requests, since a fenced member still gives its status.

use std::error::Error as _;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use hyper::client::conn::http2::SendRequest;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service;

use super::dial::{Dialer, Http2Connection, MemberRoute};
use crate::backoff::Backoff;
use crate::error::root_cause;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Pool(Arc<PoolState>);

struct PoolState {
    dialer: Dialer,
    runtime: Handle,
    slots: Mutex<Vec<Arc<EndpointSlot>>>,
    /// The counter of the round robin.
    turn: AtomicUsize,
    /// Wakes waiting requests when a connection opens or the endpoints change.
    connected: Arc<Notify>,
}

struct EndpointSlot {
    route: Arc<MemberRoute>,
    /// The connection, or why there is none.
    state: Arc<Mutex<Result<OpenConnection, String>>>,
    _reconnect_task: AbortOnDropHandle<()>,
}

#[derive(Clone)]
struct OpenConnection {
    sender: SendRequest<Body>,
    is_serving: bool,
}

impl Pool {
    pub fn new(endpoints: &[String], dialer: Dialer) -> Result<Pool> {
        Pool::on(Handle::current(), endpoints, dialer)
    }

    pub fn at(&self, endpoint: &str) -> Result<Pool> {
        Pool::on(self.0.runtime.clone(), &[endpoint.into()], self.0.dialer.clone())
    }

    fn on(runtime: Handle, endpoints: &[String], dialer: Dialer) -> Result<Pool> {
        let pool = Pool(Arc::new(PoolState {
            dialer,
            runtime,
            slots: Mutex::new(Vec::new()),
            turn: AtomicUsize::new(fastrand::usize(..)),
            connected: Arc::default(),
        }));
        pool.set_endpoints(endpoints)?;
        Ok(pool)
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.0.slots.lock().iter().map(|slot| slot.route.endpoint.text.clone()).collect()
    }

    /// Replaces the endpoints. The connections to those that remain are kept.
    pub fn set_endpoints(&self, endpoints: &[String]) -> Result<()> {
        if endpoints.is_empty() {
            return Err(Error::Invalid("no endpoint was given".into()));
        }
        let old = self.0.slots.lock().clone();
        let mut new = Vec::new();
        for text in endpoints {
            let slot = match old.iter().find(|slot| slot.route.endpoint.text == *text) {
                Some(kept) => Arc::clone(kept),
                None => self.spawn_reconnect_task(MemberRoute::new(text, &self.0.dialer)?),
            };
            new.push(slot);
        }
        *self.0.slots.lock() = new;
        self.0.connected.notify_waiters();
        Ok(())
    }

    /// Why each endpoint is down, or `None` if any is up.
    pub fn why_unreachable(&self) -> Option<String> {
        let slots = self.0.slots.lock();
        let causes: Option<Vec<_>> =
            slots.iter().map(|slot| slot.state.lock().as_ref().err().cloned()).collect();
        Some(causes?.join("; "))
    }

    pub async fn wait_for_any(&self) {
        self.wait_for(|slots| slots.iter().find_map(|slot| slot.connection())).await;
    }

    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>> {
        loop {
            let (route, mut sender) = self.wait_for(|slots| self.next_in_turn(slots)).await;
            route.address(&mut request);
            match sender.try_send_request(request).await {
                Ok(response) => return Ok(response.map(Body::new)),
                Err(mut failure) => match failure.take_message() {
                    Some(unsent) => request = unsent,
                    None => return Err(error_after_sending(&route, &failure.into_error())),
                },
            }
            tokio::task::yield_now().await;
        }
    }

    fn next_in_turn(&self, slots: &[Arc<EndpointSlot>]) -> Option<(Arc<MemberRoute>, SendRequest<Body>)> {
        let mut up: Vec<_> =
            slots.iter().filter_map(|slot| Some((&slot.route, slot.connection()?))).collect();
        if up.iter().any(|(_, connection)| connection.is_serving) {
            up.retain(|(_, connection)| connection.is_serving);
        }
        let turn = self.0.turn.fetch_add(1, Ordering::Relaxed).checked_rem(up.len())?;
        let (route, connection) = up.swap_remove(turn);
        Some((Arc::clone(route), connection.sender))
    }

    /// Waits until `find` returns something, calling it again whenever a connection opens or the endpoints
    /// change.
    async fn wait_for<T>(&self, find: impl Fn(&[Arc<EndpointSlot>]) -> Option<T>) -> T {
        loop {
            let connected = self.0.connected.notified();
            if let Some(found) = find(&self.0.slots.lock()) {
                return found;
            }
            connected.await;
        }
    }

    /// Makes a slot, with a task that connects and reconnects for as long as the slot exists.
    fn spawn_reconnect_task(&self, route: MemberRoute) -> Arc<EndpointSlot> {
        let unanswered = format!("cannot reach {}: no answer yet", route.endpoint.text);
        let route = Arc::new(route);
        let state = Arc::new(Mutex::new(Err(unanswered)));
        let task_route = Arc::clone(&route);
        let task_state = Arc::clone(&state);
        let connected = Arc::clone(&self.0.connected);
        let task = self.0.runtime.spawn(async move {
            let mut backoff = Backoff::new();
            loop {
                let failure = match task_route.connect().await {
                    Ok(connection) => {
                        offer_until_closed(&task_route, connection, &task_state, &connected).await;
                        backoff = Backoff::new();
                        format!("lost the connection to {}", task_route.endpoint.text)
                    }
                    Err(failure) => failure,
                };
                tracing::debug!("{failure}");
                *task_state.lock() = Err(failure);
                backoff.pause().await;
            }
        });
        Arc::new(EndpointSlot { route, state, _reconnect_task: AbortOnDropHandle::new(task) })
    }
}

impl EndpointSlot {
    fn connection(&self) -> Option<OpenConnection> {
        self.state.lock().as_ref().ok().filter(|connection| !connection.sender.is_closed()).cloned()
    }
}

/// Puts a new connection in its slot's `state`, and returns once it has closed. A member ends its connections
/// when it is fenced, so one that serves need not be asked again.
async fn offer_until_closed(
    route: &MemberRoute,
    connection: Http2Connection,
    state: &Mutex<Result<OpenConnection, String>>,
    connected: &Notify,
) {
    let Http2Connection { sender, mut closed, is_serving } = connection;
    tracing::debug!(endpoint = route.endpoint.text, is_serving, "connected");
    *state.lock() = Ok(OpenConnection { sender: sender.clone(), is_serving });
    connected.notify_waiters();
    if !is_serving {
        let serves_again = route.wait_until_serving(sender.clone());
        tokio::select! {
            _ = &mut closed => return,
            () = serves_again => {}
        }
        *state.lock() = Ok(OpenConnection { sender, is_serving: true });
    }
    _ = closed.await;
}

/// The error for a request that was sent and got no response. HTTP/2 guarantees that a server has done
/// nothing for a stream that it has refused.
fn error_after_sending(route: &MemberRoute, failure: &hyper::Error) -> Error {
    let http2_error = failure.source().and_then(|source| source.downcast_ref::<h2::Error>());
    let is_refused = http2_error.is_some_and(|error| {
        error.is_reset() && error.is_remote() && error.reason() == Some(h2::Reason::REFUSED_STREAM)
    });
    if !is_refused {
        return Error::Disconnected(root_cause(failure));
    }
    Error::Unreachable(format!(
        "{} has refused the call, as a member does that is fenced, damaged or overloaded; `retcdctl doctor` \
         says which",
        route.endpoint.text
    ))
}

/// The pool is a service of its own for the login call, which must not wait for a token as calls through
/// `Transport` do.
impl Service<Request<Body>> for Pool {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let pool = self.clone();
        async move { Ok(pool.send(request).await?) }.boxed()
    }
}
