//! Running the stages: Raft as a task beside the peer transport, and the three that block on threads.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant, SystemTime};

use retcd_core::{Board, Consensus, Notice, Outbox, Stage, Work};
use retcd_metrics::events as metrics;
use retcd_peer::Transport;
use tokio::sync::mpsc;

use super::Ending;
use super::dispatch::Event;
use super::mailbox::{Mail, Mailbox};

/// Where the effects of every stage go.
#[derive(Clone)]
pub(super) struct Wiring {
    pub mail: Arc<Mail>,
    pub transport: Arc<Transport>,
    pub endings: mpsc::UnboundedSender<Ending>,
    pub epoch: Instant,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Wiring {
    /// `timed` hears how long each step took.
    pub fn spawn_thread<S: Stage + 'static>(
        &self,
        name: &str,
        mut stage: S,
        inbox: fn(&Mail) -> &Mailbox<S::Input>,
        timed: impl Fn(Duration) + Send + 'static,
    ) -> std::io::Result<JoinHandle<()>> {
        let wiring = self.clone();
        thread::Builder::new().name(name.to_owned()).spawn(move || {
            let waker = Waker::from(Arc::new(Unpark(thread::current())));
            let mut out = Outbox::default();
            loop {
                let wait = |deadline: Duration| deadline.saturating_sub(wiring.epoch.elapsed());
                match inbox(&wiring.mail).poll_take(&Context::from_waker(&waker)) {
                    Poll::Ready(None) => return,
                    Poll::Ready(Some(inputs)) => timed(wiring.step(&mut stage, inputs, &mut out)),
                    Poll::Pending => match stage.deadline().map(wait) {
                        Some(Duration::ZERO) => timed(wiring.step(&mut stage, Vec::new(), &mut out)),
                        Some(wait) => thread::park_timeout(wait),
                        None => thread::park(),
                    },
                }
            }
        })
    }

    pub async fn run_raft(self, mut raft: Consensus, board: Arc<Board>, tick: Duration) {
        let (mut out, mut timer) = (Outbox::default(), pin!(tokio::time::sleep(Duration::ZERO)));
        loop {
            let deadline = raft.deadline().map(|deadline| self.epoch + deadline);
            if let Some(deadline) = deadline.filter(|deadline| *deadline != timer.deadline().into_std()) {
                timer.as_mut().reset(deadline.into());
            }
            let inputs = poll_fn(|context| match self.mail.raft.poll_take(context) {
                Poll::Pending if deadline.is_some() => {
                    timer.as_mut().poll(context).map(|()| Some(Vec::new()))
                }
                taken => taken,
            });
            let Some(inputs) = inputs.await else { return };
            let late = deadline.map_or(Duration::ZERO, |deadline| deadline.elapsed());
            if late > tick && board.is_leader() && board.local_read_index().is_none() {
                metrics::HEARTBEATS_LATE.inc();
                tracing::warn!("exceeded-duration" = ?late, "leader failed to send out heartbeat on time; the host is short of CPU, or was paused");
            }
            self.step(&mut raft, inputs, &mut out);
            // However busy the mailbox is, the peers' sockets get their turn.
            tokio::task::consume_budget().await;
        }
    }

    fn step<S: Stage>(&self, stage: &mut S, inputs: Vec<S::Input>, out: &mut Outbox) -> Duration {
        let now = self.epoch.elapsed();
        let stepped = stage.step(inputs, now, out);
        let took = self.epoch.elapsed() - now;
        match stepped {
            Ok(()) => self.deliver(out, took),
            Err(halt) => {
                _ = self.endings.send(Ending::Halted(halt));
                self.mail.close();
            }
        }
        took
    }

    fn deliver(&self, out: &mut Outbox, took: Duration) {
        let mail = &self.mail;
        if !out.peers.is_empty() {
            self.transport.send(&out.peers);
            out.peers.clear();
        }
        mail.journal.post(out.journal.drain(..));
        mail.raft.post(out.raft.drain(..));
        mail.apply.post(out.apply.drain(..));
        mail.storage.post(out.storage.drain(..));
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
            mail.dispatcher.post([Event::Notices(std::mem::take(&mut out.notices))]);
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
        Work::Snapshot => metrics::SNAPSHOT_SECONDS.observe(took.as_secs_f64()),
        Work::Defragmentation => metrics::DEFRAGMENT_SECONDS.observe(took.as_secs_f64()),
        Work::Compaction(swept) => {
            metrics::COMPACTED_ROWS.inc_by(swept.rows_deleted);
            metrics::LAST_COMPACTION
                .set(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64);
            tracing::info!(
                "compact-revision" = swept.revision,
                rows = swept.rows_deleted,
                "finished scheduled compaction"
            );
        }
    }
}
