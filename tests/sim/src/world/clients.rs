//! Clients, each call at any member.

use std::sync::Arc;

use retcd_core::FatalError;

use super::World;
use crate::calls;
use crate::front::Question;
use crate::host::as_fatal;

impl World {
    pub fn make_a_call(&mut self) {
        let (id, held_until) = (self.some_id(), self.now + self.a_while());
        let World { hosts, rng, history, now, .. } = self;
        let running = hosts.get_mut(&id).and_then(|host| host.process.as_mut());
        let Some(process) = running.filter(|process| !process.is_paused(*now)) else { return };
        let (front, shared) = (&mut process.front, process.member.shared());
        let input = match (rng.u8(..20), front.leading_term()) {
            (0..5, _) => front.ask(Question::Read(calls::some_keys(rng)), history),
            (5..10, Some(term)) => {
                // One that this member holds, though it may have been revoked since.
                let lease = rng.choice(shared.state().leases.ids()).map_or(1, |id| id.0);
                front.ask(Question::Renewal { lease, term }, history)
            }
            (10, _) => {
                front.held.push((held_until, Arc::clone(&shared.state())));
                None
            }
            _ => Some(front.write(calls::write(rng, &history.model), history)),
        };
        process.member.queues.raft.extend(input);
    }

    pub(super) fn serve_clients(&mut self, id: u64) -> Result<(), FatalError> {
        let World { hosts, rng, history, now, watchers, .. } = self;
        let number = rng.usize(..watchers.len());
        let is_unattached = hosts
            .values()
            .flat_map(|host| &host.process)
            .all(|process| !process.streams.contains_key(&number));
        let running = hosts.get_mut(&id).and_then(|host| host.process.as_mut());
        let Some(process) = running.filter(|process| !process.is_paused(*now)) else { return Ok(()) };
        let clock = process.clock(*now);
        process.front.answer_questions(clock, history).map_err(as_fatal)?;
        if rng.u8(..100) == 0 {
            process.member.queues.raft.extend(process.front.expire_leases(clock, history));
        }
        for (_, state) in process.front.held.extract_if(.., |(until, _)| until <= now) {
            let revision = rng.i64(state.view.compacted().max(1)..=state.view.revision());
            history.check_read(&state, &calls::all_keys(), revision).map_err(as_fatal)?;
            history.coverage.note("old read");
        }

        let watcher = &mut watchers[number];
        match (process.streams.get_mut(&number), rng.u16(..1000)) {
            (None, ..5) if is_unattached => {
                _ = process.streams.insert(number, watcher.resume_at(process.member.shared()))
            }
            (Some(_), 0) => _ = process.streams.remove(&number),
            (Some(stream), 1..20) => stream.request_progress(),
            (Some(stream), 20..200) => {
                let goes_on = watcher.read(stream, history)?;
                process.streams.retain(|other, _| goes_on || *other != number);
            }
            _ => {}
        }
        Ok(())
    }
}
