//! The members of a scenario, on simulated disks and one clock. Messages arrive at once and in order, unless a
//! member is isolated.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use retcd_core::{
    ApplyInput, BackendRequest, DataDir, Identity, Inline, LoggedChange, Notice, Proposal, RaftInput,
    RecoveryPlan, Requester, StageName, StageSettings, StartOptions, Work,
};
use retcd_disk::SimDisk;
use retcd_formats::logpb::SetVersion;
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::raftpb::Message;
use retcd_formats::{ClusterId, EtcdVersion, Member, MemberId, Program};
use retcd_mvcc::{DbReader, WatchStream};

use crate::calls::ScriptedCall;
use crate::describe;
use crate::healing::ScriptedHealer;

/// Time passes in steps of this length.
const TIME_STEP: Duration = Duration::from_millis(50);

pub struct ScriptedCluster {
    settings: StageSettings,
    machines: BTreeMap<u64, ScriptedMachine>,
    pub now: Duration,
    pub calls: Vec<ScriptedCall>,
    pub watches: BTreeMap<String, WatchStream>,
    pub is_tracing: bool,
    /// The lines that the current command has given so far.
    pub output: Vec<String>,
}

pub struct ScriptedMachine {
    disk: SimDisk,
    /// `None` while it is down.
    member: Option<Inline>,
    healer: Option<ScriptedHealer>,
    pub is_isolated: bool,
    pub stalled: Vec<StageName>,
}

impl ScriptedCluster {
    pub fn found(size: u64, settings: StageSettings, version: EtcdVersion) -> ScriptedCluster {
        let founder =
            |id| Member { id: MemberId(id), peer_urls: vec![format!("http://m:{id}")], ..Member::default() };
        let founders: Vec<_> = (1..=size).map(founder).collect();
        let mut cluster = ScriptedCluster {
            settings,
            machines: BTreeMap::new(),
            now: Duration::ZERO,
            calls: Vec::new(),
            watches: BTreeMap::new(),
            is_tracing: false,
            output: Vec::new(),
        };
        for id in 1..=size {
            let machine = ScriptedMachine {
                disk: SimDisk::new(),
                member: None,
                healer: None,
                is_isolated: false,
                stalled: Vec::new(),
            };
            let identity = Identity { cluster: ClusterId(7), member: MemberId(id) };
            retcd_core::bootstrap(&machine.dir(), identity, &founders, version, &cluster.settings).unwrap();
            cluster.machines.insert(id, machine);
            cluster.restart(id);
        }
        // Whoever wins the first election hands over to member 1.
        while !cluster.member(1).shared().is_leader() {
            cluster.wait(TIME_STEP);
            if let Some(MemberId(leader @ 2..)) = cluster.member(1).shared().leader() {
                cluster.move_leader(leader, 1);
            }
        }
        let request = AdminRequest::ClusterVersionSet(SetVersion { version: version.version().to_string() });
        let proposal = Proposal::of_root(cluster.member(1).shared(), LoggedChange::Admin(request));
        cluster.member(1).scheduler.post_to_raft(RaftInput::Propose(vec![proposal]));
        cluster.wait(cluster.settings.commit_interval * 2);
        cluster.output.clear();
        cluster
    }

    pub fn machine(&mut self, id: u64) -> &mut ScriptedMachine {
        self.machines.get_mut(&id).expect("no such member")
    }

    pub fn member(&self, id: u64) -> &Inline {
        self.machines[&id].member.as_ref().expect("that member is down")
    }

    pub fn requester(&self, id: u64) -> Requester {
        Requester::new(&self.member(id).scheduler, &self.settings)
    }

