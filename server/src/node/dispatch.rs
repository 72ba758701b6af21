//! The task between the clients' tasks and the stages. It runs among the clients' tasks, so a whole
//! batch of requests or answers costs one wake-up across threads.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use retcd_core::{Cluster, Notice, Outbox};
use retcd_formats::{Member, MemberId};
use retcd_metrics::events as metrics;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;

use super::drive::Wiring;
use super::proposals::{Proposals, Submission};
use super::reads::{ReadReply, Reads};
use super::{Ending, Node};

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
    pub wiring: Wiring,
    /// What the transport was last told.
    pub cluster: Option<Arc<Cluster>>,
    /// Members that a joiner must answer before its log has introduced them.
    pub expected: Vec<Member>,
}

impl Dispatcher {
    pub async fn run(mut self) {
        let (mail, mut inputs, mut out) = (Arc::clone(&self.node.mail), Vec::new(), Outbox::default());
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        self.follow_membership();
        loop {
            let is_idle = self.proposals.pending() == 0 && self.reads.is_idle();
            let woken = poll_fn(|context| match !is_idle && ticks.poll_tick(context).is_ready() {
                true => Poll::Ready(Some((Vec::new(), true))),
                false => {
                    mail.dispatcher.poll_take(context).map(|events| events.map(|events| (events, false)))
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
                    self.handle(mail.dispatcher.take(), now);
                }
                self.proposals.send(&mut inputs);
                self.reads.send(&self.node.ids, now, &mut inputs);
                self.wiring.send_to_raft(inputs.drain(..), self.proposals.pending(), &mut out);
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
            Notice::Stopped => _ = self.wiring.endings.send(Ending::Stopped),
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
        self.node.transport.set_members(roster.members.values().chain(&self.expected));
        if let Some(before) = before {
            log_changes(&before, &state.cluster);
        }
    }
}

fn log_changes(before: &Cluster, after: &Cluster) {
    for (id, member) in &after.roster.members {
        let what = match before.member(*id) {
            None => "added member",
            Some(_) if before.roster.learners.contains(id) && after.roster.voters.contains(id) => {
                "promoted member"
            }
            Some(old) if old.peer_urls != member.peer_urls => "updated member",
            Some(_) => continue,
        };
        tracing::info!("member-id" = %id, "peer-urls" = member.peer_urls.join(","), "is-learner" = member.is_learner, "{what}");
    }
    let is_flagged = |cluster: &Cluster, id| cluster.member(id).is_some_and(|member| member.is_learner);
    for id in after.roster.learners.iter().filter(|id| is_flagged(before, **id) && !is_flagged(after, **id)) {
        tracing::warn!(
            "member-id" = %id,
            "this release of etcd clears a learner's flag when it is updated; the member is still a learner, and \
             cannot be promoted. Remove it, and add it again"
        );
    }
    for id in before.roster.members.keys().filter(|id| after.member(**id).is_none()) {
        tracing::info!("member-id" = %id, "removed member");
    }
    if let Some(version) = after.version().filter(|_| after.version() != before.version()) {
        tracing::info!("cluster-version" = %version, "cluster version is updated; etcd {version} can take this data dir");
        if after.downgrade_target() == Some(version.version()) {
            tracing::info!("target-version" = %version, "The server is ready to downgrade");
        }
    }
}
