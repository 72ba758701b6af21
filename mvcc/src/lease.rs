//! The lessor: the table of leases. All members agree on the leases and on the keys of each. Only the leader
//! keeps deadlines, so only it renews leases and finds expired ones.
//!
//! The caller gives all times, as durations since any fixed instant.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use retcd_formats::{LeaseId, leasepb};

/// How long the leader waits for a revocation to be applied before it proposes it again.
const REVOKE_RETRY: Duration = Duration::from_secs(3);

/// The lease table, shared between the store's writer and the tasks that answer renewals.
#[derive(Clone, Debug, Default)]
pub struct Lessor(Arc<Mutex<LeaseTable>>);

#[derive(Debug, Default)]
struct LeaseTable {
    leases: BTreeMap<LeaseId, LeaseEntry>,
    /// The leases, ordered by when each is next reported as expired. `None` unless this member is the leader.
    expiry_queue: Option<BTreeSet<(Duration, LeaseId)>>,
    /// The latest time that a renewal or an expiry has given. A caller may read its clock long before it gets the
    /// lock. With its older time it could revive a lease that is being revoked, or shorten a newer renewal.
    latest: Duration,
}

#[derive(Debug)]
struct LeaseEntry {
    ttl_secs: i64,
    /// The remaining TTL according to the last checkpoint, or 0 if there is none.
    remaining_secs: i64,
    /// Whether the lease was read from the db, and no checkpoint of it has been applied since.
    is_from_db: bool,
    keys: BTreeSet<Arc<[u8]>>,
    deadline: Duration,
    /// Its time in the expiry queue: the deadline, or after that the next retry of its revocation.
    due: Duration,
}

/// The result of [`Lessor::renew`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenewalOutcome {
    Renewed {
        ttl_secs: i64,
    },
    /// The lease has a checkpoint, which would shorten it at the next election. The caller must clear the
    /// checkpoint and renew again.
    Checkpointed,
    /// The lease has expired and is about to be revoked. The caller should ask again once that is applied.
    Expired,
    NotFound,
    NotLeader,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseStatus {
    pub ttl_secs: i64,
    /// Whole seconds left, negative if overdue. `None` unless this member leads.
    pub remaining_secs: Option<i64>,
}

impl Lessor {
    pub fn renew(&self, id: LeaseId, now: Duration) -> RenewalOutcome {
        let LeaseTable { leases, expiry_queue, latest } = &mut *self.0.lock();
        let now = now.max(*latest);
        *latest = now;
        let Some(expiry_queue) = expiry_queue else { return RenewalOutcome::NotLeader };
        match leases.get_mut(&id) {
            None => RenewalOutcome::NotFound,
            Some(lease) if lease.deadline <= now => RenewalOutcome::Expired,
            Some(lease) if lease.remaining_secs > 0 => RenewalOutcome::Checkpointed,
            Some(lease) => {
                lease.restart(id, now, expiry_queue);
                RenewalOutcome::Renewed { ttl_secs: lease.ttl_secs }
            }
        }
    }

    pub fn status(&self, id: LeaseId, now: Duration) -> Option<LeaseStatus> {
        let table = self.0.lock();
        let lease = table.leases.get(&id)?;
        let remaining = lease.deadline.saturating_sub(now).as_secs() as i64
            - now.saturating_sub(lease.deadline).as_secs() as i64;
        Some(LeaseStatus {
            ttl_secs: lease.ttl_secs,
            remaining_secs: table.expiry_queue.is_some().then_some(remaining),
        })
    }

    /// The keys attached to a lease, in order. Returns `None` for an unknown lease.
    pub fn keys(&self, id: LeaseId) -> Option<Vec<Arc<[u8]>>> {
        self.0.lock().leases.get(&id).map(|lease| lease.keys.iter().cloned().collect())
    }

    /// Whether other members may hold a checkpoint of the lease that this one lacks. Before 3.6 checkpoints need not
    /// be stored, so a member loses them when it restarts or installs a snapshot.
    pub fn may_lack_checkpoint(&self, id: LeaseId) -> bool {
        self.0.lock().leases.get(&id).is_some_and(|lease| lease.is_from_db)
    }

    pub fn contains(&self, id: LeaseId) -> bool {
        self.0.lock().leases.contains_key(&id)
    }

    /// Every lease, the first to expire first.
    pub fn ids(&self) -> Vec<LeaseId> {
        let mut leases: Vec<_> =
            self.0.lock().leases.iter().map(|(id, lease)| (lease.deadline, *id)).collect();
        leases.sort_unstable();
        leases.into_iter().map(|(_, id)| id).collect()
    }

    /// Up to `count_max` leases in the order of their ids, starting at `first`.
    pub fn ids_from(&self, first: Bound<LeaseId>, count_max: usize) -> Vec<LeaseId> {
        self.0.lock().leases.range((first, Bound::Unbounded)).take(count_max).map(|(id, _)| *id).collect()
    }

