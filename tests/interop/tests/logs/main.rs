//! Shows that retcd logs a line for each event that etcd logs one for, because people and scripts search logs
//! for etcd's lines.

mod life;

use std::collections::{BTreeMap, BTreeSet};

use retcd_testkit::{peer, program};
use serde_json::Value;

const NOT_IN_RETCD: &str = include_str!("not_in_retcd.txt");
/// Some events happen by chance, such as a split vote. The life is repeated while etcd has had one that retcd has
/// not. An event is missing if etcd has it in every life, and retcd in none.
const LIVES_MAX: usize = 4;
/// Parts of events that hang on a race which etcd nearly always runs one way, and retcd only sometimes. For these it
/// is enough that the program holds the text.
const RACES: [&str; 5] = [
    "lease is not expired",
    "message with higher term",
    "changed leader from",
    "resending ReadIndex",
    "from removed member",
];

/// The fields that people and scripts read. Both servers must have them.
const FIELDS: [(&str, &[&str]); 14] = [
    (
        "starting an etcd server",
        &[
            "name",
            "data-dir",
            "snapshot-count",
            "listen-client-urls",
            "initial-cluster",
            "quota-backend-bytes",
        ],
    ),
    (
        "request stats",
        &[
            "start time",
            "time spent",
            "remote",
            "response type",
            "request size",
            "response count",
            "response size",
            "request content",
        ],
    ),
    ("apply request took too long", &["took", "expected-duration", "prefix", "request", "response"]),
    ("failed to apply request", &["request", "error"]),
    ("granted a role to a user", &["user-name", "user-roles", "added-role-name"]),
    ("granted/updated a permission to a user", &["user-name", "permission-name", "key", "range-end"]),
    ("saved snapshot to disk", &["snapshot-index"]),
    ("sent database snapshot", &["snapshot-index", "remote-peer-id", "bytes"]),
    (
        "added member",
        &["cluster-id", "local-member-id", "added-peer-id", "added-peer-peer-urls", "added-peer-is-learner"],
    ),
    ("removed member", &["removed-remote-peer-id", "removed-remote-peer-urls"]),
    ("leadership transfer finished", &["old-leader-member-id", "new-leader-member-id", "took"]),
    (
        "established TCP streaming connection with remote peer",
        &["stream-reader-type", "stream-writer-type", "remote-peer-id"],
    ),
    ("rejected connection on peer endpoint", &["remote-addr", "error"]),
    (
        "request sent was ignored by remote peer due to cluster ID mismatch",
        &["remote-peer-cluster-id", "error"],
    ),
];

/// Lines, by their message without its numbers.
#[derive(Default)]
struct Events(BTreeMap<String, Vec<Value>>);

#[test]
fn retcd_logs_each_event_that_etcd_logs() {
    let binary = std::fs::read(program("retcd")).unwrap();
    let text = String::from_utf8_lossy(&binary);
    assert!(RACES.iter().all(|part| text.contains(part)));

    let mut etcd = Events::default();
    let mut retcd = Events::default();
    let mut missing: Option<BTreeSet<String>> = None;
    for _ in 0..LIVES_MAX {
        let in_this_life = etcd.add(&life::run(&peer("3.7", "etcd")));
        let log = life::run(&program("retcd"));
        for secret in [life::PASSWORD, life::VALUE] {
            assert!(!log.contains(secret), "{secret} is in the log");
        }
        retcd.add(&log);
        let missing = missing.get_or_insert_with(|| in_this_life.clone());
        missing.retain(|event| {
            let is_excused = exceptions().any(|pattern| matches(pattern, event))
                || RACES.iter().any(|part| event.contains(part));
            in_this_life.contains(event) && !retcd.0.contains_key(event) && !is_excused
        });
        if missing.is_empty() {
            break;
        }
        println!("not yet seen in retcd: {missing:#?}");
    }
    assert_eq!(missing, Some(BTreeSet::new()));

    for (event, fields) in FIELDS {
        for (server, events) in [("etcd", &etcd), ("retcd", &retcd)] {
            for field in fields {
                assert!(
                    events.of(event).iter().any(|line| !line[field].is_null()),
                    "{server}: no {field} in {event}"
                );
            }
        }
    }
    assert_retcd_says_more(&retcd);
}

fn assert_retcd_says_more(retcd: &Events) {
    let has = |event: &str, fields: &[(&str, &str)]| {
        let contains = |line: &Value, field: &str, text| match &line[field] {
            Value::String(value) => value.contains(text),
            other => other.to_string().contains(text),
        };
        let lines = retcd.of(event);
        let is_found =
            lines.iter().any(|line| fields.iter().all(|(field, text)| contains(line, field, *text)));
        assert!(is_found, "no line has {fields:?}: {lines:#?}");
    };
    has("starting an etcd server", &[("non-default-settings", "bcrypt-cost=4")]);
    has("request stats", &[("request content", r#"put:<key:"/registry/pods/slow\n\"" value_size:10>"#)]);
    has("request stats", &[("request content", r#"key:"/registry/" range_end:"/registry0""#)]);
    has(
        "failed to apply request",
        &[("user", "app"), ("request", "/app/denied"), ("error", "permission denied")],
    );
    has("deleted a user", &[("user-name", "app"), ("by", "root")]);
    has("alarm raised", &[("alarm", "NOSPACE"), ("from-name", "m"), ("raised-before-start", "true")]);
    has("alarm disarmed", &[("alarm", "NOSPACE")]);
    has("rejected connection on peer endpoint", &[("listen-url", "https://127.0.0.1:")]);
    has("raft.node: N elected leader N at term N", &[("leader-name", "m")]);
    for reason in ["a majority has not answered", "the leader has sent nothing", "the leader is handing over"]
    {
        has("raft.node: N lost leader N at term N", &[("reason", reason), ("old-leader-name", "m")]);
    }
}

impl Events {
    /// Returns the events that this log has.
    fn add(&mut self, log: &str) -> BTreeSet<String> {
        let mut added = BTreeSet::new();
        // A member that was killed may have written half a line.
        for line in log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()) {
            let event = without_numbers(line["msg"].as_str().unwrap());
            added.insert(event.clone());
            self.0.entry(event).or_default().push(line);
        }
        added
    }

    #[track_caller]
    fn of(&self, event: &str) -> &[Value] {
        self.0.get(event).unwrap_or_else(|| panic!("{event:?} was not logged"))
    }
}

/// Raft's messages hold terms, indexes, ids, and lists of ids.
fn without_numbers(message: &str) -> String {
    let mut text = String::new();
    for piece in message.split_inclusive(|c: char| !c.is_ascii_alphanumeric()) {
        let word = piece.trim_end_matches(|c: char| !c.is_ascii_alphanumeric());
        let is_id = word.len() > 10 && word.chars().all(|c| c.is_ascii_hexdigit());
        let is_number = is_id || word.parse::<u64>().is_ok();
        text.push_str(if is_number { "N" } else { word });
        text.push_str(&piece[word.len()..]);
    }
    while text.contains("N N") || text.contains("N,N") {
        text = text.replace("N N", "N").replace("N,N", "N");
    }
    text.replace("=()", "=(N)").replace("peers: []", "peers: [N]")
}

fn exceptions() -> impl Iterator<Item = &'static str> {
    NOT_IN_RETCD.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn matches(pattern: &str, event: &str) -> bool {
    match pattern.strip_suffix('*') {
        Some(start) => event.starts_with(start),
        None => event == pattern,
    }
}
