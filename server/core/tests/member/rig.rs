//! One member on the test's own thread and clock.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use retcd_core::{DataDir, FatalError, Identity, Inline, Notice, Plan, Proposal, RaftInput, Settings, Start};
use retcd_disk::{Disk, OsDisk};
use retcd_formats::etcdserverpb::{PutRequest, RangeRequest, RangeResponse};
use retcd_formats::logpb::logged_request::{Admin, Store};
use retcd_formats::logpb::{LoggedRequest, RequestHeader, SetVersion};
use retcd_formats::raftpb::EntryType;
use retcd_formats::{ClusterId, EtcdVersion, Member, MemberId, Refusal, RequestIds};
use retcd_mvcc::{HeaderFields, WriteAnswer};

pub struct Rig {
    pub member: Inline,
    pub now: Duration,
    ids: RequestIds,
}

pub fn real_dir(root: &Path) -> DataDir {
    DataDir::new(Arc::new(OsDisk), root, None)
}

pub fn simulated_dir(disk: &(impl Disk + Clone + 'static)) -> DataDir {
    DataDir::new(Arc::new(disk.clone()), "/data".as_ref(), None)
}

pub fn put(key: &str, value: &str) -> Store {
    Store::Put(PutRequest {
        key: key.to_owned().into(),
        value: value.to_owned().into(),
        ..Default::default()
    })
}

impl Rig {
    /// Founds a cluster of one if the dir is empty, as the server does.
    pub fn start(dir: &DataDir, settings: &Settings, seed: u64) -> Result<Rig, FatalError> {
        Rig::start_as(1, 1, dir, settings, seed)
    }

    /// Ids run from 1 to `size`.
    pub fn start_as(
        id: u64,
        size: u64,
        dir: &DataDir,
        settings: &Settings,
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
        let member =
            Inline::new(Plan::new(dir, settings)?.execute(settings, &Start { seed, ..Start::default() })?);
        let ids = RequestIds::new(member.shared().identity.member, seed);
        let mut rig = Rig { member, now: Duration::ZERO, ids };
        rig.member.settle(rig.now)?;
        Ok(rig)
    }

    pub fn propose_version(&mut self, version: EtcdVersion) {
        let set = Admin::ClusterVersionSet(SetVersion { version: version.version().to_string() });
        self.submit(LoggedRequest { admin: Some(set), ..Default::default() });
    }

    /// Returns the request's id. Nothing happens until the member is stepped.
    pub fn propose(&mut self, request: Store) -> u64 {
        self.submit(LoggedRequest { store: Some(request), ..Default::default() })
    }

    pub fn take_answers(&mut self) -> Vec<(u64, Result<WriteAnswer, Refusal>)> {
        let answer =
            |notice| if let Notice::Answer { id, result, .. } = notice { Some((id, result)) } else { None };
        self.member.queues.notices.drain(..).filter_map(answer).collect()
    }

    pub fn everything(&self) -> RangeResponse {
        let (all, mut answer) =
            (RangeRequest { key: "\0".into(), range_end: "\0".into(), ..Default::default() }, Vec::new());
        self.member.shared().state().view.range(&all, HeaderFields::default(), &mut answer).unwrap();
        RangeResponse::decode(&*answer).unwrap()
    }

    pub fn stop(mut self) {
        self.member.queues.raft.push(RaftInput::Stop);
        self.member.settle(self.now).unwrap();
        assert!(self.member.queues.notices.iter().any(|notice| matches!(notice, Notice::Stopped)));
    }

    fn submit(&mut self, request: LoggedRequest) -> u64 {
        let id = self.ids.next();
        let data = LoggedRequest { header: Some(RequestHeader { id, ..Default::default() }), ..request }
            .encode_to_vec();
        let proposal = Proposal { id, kind: EntryType::EntryNormal, data: data.into() };
        self.member.queues.raft.push(RaftInput::Propose(vec![proposal]));
        id
    }
}
