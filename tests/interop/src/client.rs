//! A blocking gRPC client for etcd and retcd. It has a runtime of its own on the calling thread, so it sends
//! and receives only while the test waits for one of its calls.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream;
use retcd_formats::etcdserverpb::{
    AuthenticateRequest, CompactionRequest, LeaseKeepAliveRequest, RangeRequest, RangeResponse,
    SnapshotRequest,
};
use retcd_rpc::auth_client::AuthClient;
use retcd_rpc::cluster_client::ClusterClient;
use retcd_rpc::kv_client::KvClient;
use retcd_rpc::lease_client::LeaseClient;
use retcd_rpc::maintenance_client::MaintenanceClient;
use retcd_rpc::watch_client::WatchClient;
use retcd_testkit::Member;
use tokio::runtime::{Builder, Runtime};
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status};

use crate::verbatim::Verbatim;

const LOGIN_TIME_MAX: Duration = Duration::from_secs(10);
const CALL_TIME_MAX: Duration = Duration::from_secs(60);

/// One connection to a running member, for tests that are not async.
#[derive(Clone)]
pub struct Client {
    channel: Channel,
    token: Token,
    runtime: Arc<Runtime>,
}

pub type Connection = InterceptedService<Channel, Token>;

/// What a client sends with each call once it has logged in.
#[derive(Clone)]
pub struct Token(Option<AsciiMetadataValue>);

impl Interceptor for Token {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert("token", token.clone());
        }
        Ok(request)
    }
}

impl Client {
    pub fn of(member: &Member) -> Client {
        Client::at(&member.client_url())
    }

    /// The client connects at its first call, and again whenever the connection has broken.
    pub fn at(url: &str) -> Client {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let channel =
            runtime.block_on(async { Endpoint::from_shared(url.to_owned()).unwrap().connect_lazy() });
        Client { channel, token: Token(None), runtime: Arc::new(runtime) }
    }

    /// Logs in, and returns a client that sends the token on the same connection.
    pub fn as_user(&self, name: &str, password: &str) -> Result<Client, Status> {
        let login = AuthenticateRequest { name: name.into(), password: password.into() };
        let token =
            self.attempt(LOGIN_TIME_MAX, AuthClient::new(self.channel.clone()).authenticate(login))?.token;
        Ok(self.with_token(&token))
    }

    pub fn with_token(&self, token: &str) -> Client {
        Client { token: Token(token.parse().ok()), ..self.clone() }
    }

    /// Sends bytes that no generated client would, and returns those of the response. `method` is like `KV/Put`.
    pub fn call_encoded(
        &self,
        method: &str,
        request: Vec<u8>,
        patience: Duration,
    ) -> Result<Vec<u8>, Status> {
        let path = format!("/etcdserverpb.{method}").parse().unwrap();
        self.attempt(patience, async {
            let mut grpc = tonic::client::Grpc::new(self.channel());
            grpc.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
            grpc.unary(Request::new(request), path, Verbatim).await
        })
    }

    /// Runs a future to its end. Panics after a minute, so that a member that never answers fails the test.
    #[track_caller]
    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { tokio::time::timeout(CALL_TIME_MAX, future).await }).expect("an answer")
    }

    /// Makes a call that may fail or time out, because the member may be down, paused or cut off.
    pub fn attempt<T>(
        &self,
        patience: Duration,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Status> {
        let answered = self.runtime.block_on(async { tokio::time::timeout(patience, call).await });
        answered.map_err(|_| Status::deadline_exceeded("no answer"))?.map(Response::into_inner)
    }

    /// The answer to a call that must succeed.
    #[track_caller]
    pub fn answer<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> T {
        self.wait(call).unwrap().into_inner()
    }

    /// Reads every key at a revision, or at the newest if that is 0.
    pub fn everything(&self, revision: i64) -> Result<RangeResponse, Status> {
        let all = RangeRequest { key: "\0".into(), range_end: "\0".into(), revision, ..Default::default() };
        self.wait(self.kv().range(all)).map(Response::into_inner)
    }

    /// Renews a lease once. Returns its TTL, which is 0 if it no longer exists.
    pub fn renew(&self, id: i64, patience: Duration) -> Result<i64, Status> {
        self.attempt(patience, async {
            let mut answers =
                self.lease().lease_keep_alive(stream::iter([LeaseKeepAliveRequest { id }])).await?;
            let answer =
                answers.get_mut().message().await?.ok_or_else(|| Status::unavailable("no answer"))?;
            Ok(Response::new(answer.ttl))
        })
    }

    /// Fetches a whole backup, with its SHA-256.
    pub fn backup(&self, patience: Duration) -> Result<Vec<u8>, Status> {
        self.attempt(patience, async {
            let mut pieces = self.maintenance().snapshot(SnapshotRequest {}).await?.into_inner();
            let mut backup = Vec::new();
            while let Some(piece) = pieces.message().await? {
                backup.extend_from_slice(&piece.blob);
            }
            Ok(Response::new(backup))
        })
    }

    pub fn revision(&self) -> i64 {
        let any = RangeRequest { key: "any".into(), ..Default::default() };
        self.answer(self.kv().range(any)).header.unwrap().revision
    }

    /// Compacts, and waits until the rows have been removed from the db.
    pub fn compact(&self, revision: i64) {
        self.answer(self.kv().compact(CompactionRequest { revision, physical: true }));
    }

    pub fn channel(&self) -> Connection {
        InterceptedService::new(self.channel.clone(), self.token.clone())
    }

    pub fn auth(&self) -> AuthClient<Connection> {
        AuthClient::new(self.channel())
    }

    pub fn kv(&self) -> KvClient<Connection> {
        KvClient::new(self.channel()).max_decoding_message_size(usize::MAX)
    }

    pub fn watch(&self) -> WatchClient<Connection> {
        WatchClient::new(self.channel()).max_decoding_message_size(usize::MAX)
    }

    pub fn lease(&self) -> LeaseClient<Connection> {
        LeaseClient::new(self.channel())
    }

    pub fn cluster(&self) -> ClusterClient<Connection> {
        ClusterClient::new(self.channel())
    }

    pub fn maintenance(&self) -> MaintenanceClient<Connection> {
        MaintenanceClient::new(self.channel())
    }
}
