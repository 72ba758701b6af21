//! One machine: a disk, and perhaps a running member.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use retcd_core::{
    ApplyInput, DataDir, DbSource, FatalError, Identity, RaftInput, RecoveryPlan, SharedState, StageSettings,
    StartOptions,
};
use retcd_disk::{Access, Disk, DiskFault, SimDisk};
use retcd_formats::{ClusterId, EtcdVersion, LogIndex, Member, MemberId, Program, Revision};
use retcd_mvcc::{ChecksumOrigin, CommittedDb, PageChecksums};
use retcd_wal::Scan;

use crate::harm::Harm;
use crate::history::{SimHistory, as_fatal};
use crate::network::SimPacket;
use crate::process::SimProcess;
use crate::workload;

/// How many times faster the pauses of a diverged member pass, so that it is often fenced while the faults
/// last.
const DIVERGED_PACE: u32 = 10;

pub struct SimHost {
    pub id: u64,
    pub disk: SimDisk,
    /// The members with which it founds the cluster. There are none if it joins one.
    founders: Vec<Member>,
    pub process: Option<SimProcess>,
    pub down_until: Duration,
    /// How many changes its disk had seen when its first snapshot arrived.
    pub first_snapshot_change: Option<u64>,
    pub harm: Option<Harm>,
    /// How often its db has been harmed.
    pub db_harms: u32,
    /// The identity of the db file whose checksums the last start has saved, unless they have been spoiled
    /// since.
    pub checksummed_db: Option<u64>,
    /// Whether its disk may have refused a write. A member that cannot save its checksums removes them.
    may_have_lost_checksums: bool,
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
            harm: None,
            db_harms: 0,
            checksummed_db: None,
            may_have_lost_checksums: false,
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
        self.undo_hopeless_rot(history);
        if !retcd_core::is_initialised(&dir)? {
            let identity = Identity { cluster: ClusterId(7), member: MemberId(self.id) };
            retcd_core::bootstrap(&dir, identity, &self.founders, *version, settings)?;
        }
        let plan = RecoveryPlan::new(&dir, settings)?;
        if plan.findings.torn_tail.is_some() {
            history.coverage.note("torn tail repaired");
        }
        let lacks_db = plan.findings.db == DbSource::Damaged;
        let has_rot = matches!(self.harm, Some(Harm::DbRot(_)));
        assert!(has_rot || !lacks_db, "member {} takes its sound db for damaged", self.id);
        let start = StartOptions {
            seed: rng.u64(..),
            unix_millis: now.as_millis() as u64,
            assumed_version: Some(*version),
            ..StartOptions::default()
        };
        let stages = plan.execute(settings, &start)?;
        let state = Arc::clone(&stages.shared.state());
        if lacks_db {
            // The member has followed its log up to the commit index, though its state shows none of it.
            learn_from_log(&dir, stages.shared.commit(), history)?;
            history.coverage.note("started without a db");
        } else {
            learn_from_log(&dir, state.applied, history)?;
            history.check_read(&state, &workload::all_keys(), Revision::CURRENT).map_err(as_fatal)?;
            self.check_checksums(state.view.committed_db())?;
        }

        let mut process = SimProcess::new(stages, &dir, settings, now, start.seed);
        // A start verifies every page that is in use, so it leaves no older rot to be met later.
        process.checks.may_meet_damage = lacks_db;
        match self.harm {
            Some(Harm::Divergence { .. }) => {
                process.checks.may_have_diverged = true;
                process.healing.set_pace(DIVERGED_PACE);
            }
            Some(Harm::WalRot(_)) => self.harm = None,
            Some(Harm::DbRot(_)) | None => {}
        }
        process.checks.check_fence(process.shared());
        self.process = Some(process);
        Ok(())
    }

    /// Takes back rot that a second fault has put beyond what retcd promises. A start refuses a damaged
    /// segment that the last process had no time to get rid of, and it cannot tell rot in a db that has no
    /// checksums.
    fn undo_hopeless_rot(&self, history: &mut SimHistory) {
        match &self.harm {
            // The harm is forgotten only after a start, since until then a power cut can bring the segment
            // back.
            Some(Harm::WalRot(rot)) => rot.undo(&self.disk),
            Some(Harm::DbRot(rot)) if self.may_have_lost_checksums => {
                let lacks_checksums = self.inspect_db().is_some_and(|db| db.reader.checksums().is_none());
                if lacks_checksums && rot.is_in_place(&self.disk) {
                    rot.undo(&self.disk);
                    history.coverage.note("rot undone for lack of checksums");
                }
            }
            _ => {}
        }
    }

    /// Neither a kill nor a power cut may lose the checksums of a db, since rebuilt ones would take any rot
    /// for sound.
    fn check_checksums(&mut self, db: &CommittedDb) -> Result<(), FatalError> {
        let identity = self.disk.open(db.reader.path(), Access::Read)?.identity()?;
        if identity == self.checksummed_db && !self.may_have_lost_checksums {
            let origin = db.reader.checksums().map(PageChecksums::origin);
            assert_eq!(origin, Some(ChecksumOrigin::Loaded), "member {} has lost its checksums", self.id);
        }
        self.checksummed_db = identity;
        Ok(())
    }

    /// Opens the db as an offline tool would, unless there is none that opens.
    pub fn inspect_db(&self) -> Option<CommittedDb> {
        let dir = self.dir();
        CommittedDb::inspect_with_checksums(dir.disk(), &dir.snaps().db_path(), &dir.checksums_path()).ok()
    }

    /// Lets `changes` more changes of the disk succeed, and fails the next.
    pub fn fail_after(&mut self, changes: u64, fault: DiskFault) {
        self.may_have_lost_checksums |= fault != DiskFault::PowerCut;
        self.disk.fail_after(changes, fault);
    }

    pub fn fill_disk(&mut self) {
        self.may_have_lost_checksums = true;
        self.disk.fill();
    }

    /// Fails if the machine has lost power under its process. The member may not have noticed, since it
    /// outlives a failure to save its checksums, its fence or a peer's db.
    pub fn check_power(&self) -> Result<(), FatalError> {
        if self.process.is_some() {
            self.disk.stat("/".as_ref())?;
        }
        Ok(())
    }

    pub fn is_healing(&self) -> bool {
        self.shared().is_some_and(|shared| shared.condition.status().is_healing)
    }

    /// Whether the member is running, and knows that its db has to be replaced or is just replacing it.
    pub fn is_in_trouble(&self) -> bool {
        self.is_healing()
            || self.shared().is_some_and(|shared| shared.is_fenced() || shared.damage().is_some())
    }

    /// The process, if it takes calls. A fenced one takes none.
    pub fn serving_process(&mut self) -> Option<&mut SimProcess> {
        self.process.as_mut().filter(|process| !process.shared().is_fenced())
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
