//! The futures that the server runs as tasks: a member's healer, its comparer, and its answers to those of
//! its peers. They end with the process, so no peer keeps a dead member's files open.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use retcd_core::{Comparer, DataDir, DbForPeer, Healer, HealingHost, PeerDigest, Requester};
use retcd_formats::{LogIndex, Revision};
use retcd_snap::Backup;

use super::host::{PeerQuestion, SentDb, SimHealingHost, Surroundings};
use crate::wake_flag::WakeFlag;

pub struct HealingTasks {
    requester: Requester,
    surroundings: Arc<Mutex<Surroundings>>,
    tasks: Vec<HealingTask>,
}

struct HealingTask {
    /// It ends with the db that it has sent, if any.
    future: Pin<Box<dyn Future<Output = Option<SentDb>>>>,
    wake_flag: WakeFlag,
}

impl HealingTasks {
    pub fn new(requester: &Requester, dir: &DataDir, now: Duration, seed: u64) -> HealingTasks {
        let surroundings = Arc::new(Mutex::new(Surroundings::new(now, Rng::with_seed(seed))));
        let healer = Healer::new(SimHealingHost::new(&surroundings), requester, dir);
        let comparer = Comparer::new(SimHealingHost::new(&surroundings), requester);
        let mut tasks = HealingTasks { requester: requester.clone(), surroundings, tasks: Vec::new() };
        tasks.spawn(async move {
            healer.run().await;
            None
        });
        tasks.spawn(async move {
            comparer.run().await;
            None
        });
        tasks
    }

    pub fn set_connected(&self, peers: BTreeSet<u64>) {
        self.surroundings.lock().connected = peers;
    }

    /// Makes the pauses of the healer and the comparer pass this many times faster. They can last for
    /// minutes.
    pub fn set_pace(&self, pace: u32) {
        self.surroundings.lock().pace = pace;
    }

    /// Polls the tasks that have been woken, and returns the dbs that they have sent.
    pub fn poll(&mut self, now: Duration) -> Vec<SentDb> {
        self.surroundings.lock().advance_to(now);
        let mut sent_dbs = Vec::new();
        self.tasks.retain_mut(|task| {
            if !task.wake_flag.take() {
                return true;
            }
            let mut context = Context::from_waker(&task.wake_flag.waker);
            let Poll::Ready(sent) = task.future.as_mut().poll(&mut context) else { return true };
            sent_dbs.extend(sent);
            false
        });
        sent_dbs
    }

    /// The questions that this member has for its peers, each with the id of the one to ask.
    pub fn take_questions(&self) -> Vec<(u64, PeerQuestion)> {
        std::mem::take(&mut self.surroundings.lock().questions)
    }

    /// Begins to answer a peer's question.
    pub fn answer(&mut self, question: PeerQuestion) {
        let requester = self.requester.clone();
        let host = SimHealingHost::new(&self.surroundings);
        self.spawn(async move {
            match question {
                PeerQuestion::Digest { revision, reply } => {
                    let answer = digest(&requester, &host, revision).await;
                    _ = reply.send(answer);
                    None
                }
                PeerQuestion::Db { index_min, reply } => {
                    let answer = backup(&requester, &host, index_min).await;
                    _ = reply.send(answer.clone());
                    answer.ok()
                }
            }
        });
    }

    fn spawn(&mut self, future: impl Future<Output = Option<SentDb>> + 'static) {
        self.tasks.push(HealingTask { future: Box::pin(future), wake_flag: WakeFlag::new() });
    }
}

async fn digest(
    requester: &Requester,
    host: &SimHealingHost,
    revision: Revision,
) -> Result<PeerDigest, String> {
    let state = requester.state_for_peer().await?;
    host.run_blocking(move || PeerDigest::of(&state, revision)).await
}

async fn backup(requester: &Requester, host: &SimHealingHost, index_min: LogIndex) -> Result<SentDb, String> {
    let DbForPeer { reader, is_vouched_for } = requester.db_for_peer(index_min).await?;
    let mut backup = Backup::new(reader.into_tx());
    // The copy is made in two halves that meet within a page, and the member goes on committing between them.
    let half_bytes = backup.total_bytes() as usize / 2 + 1;
    let mut bytes = Vec::new();
    while let Some(chunk) = backup.next_chunk(half_bytes).map_err(|error| error.to_string())? {
        let is_first = bytes.is_empty();
        bytes.extend_from_slice(&chunk);
        if is_first {
            host.take_a_while().await;
        }
    }
    Ok(SentDb { backup: bytes.into(), is_vouched_for })
}
