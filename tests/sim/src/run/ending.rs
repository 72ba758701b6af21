//! The end of a run. Once the faults have stopped, the cluster must get on, every harm must be healed, every
//! call must end, and all members must agree, also after a last power cut of them all.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use retcd_core::AppliedState;
use retcd_formats::Revision;

use crate::harm::Harm;
use crate::host::SimHost;
use crate::world::{World, passes_scrub};
use crate::{operator, workload};

const RECOVERY_MAX: Duration = Duration::from_secs(60);
/// How many times faster the pauses of healers and comparers pass while the end waits for them. After many
/// failed attempts a pause lasts for ten minutes.
const HURRIED_PACE: u32 = 50;

impl World {
    pub fn settle(&mut self) {
        let answered = self.history.coverage.count("write answered");
        self.advance_until("writes are answered", World::call_now_and_then, |world| {
            world.history.coverage.count("write answered") > answered + 20
        });
        self.advance_until("all members have healed", World::hurry_healing, |world| {
            world.hosts.values().all(is_healed)
        });
        self.advance_until(
            "all calls, leases, members and watchers are done",
            World::disarm_now_and_then,
            |world| {
                world.hosts.values().flat_map(|host| &host.process).all(|process| process.calls.is_empty())
                    && world.history.model.leases.is_empty()
                    && world.watchers.iter().all(|watcher| watcher.next > world.history.model.revision)
                    && world.have_all_applied()
            },
        );
        self.check_agreement();

        // Whatever has been answered must be on the devices by now.
        for id in self.ids() {
            self.end_process(id);
            self.hosts[&id].disk.crash_losing_everything_unsynced();
        }
        let last_index = self.history.last_index();
        self.advance_until(
            "all are back",
            |_| {},
            |world| {
                world.history.last_index() > last_index
                    && world.history.model.leases.is_empty()
                    && world.have_all_applied()
            },
        );
        self.check_agreement();
    }

    /// A hash of every byte on every disk.
    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for host in self.hosts.values() {
            host.disk.contents().hash(&mut hasher);
        }
        hasher.finish()
    }

    fn advance_until(&mut self, what: &str, meanwhile: impl Fn(&mut World), holds: impl Fn(&World) -> bool) {
        let deadline = self.now + RECOVERY_MAX;
        while !holds(self) {
            assert!(self.now < deadline, "gave up waiting until {what}: {}", self.describe());
            meanwhile(self);
            self.advance();
        }
    }

    fn call_now_and_then(&mut self) {
        if self.rng.u8(..50) == 0 {
            self.make_a_call();
        }
        self.disarm_now_and_then();
    }

    fn hurry_healing(&mut self) {
        for process in self.hosts.values().flat_map(|host| &host.process) {
            process.healing.set_pace(HURRIED_PACE);
        }
    }

    /// No lease can expire under a CORRUPT alarm.
    fn disarm_now_and_then(&mut self) {
        if self.rng.u8(..250) == 0 {
            let through = self.some_id();
            operator::disarm_an_alarm(self, through);
        }
    }

    /// The state of each member, or `None` for one that is down.
    fn states(&self) -> impl Iterator<Item = Option<Arc<AppliedState>>> {
        self.hosts.values().map(|host| Some(Arc::clone(&host.shared()?.state())))
    }

    fn have_all_applied(&self) -> bool {
        self.states().all(|state| state.is_some_and(|state| state.applied == self.history.last_index()))
    }

    fn check_agreement(&self) {
        for shared in self.hosts.values().filter_map(SimHost::shared) {
            let id = shared.identity.member;
            assert!(!shared.is_fenced(), "member {id} is still fenced");
            assert!(passes_scrub(shared), "member {id} still has a damaged db");
        }
        let mut facts = Vec::new();
        for state in self.states() {
            let state = state.expect("a running member");
            self.history.check_read(&state, &workload::all_keys(), Revision::CURRENT).expect("a sound disk");
            assert_eq!(state.leases.ids(), []);
            assert_eq!(state.view.compacted(), self.history.model.compacted);
            let hash = state.view.hash_kv(Revision::CURRENT).expect("a sound disk").hash;
            facts.push((hash, state.cluster.membership.conf_state(), state.cluster.version()));
        }
        assert!(facts.iter().all(|of_one| *of_one == facts[0]), "the members differ: {facts:?}");
    }

    fn describe(&self) -> String {
        let hosts: String = self.hosts.values().map(describe_host).collect();
        format!("the log ends at {}{hosts}", self.history.last_index())
    }
}

fn is_healed(host: &SimHost) -> bool {
    host.process.is_some() && !host.is_in_trouble() && host.harm.as_ref().is_none_or(Harm::can_stay)
}

fn describe_host(host: &SimHost) -> String {
    let Some(process) = &host.process else { return format!("\n{} is down", host.id) };
    let shared = process.shared();
    let state = shared.state();
    format!(
        "\n{}: term {}, leader {:?}, commit {}, applied {}, {} calls, {} leases, {:?}, \
         harmed: {}, damage: {:?}, {:?}",
        host.id,
        shared.term(),
        shared.leader(),
        shared.commit(),
        state.applied,
        process.calls.len(),
        state.leases.ids().len(),
        state.cluster.membership.conf_state(),
        host.harm.is_some(),
        shared.damage(),
        shared.condition.status()
    )
}
