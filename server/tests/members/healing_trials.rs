//! Seeded trials in which a byte, a sector or a page of one member's db is flipped, zeroed, misplaced or left
//! stale, while the member runs or is down. No read, watcher or backup may get a wrong byte, and the member
//! must end with its peers' hash. What is right is asked of a member that has not been harmed.
//!
//! `RETCD_SEED_FACTOR=125` makes 1,000 trials. They share one cluster, so a seed that is replayed alone may
//! meet another page than it did after the seeds before it.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;
use futures_util::{StreamExt, stream};
use retcd_disk::OsDisk;
use retcd_formats::Revision;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::{
    CompactionRequest, HashKvRequest, PutRequest, RangeRequest, WatchCreateRequest, WatchRequest,
};
use retcd_formats::mvccpb::{Event, KeyValue};
use retcd_interop::Client;
use retcd_interop::cluster::{Cluster, PATIENCE, RETCD, get, put, server};
use retcd_mvcc::{CommittedDb, OfflineStore};
use retcd_snap::{Trailer, verify_backup};
use retcd_testkit::{Member, for_seeds, wait_until};
use tonic::{Code, Response, Status};

/// The db is committed only when a trial asks for that, so it stands still while it is harmed.
const FLAGS: [&str; 4] =
    ["--backend-batch-interval=1h", "--unsafe-no-fsync", "--heartbeat-interval=25", "--election-timeout=250"];
const KEYS: u8 = 24;
const PUTS_PER_BATCH: usize = 12;
/// A member heals this often in a day, unless it is restarted.
const HEALS_PER_START_MAX: usize = 3;
const SECTOR_BYTES: usize = 512;
const META_PAGES: usize = 2;
const SHA256_BYTES: usize = 32;

