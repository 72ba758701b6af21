//! Running the stages: Raft as a task beside the peer transport, and the three that block on threads.
//!
//! Waking a thread costs more than a step with a few entries does. So in a lightly loaded member that
//! is the only voter, whoever has inputs for an idle Raft or apply stage borrows it for one step. A lone
//! put then goes from its connection to the WAL writer and back. Such a member has no heartbeat to send,
//! and nobody waits for its WAL writer who does not also wait for its apply.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use retcd_core::{
    Applier, ApplyInput, Backend, Notice, Outbox, RaftInput, RaftNode, SharedState, Stage, WalWriter, Work,
    request_text,
};
use retcd_formats::raftpb;
use retcd_peer::Transport;
use retcd_telemetry::metrics::events as metrics;
use tokio::sync::mpsc;

use super::ExitReason;
use super::dispatch::Event;
use super::mailbox::{Mailbox, Mailboxes};

/// With more proposals under way, the stages are better off working side by side.
const LIGHT_LOAD_PROPOSALS_MAX: usize = 4;
/// While a commit is pending, the backend looks for new batches this often instead of being woken for each.
const BACKEND_NAP: Duration = Duration::from_millis(5);
const SAMPLED_ENTRIES_MAX: usize = 4;

/// Where the effects of every stage go.
#[derive(Clone)]
pub(super) struct StageDriver {
    pub mailboxes: Arc<Mailboxes>,
    pub shared: Arc<SharedState>,
    pub transport: Arc<Transport>,
    pub exit_reasons: mpsc::UnboundedSender<ExitReason>,
    pub epoch: Instant,
    pub expected_apply_time: Duration,
    pub borrowable: Arc<BorrowableStages>,
}

/// The stages that may be borrowed. Each is locked from taking its inputs to delivering its effects,
/// which keeps both in order, and ends with its own thread.
pub(super) struct BorrowableStages {
    pub raft: Weak<Mutex<RaftNode>>,
    pub apply: Weak<Mutex<Applier>>,
    pub are_open: AtomicBool,
}

/// How many entries a step was given, and the first few of them.
#[derive(Default)]
pub(super) struct EntrySample {
    count: usize,
    first: Vec<raftpb::Entry>,
}

/// What differs between the stages, for their drivers.
pub(super) trait Driven: Stage + 'static {
    fn inbox(mailboxes: &Mailboxes) -> &Mailbox<Self::Input>;

    /// Taken before a step, to say what it was working on if it turns out slow.
    fn sample(_: &[Self::Input]) -> EntrySample {
        EntrySample::default()
    }

    fn note_step(_: &StageDriver, _took: Duration, _: &EntrySample) {}

    /// Runs on the stage's own thread after each step, with the effects still to be announced.
    fn follow_step(driver: &StageDriver, _deadline: Option<Duration>, _: &mut Outbox) {
        driver.mailboxes.wake_readers();
    }
}

impl Driven for RaftNode {
    fn inbox(mailboxes: &Mailboxes) -> &Mailbox<Self::Input> {
        &mailboxes.raft
    }
}

impl Driven for WalWriter {
    fn inbox(mailboxes: &Mailboxes) -> &Mailbox<Self::Input> {
        &mailboxes.wal_writer
    }

    fn follow_step(driver: &StageDriver, _: Option<Duration>, out: &mut Outbox) {
        let BorrowableStages { raft, apply, are_open } = &*driver.borrowable;
        if are_open.load(Ordering::Relaxed) && driver.is_sole_voter() {
            driver.borrow(raft, out);
            driver.borrow(apply, out);
            driver.borrow(raft, out);
        }
        driver.mailboxes.wake_readers();
    }
}

impl Driven for Applier {
    fn inbox(mailboxes: &Mailboxes) -> &Mailbox<Self::Input> {
        &mailboxes.apply
    }

    fn sample(inputs: &[ApplyInput]) -> EntrySample {
        let mut sample = EntrySample::default();
        for input in inputs {
            if let ApplyInput::Entries(entries) = input {
                sample.count += entries.len();
                sample.first.extend(entries.iter().take(SAMPLED_ENTRIES_MAX - sample.first.len()).cloned());
            }
        }
        sample
    }

