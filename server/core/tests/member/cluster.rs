//! Three members on simulated disks and a lossy network. Their logs are so short that one which has
//! been away needs a snapshot, and power is cut at any write or sync, those of an install included.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use retcd_core::{FatalError, Notice, RaftInput, StageName, StageSettings};
use retcd_disk::{DiskFault, SimDisk};
use retcd_formats::etcdserverpb::CompactionRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::raftpb::{EntryType, Message, MessageType};
use retcd_formats::{Dialect, EtcdVersion, LogIndex, MemberId, Revision, Term};
use retcd_testkit::for_seeds;

use crate::rig::{Rig, put, simulated_dir};

const SIZE: usize = 3;

struct Host {
    disk: SimDisk,
    /// The running member, or `None` while it is down.
    rig: Option<Rig>,
}

struct Packet {
    message: Message,
    /// The db that goes with a snapshot.
    db: Option<Vec<u8>>,
}

struct Cluster {
    hosts: Vec<Host>,
    network: Vec<Packet>,
    rng: Rng,
    version: EtcdVersion,
    has_faults: bool,
    /// The key of each put that has no answer yet, by its request id.
    waiting: BTreeMap<u64, String>,
    /// The keys whose puts have succeeded.
    answered: BTreeSet<String>,
    snapshots_delivered: usize,
}

fn settings() -> StageSettings {
    StageSettings { snapshot_entries: 10, catch_up_entries: 2, ..crate::crashes::settings() }
}

impl Cluster {
    fn step(&mut self) {
        let n = self.rng.usize(..SIZE);
        let outcome = match self.rng.u16(..100) {
            _ if self.hosts[n].rig.is_none() => self.maybe_start(n),
            0..30 if !self.network.is_empty() => self.deliver(),
            30..33 if self.has_faults => self.propose(n),
            33..36 => {
                for rig in self.hosts.iter_mut().flat_map(|host| &mut host.rig) {
                    rig.now += Duration::from_millis(40);
                }
                Ok(())
            }
            _ => self.run_stage(n),
        };
        if let Err((n, fatal)) = outcome {
            assert!(fatal.to_string().contains("lost power"), "member {n}: {fatal}");
            self.hosts[n].rig = None;
            self.hosts[n].disk.crash(self.rng.u64(..));
        }
    }

    fn maybe_start(&mut self, n: usize) -> Result<(), (usize, FatalError)> {
        if self.has_faults && self.rng.u16(..400) > 0 {
            return Ok(());
        }
        let host = &mut self.hosts[n];
        if self.has_faults {
            // The power is often cut soon, so that the cut falls into the snapshot that the member is about
            // to get.
            let changes = if self.rng.bool() { 70 } else { 400 };
            host.disk.fail_after(self.rng.u64(..changes), DiskFault::PowerCut);
        }
        let started = Rig::start_as(
            n as u64 + 1,
            SIZE as u64,
            &simulated_dir(&host.disk),
            &settings(),
            self.rng.u64(..),
        );
        host.rig = Some(started.map_err(|fatal| (n, fatal))?);
        Ok(())
    }

    fn propose(&mut self, n: usize) -> Result<(), (usize, FatalError)> {
        let rig = self.hosts[n].rig.as_mut().unwrap();
        let revision = rig.member.shared().state().view.revision();
        if self.rng.u8(..20) == 0 {
            rig.propose(StoreRequest::Compaction(CompactionRequest {
                revision: revision.0,
                physical: false,
            }));
        } else if rig.member.shared().state().cluster.version().is_none() && self.rng.bool() {
            rig.propose_version(self.version);
        } else {
            let key = format!("key-{}", self.rng.u32(..));
            let id = rig.propose(put(&key, &"v".repeat(self.rng.usize(..300))));
            self.waiting.insert(id, key);
        }
        Ok(())
    }

    fn run_stage(&mut self, n: usize) -> Result<(), (usize, FatalError)> {
        let rig = self.hosts[n].rig.as_mut().unwrap();
        rig.member
            .step(StageName::ALL[self.rng.usize(..StageName::ALL.len())], rig.now)
            .map_err(|fatal| (n, fatal))?;
        self.network.extend(rig.member.messages.drain(..).map(|message| Packet { message, db: None }));
        for notice in rig.member.notices.drain(..) {
            if let Notice::SendSnapshot { message, db } = notice {
                let mut bytes = vec![0; db.size_bytes() as usize];
                db.tx()
                    .read_copy_at(&mut bytes, 0)
                    .map_err(|error| (n, retcd_mvcc::StoreFault::from(error).into()))?;
                self.network.push(Packet { message: *message, db: Some(bytes) });
            }
        }
        for (id, result) in rig.take_answers() {
            if result.is_ok()
                && let Some(key) = self.waiting.remove(&id)
            {
                self.answered.insert(key);
            }
        }
        Ok(())
    }

