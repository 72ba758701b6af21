//! Once the faults have stopped, the cluster must get on, and all must agree.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use retcd_core::State;

use super::World;
use crate::calls;
use crate::host::Host;

const RECOVERY_MAX: Duration = Duration::from_secs(60);

impl World {
    pub fn settle(&mut self) {
        let answered = self.history.coverage.count("write answered");
        self.advance_until("writes are answered", |world| {
            if world.rng.u8(..50) == 0 {
                world.make_a_call();
            }
            world.history.coverage.count("write answered") > answered + 20
        });
        self.advance_until("all members and watchers have caught up", |world| {
            world.history.model.leases.is_empty()
                && world.watchers.iter().all(|watcher| watcher.next > world.history.model.revision)
                && world.have_all_applied()
        });
        self.check_agreement();
        // What has been answered must be on the devices by now.
        for id in self.ids() {
            self.end_process(id);
            self.hosts[&id].disk.crash_losing_everything_unsynced();
        }
        let last_index = self.history.last_index();
        self.advance_until("all are back", |world| {
            world.history.last_index() > last_index && world.have_all_applied()
        });
        self.check_agreement();
    }

    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hosts.values().for_each(|host| host.disk.contents().hash(&mut hasher));
        hasher.finish()
    }

    fn advance_until(&mut self, what: &str, mut holds: impl FnMut(&mut World) -> bool) {
        let deadline = self.now + RECOVERY_MAX;
        while !holds(self) {
            assert!(self.now < deadline, "gave up waiting until {what}: {}", self.describe());
            self.advance();
        }
    }

    fn states(&self) -> impl Iterator<Item = Option<Arc<State>>> {
        self.hosts.values().map(|host| Some(Arc::clone(&host.shared()?.state())))
    }

    fn have_all_applied(&self) -> bool {
        self.states().all(|state| state.is_some_and(|state| state.applied == self.history.last_index()))
    }

    fn check_agreement(&self) {
        let facts = |state: Option<Arc<State>>| {
            let state = state.expect("a running member");
            self.history.check_read(&state, &calls::all_keys(), 0).expect("a sound disk");
            assert_eq!((state.leases.ids().len(), state.view.compacted()), (0, self.history.model.compacted));
            let hash = state.view.hash_kv(0).expect("a sound disk").hash;
            (hash, state.cluster.roster.conf_state(), state.cluster.version())
        };
        let all = Vec::from_iter(self.states().map(facts));
        assert!(all.iter().all(|facts| *facts == all[0]), "the members differ: {all:?}");
    }

    fn describe(&self) -> String {
        let describe = |host: &Host| match host.shared() {
            None => format!("\n{} is down", host.id),
            Some(shared) => {
                let (term, leader, commit, state) =
                    (shared.term(), shared.leader(), shared.commit(), shared.state());
                let (applied, members) = (state.applied, state.cluster.roster.conf_state());
                format!(
                    "\n{}: term {term}, leader {leader:?}, commit {commit}, applied {applied}, {members:?}",
                    host.id
                )
            }
        };
        format!(
            "the log ends at {}{}",
            self.history.last_index(),
            self.hosts.values().map(describe).collect::<String>()
        )
    }
}