    fn note_step(driver: &StageDriver, took: Duration, sample: &EntrySample) {
        let expected = driver.expected_apply_time;
        if took > expected {
            metrics::SLOW_APPLIES.inc();
            let request = Vec::from_iter(sample.first.iter().filter_map(request_text::of_entry)).join("; ");
            tracing::warn!(?took, "expected-duration" = ?expected, entries = sample.count, request, "apply request took too long");
        }
    }
}

impl Driven for Backend {
    fn inbox(mailboxes: &Mailboxes) -> &Mailbox<Self::Input> {
        &mailboxes.backend
    }

    fn follow_step(driver: &StageDriver, deadline: Option<Duration>, _: &mut Outbox) {
        driver.mailboxes.wake_readers();
        thread::sleep(deadline.map_or(Duration::ZERO, |deadline| driver.time_to(deadline).min(BACKEND_NAP)));
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl StageDriver {
    pub fn spawn_thread<S: Driven>(&self, name: &str, stage: Arc<Mutex<S>>) -> io::Result<JoinHandle<()>> {
        let driver = self.clone();
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            let mut out = Outbox::default();
            loop {
                let stage = stage.lock();
                let wait = stage.deadline().map(|deadline| driver.time_to(deadline));
                let inputs = match S::inbox(&driver.mailboxes).poll_take(&Context::from_waker(&waker)) {
                    Poll::Ready(None) => return,
                    Poll::Ready(Some(inputs)) => inputs,
                    Poll::Pending if wait == Some(Duration::ZERO) => Vec::new(),
                    Poll::Pending => {
                        drop(stage);
                        wait.map_or_else(thread::park, thread::park_timeout);
                        continue;
                    }
                };
                let deadline = driver.step(stage, inputs, &mut out);
                S::follow_step(&driver, deadline, &mut out);
            }
        })
    }