    /// Delivers one packet, usually the oldest. With faults, a packet may be late or lost, and a snapshot may
    /// arrive twice.
    fn deliver(&mut self) -> Result<(), (usize, FatalError)> {
        let at =
            if self.has_faults && self.rng.u8(..10) == 0 { self.rng.usize(..self.network.len()) } else { 0 };
        let Packet { message, db } = self.network.remove(at);
        let from = message.from() as usize - 1;
        let to = message.to() as usize - 1;
        let arrives = self.hosts[to].rig.is_some() && !(self.has_faults && self.rng.u8(..40) == 0);
        if let Some(sender) = &mut self.hosts[from].rig
            && (db.is_some() || !arrives)
        {
            let to = MemberId(message.to());
            let report = if db.is_some() {
                RaftInput::SnapshotSent { to, arrived: arrives }
            } else {
                RaftInput::Unreachable(to)
            };
            sender.member.scheduler.post_to_raft(report);
        }
        let Host { disk, rig: Some(rig) } = &mut self.hosts[to] else { return Ok(()) };
        if arrives && let Some(db) = db {
            let index = message.snapshot.as_ref().unwrap().metadata.as_ref().unwrap().log_index();
            let received = simulated_dir(disk)
                .snaps()
                .receive_db(index)
                .and_then(|mut file| file.write(&db).and_then(|()| file.finish()));
            received.map_err(|error| (to, error.into()))?;
            self.snapshots_delivered += 1;
            if self.has_faults && self.rng.u8(..4) == 0 {
                self.network.push(Packet { message: message.clone(), db: Some(db) });
            }
        }
        if arrives {
            rig.member.scheduler.post_to_raft(RaftInput::Messages(vec![message]));
        }
        Ok(())
    }

    /// Steps until the members agree, and returns whether they did so within `steps_max`.
    fn settle(&mut self, steps_max: usize) -> bool {
        for _ in 0..steps_max {
            self.step();
            if self.agreed_hash().is_some() {
                return true;
            }
        }
        false
    }

    /// The hash that all members must share, once they are all up and have applied what their leader has
    /// committed. It is `None` until then.
    fn agreed_hash(&self) -> Option<u32> {
        let shared_states: Vec<_> =
            self.hosts.iter().map(|host| Some(host.rig.as_ref()?.member.shared())).collect::<Option<_>>()?;
        let leader = shared_states.iter().find(|shared| shared.is_leader())?;
        if !shared_states
            .iter()
            .all(|shared| shared.term() == leader.term() && shared.state().applied == leader.commit())
        {
            return None;
        }
        let hashes: Vec<_> = shared_states
            .iter()
            .map(|shared| shared.state().view.hash_kv(Revision::CURRENT).unwrap().hash)
            .collect();
        assert!(hashes.iter().all(|hash| *hash == hashes[0]), "{hashes:?}");
        Some(hashes[0])
    }
}

#[test]
fn members_agree_and_keep_every_answered_write_through_power_cuts_and_snapshots() {
    let mut snapshots = 0;
    let mut writes = 0;
    for_seeds(40, |rng| {
        let hosts = (0..SIZE).map(|_| Host { disk: SimDisk::new(), rig: None }).collect();
        let mut cluster = Cluster {
            hosts,
            network: Vec::new(),
            rng: rng.fork(),
            version: EtcdVersion::ALL[rng.usize(..4)],
            has_faults: true,
            waiting: BTreeMap::new(),
            answered: BTreeSet::new(),
            snapshots_delivered: 0,
        };
        for _ in 0..40_000 {
            cluster.step();
        }

        cluster.has_faults = false;
        for _ in 0..20_000 {
            cluster.step();
        }
        let settles = cluster.settle(20_000);
        assert!(settles, "no progress once the faults have stopped");
        let stored = cluster.hosts[0].rig.as_ref().unwrap().everything().kvs;
        let stored: BTreeSet<_> =
            stored.iter().map(|kv| String::from_utf8_lossy(&kv.key).into_owned()).collect();
        assert_eq!(cluster.answered.difference(&stored).next(), None, "an answered write is lost");
        snapshots += cluster.snapshots_delivered;
        writes += cluster.answered.len();
    });
    assert!(snapshots > 0 && writes > 0, "{snapshots} snapshots, {writes} writes");
    println!("{snapshots} snapshots, {writes} writes");
}

