//! One machine: a disk, and perhaps a running member.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use retcd_core::{
    ApplyInput, DataDir, FatalError, Identity, RaftInput, RecoveryPlan, SharedState, StageSettings,
    StartOptions,
};
use retcd_disk::SimDisk;
use retcd_formats::{ClusterId, EtcdVersion, LogIndex, Member, MemberId, Program, Revision};
use retcd_wal::Scan;

use crate::history::{SimHistory, as_fatal};
use crate::network::SimPacket;
use crate::process::SimProcess;
use crate::workload;

pub struct SimHost {
    pub id: u64,
    pub disk: SimDisk,
    /// The members with which it founds the cluster. There are none if it joins one.
    founders: Vec<Member>,
    pub process: Option<SimProcess>,
    pub down_until: Duration,
    /// How many changes its disk had seen when its first snapshot arrived.
    pub first_snapshot_change: Option<u64>,
}

/// What all members of one run are started with.
pub struct ClusterSetup {
    pub settings: StageSettings,
    pub version: EtcdVersion,
}

pub fn member(id: u64) -> Member {
    Member { id: MemberId(id), peer_urls: vec![format!("http://member:{id}")], ..Member::default() }
}

impl SimHost {
    pub fn new(id: u64, founders: Vec<Member>) -> SimHost {
        SimHost {
            id,
            disk: SimDisk::new(),
            founders,
            process: None,
            down_until: Duration::ZERO,
            first_snapshot_change: None,
        }
    }

    pub fn start(
        &mut self,
        setup: &ClusterSetup,
        now: Duration,
        rng: &mut Rng,
        history: &mut SimHistory,
    ) -> Result<(), FatalError> {
        let ClusterSetup { settings, version } = setup;
        let dir = self.dir();
        if !retcd_core::is_initialised(&dir)? {
            let identity = Identity { cluster: ClusterId(7), member: MemberId(self.id) };
            retcd_core::bootstrap(&dir, identity, &self.founders, *version, settings)?;
        }
        let plan = RecoveryPlan::new(&dir, settings)?;
        if plan.findings.torn_tail.is_some() {
            history.coverage.note("torn tail repaired");
        }
        let start = StartOptions {
            seed: rng.u64(..),
            unix_millis: now.as_millis() as u64,
            assumed_version: Some(*version),
            ..StartOptions::default()
        };
        let stages = plan.execute(settings, &start)?;
        let state = Arc::clone(&stages.shared.state());
        learn_from_log(&dir, state.applied, history)?;
        history.check_read(&state, &workload::all_keys(), Revision::CURRENT).map_err(as_fatal)?;
        self.process = Some(SimProcess::new(stages, settings, now));
        Ok(())
    }

    /// Tells the member what a peer runs, as the transport does once it has connected to that peer.
    pub fn meet_peer(&mut self, peer: u64) {
        let Some(process) = &mut self.process else { return };
        let is_new = process.connected_peers.insert(peer);
        if is_new {
            process.scheduler.post_to_apply(ApplyInput::PeerProgram(MemberId(peer), Program::Retcd));
        }
    }

    /// Takes a packet as the transport does, which stores and checks a snapshot's db before Raft hears of it.
    pub fn receive(&mut self, SimPacket { message, db }: SimPacket) -> Result<(), FatalError> {
        self.meet_peer(message.from());
        if let Some(snapshot) = &message.snapshot
            && let Some(db) = db
        {
            self.first_snapshot_change.get_or_insert(self.disk.changes());
            let index = snapshot.metadata.as_ref().expect("metadata").log_index();
            let mut file = self.dir().snaps().receive_db(index)?;
            file.write(&db)?;
            retcd_core::check_received(&self.disk, snapshot, file.path())?;
            file.finish()?;
        }
        self.tell(RaftInput::Messages(vec![message]));
        Ok(())
    }

    /// Gives Raft an input, if the member is running.
    pub fn tell(&self, input: RaftInput) {
        if let Some(process) = &self.process {
            process.scheduler.post_to_raft(input);
        }
    }

    pub fn shared(&self) -> Option<&Arc<SharedState>> {
        Some(self.process.as_ref()?.shared())
    }

    pub fn dir(&self) -> DataDir {
        DataDir::new(Arc::new(self.disk.clone()), "/data".as_ref(), None)
    }
}

/// Shows the history the entries that recovery has applied, since no running member may have got to them.
fn learn_from_log(dir: &DataDir, applied: LogIndex, history: &mut SimHistory) -> Result<(), FatalError> {
    if applied <= history.last_index() {
        return Ok(());
    }
    let scan = Scan::read(dir.disk().clone(), dir.wal())?;
    let snapshot = scan.snapshots().iter().max_by_key(|record| record.index).cloned().unwrap_or_default();
    let log = scan.log_after(&snapshot)?;
    for entry in log.entries(log.first_index()..applied + 1, usize::MAX)? {
        history.commit(&entry);
    }
    Ok(())
}
