//! The task between the clients' tasks and the stages. It runs among the clients' tasks, so a whole
//! batch of requests or answers costs one wake-up across threads.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use retcd_core::{Alarms, Cluster, Notice, Outbox};
use retcd_formats::{Member, MemberId};
use retcd_telemetry::metrics::events as metrics;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;

use super::drive::StageDriver;
use super::proposals::{Proposals, Submission};
use super::reads::{ReadReply, Reads};
use super::{ExitReason, Node, log_lines};

const TICK: Duration = Duration::from_millis(50);

pub enum Event {
    Propose(Submission),
    Read(ReadReply),
    Notices(Vec<Notice>),
}

pub(super) struct Dispatcher {
    pub node: Node,
    pub proposals: Proposals,
    pub reads: Reads,
    pub published: watch::Sender<()>,
    pub leader: watch::Sender<Option<MemberId>>,
    pub driver: StageDriver,
    /// What the transport was last told.
    pub cluster: Option<Arc<Cluster>>,
    /// Those that the log has told of.
    pub alarms: Option<Arc<Alarms>>,
    /// Members that a joiner must answer before its log has introduced them.
    pub expected: Vec<Member>,
}

impl Dispatcher {
    pub async fn run(mut self) {
        let (mailboxes, mut inputs, mut out) =
            (Arc::clone(&self.node.mailboxes), Vec::new(), Outbox::default());
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.follow_membership();
        self.follow_alarms();
        loop {
            let is_idle = self.proposals.pending() == 0 && self.reads.is_idle();
            let woken = poll_fn(|context| match !is_idle && ticks.poll_tick(context).is_ready() {
                true => Poll::Ready(Some((Vec::new(), true))),
                false => {
                    mailboxes.dispatcher.poll_take(context).map(|events| events.map(|events| (events, false)))
                }
            });
            let Some((events, is_tick)) = woken.await else { return };
            let now = Instant::now();
            self.handle(events, now);
            if is_tick {
                self.proposals.tick(now);
                self.reads.tick(now);
            }
            if self.proposals.has_unsent() || self.reads.has_unsent() {
                if self.proposals.pending() != 1 || self.reads.has_unsent() {
                    // Every other connection that is ready adds its requests meanwhile.
                    tokio::task::yield_now().await;
                    self.handle(mailboxes.dispatcher.take(), now);
                }
                self.proposals.send(&mut inputs);
                self.reads.send(&self.node.ids, now, &mut inputs);
                self.driver.send_to_raft(inputs.drain(..), self.proposals.pending(), &mut out);
            }
            metrics::PROPOSALS_PENDING.set(self.proposals.pending() as i64);
        }
    }

    fn handle(&mut self, events: Vec<Event>, now: Instant) {
        let deadline = now + self.node.request_timeout();
        for event in events {
            match event {
                Event::Propose(submission) => self.proposals.submit(submission, deadline),
                Event::Read(reply) => self.reads.submit(reply, deadline),
                Event::Notices(notices) => notices.into_iter().for_each(|notice| self.note(notice)),
            }
        }
    }

    fn note(&mut self, notice: Notice) {
        match notice {
            Notice::Answer { id, index, result } => self.proposals.answer(id, index, result),
            Notice::ReadIndex { id, index } => self.reads.confirm(id, index),
            Notice::Published => {
                self.follow_membership();
                self.follow_alarms();
                self.published.send_replace(());
            }
            Notice::LeaderChanged(leader) => {
                if leader.is_some() {
                    metrics::LEADER_CHANGES.inc();
                    self.proposals.leader_changed();
                    self.reads.leader_changed();
                }
                self.leader.send_replace(leader);
            }
            Notice::Stopped => _ = self.driver.exit_reasons.send(ExitReason::Stopped),
            Notice::SendSnapshot { .. } | Notice::Did(_) => unreachable!("the driver takes these"),
        }
    }

    fn follow_membership(&mut self) {
        let state = self.node.state();
        if self.cluster.as_ref().is_some_and(|known| Arc::ptr_eq(known, &state.cluster)) {
            return;
        }
        let (roster, before) = (&state.cluster.roster, self.cluster.replace(Arc::clone(&state.cluster)));
        self.expected.retain(|member| {
            !roster.members.contains_key(&member.id) && !roster.removed.contains(&member.id)
        });
        for member in roster.members.values() {
            retcd_telemetry::logs::name_member(member.id, &member.attributes.name);
        }
        self.node.transport.set_members(roster.members.values().chain(&self.expected));
        if let Some(before) = before {
            log_lines::log_member_changes(self.node.shared.identity, &before, &state.cluster);
            log_lines::log_version_change(self.node.shared.identity, &before, &state.cluster);
        }
    }

    fn follow_alarms(&mut self) {
        let state = self.node.state();
        if self.alarms.as_ref().is_some_and(|known| Arc::ptr_eq(known, &state.alarms)) {
            return;
        }
        let before = self.alarms.replace(Arc::clone(&state.alarms));
        log_lines::log_alarm_changes(before.as_deref(), &state.alarms);
    }
}