#[test]
fn a_follower_whose_log_is_full_of_uncommitted_entries_still_follows() {
    let mut rig = Rig::start_as(1, 3, &simulated_dir(&SimDisk::new()), &StageSettings::default(), 0).unwrap();
    let mut append = |term, after_index: u64, after_term: u64, data: Vec<bytes::Bytes>| {
        let entry =
            |(data, index)| Dialect::Google.entry(EntryType::EntryNormal, Term(term), LogIndex(index), data);
        let entries = data.into_iter().zip(after_index + 1..).map(entry).collect();
        let message = Message {
            r#type: Some(MessageType::MsgApp.into()),
            from: Some(term),
            to: Some(1),
            term: Some(term),
            index: Some(after_index),
            log_term: Some(after_term),
            entries,
            ..Default::default()
        };
        rig.member.scheduler.post_to_raft(RaftInput::Messages(vec![message]));
        rig.member.step(StageName::Raft, rig.now).unwrap();
        // Each append that is taken asks for one more write.
        rig.member.scheduler.queued_inputs(StageName::WalWriter)
    };
    assert_eq!(append(2, 3, 1, vec![vec![0; 1 << 20].into(); 300]), 1);
    assert_eq!(append(2, 303, 2, vec![Default::default()]), 2);
    assert_eq!(append(3, 3, 1, vec![Default::default()]), 3);
}

#[test]
fn a_second_snapshot_can_arrive_before_the_first_is_installed() {
    let dir = simulated_dir(&SimDisk::new());
    let settings = StageSettings::default();
    let mut source = Rig::start_as(2, 3, &simulated_dir(&SimDisk::new()), &settings, 0).unwrap();
    let mut rig = Rig::start_as(1, 3, &dir, &settings, 0).unwrap();
    let message = |kind: MessageType, to| Message {
        r#type: Some(kind.into()),
        from: Some(3),
        to: Some(to),
        term: Some(2),
        ..Default::default()
    };
    for (index, term_before) in [(4, 1), (5, 2)] {
        let append = Message {
            index: Some(index - 1),
            log_term: Some(term_before),
            commit: Some(index),
            entries: vec![Dialect::Google.entry(
                EntryType::EntryNormal,
                Term(2),
                LogIndex(index),
                Default::default(),
            )],
            ..message(MessageType::MsgApp, 2)
        };
        source.member.scheduler.post_to_raft(RaftInput::Messages(vec![append]));
        source.member.settle(source.now).unwrap();
        let empty = Box::new(message(MessageType::MsgSnap, 1));
        source.member.scheduler.post_to_apply(retcd_core::ApplyInput::SendSnapshot(empty));
        source.member.settle(source.now).unwrap();
        let sent = source.member.notices.drain(..).find_map(|notice| match notice {
            Notice::SendSnapshot { message, db } => Some((*message, db.into_tx())),
            _ => None,
        });
        let (snapshot, db) = sent.unwrap();
        let mut bytes = vec![0; db.size_bytes() as usize];
        db.read_copy_at(&mut bytes, 0).unwrap();
        let mut file = dir.snaps().receive_db(LogIndex(index)).unwrap();
        file.write(&bytes).unwrap();
        file.finish().unwrap();
        rig.member.scheduler.post_to_raft(RaftInput::Messages(vec![snapshot]));
        for stage in [StageName::Raft, StageName::WalWriter, StageName::Raft] {
            rig.member.step(stage, rig.now).unwrap();
        }
    }
    assert!([4, 5].iter().all(|&index| dir.snaps().received_db(LogIndex(index)).unwrap().is_some()));
    rig.member.settle(rig.now).unwrap();
    assert_eq!(rig.member.shared().state().applied, LogIndex(5));
    drop(rig);
    assert_eq!(Rig::start_as(1, 3, &dir, &settings, 1).unwrap().member.shared().state().applied, LogIndex(5));
}

/// This happens when the other of two members hands over its leadership while it is being removed.
#[test]
fn a_sole_voter_that_is_told_to_lead_syncs_its_log_first() {
    let mut rig = Rig::start_as(1, 1, &simulated_dir(&SimDisk::new()), &StageSettings::default(), 0).unwrap();
    let message = |kind: MessageType| Message {
        r#type: Some(kind.into()),
        from: Some(2),
        to: Some(1),
        term: Some(5),
        ..Default::default()
    };
    let entries =
        vec![Dialect::Google.entry(EntryType::EntryNormal, Term(5), LogIndex(3), Default::default())];
    let append = Message { index: Some(2), log_term: Some(2), entries, ..message(MessageType::MsgApp) };
    rig.member.scheduler.post_to_raft(RaftInput::Messages(vec![append, message(MessageType::MsgTimeoutNow)]));
    rig.member.settle(rig.now).unwrap();
    let shared = rig.member.shared();
    assert_eq!((shared.is_leader(), shared.term(), shared.state().applied), (true, Term(6), LogIndex(4)));
}
