//! The faults that no disk reports, and when they strike: rot, lost writes and divergence. It also aims power
//! cuts and failed writes at members that are healing, which the nemesis would seldom hit.

use std::io::ErrorKind;
use std::time::Duration;

use fastrand::Rng;
use retcd_disk::{Disk, DiskFault};
use retcd_mvcc::CommittedDb;

use crate::harm::{FilePage, Harm, Rot};
use crate::world::World;

/// The mean time between two harms, not counting the time that the cluster takes to recover.
const HARM_PAUSE_MILLIS: u16 = 700;
/// A member that heals has its disk fail about once in this time, so about every second heal is cut short.
const HEALING_FAULT_PAUSE_MILLIS: u16 = 2000;
/// How long to wait for the write that is to be lost.
const WRITE_PATIENCE: Duration = Duration::from_secs(2);
/// A commit takes the lowest free pages, so about this many of them are written soon.
const SOON_WRITTEN_PAGES: usize = 8;

#[derive(Default)]
pub struct Decay {
    awaited_write: Option<AwaitedWrite>,
}

/// The next write of this page is to be lost, which leaves the page stale.
struct AwaitedWrite {
    id: u64,
    page: FilePage,
    until: Duration,
}

impl Decay {
    /// It is called once a millisecond, and seldom does anything.
    pub fn act(&mut self, world: &mut World) {
        if world.rng.u16(..HEALING_FAULT_PAUSE_MILLIS) == 0 {
            disturb_healing(world);
        }
        if let Some(write) = self.awaited_write.take() {
            self.awaited_write = write.lose_or_await(world);
        } else if world.rng.u16(..HARM_PAUSE_MILLIS) == 0 && world.is_unharmed() {
            let id = world.some_id();
            match world.rng.u8(..12) {
                0 => harm_checksums(world, id),
                1 => rot_wal(world, id),
                2 | 3 => diverge(world, id),
                4 | 5 => self.awaited_write = AwaitedWrite::new(world, id),
                _ => rot_db(world, id),
            }
        }
    }
}

impl AwaitedWrite {
    fn new(world: &mut World, id: u64) -> Option<AwaitedWrite> {
        let db = world.db_to_harm(id)?;
        let mut numbers = free_pages(&db);
        numbers.truncate(SOON_WRITTEN_PAGES);
        numbers.extend([0, 1]);
        let number = world.rng.choice(numbers)?;
        let page = FilePage::read(&world.hosts[&id].disk, db.reader.path(), number)?;
        Some(AwaitedWrite { id, page, until: world.now + WRITE_PATIENCE })
    }

    /// Returns itself if it is to wait on.
    fn lose_or_await(self, world: &mut World) -> Option<AwaitedWrite> {
        let written = self.page.read_again(&world.hosts.get(&self.id)?.disk)?;
        if world.now >= self.until || written.file_identity != self.page.file_identity {
            return None;
        }
        if written == self.page {
            return Some(self);
        }
        if world.db_to_harm(self.id).is_some() && world.rot_db(self.id, written, self.page.bytes) {
            world.history.coverage.note("fault: lost write");
            maybe_kill(world, self.id);
        }
        None
    }
}

fn rot_db(world: &mut World, id: u64) {
    let Some(db) = world.db_to_harm(id) else { return };
    let number = page_to_rot(&db, &mut world.rng);
    let disk = &world.hosts[&id].disk;
    let Some(page) = FilePage::read(disk, db.reader.path(), number) else { return };
    let bytes = page.spoiled(disk, &mut world.rng);
    if world.rot_db(id, page, bytes) {
        world.history.coverage.note("fault: rot in a db");
        maybe_kill(world, id);
    }
}

/// Most pages of a simulated db are free, so most rot is aimed at the others.
fn page_to_rot(db: &CommittedDb, rng: &mut Rng) -> u64 {
    let pages = db.reader.tx().pages_present();
    match rng.u8(..10) {
        0 | 1 => rng.u64(..2),
        2 => rng.u64(2..pages),
        _ => {
            let free = free_pages(db);
            let in_use: Vec<_> = (2..pages).filter(|page| free.binary_search(page).is_err()).collect();
            rng.choice(in_use).expect("a db has a root")
        }
    }
}

fn free_pages(db: &CommittedDb) -> Vec<u64> {
    db.reader.tx().free_pages().expect("a db without rot")
}

/// Members are seldom down. For one that has not run since the rot, it is as if that had come while it was.
fn maybe_kill(world: &mut World, id: u64) {
    if world.rng.u8(..3) == 0 {
        world.end_process(id);
    }
}

fn diverge(world: &mut World, id: u64) {
    if world.db_to_harm(id).is_some() && world.diverge(id) {
        world.history.coverage.note("fault: divergence");
    }
}

/// This harms no data, so even a sole voter must get over it.
fn harm_checksums(world: &mut World, id: u64) {
    let World { hosts, rng, history, .. } = world;
    let host = hosts.get_mut(&id).expect("a member");
    let dir = host.dir();
    let path = dir.checksums_path();
    let Some(page) = FilePage::read_any(&host.disk, &path, rng) else { return };
    if rng.u8(..3) == 0 {
        // A fault that the nemesis has planned may strike here, and the file then stays or comes back.
        _ = host.disk.remove_file(&path).and_then(|()| host.disk.sync_dir(&dir.own_dir()));
    } else {
        let bytes = page.spoiled(&host.disk, rng);
        Rot::strike(&host.disk, page, bytes);
    }
    host.checksummed_db = None;
    history.coverage.note("fault: checksum file harmed");
}

/// Rots a closed segment of a running member, and reports that as the scrub would.
fn rot_wal(world: &mut World, id: u64) {
    let World { hosts, rng, history, .. } = world;
    let host = hosts.get_mut(&id).expect("a member");
    // A slow reader may yet find old rot in the db, and the heal that follows may need any part of the log.
    let Some(process) = host.process.as_ref().filter(|process| !process.checks.may_meet_damage) else {
        return;
    };
    let dir = host.dir();
    let mut segments = retcd_wal::segments(&host.disk, dir.wal()).unwrap_or_default();
    segments.pop();
    let Some(segment) = rng.choice(segments) else { return };
    let path = dir.wal().join(segment.to_string());
    let Some(page) = FilePage::read_any(&host.disk, &path, rng) else { return };
    let bytes = page.spoiled(&host.disk, rng);
    let Some(rot) = Rot::strike(&host.disk, page, bytes) else { return };
    process.scheduler.report_damaged_log_file(path);
    host.harm = Some(Harm::WalRot(rot));
    history.coverage.note("fault: rot in the WAL");
}

fn disturb_healing(world: &mut World) {
    let World { hosts, rng, history, .. } = world;
    let Some(host) = hosts.values_mut().find(|host| host.is_healing()) else { return };
    let changes = rng.u64(..40);
    if rng.bool() {
        host.fail_after(changes, DiskFault::PowerCut);
        history.coverage.note("fault: power cut amid a heal");
    } else {
        host.fail_after(changes, DiskFault::Error(ErrorKind::Other));
        history.coverage.note("fault: write or sync fails amid a heal");
    }
}