    /// Returns up to `count_max` leases to revoke. Each is reported again later if it has not been revoked by
    /// then.
    pub fn expired(&self, now: Duration, count_max: usize) -> Vec<LeaseId> {
        let LeaseTable { leases, expiry_queue: Some(expiry_queue), latest } = &mut *self.0.lock() else {
            return Vec::new();
        };
        *latest = now.max(*latest);
        let due: Vec<_> = expiry_queue
            .iter()
            .take_while(|(due, _)| *due <= now)
            .take(count_max)
            .map(|(_, id)| *id)
            .collect();
        for id in &due {
            let lease = leases.get_mut(id).expect("the expiry queue lists only known leases");
            lease.schedule(*id, now + REVOKE_RETRY, expiry_queue);
        }
        due
    }

    /// Makes this member responsible for expiry. No client could renew during the election, so every lease's
    /// TTL starts again at `start`.
    pub fn promote(&self, start: Duration) {
        let LeaseTable { leases, expiry_queue, .. } = &mut *self.0.lock();
        let expiry_queue = expiry_queue.insert(BTreeSet::new());
        for (id, lease) in leases {
            lease.restart(*id, start, expiry_queue);
        }
    }

    /// Stops tracking expiry, because this member may no longer be the leader.
    pub fn demote(&self) {
        self.0.lock().expiry_queue = None;
    }

    pub(crate) fn insert(&self, stored: leasepb::Lease, now: Duration) {
        let id = LeaseId(stored.id);
        let LeaseTable { leases, expiry_queue, .. } = &mut *self.0.lock();
        let mut lease = LeaseEntry {
            ttl_secs: stored.ttl,
            remaining_secs: stored.remaining_ttl,
            is_from_db: false,
            keys: BTreeSet::new(),
            deadline: Duration::ZERO,
            due: Duration::ZERO,
        };
        if let Some(expiry_queue) = expiry_queue {
            lease.restart(id, now, expiry_queue);
        }
        leases.insert(id, lease);
    }

    /// Adds a lease that was read from the db.
    pub(crate) fn load(&self, stored: leasepb::Lease) {
        self.insert(stored, Duration::ZERO);
        self.0.lock().leases.get_mut(&LeaseId(stored.id)).expect("it was just inserted").is_from_db = true;
    }

    /// Removes a lease and returns the keys that were attached to it.
    pub(crate) fn remove(&self, id: LeaseId) -> Option<BTreeSet<Arc<[u8]>>> {
        let mut table = self.0.lock();
        let lease = table.leases.remove(&id)?;
        if let Some(expiry_queue) = &mut table.expiry_queue {
            expiry_queue.remove(&(lease.due, id));
        }
        Some(lease.keys)
    }

    /// Sets a lease's remaining TTL, and returns the new value for its row in the db.
    pub(crate) fn checkpoint(&self, id: LeaseId, remaining_secs: i64) -> Option<leasepb::Lease> {
        let mut table = self.0.lock();
        let lease = table.leases.get_mut(&id)?;
        lease.remaining_secs = remaining_secs;
        lease.is_from_db = false;
        Some(leasepb::Lease { id: id.0, ttl: lease.ttl_secs, remaining_ttl: remaining_secs })
    }

    /// Attaches a key to a lease. Returns false if the lease is unknown.
    pub(crate) fn attach(&self, id: LeaseId, key: Arc<[u8]>) -> bool {
        let mut table = self.0.lock();
        let Some(lease) = table.leases.get_mut(&id) else { return false };
        lease.keys.insert(key);
        true
    }

    pub(crate) fn detach(&self, id: LeaseId, key: &[u8]) {
        if let Some(lease) = self.0.lock().leases.get_mut(&id) {
            lease.keys.remove(key);
        }
    }
}

impl LeaseEntry {
    /// Sets the deadline from `now`, with the checkpointed TTL if there is one and otherwise the full TTL.
    fn restart(&mut self, id: LeaseId, now: Duration, expiry_queue: &mut BTreeSet<(Duration, LeaseId)>) {
        let secs = if self.remaining_secs > 0 { self.remaining_secs } else { self.ttl_secs };
        self.deadline = now.saturating_add(Duration::from_secs(secs.max(0) as u64));
        self.schedule(id, self.deadline, expiry_queue);
    }

    fn schedule(&mut self, id: LeaseId, due: Duration, expiry_queue: &mut BTreeSet<(Duration, LeaseId)>) {
        expiry_queue.remove(&(self.due, id));
        self.due = due;
        expiry_queue.insert((due, id));
    }
}

#[test]
fn a_renewal_with_a_stale_time_neither_shortens_nor_revives_a_lease() {
    let secs = Duration::from_secs;
    let id = LeaseId(7);
    let lessor = Lessor::default();
    lessor.promote(secs(0));
    lessor.insert(leasepb::Lease { id: id.0, ttl: 10, remaining_ttl: 0 }, secs(0));

    lessor.renew(id, secs(5));
    assert_eq!(lessor.renew(id, secs(1)), RenewalOutcome::Renewed { ttl_secs: 10 });
    assert_eq!(lessor.expired(secs(14), 1), []);

    assert_eq!(lessor.expired(secs(15), 1), [id]);
    assert_eq!(lessor.renew(id, secs(14)), RenewalOutcome::Expired);
}
