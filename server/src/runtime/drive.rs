//! Running the stages: Raft as a task beside the peer transport, and the three that block on threads.
//!
//! Waking a thread costs more than a step with a few entries does. So in a lightly loaded member that
//! is the only voter, whoever has inputs for an idle Raft or apply stage borrows it for one step. A lone
//! put then goes from its connection to the journal and back. Such a member has no heartbeat to send,
//! and nobody waits for its journal who does not also wait for its apply.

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
    Applier, ApplyInput, Board, Consensus, Journal, Notice, Outbox, RaftInput, Stage, Storage, Work,
    request_text,
};
use retcd_formats::raftpb;
use retcd_peer::Transport;
use retcd_telemetry::metrics::events as metrics;
use tokio::sync::mpsc;

use super::Ending;
use super::dispatch::Event;
use super::mailbox::{Mail, Mailbox};

/// With more proposals under way, the stages are better off working side by side.
const LIGHT_LOAD_PROPOSALS_MAX: usize = 4;
/// While a commit is pending, storage looks for new batches this often instead of being woken for each.
const STORAGE_NAP: Duration = Duration::from_millis(5);
const SAMPLED_ENTRIES_MAX: usize = 4;

/// Where the effects of every stage go.
#[derive(Clone)]
pub(super) struct Wiring {
    pub mail: Arc<Mail>,
    pub board: Arc<Board>,
    pub transport: Arc<Transport>,
    pub endings: mpsc::UnboundedSender<Ending>,
    pub epoch: Instant,
    pub expected_apply_time: Duration,
    pub loans: Arc<Loans>,
}

/// The stages that may be borrowed. Each is locked from taking its inputs to delivering its effects,
/// which keeps both in order, and ends with its own thread.
pub(super) struct Loans {
    pub raft: Weak<Mutex<Consensus>>,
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
    fn inbox(mail: &Mail) -> &Mailbox<Self::Input>;

    /// Taken before a step, to say what it was working on if it turns out slow.
    fn sample(_: &[Self::Input]) -> EntrySample {
        EntrySample::default()
    }

    fn note_step(_: &Wiring, _took: Duration, _: &EntrySample) {}

    /// Runs on the stage's own thread after each step, with the effects still to be announced.
    fn follow_step(wiring: &Wiring, _deadline: Option<Duration>, _: &mut Outbox) {
        wiring.mail.wake_readers();
    }
}

impl Driven for Consensus {
    fn inbox(mail: &Mail) -> &Mailbox<Self::Input> {
        &mail.raft
    }
}

impl Driven for Journal {
    fn inbox(mail: &Mail) -> &Mailbox<Self::Input> {
        &mail.journal
    }

    fn follow_step(wiring: &Wiring, _: Option<Duration>, out: &mut Outbox) {
        let Loans { raft, apply, are_open } = &*wiring.loans;
        if are_open.load(Ordering::Relaxed) && wiring.is_sole_voter() {
            wiring.borrow(raft, out);
            wiring.borrow(apply, out);
            wiring.borrow(raft, out);
        }
        wiring.mail.wake_readers();
    }
}

impl Driven for Applier {
    fn inbox(mail: &Mail) -> &Mailbox<Self::Input> {
        &mail.apply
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

    fn note_step(wiring: &Wiring, took: Duration, sample: &EntrySample) {
        let expected = wiring.expected_apply_time;
        if took > expected {
            metrics::SLOW_APPLIES.inc();
            let request = Vec::from_iter(sample.first.iter().filter_map(request_text::of_entry)).join("; ");
            tracing::warn!(?took, "expected-duration" = ?expected, entries = sample.count, request, "apply request took too long");
        }
    }
}

impl Driven for Storage {
    fn inbox(mail: &Mail) -> &Mailbox<Self::Input> {
        &mail.storage
    }

