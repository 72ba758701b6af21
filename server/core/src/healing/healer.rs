//! Replaces a damaged or diverged db with a peer's.
//!
//! A db is taken only once it has passed its own checks, and either its source vouches for every page or
//! another member has the same hash. If any member contradicts it, or if this member has diverged, a majority
//! of the voters must have that hash. Failed attempts are repeated ever more slowly, and the number of heals
//! in a day is bounded, so a failing disk or a bug cannot make the member heal in a loop.

use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_channel::oneshot;
use retcd_disk::Stat;
use retcd_formats::{EtcdVersion, Member, MemberId, Program};
use retcd_mvcc::KvHash;

use super::witnesses::{connected_peers, prevails};
use super::{Digest, FenceCause, HealingHost, PeerDigest, ReplacementDb};
use crate::inputs::{ApplyInput, HealingInput, HealingReply};
use crate::{DataDir, Requester, SharedState};

/// How often a sound member looks whether damage has been found.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The pause after a failed attempt starts at this, and doubles with each further one.
const PAUSE_MIN: Duration = Duration::from_secs(1);
const PAUSE_MAX: Duration = Duration::from_secs(8);
/// The longest pause after an attempt that has made a peer send much of its db in vain.
const COSTLY_PAUSE_MAX: Duration = Duration::from_secs(600);
/// A transfer that breaks off is costly if it has brought more than this member's db divided by this.
const COSTLY_PART_DIVISOR: u64 = 4;
const HEALS_PER_DAY_MAX: usize = 3;
const DAY: Duration = Duration::from_secs(24 * 3600);
/// Before 3.5.3, the index in a running etcd's db can be ahead of its rows, and 3.4 stores no term with it.
const OLDEST_SOURCE_PATCH: u32 = 3;

pub struct Healer<H> {
    host: H,
    requester: Requester,
    dir: DataDir,
    /// When each swap of the last day ended, oldest first.
    recent_swaps: VecDeque<Duration>,
    /// Whether a db, or a good part of one, has arrived in the current attempt.
    has_fetched: bool,
    /// In how many attempts a db has arrived in vain since the member last needed no healing.
    costly_failures: u64,
}

/// What is wrong with this member's db.
struct Trouble {
    description: String,
    has_diverged: bool,
}

impl<H: HealingHost> Healer<H> {
    pub fn new(host: H, requester: &Requester, dir: &DataDir) -> Healer<H> {
        Healer {
            host,
            requester: requester.clone(),
            dir: dir.clone(),
            recent_swaps: VecDeque::new(),
            has_fetched: false,
            costly_failures: 0,
        }
    }

    /// Runs until it is dropped.
    pub async fn run(mut self) {
        let mut pause = POLL_INTERVAL;
        loop {
            self.host.sleep(pause).await;
            pause = POLL_INTERVAL;
            let Some(trouble) = self.trouble() else {
                // A snapshot from the leader heals a member too.
                self.forget_failures();
                continue;
            };
            if self.shared().condition.status().attempts_in_vain == 0 {
                tracing::error!(cause = trouble.description, "this member needs healing");
            }
            self.has_fetched = false;
            let start = self.host.now();
            match self.heal(&trouble).await {
                Ok(source) => self.note_heal(source, start),
                Err(_) if self.trouble().is_none() => {}
                Err(obstacle) => pause = self.note_failure(obstacle),
            }
        }
    }

    fn trouble(&self) -> Option<Trouble> {
        if let Some(fence) = self.shared().condition.status().fence {
            let has_diverged = fence.cause == FenceCause::Divergence;
            return Some(Trouble { description: fence.to_string(), has_diverged });
        }
        Some(Trouble { description: self.shared().damage()?, has_diverged: false })
    }

