//! Harms members' files only so far that the cluster can recover, and follows each harm until it is gone.

use std::sync::Arc;

use retcd_core::SharedState;
use retcd_disk::Disk;
use retcd_formats::Revision;
use retcd_mvcc::CommittedDb;

use super::World;
use crate::harm::{FilePage, Harm, Rot, divergence};
use crate::host::SimHost;

/// A member heals this often in a day, and each harm causes at most one heal.
const DB_HARMS_MAX: u32 = 3;
/// With fewer voters, the sound ones are no majority. The operator never goes below this number again.
const VOTERS_MIN: usize = 3;
/// A rotten db is scrubbed at one in this many looks, so that clients often meet the damage first.
const LOOKS_PER_SCRUB: u8 = 15;

impl World {
    /// Whether no member has harm on its disk, or is still recovering from any.
    pub fn is_unharmed(&self) -> bool {
        self.hosts.values().all(|host| host.harm.is_none() && !host.is_in_trouble())
    }

    /// The member's db, if the cluster could recover from harm to it. That takes a majority of sound voters,
    /// and checksums on the disk that know this db.
    pub fn db_to_harm(&self, id: u64) -> Option<CommittedDb> {
        let host = self.hosts.get(&id)?;
        let mut running = self.hosts.values().filter_map(SimHost::shared);
        let has_voters = running.any(|shared| shared.state().cluster.membership.voters.len() >= VOTERS_MIN);
        if !has_voters || !self.is_unharmed() || host.db_harms >= DB_HARMS_MAX {
            return None;
        }
        // A new member has a blank db until its first snapshot, and knows of no peer that could heal it.
        host.inspect_db().filter(|db| db.reader.checksums().is_some() && db.revision > Revision::FIRST)
    }

    /// Puts `bytes` in the place of a page of a db that [`World::db_to_harm`] has just given. Says whether
    /// that has changed anything.
    pub fn rot_db(&mut self, id: u64, page: FilePage, bytes: Vec<u8>) -> bool {
        let host = self.host(id);
        let Some(rot) = Rot::strike(&host.disk, page, bytes) else { return false };
        if let Some(process) = &mut host.process {
            process.checks.may_meet_damage = true;
            process.checks.may_halt_for_damage |= process.scheduler.shared().is_installing();
        }
        let is_in_meta = rot.is_in_meta();
        host.harm = Some(Harm::DbRot(rot));
        host.db_harms += 1;
        if is_in_meta {
            self.history.coverage.note("meta rotted");
        }
        true
    }

    /// Stops a member whose db [`World::db_to_harm`] has just given, and makes that db diverge. Says whether
    /// it could.
    pub fn diverge(&mut self, id: u64) -> bool {
        self.cut_power(id);
        let host = self.host(id);
        host.disk.heal();
        if !divergence::add_stray_row(&host.dir()) {
            return false;
        }
        host.harm = Some(Harm::Divergence { must_be_kept: false });
        host.checksummed_db = None;
        host.db_harms += 1;
        true
    }

    /// Forgets each harm that is gone. It looks only at running members, whose disks have power and show
    /// nothing that a failed sync has left in doubt.
    pub(super) fn follow_harm(&mut self) {
        for host in self.hosts.values_mut() {
            let Some(shared) = host.shared().map(Arc::clone) else { continue };
            let dir = host.dir();
            let is_gone = match &mut host.harm {
                None => false,
                Some(Harm::WalRot(rot)) => !rot.is_in_place(&host.disk),
                Some(Harm::DbRot(rot)) if !rot.is_in_place(&host.disk) => true,
                Some(Harm::DbRot(rot)) => {
                    let scrubs = !shared.is_fenced() && self.rng.u8(..LOOKS_PER_SCRUB) == 0;
                    scrubs && passes_scrub(&shared) && is_in_free_page(rot, &host.disk)
                }
                Some(Harm::Divergence { must_be_kept }) if shared.is_fenced() => {
                    let fence_file = host.disk.stat(&dir.own_dir().join("fence")).expect("a disk with power");
                    *must_be_kept |= fence_file.is_some();
                    false
                }
                Some(Harm::Divergence { must_be_kept }) => {
                    let is_gone = !divergence::has_stray_row(&shared.state().view).expect("a db without rot");
                    // A snapshot may replace the db of a member that is not fenced, and then nobody knows to
                    // keep it.
                    if is_gone && *must_be_kept {
                        assert!(divergence::is_kept(&dir), "member {} has lost its diverged db", host.id);
                        self.history.coverage.note("diverged db kept");
                    }
                    *must_be_kept = false;
                    is_gone
                }
            };
            if is_gone {
                host.harm = None;
            }
        }
    }
}

/// Reads every page of a member's db again, as the server's scrub does. The member learns of any damage by
/// that.
pub fn passes_scrub(shared: &SharedState) -> bool {
    // A clone has none of the pages that the member's own reads have kept.
    let tx = shared.state().view.committed_db().reader.tx().clone();
    tx.check().is_empty()
}

/// Whether the newest commit, which the member may not have published yet, does without the rotten page.
fn is_in_free_page(rot: &Rot, disk: &dyn Disk) -> bool {
    let Ok(db) = CommittedDb::inspect(disk, rot.path()) else { return false };
    let tx = db.reader.tx();
    let page = rot.page_number();
    page >= tx.pages_present() || tx.free_pages().is_ok_and(|free| free.contains(&page))
}
