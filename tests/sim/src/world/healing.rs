//! Carries the questions of healers and comparers to their peers.

use retcd_formats::LogIndex;

use super::World;
use crate::healing::PeerQuestion;

impl World {
    /// Lets a member's healer, its comparer and its answers to its peers run.
    pub(super) fn run_healing_tasks(&mut self, id: u64) {
        let World { hosts, history, now, .. } = self;
        let Some(process) = hosts.get_mut(&id).and_then(|host| host.process.as_mut()) else { return };
        if process.is_paused(*now) {
            return;
        }
        for sent in process.healing.poll(*now) {
            process.checks.check_backup(&sent, history);
        }
        let questions = process.healing.take_questions();
        for (to, question) in questions {
            self.carry_question(id, to, question);
        }
    }

    pub(super) fn check_heals(&mut self) {
        for process in self.hosts.values_mut().filter_map(|host| host.process.as_mut()) {
            process.checks.check_heals(process.scheduler.shared(), &mut self.history);
        }
    }

    fn carry_question(&mut self, from: u64, to: u64, mut question: PeerQuestion) {
        if let PeerQuestion::Db { index_min, .. } = &mut question {
            let asker = self.host(from).process.as_mut().expect("a running member");
            asker.checks.attempt_index = *index_min;
            // etcd cannot be told how new its db must be, so the asker must not rely on that.
            if self.rng.u8(..4) == 0 {
                *index_min = LogIndex::ZERO;
            }
        }
        if self.network.is_linked(from, to)
            && let Some(peer) = self.hosts.get_mut(&to).and_then(|host| host.process.as_mut())
        {
            peer.healing.answer(question);
        }
    }
}
