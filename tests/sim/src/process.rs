//! A running member: everything that a crash takes with it.
//!
//! Each of the core's workers runs on a simulated thread. The seed picks which thread runs next, and where it is
//! preempted, so threads can stop between any two actions while the others go on.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use retcd_core::{
    Action, AppliedState, DataDir, FatalError, FenceCause, Notice, RaftInput, Requester, Scheduler,
    SharedState, StageName, StageSettings, Stages, StepReport, Work, Worker,
};
use retcd_formats::MemberId;
use retcd_mvcc::{StoreFault, WatchStream};

use crate::healing::{HealingChecks, HealingTasks};
use crate::history::SimHistory;
use crate::network::SimPacket;
use crate::pending_call::PendingCall;
use crate::wake_flag::WakeFlag;

pub const THREADS: usize = StageName::ALL.len();

pub struct SimProcess {
    pub scheduler: Arc<Scheduler>,
    pub requester: Requester,
    /// In the order of [`StageName::ALL`].
    threads: [SimThread; THREADS],
    pub calls: Vec<PendingCall>,
    pub healing: HealingTasks,
    pub checks: HealingChecks,
    /// The states that slow readers keep, each with the time until which it is kept.
    pub held_states: Vec<(Duration, Arc<AppliedState>)>,
    /// By the watcher's number.
    pub streams: BTreeMap<usize, WatchStream>,
    /// The peers that have connected to this process.
    pub connected_peers: BTreeSet<u64>,
    started: Duration,
    /// How far jumps have put the member's clock ahead.
    pub clock_lead: Duration,
    pub has_stopped: bool,
}

struct SimThread {
    worker: Worker,
    wake_flag: WakeFlag,
    sleep: Option<ThreadSleep>,
    is_amid_round: bool,
    stalled_until: Duration,
}

struct ThreadSleep {
    /// The time on the member's clock at which the thread wakes by itself.
    until: Option<Duration>,
}

impl SimProcess {
    pub fn new(
        stages: Stages,
        dir: &DataDir,
        settings: &StageSettings,
        now: Duration,
        seed: u64,
    ) -> SimProcess {
        let scheduler = Scheduler::new(stages);
        let new_thread = |home| SimThread {
            worker: Worker::new(&scheduler, home),
            wake_flag: WakeFlag::new(),
            sleep: None,
            is_amid_round: false,
            stalled_until: Duration::ZERO,
        };
        let requester = Requester::new(&scheduler, settings);
        SimProcess {
            healing: HealingTasks::new(&requester, dir, now, seed),
            checks: HealingChecks::default(),
            requester,
            threads: StageName::ALL.map(new_thread),
            calls: Vec::new(),
            held_states: Vec::new(),
            streams: BTreeMap::new(),
            connected_peers: BTreeSet::new(),
            started: now,
            clock_lead: Duration::ZERO,
            has_stopped: false,
            scheduler,
        }
    }

    pub fn shared(&self) -> &Arc<SharedState> {
        self.scheduler.shared()
    }

    /// The time on the member's own clock.
    pub fn clock(&self, now: Duration) -> Duration {
        now - self.started + self.clock_lead
    }

    pub fn stall(&mut self, threads: Range<usize>, until: Duration) {
        for thread in &mut self.threads[threads] {
            thread.stalled_until = until;
        }
    }

    /// Whether the whole process stands still, its clients' tasks included.
    pub fn is_paused(&self, now: Duration) -> bool {
        self.threads.iter().all(|thread| now < thread.stalled_until)
    }