    /// Tries each peer in turn, and returns the one whose db is now in use.
    async fn heal(&mut self, trouble: &Trouble) -> Result<MemberId, String> {
        self.check_allowed()?;
        let generation = self.db_generation();
        let peers = connected_peers(self.shared(), &self.host);
        let mut obstacles = Vec::new();
        for source in &peers {
            if self.db_generation() != generation {
                // What is wrong with the db that is now in place, if anything, must be found out anew.
                break;
            }
            if let Err(obstacle) = self.check_source(source.id, &peers) {
                obstacles.push(format!("{}: {obstacle}", source.id));
                continue;
            }
            self.shared().condition.update(|status| status.is_healing = true);
            let outcome = self.heal_from(source, trouble).await;
            self.requester.scheduler.post_to_apply(ApplyInput::Healing(HealingInput::EndAttempt));
            let snaps = self.dir.snaps();
            self.host.run_blocking(move || snaps.discard_received_backup()).await;
            self.shared().condition.update(|status| status.is_healing = false);
            match outcome {
                Ok(()) => return Ok(source.id),
                Err(obstacle) => obstacles.push(format!("{}: {obstacle}", source.id)),
            }
        }
        if obstacles.is_empty() {
            return Err("no other member is connected".to_owned());
        }
        Err(format!("no member has given a db that can be used ({})", obstacles.join("; ")))
    }

    fn check_allowed(&mut self) -> Result<(), String> {
        if !self.requester.settings.heals {
            return Err("--self-heal is off".to_owned());
        }
        // Only a follower swaps its db, so some other member must be able to lead.
        if !self.shared().has_other_voters() {
            return Err("the cluster has no other voter".to_owned());
        }
        let now = self.host.now();
        self.recent_swaps.retain(|&swapped| now < swapped + DAY);
        if self.recent_swaps.len() >= HEALS_PER_DAY_MAX {
            return Err(format!(
                "it has healed {HEALS_PER_DAY_MAX} times within a day, so check its disk and its memory; a \
                 restart lets it heal again"
            ));
        }
        self.check_room()
    }

    /// The second db must never be the reason why the log cannot be written.
    fn check_room(&self) -> Result<(), String> {
        let disk = self.dir.disk();
        let db = self.dir.snaps().db_path();
        let needed_bytes = self.db_bytes()? + self.reserve_bytes();
        let free_bytes = disk.free_bytes(self.dir.snaps().path()).map_err(|error| error.to_string())?;
        if free_bytes < needed_bytes {
            return Err(format!(
                "the disk of {} needs {needed_bytes} bytes free for a second db",
                db.display()
            ));
        }
        Ok(())
    }

    fn db_bytes(&self) -> Result<u64, String> {
        match self.dir.disk().stat(&self.dir.snaps().db_path()).map_err(|error| error.to_string())? {
            Some(Stat::File { size }) => Ok(size),
            _ => Ok(0),
        }
    }

    /// The free space that is left to the log.
    fn reserve_bytes(&self) -> u64 {
        2 * self.requester.settings.wal_segment_bytes
    }

    /// Rules out a peer whose db could not be used, before it is made to send it.
    fn check_source(&self, source: MemberId, connected: &[Member]) -> Result<(), String> {
        match self.shared().peer_programs().get(source) {
            Some(Program::Retcd) => Ok(()),
            Some(Program::Etcd(release)) if release < EtcdVersion::V3_5.release(OLDEST_SOURCE_PATCH) => {
                Err(format!("it runs etcd {release}, and 3.5.{OLDEST_SOURCE_PATCH} or later is needed"))
            }
            Some(Program::Etcd(_)) if connected.len() < 2 => {
                Err("it runs etcd, and no third member is connected against which to check its db".to_owned())
            }
            Some(Program::Etcd(_)) => Ok(()),
            None => Err("it has not yet said what it runs".to_owned()),
        }
    }

    async fn heal_from(&mut self, source: &Member, trouble: &Trouble) -> Result<(), String> {
        let index_min = self.ask_apply(HealingInput::BeginAttempt).await?;
        let costly_bytes = self.db_bytes()? / COSTLY_PART_DIVISOR;
        let mut incoming = self.dir.snaps().receive_backup().map_err(|error| error.to_string())?;
        // The peer's db may be larger than this member's.
        incoming.keep_free(self.reserve_bytes());
        let arrived_bytes = incoming.arrived_bytes();
        let fetched = self.host.fetch_db(source, index_min, incoming).await;
        self.has_fetched |= fetched.is_ok() || arrived_bytes.load(Ordering::Relaxed) > costly_bytes;
        let fetched = fetched?;
        tracing::info!("remote-peer-id" = %source.id, "fetched a peer's db; checking it");

        let dir = self.dir.clone();
        let settings = self.requester.settings.clone();
        let path = fetched.path;
        let (db, hash) = self.host.run_blocking(move || ReplacementDb::open(&dir, &path, &settings)).await?;
        self.cross_check(hash, source.id, fetched.is_vouched_for, trouble).await?;
        db.confirm();
        let generation = self.db_generation();
        let outcome = self.ask_apply(|reply| HealingInput::Offer { db: Box::new(db), reply }).await;
        // A swap counts even if its db has gone bad at once, since that is how a loop would look.
        if self.db_generation() != generation {
            self.recent_swaps.push_back(self.host.now());
        }
        outcome
    }

