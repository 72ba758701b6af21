//! What the program shows to the outside: HTTP, TLS, tokens, logs, traces and its life as a process.

mod identities;
mod like_etcd;
mod logs;
mod metrics;
mod observing;
mod preflight;
mod process;
mod revocations;
mod settings;
mod tls;

use std::path::PathBuf;

fn server() -> PathBuf {
    env!("CARGO_BIN_EXE_retcd").into()
}

/// The log of a start that must fail.
#[track_caller]
fn refusal(member: &mut retcd_testkit::Member, flags: &[&str]) -> String {
    member.spawn(&server(), flags);
    assert_eq!(member.wait_exit().code(), Some(1), "{}", member.log());
    member.log()
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases.iter() {
        assert!(text.contains(phrase), "{phrase:?} is not in:\n{text}");
    }
}
