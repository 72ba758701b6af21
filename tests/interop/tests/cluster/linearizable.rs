//! Leaders are killed, paused and cut off while clients work. porcupine checks that the calls on a few keys
//! are linearizable. Traffic like that of Kubernetes runs beside them, and is checked against what its
//! watchers see.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use fastrand::Rng;
use retcd_formats::etcdserverpb::compare::{CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{Compare, RequestOp, TxnRequest};
use retcd_interop::cluster::{Cluster, Links, MemberFault, RETCD, get, put};
use retcd_interop::{Client, Controllers};
use retcd_testkit::{for_seeds, project_root, wait_until};
use serde_json::{Value, json};
use tonic::Status;

const CLIENTS: usize = 6;
const KEYS: usize = 3;
/// Longer than a pause, so that calls which wait in a paused leader get their answers.
const PATIENCE: Duration = Duration::from_secs(4);

/// Has porcupine check a history. It says `Ok` if that is linearizable, and `Illegal` if not.
fn verdict(history: &[Value]) -> String {
    let mut checker = Command::new("go");
    checker.args(["run", "-buildvcs=false", "."]).current_dir(project_root().join("tests/interop/porcupine"));
    let mut checker = checker.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    checker.stdin.take().unwrap().write_all(&serde_json::to_vec(history).unwrap()).unwrap();
    String::from_utf8(checker.wait_with_output().unwrap().stdout).unwrap().trim().to_owned()
}

struct Recording {
    urls: Vec<String>,
    epoch: Instant,
    answered: AtomicUsize,
    is_over: AtomicBool,
}

impl Recording {
    /// Makes random calls through one member until the test is over. Returns them in the checker's format.
    fn run_client(&self, number: usize, mut rng: Rng) -> Vec<Value> {
        let client = Client::at(&self.urls[number % self.urls.len()]);
        let mut history = Vec::new();
        let mut last_seen = vec![String::new(); KEYS];
        let mut is_up = true;
        while !self.is_over.load(Relaxed) {
            let slot = rng.usize(..KEYS);
            let key = format!("k{slot}");
            let value = format!("{number}-{}", history.len());
            let expected = last_seen[slot].clone();
            // Each write of unknown outcome doubles the checker's work, so only reads probe a member that is down.
            let kind = if is_up {
                ["get", "get", "put", "swap"][rng.usize(..if expected.is_empty() { 3 } else { 4 })]
            } else {
                "get"
            };
            let start = self.epoch.elapsed().as_nanos() as i64;
            let outcome = call(&client, kind, &key, &expected, &value);
            is_up = outcome.is_ok();
            let end = if is_up { self.epoch.elapsed().as_nanos() as i64 } else { i64::MAX };
            let CallResult { value, swapped } = outcome.unwrap_or(CallResult { value, swapped: false });
            // A read that failed says nothing, but a write that failed may still take effect at any later time.
            if is_up || kind != "get" {
                history.push(json!({
                    "client": number, "key": key, "kind": kind, "value": value, "expected": expected,
                    "swapped": swapped, "known": is_up, "start": start, "end": end,
                }));
                last_seen[slot] = value;
            }
            self.answered.fetch_add(is_up.into(), Relaxed);
            // The pause varies the interleaving, and keeps the history short enough to check.
            std::thread::sleep(Duration::from_millis(rng.u64(..if is_up { 6 } else { 50 })));
        }
        history
    }

    fn wait_for_answers(&self, count: usize) {
        let goal = self.answered.load(Relaxed) + count;
        wait_until("more calls are answered", || (self.answered.load(Relaxed) >= goal).then_some(()));
    }
}

struct CallResult {
    /// The value that was read, or that was to be written.
    value: String,
    swapped: bool,
}

fn call(client: &Client, kind: &str, key: &str, expected: &str, value: &str) -> Result<CallResult, Status> {
    match kind {
        "get" => {
            let found = client.attempt(PATIENCE, client.kv().range(get(key)))?;
            let value = match found.kvs.first() {
                Some(kv) => String::from_utf8_lossy(&kv.value).into_owned(),
                None => String::new(),
            };
            Ok(CallResult { value, swapped: false })
        }
        "put" => {
            client.attempt(PATIENCE, client.kv().put(put(key, value)))?;
            Ok(CallResult { value: value.to_owned(), swapped: false })
        }
        _ => {
            let done = client.attempt(PATIENCE, client.kv().txn(swap(key, expected, value)))?;
            Ok(CallResult { value: value.to_owned(), swapped: done.succeeded })
        }
    }
}

/// A compare-and-swap of one key's value.
fn swap(key: &str, expected: &str, value: &str) -> TxnRequest {
    let target_union = Some(TargetUnion::Value(expected.to_owned().into()));
    let compare = Compare {
        key: key.to_owned().into(),
        target: CompareTarget::Value.into(),
        target_union,
        ..Default::default()
    };
    TxnRequest {
        compare: vec![compare],
        success: vec![RequestOp { request: Some(Request::RequestPut(put(key, value))) }],
        failure: Vec::new(),
    }
}

fn holds_under_faults(versions: [&str; 3]) {
    for_seeds(1, |rng| {
        let mut cluster = Cluster::unstarted(3);
        for member in cluster.iter_mut() {
            member.add_flags(&["--snapshot-count=200"]);
        }
        let links = Links::between(&mut cluster);
        cluster.start_all(&versions);
        let recording = Recording {
            urls: cluster.urls.clone(),
            epoch: Instant::now(),
            answered: 0.into(),
            is_over: false.into(),
        };
        let history: Vec<_> = std::thread::scope(|scope| {
            let recording = &recording;
            let seeds = (0..CLIENTS).map(|number| (number, rng.fork())).collect::<Vec<_>>();
            let clients: Vec<_> = seeds
                .into_iter()
                .map(|(number, rng)| scope.spawn(move || recording.run_client(number, rng)))
                .collect();
            // The clients must be told to end even after a panic, or the scope would wait for them for ever.
            let disturbed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                Controllers::run(&recording.urls, &mut rng.fork(), |controllers| {
                    for (leader, &version) in versions.iter().enumerate() {
                        for fault in MemberFault::ALL {
                            cluster.make_leader(leader);
                            recording.wait_for_answers(rng.usize(100..400));
                            fault.inject(&mut cluster, &links, leader);
                            cluster.leader_among(&[(leader + 1) % 3, (leader + 2) % 3]);
                            recording.wait_for_answers(rng.usize(20..100));
                            fault.heal(&mut cluster, &links, leader, version);
                            controllers.wait_for_writes(20);
                        }
                    }
                });
            }));
            recording.is_over.store(true, Relaxed);
            disturbed.unwrap();
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
        });
        cluster.assert_equal_hashes(&[0, 1, 2]);
        assert_eq!(verdict(&history), "Ok");
    });
}

#[test]
fn a_cluster_of_retcd() {
    holds_under_faults([RETCD; 3]);
}

#[test]
fn a_mix_with_3_7() {
    holds_under_faults([RETCD, "3.7", RETCD]);
}

#[test]
fn a_mix_with_3_5() {
    holds_under_faults(["3.5", RETCD, "3.5"]);
}

#[test]
fn the_checker_finds_a_stale_read() {
    let call = |kind, value, start| json!({"key": "k", "kind": kind, "value": value, "known": true, "start": start, "end": start + 1});
    assert_eq!(verdict(&[call("put", "a", 0), call("put", "b", 2), call("get", "a", 4)]), "Illegal");
}
