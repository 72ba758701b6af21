//! The simulated [`HealingHost`]. Each piece of work, each question and each answer takes a random time. That
//! is sometimes longer than an election, so that anything can happen in the middle of a heal.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use futures_channel::oneshot;
use parking_lot::Mutex;
use retcd_core::{FetchedDb, HealingHost, PeerDigest};
use retcd_formats::{LogIndex, Member, MemberId, Revision};
use retcd_snap::IncomingBackup;

/// The time that a step takes is drawn below one of these bounds.
const STEP_MILLIS_MAX: [u64; 8] = [2, 2, 10, 10, 50, 50, 300, 1500];
/// A sleep is cut into pieces of at most this length, so that a change of pace also shortens one that has
/// begun.
const SLEEP_PIECE: Duration = Duration::from_secs(1);

/// The host of one task.
pub struct SimHealingHost {
    surroundings: Arc<Mutex<Surroundings>>,
    /// How long the task has slept in all, which is its clock. The comparer pauses for many times as long as
    /// its work has taken, so a clock that counted the simulated delays would leave it one round in a run.
    slept: Mutex<Duration>,
}

/// What the hosts of one process share with the world.
pub struct Surroundings {
    now: Duration,
    /// How many times faster than the world's time a sleep passes.
    pub pace: u32,
    pub connected: BTreeSet<u64>,
    /// The questions that the world has yet to carry, each with the id of the peer to ask.
    pub questions: Vec<(u64, PeerQuestion)>,
    timers: Vec<(Duration, oneshot::Sender<()>)>,
    rng: Rng,
}

/// Dropping a question is to its asker like a connection that breaks.
pub enum PeerQuestion {
    Digest { revision: Revision, reply: PeerReply<PeerDigest> },
    Db { index_min: LogIndex, reply: PeerReply<SentDb> },
}

type PeerReply<T> = oneshot::Sender<Result<T, String>>;

#[derive(Clone)]
pub struct SentDb {
    pub backup: Bytes,
    pub is_vouched_for: bool,
}

impl Surroundings {
    pub fn new(now: Duration, rng: Rng) -> Surroundings {
        Surroundings {
            now,
            pace: 1,
            connected: BTreeSet::new(),
            questions: Vec::new(),
            timers: Vec::new(),
            rng,
        }
    }

    /// Wakes the tasks whose wait is over.
    pub fn advance_to(&mut self, now: Duration) {
        self.now = now;
        for (_, wake) in self.timers.extract_if(.., |(due, _)| *due <= now) {
            _ = wake.send(());
        }
    }

    fn start_timer(&mut self, time: Duration) -> oneshot::Receiver<()> {
        let (wake, timer) = oneshot::channel();
        self.timers.push((self.now + time, wake));
        timer
    }

    fn start_step(&mut self) -> oneshot::Receiver<()> {
        let millis_max = STEP_MILLIS_MAX[self.rng.usize(..STEP_MILLIS_MAX.len())];
        let time = Duration::from_millis(self.rng.u64(..millis_max));
        self.start_timer(time)
    }

    fn start_sleep(&mut self, time: Duration) -> oneshot::Receiver<()> {
        self.start_timer(time / self.pace)
    }
}

impl SimHealingHost {
    pub fn new(surroundings: &Arc<Mutex<Surroundings>>) -> SimHealingHost {
        SimHealingHost { surroundings: Arc::clone(surroundings), slept: Mutex::new(Duration::ZERO) }
    }

    pub async fn take_a_while(&self) {
        let timer = self.surroundings.lock().start_step();
        _ = timer.await;
    }

    async fn ask<T>(
        &self,
        peer: MemberId,
        question: PeerQuestion,
        answer: oneshot::Receiver<Result<T, String>>,
    ) -> Result<T, String> {
        self.take_a_while().await;
        self.surroundings.lock().questions.push((peer.0, question));
        let answer = answer.await;
        self.take_a_while().await;
        match answer {
            Ok(answer) if self.is_connected(peer) => answer,
            _ => Err("the connection has broken".to_owned()),
        }
    }
}

impl HealingHost for SimHealingHost {
    fn now(&self) -> Duration {
        *self.slept.lock()
    }

    async fn sleep(&self, time: Duration) {
        let mut left = time;
        while !left.is_zero() {
            let piece = left.min(SLEEP_PIECE);
            let timer = self.surroundings.lock().start_sleep(piece);
            _ = timer.await;
            left -= piece;
        }
        *self.slept.lock() += time;
    }

    async fn run_blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.take_a_while().await;
        work()
    }

    fn is_connected(&self, peer: MemberId) -> bool {
        self.surroundings.lock().connected.contains(&peer.0)
    }

    async fn digest_of(&self, peer: &Member, revision: Revision) -> Result<PeerDigest, String> {
        let (reply, answer) = oneshot::channel();
        self.ask(peer.id, PeerQuestion::Digest { revision, reply }, answer).await
    }

    async fn fetch_db(
        &self,
        peer: &Member,
        index_min: LogIndex,
        mut incoming: IncomingBackup,
    ) -> Result<FetchedDb, String> {
        let (reply, answer) = oneshot::channel();
        let sent = self.ask(peer.id, PeerQuestion::Db { index_min, reply }, answer).await?;
        incoming.write(&sent.backup).map_err(|error| error.to_string())?;
        let path = incoming.finish().map_err(|error| error.to_string())?;
        Ok(FetchedDb { path, is_vouched_for: sent.is_vouched_for })
    }
}
