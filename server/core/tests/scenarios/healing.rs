//! Runs the healer of a scenario's member. Its work takes no time, and its peers answer as soon as they can.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use retcd_core::{DataDir, DbForPeer, FetchedDb, Healer, HealingHost, PeerDigest, Requester};
use retcd_formats::{LogIndex, Member, MemberId, Revision};
use retcd_snap::{Backup, IncomingBackup};

pub struct ScriptedHealer {
    future: Pin<Box<dyn Future<Output = ()>>>,
    surroundings: Arc<Mutex<ScriptedSurroundings>>,
}

#[derive(Default)]
struct ScriptedSurroundings {
    now: Duration,
    /// The members that can be reached. This is empty between two polls, so that it keeps no stopped member
    /// alive.
    peers: BTreeMap<MemberId, Requester>,
    output: Vec<String>,
}

struct ScriptedHealingHost {
    id: u64,
    surroundings: Arc<Mutex<ScriptedSurroundings>>,
}

impl ScriptedHealer {
    pub fn new(id: u64, requester: &Requester, dir: &DataDir) -> ScriptedHealer {
        let surroundings = Arc::new(Mutex::new(ScriptedSurroundings::default()));
        let host = ScriptedHealingHost { id, surroundings: Arc::clone(&surroundings) };
        ScriptedHealer { future: Box::pin(Healer::new(host, requester, dir).run()), surroundings }
    }

    /// Lets the healer go as far as it can, and returns the lines that tell what it has done.
    pub fn poll(&mut self, now: Duration, peers: BTreeMap<MemberId, Requester>) -> Vec<String> {
        *self.surroundings.lock() = ScriptedSurroundings { now, peers, output: Vec::new() };
        let polled = self.future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        assert!(polled.is_pending(), "a healer runs until it is dropped");
        std::mem::take(&mut *self.surroundings.lock()).output
    }
}

impl ScriptedHealingHost {
    fn requester_of(&self, peer: &Member) -> Result<Requester, String> {
        self.surroundings.lock().peers.get(&peer.id).cloned().ok_or_else(|| "it cannot be reached".to_owned())
    }

    fn say(&self, line: String) {
        self.surroundings.lock().output.push(line);
    }
}

impl HealingHost for ScriptedHealingHost {
    fn now(&self) -> Duration {
        self.surroundings.lock().now
    }

    async fn sleep(&self, time: Duration) {
        let end = self.now() + time;
        poll_fn(|_| if self.now() < end { Poll::Pending } else { Poll::Ready(()) }).await;
    }

    async fn run_blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        work()
    }

    fn is_connected(&self, peer: MemberId) -> bool {
        self.surroundings.lock().peers.contains_key(&peer)
    }

    async fn digest_of(&self, peer: &Member, revision: Revision) -> Result<PeerDigest, String> {
        let requester = self.requester_of(peer)?;
        self.say(format!("m{} asks m{} for its hash at rev={revision}", self.id, peer.id.0));
        let state = requester.state_for_peer().await?;
        PeerDigest::of(&state, revision)
    }

    async fn fetch_db(
        &self,
        peer: &Member,
        index_min: LogIndex,
        mut incoming: IncomingBackup,
    ) -> Result<FetchedDb, String> {
        let requester = self.requester_of(peer)?;
        self.say(format!("m{} asks m{} for a db that has entry {index_min}", self.id, peer.id.0));
        let DbForPeer { reader, is_vouched_for } = requester.db_for_peer(index_min).await?;
        let mut backup = Backup::new(reader.into_tx());
        while let Some(chunk) = backup.next_chunk(usize::MAX).map_err(|error| error.to_string())? {
            incoming.write(&chunk).unwrap();
        }
        Ok(FetchedDb { path: incoming.finish().unwrap(), is_vouched_for })
    }
}