    /// Asks the other members for their hashes, until the fetched db is known to be right.
    async fn cross_check(
        &self,
        hash: KvHash,
        source: MemberId,
        is_vouched_for: bool,
        trouble: &Trouble,
    ) -> Result<(), String> {
        let mut supporters = vec![source];
        let mut opponents = Vec::new();
        let mut silences = Vec::new();
        for witness in connected_peers(self.shared(), &self.host) {
            if witness.id == source {
                continue;
            }
            match self.host.digest_of(&witness, Digest::revision_to_ask(hash)).await {
                Ok(PeerDigest::Reached(theirs)) if !theirs.is_comparable_with(hash) => {
                    silences.push(format!("{} has moved on since", witness.id))
                }
                Ok(PeerDigest::Reached(theirs)) if theirs.keys_hash == hash.hash => {
                    supporters.push(witness.id)
                }
                Ok(_) => opponents.push(witness.id),
                Err(cause) => silences.push(format!("{} gave no hash: {cause}", witness.id)),
            }
            if !trouble.has_diverged && opponents.is_empty() && supporters.len() > 1 {
                return Ok(());
            }
        }
        if trouble.has_diverged || !opponents.is_empty() {
            if prevails(self.shared(), &supporters) {
                return Ok(());
            }
            return Err(format!("no majority has the hash of its db at revision {}", hash.revision));
        }
        if is_vouched_for {
            return Ok(());
        }
        silences.insert(0, "its db must be checked against another member's hash".to_owned());
        Err(silences.join(", and "))
    }

    async fn ask_apply<T>(&self, input: impl FnOnce(HealingReply<T>) -> HealingInput) -> Result<T, String> {
        let (reply, answer) = oneshot::channel();
        self.requester.scheduler.post_to_apply(ApplyInput::Healing(input(reply)));
        answer.await.unwrap_or_else(|_| Err("this member is stopping".to_owned()))
    }

    fn note_heal(&mut self, source: MemberId, start: Duration) {
        let now = self.host.now();
        self.forget_failures();
        self.shared().condition.update(|status| status.heals += 1);
        tracing::warn!(
            "remote-peer-id" = %source,
            took = ?(now - start),
            "healed this member with a peer's db"
        );
    }

    /// Returns how long to pause before the next attempt.
    fn note_failure(&mut self, obstacle: String) -> Duration {
        let before = self.shared().condition.status();
        if self.has_fetched || before.obstacle.as_ref() != Some(&obstacle) {
            tracing::error!(
                obstacle,
                advice = "it tries again by itself; if the obstacle stays, replace this member with `retcdctl \
                          member replace`, or stop it and run `retcdutl repair`",
                "cannot heal this member"
            );
        }
        self.shared().condition.update(|status| {
            status.obstacle = Some(obstacle);
            status.attempts_in_vain += 1;
            status.failed_attempts += 1;
        });
        let doubled = |times: u64| PAUSE_MIN * (1 << times.min(16));
        if self.has_fetched {
            self.costly_failures += 1;
            doubled(self.costly_failures - 1).min(COSTLY_PAUSE_MAX)
        } else {
            doubled(before.attempts_in_vain).min(PAUSE_MAX)
        }
    }

    fn forget_failures(&mut self) {
        self.costly_failures = 0;
        self.shared().condition.update(|status| {
            status.obstacle = None;
            status.attempts_in_vain = 0;
        });
    }

    fn db_generation(&self) -> u64 {
        self.shared().condition.status().db_generation
    }

    fn shared(&self) -> &SharedState {
        &self.requester.shared
    }
}
