//! One member on the test's own thread and clock. Nothing happens in it until the test steps its stages.

use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use prost::Message;
use retcd_core::{
    DataDir, FatalError, Identity, Inline, LoggedChange, Notice, Proposal, RaftInput, RecoveryPlan,
    Requester, StageName, StageSettings, StartOptions, WriteOutcome,
};
use retcd_disk::{Disk, OsDisk};
use retcd_formats::etcdserverpb::{PutRequest, RangeRequest, RangeResponse};
use retcd_formats::logpb::SetVersion;
use retcd_formats::logpb::logged_request::{AdminRequest, StoreRequest};
use retcd_formats::{ClusterId, EtcdVersion, Member, MemberId, Refusal};
use retcd_mvcc::{HeaderFields, WriteAnswer};

pub struct Rig {
    pub member: Inline,
    pub now: Duration,
    requester: Requester,
    pending: Vec<(u64, PendingWrite)>,
}

type PendingWrite = Pin<Box<dyn Future<Output = WriteOutcome>>>;

pub fn real_dir(root: &Path) -> DataDir {
    DataDir::new(Arc::new(OsDisk), root, None)
}

pub fn simulated_dir(disk: &(impl Disk + Clone + 'static)) -> DataDir {
    DataDir::new(Arc::new(disk.clone()), "/data".as_ref(), None)
}

pub fn put(key: &str, value: &str) -> StoreRequest {
    StoreRequest::Put(PutRequest {
        key: key.to_owned().into(),
        value: value.to_owned().into(),
        ..Default::default()
    })
}

impl Rig {
    /// Starts a member. If the dir is empty, it founds a cluster of one, as the server does.
    pub fn start(dir: &DataDir, settings: &StageSettings, seed: u64) -> Result<Rig, FatalError> {
        Rig::start_as(1, 1, dir, settings, seed)
    }

    /// Starts member `id`. If the dir is empty, it founds a cluster whose ids run from 1 to `size`.
    pub fn start_as(
        id: u64,
        size: u64,
        dir: &DataDir,
        settings: &StageSettings,
        seed: u64,
    ) -> Result<Rig, FatalError> {
        if !retcd_core::is_initialised(dir)? {
            let identity = Identity { cluster: ClusterId(7), member: MemberId(id) };
            let founder = |id| Member {
                id: MemberId(id),
                peer_urls: vec![format!("http://a:{id}")],
                ..Member::default()
            };
            let founders: Vec<_> = (1..=size).map(founder).collect();
            retcd_core::bootstrap(dir, identity, &founders, EtcdVersion::NEWEST, settings)?;
        }
        let start = StartOptions { seed, unix_millis: seed, ..StartOptions::default() };
        let member = Inline::new(RecoveryPlan::new(dir, settings)?.execute(settings, &start)?);
        let requester = Requester::new(&member.scheduler, settings);
        let mut rig = Rig { member, now: Duration::ZERO, requester, pending: Vec::new() };
        rig.member.settle(rig.now)?;
        Ok(rig)
    }

    pub fn propose_version(&mut self, version: EtcdVersion) {
        let set = AdminRequest::ClusterVersionSet(SetVersion { version: version.version().to_string() });
        self.submit(LoggedChange::Admin(set));
    }

    /// Hands the request to Raft, and returns its id. Nothing more happens until the member is stepped.
    pub fn propose(&mut self, request: StoreRequest) -> u64 {
        self.submit(LoggedChange::Store(request))
    }

    /// The outcomes that have arrived since the last call, each with its request's id.
    pub fn take_answers(&mut self) -> Vec<(u64, Result<WriteAnswer, Refusal>)> {
        self.step_requests();
        let mut answers = Vec::new();
        for (id, mut outcome) in std::mem::take(&mut self.pending) {
            match outcome.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(outcome) => answers.push((id, outcome.result)),
                Poll::Pending => self.pending.push((id, outcome)),
            }
        }
        answers
    }

    /// Reads all keys from the last published state.
    pub fn everything(&self) -> RangeResponse {
        let all = RangeRequest { key: "\0".into(), range_end: "\0".into(), ..Default::default() };
        let mut answer = Vec::new();
        self.member.shared().state().view.range(&all, HeaderFields::default(), &mut answer).unwrap();
        RangeResponse::decode(&*answer).unwrap()
    }

    pub fn stop(mut self) {
        self.member.scheduler.post_to_raft(RaftInput::Stop);
        self.member.settle(self.now).unwrap();
        assert!(self.member.notices.iter().any(|notice| matches!(notice, Notice::Stopped)));
    }

    fn submit(&mut self, change: LoggedChange) -> u64 {
        let proposal = Proposal::of_root(self.member.shared(), change);
        let id = proposal.id;
        self.pending.push((id, Box::pin(self.requester.propose(proposal))));
        self.step_requests();
        id
    }

    fn step_requests(&mut self) {
        while self.member.step(StageName::Requests, self.now).expect("this stage cannot fail") {}
    }
}