    pub async fn run_raft(self, raft: Arc<Mutex<RaftNode>>, tick: Duration) {
        let (mut out, mut timer) = (Outbox::default(), pin!(tokio::time::sleep(Duration::ZERO)));
        let mut step_if_due = |context: &mut Context<'_>| {
            let raft = raft.lock();
            let deadline = raft.deadline().map(|deadline| self.epoch + deadline);
            if let Some(deadline) = deadline.filter(|deadline| *deadline != timer.deadline().into_std()) {
                timer.as_mut().reset(deadline.into());
            }
            let inputs = match self.mailboxes.raft.poll_take(context) {
                Poll::Pending if deadline.is_some() => {
                    timer.as_mut().poll(context).map(|()| Some(Vec::new()))
                }
                taken => taken,
            };
            let Some(inputs) = ready!(inputs) else { return Poll::Ready(false) };
            let late = deadline.map_or(Duration::ZERO, |deadline| deadline.elapsed());
            if late > tick && self.shared.is_leader() && !self.is_sole_voter() {
                metrics::HEARTBEATS_LATE.inc();
                tracing::warn!("exceeded-duration" = ?late, "leader failed to send out heartbeat on time; the host is short of CPU, or was paused");
            }
            let deadline = self.step(raft, inputs, &mut out);
            RaftNode::follow_step(&self, deadline, &mut out);
            Poll::Ready(true)
        };
        while poll_fn(&mut step_if_due).await {
            // However busy the mailbox is, the peers' sockets get their turn.
            tokio::task::consume_budget().await;
        }
    }

    /// `pending` counts the member's unanswered proposals. This never blocks.
    pub fn send_to_raft(&self, inputs: impl Iterator<Item = RaftInput>, pending: usize, out: &mut Outbox) {
        let is_light = pending <= LIGHT_LOAD_PROPOSALS_MAX && self.is_sole_voter();
        self.borrowable.are_open.store(is_light, Ordering::Relaxed);
        self.mailboxes.raft.leave(inputs);
        if is_light {
            self.borrow(&self.borrowable.raft, out);
        }
        self.mailboxes.wake_readers();
    }

    /// Steps the stage here and now, if it has inputs and nobody else is stepping it.
    fn borrow<S: Driven>(&self, stage: &Weak<Mutex<S>>, out: &mut Outbox) {
        let stage = stage.upgrade();
        let Some(stage) = stage.as_deref().and_then(Mutex::try_lock) else { return };
        let (inputs, known) = (S::inbox(&self.mailboxes).take(), stage.deadline());
        if !inputs.is_empty()
            && let Some(deadline) = self.step(stage, inputs, out)
            && known.is_none_or(|known| deadline < known)
        {
            // Its own thread would sleep through that.
            S::inbox(&self.mailboxes).rouse_reader();
        }
    }

    /// Leaves the effects in the mailboxes without waking anyone, and returns the stage's next deadline.
    fn step<S: Driven>(
        &self,
        mut stage: MutexGuard<'_, S>,
        inputs: Vec<S::Input>,
        out: &mut Outbox,
    ) -> Option<Duration> {
        let now = self.epoch.elapsed();
        let sample = S::sample(&inputs);
        let stepped = stage.step(inputs, now, out);
        let took = self.epoch.elapsed() - now;
        match stepped {
            Ok(()) => self.deliver(out, took),
            Err(fatal) => {
                _ = self.exit_reasons.send(ExitReason::Fatal(fatal));
                self.mailboxes.close();
            }
        }
        S::note_step(self, took, &sample);
        stage.deadline()
    }

    fn is_sole_voter(&self) -> bool {
        self.shared.local_read_index().is_some()
    }

    fn time_to(&self, deadline: Duration) -> Duration {
        deadline.saturating_sub(self.epoch.elapsed())
    }

    fn deliver(&self, out: &mut Outbox, took: Duration) {
        let mailboxes = &self.mailboxes;
        if !out.peers.is_empty() {
            self.transport.send(&out.peers);
            out.peers.clear();
        }
        mailboxes.wal_writer.leave(out.wal_writer.drain(..));
        mailboxes.raft.leave(out.raft.drain(..));
        mailboxes.apply.leave(out.apply.drain(..));
        mailboxes.backend.leave(out.backend.drain(..));
        let is_for_driver =
            |notice: &mut Notice| matches!(notice, Notice::Did(_) | Notice::SendSnapshot { .. });
        for notice in out.notices.extract_if(.., is_for_driver) {
            match notice {
                Notice::SendSnapshot { message, db } => self.transport.send_snapshot(*message, db.into_tx()),
                Notice::Did(work) => record(work, took),
                _ => {}
            }
        }
        if !out.notices.is_empty() {
            mailboxes.dispatcher.leave([Event::Notices(std::mem::take(&mut out.notices))]);
        }
    }
}

fn record(work: Work, took: Duration) {
    match work {
        Work::WalSync { bytes } => {
            metrics::WAL_SYNC_SECONDS.observe(took.as_secs_f64());
            metrics::WAL_BYTES.add(bytes as i64);
            if took > Duration::from_secs(1) {
                tracing::warn!(?took, "expected-duration" = "1s", "slow fdatasync");
            }
        }
        Work::Commit => metrics::COMMIT_SECONDS.observe(took.as_secs_f64()),
        Work::Apply { operation, succeeded, count } => {
            let success = if succeeded { "true" } else { "false" };
            let series = metrics::APPLY_SECONDS.with_label_values(&["v3", operation, success]);
            for _ in 0..count {
                series.observe(took.as_secs_f64());
            }
        }
        Work::Snapshot => {
            metrics::SNAPSHOT_SECONDS.observe(took.as_secs_f64());
            metrics::SNAPSHOT_SYNC_SECONDS.observe(took.as_secs_f64());
        }
        Work::Compaction(swept) => {
            metrics::COMPACTED_ROWS.inc_by(swept.rows_deleted);
            metrics::LAST_COMPACTION
                .set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64);
            tracing::info!(
                "compact-revision" = swept.revision,
                "number-of-keys-compacted" = swept.rows_deleted,
                "finished scheduled compaction"
            );
        }
    }
}