    pub fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.now < end {
            self.now += TIME_STEP;
            self.run();
        }
    }

    pub fn heal(&mut self) {
        for machine in self.machines.values_mut() {
            machine.is_isolated = false;
            machine.stalled.clear();
        }
    }

    pub fn crash(&mut self, id: u64) {
        let machine = self.machine(id);
        machine.end();
        machine.stalled.clear();
        // The calls at this member end now, and with them their hold on its files.
        self.poll_calls();
        self.machine(id).disk.crash_losing_everything_unsynced();
    }

    pub fn stop(&mut self, id: u64) {
        self.member(id).scheduler.post_to_raft(RaftInput::Stop);
    }

    pub fn restart(&mut self, id: u64) {
        // A start takes time, so that its request ids differ from those of the last.
        self.now += Duration::from_millis(1);
        let plan = RecoveryPlan::new(&self.machines[&id].dir(), &self.settings).unwrap();
        let start =
            StartOptions { seed: id, unix_millis: self.now.as_millis() as u64, ..StartOptions::default() };
        let member = Inline::new(plan.execute(&self.settings, &start).unwrap());
        let applied = member.shared().state().applied;
        let fenced = if member.shared().is_fenced() { ", fenced" } else { "" };
        self.output.push(format!("m{id} starts at entry {applied}{fenced}"));
        self.machine(id).member = Some(member);
    }

    pub fn run_healer(&mut self, id: u64) {
        // A healer takes a db only from a peer that has said what it runs.
        for &peer in self.machines.keys().filter(|peer| **peer != id) {
            self.member(id).scheduler.post_to_apply(ApplyInput::PeerProgram(MemberId(peer), Program::Retcd));
        }
        let healer = ScriptedHealer::new(id, &self.requester(id), &self.machines[&id].dir());
        self.machine(id).healer = Some(healer);
    }

    pub fn defragment(&mut self, id: u64) {
        let request = BackendRequest::Defragment(Box::new(|outcome| outcome.unwrap()));
        self.member(id).scheduler.post_to_apply(ApplyInput::Request(request));
    }

    pub fn move_leader(&mut self, from: u64, to: u64) {
        self.member(from).scheduler.post_to_raft(RaftInput::TransferLeadership(MemberId(to)));
    }

    pub fn show_status(&mut self) {
        for (id, machine) in &self.machines {
            let status =
                machine.member.as_ref().map_or("down".into(), |member| describe::status(member.shared()));
            self.output.push(format!("m{id}: {status}"));
        }
    }

    pub fn show_files(&mut self, id: u64) {
        for path in self.machines[&id].disk.contents().into_keys() {
            self.output.push(path.display().to_string());
        }
    }

    /// Runs the cluster, and gives all that the current command has brought about.
    pub fn run_and_report(&mut self) -> String {
        self.run();
        self.note_waiting_calls();
        std::mem::take(&mut self.output).join("\n")
    }

    /// Steps every stage that is not stalled, until none has anything to do.
    fn run(&mut self) {
        let ids: Vec<_> = self.machines.keys().copied().collect();
        let mut has_stepped = true;
        while has_stepped {
            has_stepped = self.poll_calls();
            for &id in &ids {
                self.poll_healer(id);
                for stage in StageName::ALL {
                    has_stepped |= self.step(id, stage);
                }
            }
        }
        self.poll_watches();
    }

    fn poll_healer(&mut self, id: u64) {
        let Some(mut healer) = self.machine(id).healer.take() else { return };
        let mut peers = BTreeMap::new();
        for &peer in self.machines.keys() {
            if peer != id && self.can_be_reached(id) && self.can_be_reached(peer) {
                peers.insert(MemberId(peer), self.requester(peer));
            }
        }
        self.output.extend(healer.poll(self.now, peers));
        self.machine(id).healer = Some(healer);
    }

    fn step(&mut self, id: u64, stage: StageName) -> bool {
        let now = self.now;
        let machine = self.machine(id);
        let Some(member) = &mut machine.member else { return false };
        if machine.stalled.contains(&stage) {
            return false;
        }
        let has_stepped = member.step(stage, now).unwrap();
        let messages = std::mem::take(&mut member.messages);
        for notice in std::mem::take(&mut member.notices) {
            match notice {
                Notice::Did(Work::WalSync { .. }) if self.is_tracing => {
                    self.output.push(format!("m{id} syncs its WAL"))
                }
                Notice::SendSnapshot { message, db } => self.send_snapshot(*message, &db),
                Notice::FenceChanged => {
                    let change =
                        if self.member(id).shared().is_fenced() { "is fenced" } else { "serves again" };
                    self.output.push(format!("m{id} {change}"))
                }
                Notice::Stopped => self.machine(id).end(),
                _ => {}
            }
        }
        for message in messages {
            self.send(message);
        }
        has_stepped
    }

    fn is_linked(&self, message: &Message) -> bool {
        self.can_be_reached(message.from()) && self.can_be_reached(message.to())
    }

    fn can_be_reached(&self, id: u64) -> bool {
        let machine = &self.machines[&id];
        !machine.is_isolated && machine.member.is_some()
    }

    fn send(&mut self, message: Message) {
        if !self.is_linked(&message) {
            if let Some(sender) = &self.machines[&message.from()].member {
                sender.scheduler.post_to_raft(RaftInput::Unreachable(MemberId(message.to())));
            }
            return;
        }
        if self.is_tracing {
            self.output.extend(describe::message(&message));
        }
        self.member(message.to()).scheduler.post_to_raft(RaftInput::Messages(vec![message]));
    }

    fn send_snapshot(&mut self, message: Message, db: &DbReader) {
        let arrived = self.is_linked(&message);
        self.member(message.from())
            .scheduler
            .post_to_raft(RaftInput::SnapshotSent { to: MemberId(message.to()), arrived });
        if arrived {
            let index = message.snapshot.as_ref().unwrap().metadata.as_ref().unwrap().log_index();
            let mut bytes = vec![0; db.size_bytes() as usize];
            db.tx().read_copy_at(&mut bytes, 0).unwrap();
            let mut file = self.machines[&message.to()].dir().snaps().receive_db(index).unwrap();
            file.write(&bytes).unwrap();
            file.finish().unwrap();
            self.output.push(format!(
                "m{} sends m{} a snapshot at entry {index}",
                message.from(),
                message.to()
            ));
            self.send(message);
        }
    }
}

impl ScriptedMachine {
    pub fn rot(&self, text: &str) -> Result<(), String> {
        let path = self.dir().snaps().db_path();
        let (_, bytes) = self.disk.contents().remove(&path).ok_or("the member has no db")?;
        let mut is_found = false;
        for (offset, window) in bytes.windows(text.len()).enumerate() {
            if window == text.as_bytes() {
                self.disk.rot(&path, offset as u64, &[window[0] ^ 1]);
                is_found = true;
            }
        }
        if is_found { Ok(()) } else { Err(format!("the db does not have `{text}`; wait for its commit")) }
    }

    fn end(&mut self) {
        self.member = None;
        self.healer = None;
    }

    fn dir(&self) -> DataDir {
        DataDir::new(Arc::new(self.disk.clone()), "/data".as_ref(), None)
    }
}
