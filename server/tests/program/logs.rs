//! The log has etcd's format and holds no secrets, and neither a client nor a stalled output can use it to
//! harm the member.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::time::Instant;

use retcd_testkit::{Member, wait_until};
use serde_json::{Value, json};

use crate::like_etcd::{PASSWORD, answer, enable_auth, log_in, started};
use crate::{assert_says, refusal, server};

fn entries(log: &str) -> Vec<Value> {
    log.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

/// With these every call is slow, and every line is written.
const LOG_ALL_CALLS: [&str; 2] = ["--warning-unary-request-duration=1ns", "--log-level=debug"];

/// Each call is logged with its keys, which take five bytes there for each of theirs.
fn log_much(member: &Member, mebibytes: usize) {
    let key = "////".repeat(100);
    for _ in 0..(mebibytes << 20) / (2 * 5 * 256) {
        answer(member, "", "kv/range", json!({"key": key, "range_end": key}));
    }
}

#[test]
fn a_slow_call_is_logged_with_its_keys_sizes_and_user() {
    let member = started(&["--warning-unary-request-duration=1ns"]);
    enable_auth(&member);
    let token = log_in(&member);
    answer(&member, &token, "kv/put", json!({"key": "YQo=", "value": "Y2xhc3NpZmllZA=="}));
    answer(&member, &token, "kv/range", json!({"key": "YQ==", "range_end": "Yg==", "limit": 500}));
    member.wait_for_log("KV/Range");
    let log = member.log();
    let entries = entries(&member.log());
    let of = |method: &str| {
        entries.iter().find(|entry| entry["response type"] == format!("/etcdserverpb.KV/{method}")).unwrap()
    };
    assert_eq!(of("Put")["request content"], r#"put:<key:"a\n" value_size:10>"#);
    let range = of("Range");
    assert_eq!(range["request content"], r#"key:"a" range_end:"b" limit:500"#);
    assert_eq!(
        [&range["user"], &range["request size"], &range["response count"]],
        [&json!("root"), &json!(9), &json!(1)]
    );
    assert!(range["response size"].as_u64().unwrap() > 12, "{range}");
    assert!([PASSWORD, &token, "classified"].iter().all(|secret| !log.contains(secret)));
}

#[test]
fn a_client_cannot_flood_the_log_or_hide_other_lines() {
    let mut member = started(&[LOG_ALL_CALLS[0]]);
    let start = Instant::now();
    log_much(&member, 2);
    answer(&member, "", "auth/role/add", json!({"name": "after the flood"}));
    wait_until("a line counts those that were left out", || {
        answer(&member, "", "kv/range", json!({"key": "YQ=="}));
        member.log().contains("suppressed-lines").then_some(())
    });
    member.stop();
    let log = member.log();
    let bytes: usize = log.lines().filter(|line| line.contains("request stats")).map(str::len).sum();
    assert!(bytes < (1 << 20) + 2048 * (start.elapsed().as_secs() as usize + 3), "{bytes} bytes");
    assert_says(&log, &[r#""msg":"created a role","role-name":"after the flood""#]);
}

#[test]
fn a_healthy_run_logs_json_without_errors_or_secrets() {
    let mut member = started(&["--log-level=debug"]);
    enable_auth(&member);
    let token = log_in(&member);
    answer(&member, &token, "kv/put", json!({"key": "YQ==", "value": "Y2xhc3NpZmllZA=="}));
    member.stop();
    let log = member.log();
    let entries = entries(&member.log());
    for entry in &entries {
        assert!(["debug", "info", "warn"].contains(&entry["level"].as_str().unwrap()), "{entry}");
        assert_eq!(entry["ts"].as_str().unwrap().len(), "2026-01-02T03:04:05.678901Z".len());
        assert!(entry["caller"].as_str().unwrap().contains(".rs:") && entry["msg"].is_string(), "{entry}");
    }
    assert!(entries.iter().any(|entry| entry["revision"] == 1), "numbers stay numbers");
    assert_eq!(entries[entries.len() - 1]["msg"], "closed etcd server");
    assert!([PASSWORD, &token, "classified", "Y2xhc3NpZmllZA"].iter().all(|secret| !log.contains(secret)));
}

#[test]
fn the_error_that_ends_the_process_is_fatal_at_any_level() {
    let log =
        entries(&refusal(&mut Member::new(), &["--name=unlisted", "--log-level=fatal", "--unsafe-no-fsync"]));
    assert_eq!((log.len(), &log[0]["level"]), (1, &json!("fatal")));
    assert_says(log[0]["error"].as_str().unwrap(), &["\"unlisted\""]);
}

#[test]
fn every_output_gets_the_lines_of_the_chosen_level_and_format() {
    let mut member = started(&[
        "--log-outputs=stdout,a.log",
        "--log-format=console",
        "--log-level=warn",
        "--unsafe-no-fsync",
    ]);
    member.stop();
    let log = member.log();
    assert_eq!(fs::read_to_string(member.scratch().join("a.log")).unwrap(), log);
    assert_says(&log, &["Z\twarn\tcli/mod.rs:", "\t--unsafe-no-fsync is on"]);
    assert!(!log.contains("\tinfo\t"));
    assert_says(&refusal(&mut member, &["--log-outputs=absent/a.log"]), &["cannot log to absent/a.log"]);
}

#[test]
fn a_full_file_is_rotated() {
    let rules = r#"--log-rotation-config-json={"MaxSize": 1, "maxbackups": 1, "compress": true}"#;
    let mut member = started(&[
        "--log-outputs=logs/etcd.log",
        "--enable-log-rotation",
        rules,
        LOG_ALL_CALLS[0],
        LOG_ALL_CALLS[1],
    ]);
    log_much(&member, 3);
    member.stop();
    let files = retcd_testkit::tree_contents(&member.scratch().join("logs"));
    let [(backup, _), (_, current)] = Vec::from_iter(files).try_into().unwrap();
    assert!(backup.to_str().unwrap().ends_with(".log.gz") && current.len() <= 1 << 20);
}

#[test]
fn a_stalled_or_closed_output_stops_neither_serving_nor_stopping() {
    for is_closed in [false, true] {
        let mut member = Member::new();
        let pipe = member.scratch().join("pipe");
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
        member.spawn(&server(), &["--log-outputs=pipe", LOG_ALL_CALLS[0], LOG_ALL_CALLS[1]]);
        let never_read = fs::File::open(&pipe).unwrap();
        if is_closed {
            drop(never_read);
        }
        wait_until("it is healthy", || member.is_healthy().then_some(()));
        log_much(&member, 5);
        answer(&member, "", "kv/put", json!({"key": "YQ=="}));
        assert_eq!(member.stop().signal(), Some(15));
    }
}

#[test]
fn a_slow_read_counts_the_keys_that_it_returns() {
    let mut member = started(&["--warning-apply-duration=1ns"]);
    for key in ["YQ==", "Yg==", "Yw=="] {
        answer(&member, "", "kv/put", json!({"key": key}));
    }
    let all = |field: &str, value| json!({"key": "YQ==", "range_end": "eg==", field: value});
    for range in [
        all("limit", json!(2)),
        all("sort_target", json!("MOD")),
        all("count_only", json!(true)),
        json!({"key": "YQ=="}),
    ] {
        answer(&member, "", "kv/range", range);
    }
    member.stop();
    let log = entries(&member.log());
    let reads = log
        .iter()
        .filter(|entry| entry["request"].as_str().is_some_and(|text| text.starts_with("key:\"a\"")));
    let counts = Vec::from_iter(reads.filter_map(|read| read["response"].as_str()?.split([':', ' ']).nth(1)));
    assert_eq!(counts, ["2", "3", "0", "1"]);
    assert_eq!(log.iter().filter(|entry| entry["msg"] == "added member").count(), 1);
}

#[test]
fn lines_that_were_left_out_last_are_counted_at_a_stop() {
    let mut member = started(&[]);
    // Each byte of this key takes five in the log.
    let refused = json!({"key": "/".repeat(340), "lease": 7});
    let calls = 1000;
    for _ in 0..calls {
        assert_eq!(member.send("POST /v3/kv/put", &[], &refused.to_string()).status, 404);
    }
    member.stop();
    let log = entries(&member.log());
    let written = log.iter().filter(|entry| entry["msg"] == "failed to apply request").count() as u64;
    let left_out: u64 = log.iter().filter_map(|entry| entry["suppressed-lines"].as_u64()).sum();
    assert!(left_out > 0 && written + left_out == calls, "{written} and {left_out}");
}
