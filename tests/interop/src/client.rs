use std::time::Duration;

use retcd_formats::etcdserverpb::{CompactionRequest, RangeRequest, RangeResponse};
use retcd_rpc::cluster_client::ClusterClient;
use retcd_rpc::kv_client::KvClient;
use retcd_rpc::lease_client::LeaseClient;
use retcd_rpc::maintenance_client::MaintenanceClient;
use retcd_rpc::watch_client::WatchClient;
use retcd_testkit::Member;
use tokio::runtime::{Builder, Runtime};
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

const CALL_TIME_MAX: Duration = Duration::from_secs(60);

/// One connection to a running member, for tests that are not async.
pub struct Client {
    channel: Channel,
    runtime: Runtime,
}

impl Client {
    pub fn of(member: &Member) -> Client {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let channel =
            runtime.block_on(Endpoint::from_shared(member.client_url()).unwrap().connect()).unwrap();
        Client { channel, runtime }
    }

    /// Panics if the member never answers.
    #[track_caller]
    pub fn wait<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(async { tokio::time::timeout(CALL_TIME_MAX, future).await }).expect("an answer")
    }

    /// The answer to a call that must succeed.
    #[track_caller]
    pub fn answer<T>(&self, call: impl Future<Output = Result<Response<T>, Status>>) -> T {
        self.wait(call).unwrap().into_inner()
    }

    /// Every key at a revision; 0 is the newest.
    pub fn everything(&self, revision: i64) -> Result<RangeResponse, Status> {
        let all = RangeRequest { key: "\0".into(), range_end: "\0".into(), revision, ..Default::default() };
        self.wait(self.kv().range(all)).map(Response::into_inner)
    }

    pub fn revision(&self) -> i64 {
        let any = RangeRequest { key: "any".into(), ..Default::default() };
        self.answer(self.kv().range(any)).header.unwrap().revision
    }

    pub fn compact(&self, revision: i64) {
        self.answer(self.kv().compact(CompactionRequest { revision, physical: true }));
    }

    pub fn kv(&self) -> KvClient<Channel> {
        KvClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn watch(&self) -> WatchClient<Channel> {
        WatchClient::new(self.channel.clone()).max_decoding_message_size(usize::MAX)
    }

    pub fn lease(&self) -> LeaseClient<Channel> {
        LeaseClient::new(self.channel.clone())
    }

    pub fn cluster(&self) -> ClusterClient<Channel> {
        ClusterClient::new(self.channel.clone())
    }

    pub fn maintenance(&self) -> MaintenanceClient<Channel> {
        MaintenanceClient::new(self.channel.clone())
    }
}
