//! What any thread may know of a member's fence and of its healing.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::Fence;

/// Apply sets the fence and counts the dbs. The healer and the comparer set the rest.
#[derive(Default)]
pub struct MemberCondition {
    /// A copy of whether there is a fence, which every call of a client reads.
    is_fenced: AtomicBool,
    /// Whether a replacement db waits for this member to give up the lead.
    must_follow: AtomicBool,
    is_suspected: AtomicBool,
    status: Mutex<HealingStatus>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HealingStatus {
    pub fence: Option<Fence>,
    /// The damage that keeps the backend from committing to the db, if any does.
    pub unwritable: Option<String>,
    /// Whether a peer's db is being fetched, checked or swapped in.
    pub is_healing: bool,
    /// Why the last attempt to heal has failed, for as long as the member needs healing.
    pub obstacle: Option<String>,
    /// How many attempts in a row have failed.
    pub attempts_in_vain: u64,
    /// How many peers differed from this member when they were last compared.
    pub diverged_peers: usize,
    /// These three count from the start of the process.
    pub fences: u64,
    pub heals: u64,
    pub failed_attempts: u64,
    /// Goes up before the db is replaced, by healing or by a snapshot from the leader.
    pub db_generation: u64,
    /// The generation of the db that was last scrubbed, and the number of problems found in it.
    pub(crate) last_scrub: (u64, usize),
}

impl HealingStatus {
    /// How many problems the last scrub has found in the db, or 0 if that db has been replaced since.
    pub fn scrub_problems(&self) -> usize {
        let (db_generation, problems) = self.last_scrub;
        if db_generation == self.db_generation { problems } else { 0 }
    }
}

impl MemberCondition {
    pub fn status(&self) -> HealingStatus {
        self.status.lock().clone()
    }

    pub fn is_fenced(&self) -> bool {
        self.is_fenced.load(Ordering::Acquire)
    }

    /// Has the member compare itself with its peers soon, because something suggests that they differ.
    pub fn suspect_divergence(&self) {
        self.is_suspected.store(true, Ordering::Relaxed);
    }

    /// `db_generation` is that from before the scrub began.
    pub fn note_scrub(&self, db_generation: u64, problems: usize) {
        self.status.lock().last_scrub = (db_generation, problems);
    }

    pub(crate) fn take_suspicion(&self) -> bool {
        self.is_suspected.swap(false, Ordering::Relaxed)
    }

    /// Whether another member should lead. A fenced leader keeps no leases and sends no snapshots.
    pub(crate) fn is_unfit_to_lead(&self) -> bool {
        self.is_fenced() || self.must_follow.load(Ordering::Relaxed)
    }

    pub(crate) fn set_must_follow(&self, must_follow: bool) {
        self.must_follow.store(must_follow, Ordering::Relaxed);
    }

    pub(crate) fn set_fence(&self, fence: Option<Fence>) {
        let mut status = self.status.lock();
        if fence.is_some() {
            status.fences += 1;
        }
        self.is_fenced.store(fence.is_some(), Ordering::Release);
        status.fence = fence;
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut HealingStatus)) {
        change(&mut self.status.lock());
    }
}
