//! One machine: a disk, a clock, and perhaps a running member.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use retcd_core::{
    ApplyInput, DataDir, FatalError, Identity, Inline, Notice, Plan, RaftInput, Settings, SharedState,
    StageName, Start, Work,
};
use retcd_disk::SimDisk;
use retcd_formats::{ClusterId, EtcdVersion, Member, MemberId};
use retcd_mvcc::{Fault, WatchStream};
use retcd_wal::Scan;

use crate::calls;
use crate::front::Front;
use crate::history::History;
use crate::network::Packet;

pub struct Host {
    pub id: u64,
    pub disk: SimDisk,
    /// Empty for one that joins.
    founders: Vec<Member>,
    pub process: Option<Process>,
    pub down_until: Duration,
}

/// All that a crash takes.
pub struct Process {
    pub member: Inline,
    pub front: Front,
    /// By the watcher's number.
    pub streams: BTreeMap<usize, WatchStream>,
    started: Duration,
    pub clock_lead: Duration,
    /// For each stage.
    pub stalled_until: [Duration; 4],
    pub has_stopped: bool,
}

pub fn member(id: u64) -> Member {
    Member { id: MemberId(id), peer_urls: vec![format!("http://member:{id}")], ..Member::default() }
}

impl Host {
    pub fn new(id: u64, founders: Vec<Member>) -> Host {
        Host { id, disk: SimDisk::new(), founders, process: None, down_until: Duration::ZERO }
    }

    pub fn start(
        &mut self,
        (settings, version): &(Settings, EtcdVersion),
        now: Duration,
        rng: &mut Rng,
        history: &mut History,
    ) -> Result<(), FatalError> {
        let dir = self.dir();
        if !retcd_core::is_initialised(&dir)? {
            let identity = Identity { cluster: ClusterId(7), member: MemberId(self.id) };
            retcd_core::bootstrap(&dir, identity, &self.founders, *version, settings)?;
        }
        let start = Start { seed: rng.u64(..), assumed_version: Some(*version), ..Start::default() };
        let plan = Plan::new(&dir, settings)?;
        if plan.findings.torn_tail.is_some() {
            history.coverage.note("torn tail repaired");
        }
        let member = Inline::new(plan.execute(settings, &start)?);
        let state = Arc::clone(&member.shared().state());
        learn_from_log(&dir, state.applied, history)?;
        history.check_read(&state, &calls::all_keys(), 0).map_err(as_fatal)?;
        let front = Front::new(Arc::clone(member.shared()), now);
        let (streams, clock_lead, stalled_until, has_stopped) = Default::default();
        self.process =
            Some(Process { member, front, streams, started: now, clock_lead, stalled_until, has_stopped });
        Ok(())
    }

    /// As the transport does, it stores and checks a snapshot's db before Raft hears of it.
    pub fn receive(&mut self, Packet { message, db }: Packet) -> Result<(), FatalError> {
        if let Some((snapshot, db)) = message.snapshot.as_ref().zip(db) {
            let index = snapshot.metadata.as_ref().expect("metadata").index();
            let mut file = self.dir().snaps().receive_db(index)?;
            file.write(&db)?;
            retcd_core::check_received(&self.disk, snapshot, file.path())?;
            file.finish()?;
        }
        self.tell(RaftInput::Messages(vec![message]));
        Ok(())
    }

    pub fn tell(&mut self, input: RaftInput) {
        if let Some(process) = &mut self.process {
            process.member.queues.raft.push(input);
        }
    }

    pub fn shared(&self) -> Option<&Arc<SharedState>> {
        Some(self.process.as_ref()?.member.shared())
    }

    pub fn dir(&self) -> DataDir {
        DataDir::new(Arc::new(self.disk.clone()), "/data".as_ref(), None)
    }
}

impl Process {
    pub fn clock(&self, now: Duration) -> Duration {
        now - self.started + self.clock_lead
    }

    pub fn is_paused(&self, now: Duration) -> bool {
        self.stalled_until.iter().all(|until| now < *until)
    }

    /// Steps one stage, and gives what that sends.
    pub fn step(
        &mut self,
        stage: usize,
        now: Duration,
        history: &mut History,
    ) -> Result<Vec<Packet>, FatalError> {
        let known = self.member.queues.apply.len();
        if now < self.stalled_until[stage] || !self.member.step(StageName::ALL[stage], self.clock(now))? {
            return Ok(Vec::new());
        }
        let queues = &mut self.member.queues;
        for input in queues.apply.iter().skip(known) {
            match input {
                ApplyInput::Entries(entries) => entries.iter().for_each(|entry| history.commit(entry)),
                ApplyInput::Installed { .. } => history.coverage.note("snapshot installed"),
                ApplyInput::Leading(Some(_)) => history.coverage.note("leader elected"),
                _ => {}
            }
        }
        let mut packets = Vec::from_iter(queues.peers.drain(..).map(|message| Packet { message, db: None }));
        for notice in queues.notices.drain(..) {
            match notice {
                Notice::Answer { id, index, result } => {
                    let result = match result {
                        Ok(answer) => Ok(self.front.encode(answer)?),
                        Err(refusal) => Err(refusal),
                    };
                    self.front.take_answer(id, index.is_some(), result, history)
                }
                Notice::ReadIndex { id, index } => self.front.confirm(id, index),
                Notice::SendSnapshot { message, db } => {
                    let mut bytes = vec![0; db.size_bytes() as usize];
                    db.tx().read_copy_at(&mut bytes, 0).map_err(Fault::from)?;
                    packets.push(Packet { message: *message, db: Some(bytes) });
                }
                Notice::Did(Work::Compaction(_)) => history.coverage.note("compaction finished"),
                Notice::Stopped => self.has_stopped = true,
                Notice::Did(_) | Notice::Published | Notice::LeaderChanged(_) => {}
            }
        }
        Ok(packets)
    }
}

/// No read that is made here may be refused.
pub fn as_fatal(error: retcd_mvcc::Error) -> FatalError {
    match error {
        retcd_mvcc::Error::Fault(fault) => (*fault).into(),
        retcd_mvcc::Error::Refused(refusal) => panic!("a read was refused: {refusal}"),
    }
}

/// Recovery applies entries that no running member may have got to.
fn learn_from_log(dir: &DataDir, applied: u64, history: &mut History) -> Result<(), FatalError> {
    if applied > history.last_index() {
        let scan = Scan::read(dir.disk().clone(), dir.wal())?;
        let log = scan.log_after(
            &scan.snapshots().iter().max_by_key(|record| record.index).cloned().unwrap_or_default(),
        )?;
        log.entries(log.first_index()..applied + 1, usize::MAX)?
            .iter()
            .for_each(|entry| history.commit(entry));
    }
    Ok(())
}
