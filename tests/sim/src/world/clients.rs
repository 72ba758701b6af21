//! The clients. Each call goes to any member, and a client may give up on it at any time.

use std::sync::Arc;

use fastrand::Rng;
use retcd_core::{FatalError, LoggedChange, ROOT, SharedState};
use retcd_formats::Revision;
use retcd_formats::logpb::logged_request::StoreRequest;

use super::World;
use crate::history::as_fatal;
use crate::host::SimHost;
use crate::model::{SimCaller, USER};
use crate::workload;

impl World {
    pub fn make_a_call(&mut self) {
        let id = self.some_id();
        let held_until = self.now + self.a_while();
        let World { hosts, rng, history, now, .. } = self;
        let Some(process) = hosts.get_mut(&id).and_then(SimHost::serving_process) else { return };
        if process.is_paused(*now) {
            return;
        }
        let shared = Arc::clone(process.shared());
        // Mostly it is a lease that this member holds, though it may have been revoked since. The others may have
        // been granted without this member's knowing yet.
        let lease = match rng.choice(shared.state().leases.ids()) {
            Some(lease) if rng.u8(..4) > 0 => lease.0,
            _ => workload::some_lease(rng, &history.model),
        };
        match rng.u8(..40) {
            0..10 => process.read(workload::some_keys(rng), history),
            10..19 if shared.is_leader() => process.renew(lease, *now, history),
            19 => process.ask_time_to_live(lease, history),
            20 | 21 => process.held_states.push((held_until, Arc::clone(&shared.state()))),
            22 if !process.calls.is_empty() => {
                process.calls.remove(rng.usize(..process.calls.len()));
                history.coverage.note("call given up");
            }
            _ => {
                let request = workload::write(rng, &history.model);
                let caller = match request {
                    // By this name the history tells a client's revocation from an expiry.
                    StoreRequest::LeaseRevoke(_) => caller_named(USER, &shared),
                    _ => some_caller(&shared, rng),
                };
                process.write(LoggedChange::Store(request), caller, history);
            }
        }
    }

    pub fn write_as_root(&mut self, through: u64, change: LoggedChange) {
        if let Some(process) = self.hosts.get_mut(&through).and_then(SimHost::serving_process) {
            let caller = caller_named(ROOT, process.shared());
            process.write(change, caller, &self.history);
        }
    }

    /// Lets the tasks of one member's clients run.
    pub(super) fn serve_clients(&mut self, id: u64) -> Result<(), FatalError> {
        let World { hosts, rng, history, now, .. } = self;
        let Some(process) = hosts.get_mut(&id).and_then(|host| host.process.as_mut()) else { return Ok(()) };
        if process.is_paused(*now) {
            return Ok(());
        }
        process.poll_calls(history)?;
        for (_, state) in process.held_states.extract_if(.., |(until, _)| until <= now) {
            let revision = Revision(rng.i64(state.view.compacted().0.max(1)..=state.view.revision().0));
            match history.check_read(&state, &workload::all_keys(), revision) {
                Ok(()) => history.coverage.note("old read"),
                Err(error) => process.checks.excuse(as_fatal(error), history)?,
            }
        }
        self.serve_a_watcher(id)
    }

    fn serve_a_watcher(&mut self, id: u64) -> Result<(), FatalError> {
        let World { hosts, rng, history, watchers, .. } = self;
        let number = rng.usize(..watchers.len());
        let watcher = &mut watchers[number];
        let is_attached = hosts
            .values()
            .flat_map(|host| &host.process)
            .any(|process| process.streams.contains_key(&number));
        let Some(process) = hosts.get_mut(&id).and_then(SimHost::serving_process) else { return Ok(()) };
        let dice = rng.u16(..1000);
        let Some(stream) = process.streams.get_mut(&number) else {
            if !is_attached && dice < 5 {
                let stream = watcher.resume_at(process.shared());
                process.streams.insert(number, stream);
            }
            return Ok(());
        };
        let goes_on = match dice {
            0 => false,
            1..20 => {
                stream.request_progress();
                true
            }
            20..200 => match watcher.read(stream, history) {
                Ok(goes_on) => goes_on,
                Err(fault) => {
                    process.checks.excuse(fault.into(), history)?;
                    false
                }
            },
            _ => true,
        };
        if !goes_on {
            process.streams.remove(&number);
        }
        Ok(())
    }
}

fn some_caller(shared: &SharedState, rng: &mut Rng) -> SimCaller {
    match rng.u8(..20) {
        0 => SimCaller::default(),
        1..10 => caller_named(ROOT, shared),
        _ => caller_named(USER, shared),
    }
}

/// A caller with a certificate or a simple token has the auth revision of the member that it calls.
fn caller_named(name: &'static str, shared: &SharedState) -> SimCaller {
    SimCaller { name: name.into(), auth_revision: shared.state().auth.revision() }
}