    /// Runs one thread to the end of its round, unless it is preempted first, and gives what it has sent.
    /// `preemptions_percent` is the chance of that after each action.
    pub fn run_a_thread(
        &mut self,
        now: Duration,
        preemptions_percent: u8,
        rng: &mut Rng,
        history: &mut SimHistory,
    ) -> Result<Vec<SimPacket>, FatalError> {
        let clock = self.clock(now);
        let number = rng.usize(..THREADS);
        let thread = &mut self.threads[number];
        let mut packets = Vec::new();
        if now < thread.stalled_until {
            return Ok(packets);
        }
        thread.wake_if_due(clock);
        while thread.sleep.is_none() {
            let was_installing = self.scheduler.shared().is_installing();
            match thread.worker.advance(&|| clock, &thread.wake_flag.waker)? {
                Action::Stepped(report) => {
                    thread.is_amid_round = true;
                    if report.stage != StageName::ALL[number] {
                        history.coverage.note("stage stepped away from home");
                    }
                    if was_installing && !self.scheduler.shared().is_installing() {
                        history.coverage.note("snapshot installed");
                    }
                    self.has_stopped |=
                        carry_out(report, &self.scheduler, &mut self.checks, &mut packets, history)?;
                    if self.scheduler.shared().is_fenced() {
                        self.streams.clear();
                    }
                }
                Action::Continued => {}
                Action::EndedRound { .. } => {
                    thread.is_amid_round = false;
                    break;
                }
                Action::Slept { until } => thread.sleep = Some(ThreadSleep { until }),
                Action::Closed => unreachable!("only the end of the process closes its scheduler"),
            }
            if rng.u8(..100) < preemptions_percent {
                break;
            }
        }
        self.check_wake_ups();
        Ok(packets)
    }

    /// Timers would hide a lost wake-up, at the cost of a tick. So whenever no round is under way, the thread of
    /// each stage that has inputs must be awake or woken.
    fn check_wake_ups(&self) {
        if self.threads.iter().any(|thread| thread.is_amid_round) {
            return;
        }
        for (thread, stage) in self.threads.iter().zip(StageName::ALL) {
            let sleeps_on = thread.sleep.is_some() && !thread.wake_flag.is_woken();
            assert!(
                !sleeps_on || self.scheduler.queued_inputs(stage) == 0,
                "{stage:?} has inputs, and was not woken"
            );
        }
    }
}

impl SimThread {
    fn wake_if_due(&mut self, clock: Duration) {
        let Some(sleep) = &self.sleep else { return };
        if self.wake_flag.take() || sleep.until.is_some_and(|until| until <= clock) {
            self.sleep = None;
        }
    }
}

/// Turns a step's messages into packets and shows the history its entries. Says whether the member has stopped.
fn carry_out(
    report: StepReport<'_>,
    scheduler: &Scheduler,
    checks: &mut HealingChecks,
    packets: &mut Vec<SimPacket>,
    history: &mut SimHistory,
) -> Result<bool, FatalError> {
    for message in report.messages {
        packets.push(SimPacket { message, db: None });
    }
    let mut has_stopped = false;
    for notice in report.notices {
        match notice {
            Notice::Applied(entries) => {
                for entry in &entries {
                    history.commit(entry);
                }
                checks.check_applied(&entries, history);
            }
            Notice::SendSnapshot { message, db } => {
                let mut bytes = vec![0; db.size_bytes() as usize];
                if let Err(error) = db.tx().read_copy_at(&mut bytes, 0) {
                    checks.excuse(StoreFault::from(error).into(), history)?;
                    scheduler
                        .post_to_raft(RaftInput::SnapshotSent { to: MemberId(message.to()), arrived: false });
                } else {
                    packets.push(SimPacket {
                        message: *message,
                        db: Some(checks.check_snapshot(bytes, history)),
                    });
                }
            }
            Notice::Published => checks.check_published(scheduler.shared()),
            Notice::FenceChanged => history.coverage.note(match checks.check_fence(scheduler.shared()) {
                Some(FenceCause::Damage) => "fenced for damage",
                Some(FenceCause::Divergence) => "fenced for divergence",
                None => "fence lifted",
            }),
            Notice::LeaderChanged(Some(_)) => history.coverage.note("new leader seen"),
            Notice::Did(Work::Compaction(_)) => history.coverage.note("compaction finished"),
            Notice::Stopped => has_stopped = true,
            Notice::LeaderChanged(None) | Notice::Did(_) | Notice::Count(_) => {}
        }
    }
    Ok(has_stopped)
}
