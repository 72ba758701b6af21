//! Runs the core's workers on threads and tasks, and carries out what their steps ask for: sending messages,
//! recording metrics and telling the rest of the server. It decides nothing. The order of steps is the
//! scheduler's, and the simulation runs that too.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use retcd_core::{Action, Notice, Scheduler, StageName, StepReport, Worker};
use retcd_peer::PeerTransport;
use tokio::sync::mpsc;
use tokio::time::Sleep;

use super::ExitReason;
use super::announcer::Announcer;
use super::step_metrics::StepMetrics;

/// While a commit is pending, the backend looks for new batches this often instead of being woken for each.
const BACKEND_NAP: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub(super) struct Driver {
    pub scheduler: Arc<Scheduler>,
    pub transport: Arc<PeerTransport>,
    pub announcer: Arc<Announcer>,
    pub metrics: StepMetrics,
    pub exit_reasons: mpsc::UnboundedSender<ExitReason>,
    /// The moment from which the stages' times count.
    pub epoch: Instant,
}

/// Why a worker has stopped for now.
enum WorkerPause {
    EndOfRound { home_deadline: Option<Duration> },
    Asleep { until: Option<Duration> },
    Closed,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Driver {
    /// Runs the worker of a stage that blocks on the disk.
    pub fn spawn_thread(&self, name: &str, home: StageName) -> io::Result<JoinHandle<()>> {
        let driver = self.clone();
        let mut worker = Worker::new(&self.scheduler, home);
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            loop {
                match driver.run_round(&mut worker, &waker) {
                    WorkerPause::EndOfRound { home_deadline: Some(deadline) }
                        if home == StageName::Backend =>
                    {
                        thread::sleep(driver.time_to(deadline).min(BACKEND_NAP))
                    }
                    WorkerPause::EndOfRound { .. } => {}
                    WorkerPause::Asleep { until: Some(until) } => thread::park_timeout(driver.time_to(until)),
                    WorkerPause::Asleep { until: None } => thread::park(),
                    WorkerPause::Closed => return,
                }
            }
        })
    }

    /// Runs the worker of a stage that never blocks, among the tasks that feed it.
    pub fn task(&self, home: StageName) -> impl Future<Output = ()> + use<> {
        let driver = self.clone();
        let mut worker = Worker::new(&self.scheduler, home);
        async move {
            let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
            loop {
                let round = poll_fn(|context| driver.poll_round(&mut worker, timer.as_mut(), context));
                let WorkerPause::EndOfRound { home_deadline } = round.await else { return };
                if home_deadline.is_some_and(|deadline| driver.time_to(deadline).is_zero()) {
                    // The stage is gathering a batch, so every other task that is ready runs first.
                    tokio::task::yield_now().await;
                } else {
                    // However busy the mailbox is, the sockets get their turn.
                    tokio::task::consume_budget().await;
                }
            }
        }
    }

    fn poll_round(
        &self,
        worker: &mut Worker,
        mut timer: Pin<&mut Sleep>,
        context: &mut Context<'_>,
    ) -> Poll<WorkerPause> {
        loop {
            let until = match self.run_round(worker, context.waker()) {
                WorkerPause::Asleep { until: Some(until) } => (self.epoch + until).into(),
                WorkerPause::Asleep { until: None } => return Poll::Pending,
                pause => return Poll::Ready(pause),
            };
            if timer.deadline() != until {
                timer.as_mut().reset(until);
            }
            ready!(timer.as_mut().poll(context));
        }
    }

    fn run_round(&self, worker: &mut Worker, waker: &Waker) -> WorkerPause {
        let clock = || self.epoch.elapsed();
        // A leader that has been paused may learn in this very round that it has been replaced.
        let led_peers = self.scheduler.shared().is_leader() && !self.scheduler.shared().is_sole_leader();
        loop {
            match worker.advance(&clock, waker) {
                Ok(Action::Stepped(report)) => self.carry_out(report, led_peers),
                Ok(Action::Continued) => {}
                Ok(Action::EndedRound { home_deadline }) => return WorkerPause::EndOfRound { home_deadline },
                Ok(Action::Slept { until }) => return WorkerPause::Asleep { until },
                Ok(Action::Closed) => return WorkerPause::Closed,
                Err(fatal) => {
                    _ = self.exit_reasons.send(ExitReason::Fatal(fatal));
                    self.scheduler.close();
                    return WorkerPause::Closed;
                }
            }
        }
    }

    fn carry_out(&self, report: StepReport<'_>, led_peers: bool) {
        let took = self.epoch.elapsed() - report.started;
        if !report.messages.as_slice().is_empty() {
            self.transport.send(report.messages.as_slice());
        }
        self.metrics.record_step(&report, took, led_peers, self.scheduler.shared());
        for notice in report.notices {
            match notice {
                Notice::Published => self.announcer.announce_state(),
                Notice::LeaderChanged(leader) => self.announcer.announce_leader(leader),
                Notice::FenceChanged => self.announcer.announce_fence(),
                Notice::SendSnapshot { message, db } => self.transport.send_snapshot(*message, db.into_tx()),
                Notice::Stopped => _ = self.exit_reasons.send(ExitReason::Stopped),
                Notice::Applied(_) | Notice::Did(_) | Notice::Count(_) => {}
            }
        }
    }

    fn time_to(&self, deadline: Duration) -> Duration {
        deadline.saturating_sub(self.epoch.elapsed())
    }
}
