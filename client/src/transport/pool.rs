//! A connection to each endpoint, taken in turns.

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

use super::dial::{Dialer, Http2Connection, Route};
use crate::error::root_cause;
use crate::retry::Backoff;
use crate::{Error, Result};

#[derive(Clone)]
pub struct Pool(Arc<PoolState>);

struct PoolState {
    dialer: Dialer,
    runtime: Handle,
    slots: Mutex<Vec<Arc<EndpointSlot>>>,
    turn: AtomicUsize,
    connected: Arc<Notify>,
}

struct EndpointSlot {
    route: Arc<Route>,
    /// The connection, or why there is none.
    state: Arc<Mutex<Result<SendRequest<Body>, String>>>,
    _reconnect_task: AbortOnDropHandle<()>,
}

impl Pool {
    pub fn new(endpoints: &[String], dialer: Dialer) -> Result<Pool> {
        Pool::on(Handle::current(), endpoints, dialer)
    }

    pub fn at(&self, endpoint: &str) -> Result<Pool> {
        Pool::on(self.0.runtime.clone(), &[endpoint.into()], self.0.dialer.clone())
    }

    fn on(runtime: Handle, endpoints: &[String], dialer: Dialer) -> Result<Pool> {
        let (slots, connected) = Default::default();
        let turn = fastrand::usize(..).into();
        let pool = Pool(Arc::new(PoolState { dialer, runtime, slots, turn, connected }));
        pool.set_endpoints(endpoints).map(|()| pool)
    }

    pub fn endpoints(&self) -> Vec<String> {
        self.0.slots.lock().iter().map(|slot| slot.route.endpoint.text.clone()).collect()
    }

    /// Connections to endpoints that stay are kept.
    pub fn set_endpoints(&self, endpoints: &[String]) -> Result<()> {
        if endpoints.is_empty() {
            return Err(Error::Invalid("no endpoint was given".into()));
        }
        let old = self.0.slots.lock().clone();
        let slot = |text: &String| match old.iter().find(|slot| slot.route.endpoint.text == *text) {
            Some(kept) => Ok(Arc::clone(kept)),
            None => Route::new(text, &self.0.dialer).map(|route| self.spawn_reconnect_task(route)),
        };
        let new = endpoints.iter().map(slot).collect::<Result<_>>()?;
        *self.0.slots.lock() = new;
        self.0.connected.notify_waiters();
        Ok(())
    }

    /// Why no member is up, if none is.
    pub fn why_unreachable(&self) -> Option<String> {
        let slots = self.0.slots.lock();
        let causes: Option<Vec<_>> =
            slots.iter().map(|slot| slot.state.lock().as_ref().err().cloned()).collect();
        Some(causes?.join("; "))
    }

    pub async fn wait_for_any(&self) {
        self.wait_for(|slots| slots.iter().find_map(|slot| slot.sender())).await;
    }

    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Body>> {
        loop {
            let (route, mut sender) = self.wait_for(|slots| self.next_in_turn(slots)).await;
            route.address(&mut request);
            match sender.try_send_request(request).await {
                Ok(response) => return Ok(response.map(Body::new)),
                Err(mut failure) => match failure.take_message() {
                    Some(unsent) => request = unsent,
                    None => return Err(Error::Disconnected(root_cause(&failure.into_error()))),
                },
            }
            tokio::task::yield_now().await;
        }
    }

    fn next_in_turn(&self, slots: &[Arc<EndpointSlot>]) -> Option<(Arc<Route>, SendRequest<Body>)> {
        let mut up: Vec<_> = slots.iter().filter_map(|slot| Some((&slot.route, slot.sender()?))).collect();
        let turn = self.0.turn.fetch_add(1, Ordering::Relaxed).checked_rem(up.len())?;
        let (route, sender) = up.swap_remove(turn);
        Some((Arc::clone(route), sender))
    }

    async fn wait_for<T>(&self, find: impl Fn(&[Arc<EndpointSlot>]) -> Option<T>) -> T {
        loop {
            let connected = self.0.connected.notified();
            if let Some(found) = find(&self.0.slots.lock()) {
                return found;
            }
            connected.await;
        }
    }

    /// Starts the task that connects, and connects again, for as long as the slot exists.
    fn spawn_reconnect_task(&self, route: Route) -> Arc<EndpointSlot> {
        let unanswered = format!("cannot reach {}: no answer yet", route.endpoint.text);
        let (route, state) = (Arc::new(route), Arc::new(Mutex::new(Err(unanswered))));
        let (dialed, reported, connected) =
            (Arc::clone(&route), Arc::clone(&state), Arc::clone(&self.0.connected));
        let keeper = self.0.runtime.spawn(async move {
            let mut backoff = Backoff::new();
            loop {
                let failure = match dialed.connect().await {
                    Ok(Http2Connection { sender, closed }) => {
                        tracing::debug!(endpoint = dialed.endpoint.text, "connected");
                        *reported.lock() = Ok(sender);
                        connected.notify_waiters();
                        _ = closed.await;
                        backoff = Backoff::new();
                        format!("lost the connection to {}", dialed.endpoint.text)
                    }
                    Err(failure) => failure,
                };
                tracing::debug!("{failure}");
                *reported.lock() = Err(failure);
                backoff.pause().await;
            }
        });
        Arc::new(EndpointSlot { route, state, _reconnect_task: AbortOnDropHandle::new(keeper) })
    }
}

impl EndpointSlot {
    fn sender(&self) -> Option<SendRequest<Body>> {
        self.state.lock().as_ref().ok().filter(|sender| !sender.is_closed()).cloned()
    }
}

/// For the login, which must not wait for a token.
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
