//! Leases: the keys of each, which all members agree on, and deadlines, which only the leader keeps.
//!
//! Times are durations since any fixed moment, given by the caller.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use retcd_formats::{LeaseId, leasepb};

/// How long after asking for a revocation the leader asks again.
const REVOKE_RETRY: Duration = Duration::from_secs(3);

/// The lease table, shared between the writer and whoever answers renewals.
#[derive(Clone, Debug, Default)]
pub struct Leases(Arc<Mutex<Table>>);

#[derive(Debug, Default)]
struct Table {
    leases: BTreeMap<LeaseId, Lease>,
    /// When each lease next needs a look. `None` unless this member leads.
    agenda: Option<BTreeSet<(Duration, LeaseId)>>,
}

#[derive(Debug)]
struct Lease {
    ttl_secs: i64,
    /// What a checkpoint says is left, or 0.
    remaining_secs: i64,
    keys: BTreeSet<Arc<[u8]>>,
    deadline: Duration,
    /// Its place in the agenda: the deadline, or a retry after it.
    due: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renewal {
    Renewed {
        ttl_secs: i64,
    },
    /// A stored checkpoint would shorten the lease at the next election. Clear it and ask again.
    Checkpointed,
    /// Its revocation is on the way. Ask again once that is applied.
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

impl Leases {
    pub fn renew(&self, id: LeaseId, now: Duration) -> Renewal {
        let Table { leases, agenda } = &mut *self.0.lock();
        let Some(agenda) = agenda else { return Renewal::NotLeader };
        match leases.get_mut(&id) {
            None => Renewal::NotFound,
            Some(lease) if lease.deadline <= now => Renewal::Expired,
            Some(lease) if lease.remaining_secs > 0 => Renewal::Checkpointed,
            Some(lease) => {
                lease.restart(id, now, agenda);
                Renewal::Renewed { ttl_secs: lease.ttl_secs }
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
            remaining_secs: table.agenda.is_some().then_some(remaining),
        })
    }

    /// In key order. Empty for an unknown lease.
    pub fn keys(&self, id: LeaseId) -> Vec<Arc<[u8]>> {
        self.0.lock().leases.get(&id).map_or_else(Vec::new, |lease| lease.keys.iter().cloned().collect())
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

    /// Up to `count_max` leases to revoke. Each is reported again later if it is still there.
    pub fn expired(&self, now: Duration, count_max: usize) -> Vec<LeaseId> {
        let Table { leases, agenda: Some(agenda) } = &mut *self.0.lock() else { return Vec::new() };
        let due: Vec<_> =
            agenda.iter().take_while(|(due, _)| *due <= now).take(count_max).map(|(_, id)| *id).collect();
        for id in &due {
            leases.get_mut(id).expect("the agenda lists only known leases").schedule(
                *id,
                now + REVOKE_RETRY,
                agenda,
            );
        }
        due
    }

    /// Takes over expiry. Nobody could renew during the election, so every lease starts again at `start`.
    pub fn lead(&self, start: Duration) {
        let Table { leases, agenda } = &mut *self.0.lock();
        let agenda = agenda.insert(BTreeSet::new());
        leases.iter_mut().for_each(|(id, lease)| lease.restart(*id, start, agenda));
    }

    pub fn follow(&self) {
        self.0.lock().agenda = None;
    }

    pub(crate) fn insert(&self, stored: leasepb::Lease, now: Duration) {
        let (id, Table { leases, agenda }) = (LeaseId(stored.id), &mut *self.0.lock());
        let (keys, deadline, due) = Default::default();
        let mut lease =
            Lease { ttl_secs: stored.ttl, remaining_secs: stored.remaining_ttl, keys, deadline, due };
        if let Some(agenda) = agenda {
            lease.restart(id, now, agenda);
        }
        leases.insert(id, lease);
    }

    /// Returns its keys.
    pub(crate) fn remove(&self, id: LeaseId) -> Option<BTreeSet<Arc<[u8]>>> {
        let mut table = self.0.lock();
        let lease = table.leases.remove(&id)?;
        if let Some(agenda) = &mut table.agenda {
            agenda.remove(&(lease.due, id));
        }
        Some(lease.keys)
    }

    /// Returns the lease's new row.
    pub(crate) fn checkpoint(&self, id: LeaseId, remaining_secs: i64) -> Option<leasepb::Lease> {
        let mut table = self.0.lock();
        let lease = table.leases.get_mut(&id)?;
        lease.remaining_secs = remaining_secs;
        Some(leasepb::Lease { id: id.0, ttl: lease.ttl_secs, remaining_ttl: remaining_secs })
    }

    /// False for an unknown lease.
    pub(crate) fn attach(&self, id: LeaseId, key: Arc<[u8]>) -> bool {
        self.0.lock().leases.get_mut(&id).map(|lease| lease.keys.insert(key)).is_some()
    }

    pub(crate) fn detach(&self, id: LeaseId, key: &[u8]) {
        if let Some(lease) = self.0.lock().leases.get_mut(&id) {
            lease.keys.remove(key);
        }
    }
}

impl Lease {
    fn restart(&mut self, id: LeaseId, now: Duration, agenda: &mut BTreeSet<(Duration, LeaseId)>) {
        let secs = if self.remaining_secs > 0 { self.remaining_secs } else { self.ttl_secs };
        self.deadline = now.saturating_add(Duration::from_secs(secs.max(0) as u64));
        self.schedule(id, self.deadline, agenda);
    }

    fn schedule(&mut self, id: LeaseId, due: Duration, agenda: &mut BTreeSet<(Duration, LeaseId)>) {
        agenda.remove(&(self.due, id));
        self.due = due;
        agenda.insert((due, id));
    }
}