#[derive(Clone, Copy, Debug)]
enum HarmKind {
    Flipped,
    Zeroed,
    /// It holds what belongs in another page.
    Misplaced,
    /// The last writes to it were lost.
    Stale,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum VictimState {
    Running,
    Stopped,
    Killed,
}

/// What a sound member gives for the revisions from `compacted` to `revision`.
struct ExpectedAnswers {
    compacted: i64,
    revision: i64,
    oldest_pairs: Vec<KeyValue>,
    newest_pairs: Vec<KeyValue>,
    events: Vec<Event>,
    hash: u32,
}

#[test]
fn no_harm_to_a_db_reaches_a_client_and_the_member_ends_with_the_right_hash() {
    let mut cluster = Cluster::of(&[RETCD; 3], &FLAGS);
    let mut heals_since_start = [0; 3];
    for_seeds(8, |rng| {
        let victim = rng.usize(..3);
        let states = [VictimState::Running, VictimState::Running, VictimState::Stopped, VictimState::Killed];
        let state = rng.choice(states).unwrap();
        if state != VictimState::Running {
            heals_since_start[victim] = 0;
        } else if heals_since_start[victim] == HEALS_PER_START_MAX {
            cluster.swap(victim, RETCD, &[]);
            heals_since_start[victim] = 0;
        }
        run_trial(&mut cluster, victim, state, rng);
        // With a bad meta page the member may heal, but need not.
        if !cluster[victim].kept_dbs().is_empty() {
            heals_since_start[victim] += 1;
            cluster[victim].delete_kept_dbs();
        }
    });
}

fn run_trial(cluster: &mut Cluster, victim: usize, state: VictimState, rng: &mut Rng) {
    let sound = (victim + 1) % 3;
    let sound_client = cluster.client(sound);
    let compacted = cluster.write(sound, 1);
    compact(&cluster.client(victim), compacted);
    write_batch(&sound_client, rng);
    cluster.flush(victim);
    let earlier_db = fs::read(cluster[victim].db()).unwrap();
    let revision = write_batch(&sound_client, rng);
    cluster.flush(victim);
    let expected = ExpectedAnswers::of(&sound_client, compacted, revision);

    match state {
        VictimState::Running => {}
        VictimState::Stopped => _ = cluster[victim].stop(),
        VictimState::Killed => _ = cluster[victim].kill(),
    }
    println!("member {victim} is {state:?}");
    let must_heal = harm(&cluster[victim].db(), &earlier_db, rng);
    if state != VictimState::Running {
        cluster[victim].spawn(&server(RETCD), &[]);
    }
    if rng.bool() {
        // These writes are committed on top of the harm, or fail to be.
        write_batch(&sound_client, rng);
    }

    let client = cluster.client(victim);
    wait_until("the member gives every answer", || {
        let outcomes = [
            expected.check_reads(&client),
            expected.check_watch(&client),
            expected.check_backup(&client, &cluster[victim]),
        ];
        outcomes.iter().all(Result::is_ok).then_some(())
    });
    // A backup holds every page that is in use, so it can succeed only once the harmed db has been replaced.
    assert!(!must_heal || !cluster[victim].kept_dbs().is_empty(), "the harm went unnoticed");
    cluster[victim].wait_for_metric("retcd_heal_in_progress", 0.0);
    cluster[victim].wait_ready();
    cluster.assert_equal_hashes(&[sound, victim, (victim + 2) % 3]);
    for n in cluster.all() {
        assert!(n == victim || cluster[n].kept_dbs().is_empty(), "member {n} has healed without a cause");
    }
}

/// Keeps the db small, so that a trial costs the same however many came before it.
fn compact(client: &Client, revision: i64) {
    wait_until("the compaction is done", || {
        let outcome =
            client.attempt(PATIENCE, client.kv().compact(CompactionRequest { revision, physical: true }));
        // An earlier attempt may have taken effect without an answer.
        let is_done = outcome.err().is_none_or(|status| status.message().contains("has been compacted"));
        is_done.then_some(())
    });
}

/// Returns the revision of the last put. Some values are long enough for overflow pages.
fn write_batch(client: &Client, rng: &mut Rng) -> i64 {
    let mut revision = 0;
    for _ in 0..PUTS_PER_BATCH {
        let len = if rng.u8(..12) == 0 { rng.usize(5_000..10_000) } else { rng.usize(1..800) };
        let mut value = vec![0; len];
        rng.fill(&mut value);
        let request = PutRequest { value: value.into(), ..put(&format!("trial{}", rng.u8(..KEYS)), "") };
        let written = wait_until("a put is answered", || {
            client.attempt(PATIENCE, client.kv().put(request.clone())).ok()
        });
        revision = written.header.unwrap().revision;
    }
    revision
}

/// Changes some bytes of a page that is in use. Returns whether only healing makes up for that, which it does
/// for any but a meta page. `earlier_db` is the same file, a commit or two ago.
fn harm(db: &Path, earlier_db: &[u8], rng: &mut Rng) -> bool {
    let committed = CommittedDb::inspect(&OsDisk, db).unwrap();
    let tx = committed.reader.tx();
    let page_bytes = tx.page_size() as usize;
    let free_pages = tx.free_pages().unwrap();
    let used_pages = Vec::from_iter((0..tx.pages_present()).filter(|id| !free_pages.contains(id)));
    let pick_page = |rng: &mut Rng| used_pages[rng.usize(..used_pages.len())] as usize;
    let sound_db = fs::read(db).unwrap();

    let kind =
        rng.choice([HarmKind::Flipped, HarmKind::Zeroed, HarmKind::Misplaced, HarmKind::Stale]).unwrap();
    let len = rng.choice([1, SECTOR_BYTES, page_bytes]).unwrap();
    // Zeros over zeros are no harm, and neither is a stale copy of what has not changed. So places are tried
    // until the bytes differ.
    loop {
        let page = pick_page(rng);
        let offset_in_page = rng.usize(..page_bytes / len) * len;
        let offset = page * page_bytes + offset_in_page;
        let right = &sound_db[offset..][..len];
        let wrong = match kind {
            HarmKind::Flipped => Vec::from_iter(right.iter().map(|byte| *byte ^ (1_u8 << rng.u8(..8)))),
            HarmKind::Zeroed => vec![0; len],
            HarmKind::Misplaced => sound_db[pick_page(rng) * page_bytes + offset_in_page..][..len].to_vec(),
            HarmKind::Stale => earlier_db.get(offset..offset + len).map_or(vec![0; len], <[u8]>::to_vec),
        };
        if wrong != right {
            println!("{kind:?}: {len} bytes at byte {offset_in_page} of page {page}");
            fs::File::options().write(true).open(db).unwrap().write_all_at(&wrong, offset as u64).unwrap();
            return page >= META_PAGES;
        }
    }
}

/// Each check panics at a wrong answer, and fails if the member gives none.
impl ExpectedAnswers {
    fn of(client: &Client, compacted: i64, revision: i64) -> ExpectedAnswers {
        wait_until("a sound member answers", || {
            let mut events = Vec::new();
            watch(client, compacted + 1, revision, &mut events).ok()?;
            let hashed =
                client.attempt(PATIENCE, client.maintenance().hash_kv(HashKvRequest { revision })).ok()?;
            Some(ExpectedAnswers {
                compacted,
                revision,
                oldest_pairs: list(client, compacted).ok()?,
                newest_pairs: list(client, revision).ok()?,
                events,
                hash: hashed.hash,
            })
        })
    }