    fn follow_step(wiring: &Wiring, deadline: Option<Duration>, _: &mut Outbox) {
        wiring.mail.wake_readers();
        thread::sleep(deadline.map_or(Duration::ZERO, |deadline| wiring.time_to(deadline).min(STORAGE_NAP)));
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Wiring {
    pub fn spawn_thread<S: Driven>(&self, name: &str, stage: Arc<Mutex<S>>) -> io::Result<JoinHandle<()>> {
        let wiring = self.clone();
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            let mut out = Outbox::default();
            loop {
                let stage = stage.lock();
                let wait = stage.deadline().map(|deadline| wiring.time_to(deadline));
                let inputs = match S::inbox(&wiring.mail).poll_take(&Context::from_waker(&waker)) {
                    Poll::Ready(None) => return,
                    Poll::Ready(Some(inputs)) => inputs,
                    Poll::Pending if wait == Some(Duration::ZERO) => Vec::new(),
                    Poll::Pending => {
                        drop(stage);
                        wait.map_or_else(thread::park, thread::park_timeout);
                        continue;
                    }
                };
                let deadline = wiring.step(stage, inputs, &mut out);
                S::follow_step(&wiring, deadline, &mut out);
            }
        })
    }

    pub async fn run_raft(self, raft: Arc<Mutex<Consensus>>, tick: Duration) {
        let (mut out, mut timer) = (Outbox::default(), pin!(tokio::time::sleep(Duration::ZERO)));
        let mut step_if_due = |context: &mut Context<'_>| {
            let raft = raft.lock();
            let deadline = raft.deadline().map(|deadline| self.epoch + deadline);
            if let Some(deadline) = deadline.filter(|deadline| *deadline != timer.deadline().into_std()) {
                timer.as_mut().reset(deadline.into());
            }
            let inputs = match self.mail.raft.poll_take(context) {
                Poll::Pending if deadline.is_some() => {
                    timer.as_mut().poll(context).map(|()| Some(Vec::new()))
                }
                taken => taken,
            };
            let Some(inputs) = ready!(inputs) else { return Poll::Ready(false) };
            let late = deadline.map_or(Duration::ZERO, |deadline| deadline.elapsed());
            if late > tick && self.board.is_leader() && !self.is_sole_voter() {
                metrics::HEARTBEATS_LATE.inc();
                tracing::warn!("exceeded-duration" = ?late, "leader failed to send out heartbeat on time; the host is short of CPU, or was paused");
            }
            let deadline = self.step(raft, inputs, &mut out);
            Consensus::follow_step(&self, deadline, &mut out);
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
        self.loans.are_open.store(is_light, Ordering::Relaxed);
        self.mail.raft.leave(inputs);
        if is_light {
            self.borrow(&self.loans.raft, out);
        }
        self.mail.wake_readers();
    }

    /// Steps the stage here and now, if it has inputs and nobody else is stepping it.
    fn borrow<S: Driven>(&self, stage: &Weak<Mutex<S>>, out: &mut Outbox) {
        let stage = stage.upgrade();
        let Some(stage) = stage.as_deref().and_then(Mutex::try_lock) else { return };
        let (inputs, known) = (S::inbox(&self.mail).take(), stage.deadline());
        if !inputs.is_empty()
            && let Some(deadline) = self.step(stage, inputs, out)
            && known.is_none_or(|known| deadline < known)
        {
            // Its own thread would sleep through that.
            S::inbox(&self.mail).rouse_reader();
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
            Err(halt) => {
                _ = self.endings.send(Ending::Halted(halt));
                self.mail.close();
            }
        }
        S::note_step(self, took, &sample);
        stage.deadline()
    }

    fn is_sole_voter(&self) -> bool {
        self.board.local_read_index().is_some()
    }

    fn time_to(&self, deadline: Duration) -> Duration {
        deadline.saturating_sub(self.epoch.elapsed())
    }

    fn deliver(&self, out: &mut Outbox, took: Duration) {
        let mail = &self.mail;
        if !out.peers.is_empty() {
            self.transport.send(&out.peers);
            out.peers.clear();
        }
        mail.journal.leave(out.journal.drain(..));
        mail.raft.leave(out.raft.drain(..));
        mail.apply.leave(out.apply.drain(..));
        mail.storage.leave(out.storage.drain(..));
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
            mail.dispatcher.leave([Event::Notices(std::mem::take(&mut out.notices))]);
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