    /// Reads each key by itself, which also reaches the sound pages of a damaged db, and then lists them.
    fn check_reads(&self, client: &Client) -> Result<(), Status> {
        for pair in &self.newest_pairs {
            let request =
                RangeRequest { key: pair.key.clone(), revision: self.revision, ..Default::default() };
            match client.attempt(PATIENCE, client.kv().range(request)) {
                Ok(found) => assert_eq!(found.kvs, std::slice::from_ref(pair)),
                Err(status) if status.code() == Code::DeadlineExceeded => return Err(status),
                // The list below fails too, if this key is still unreadable by then.
                Err(_) => {}
            }
        }
        assert_eq!(list(client, self.revision)?, self.newest_pairs);
        assert_eq!(list(client, self.compacted)?, self.oldest_pairs);
        Ok(())
    }

    fn check_watch(&self, client: &Client) -> Result<(), Status> {
        let mut events = Vec::new();
        let outcome = watch(client, self.compacted + 1, self.revision, &mut events);
        assert!(self.events.starts_with(&events), "the watcher got {events:?}");
        outcome
    }

    fn check_backup(&self, client: &Client, member: &Member) -> Result<(), Status> {
        let backup = client.backup(PATIENCE)?;
        let path = member.scratch().join("backup.db");
        fs::write(&path, &backup).unwrap();
        assert_eq!(verify_backup(&OsDisk, &path).unwrap(), Trailer::Verified);
        fs::write(&path, &backup[..backup.len() - SHA256_BYTES]).unwrap();
        let committed = CommittedDb::inspect(&OsDisk, &path).unwrap();
        let problems = committed.reader.tx().check();
        assert!(problems.is_empty(), "{problems:?}");
        let store = OfflineStore::new(Arc::new(committed), None).unwrap();
        assert_eq!(store.hash_kv(Revision(self.revision)).unwrap().hash, self.hash, "the hash of the backup");
        Ok(())
    }
}

fn list(client: &Client, revision: i64) -> Result<Vec<KeyValue>, Status> {
    let all = RangeRequest { range_end: "\0".into(), revision, ..get("\0") };
    Ok(client.attempt(PATIENCE, client.kv().range(all))?.kvs)
}

/// Adds the events of the revisions from `first` to `last` to `events`. After a failure, that has those which
/// came before it.
fn watch(client: &Client, first: i64, last: i64, events: &mut Vec<Event>) -> Result<(), Status> {
    let key = "\0".into();
    let range_end = "\0".into();
    let create =
        WatchCreateRequest { key, range_end, start_revision: first, prev_kv: true, ..Default::default() };
    let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
    client.attempt(PATIENCE, async {
        let requests = stream::iter([request]).chain(stream::pending());
        let mut answers = client.watch().watch(requests).await?.into_inner();
        loop {
            let answer =
                answers.message().await?.ok_or_else(|| Status::unavailable("the stream has ended"))?;
            assert!(!answer.canceled, "{answer:?}");
            for event in answer.events {
                // Each revision of a trial has one event.
                let is_last = event.kv.as_ref().unwrap().mod_revision >= last;
                events.push(event);
                if is_last {
                    return Ok(Response::new(()));
                }
            }
        }
    })
}
