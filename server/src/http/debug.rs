//! `/debug/vars`.

use std::sync::OnceLock;

use http::Response;
use retcd_net::{Body, respond};
use serde_json::json;

use crate::limits::open_files_max;
use crate::runtime::Node;

/// An embedded member has none: its host's may hold secrets that we cannot tell.
static COMMAND_LINE: OnceLock<Vec<String>> = OnceLock::new();

pub fn show_command_line() {
    let args = COMMAND_LINE.get_or_init(|| {
        without_passwords(std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()))
    });
    tracing::info!(?args, "Running: ");
}

pub fn vars(node: &Node) -> Response<Body> {
    let shared = &node.shared;
    let vars = json!({
        "cmdline": COMMAND_LINE.get().map_or(&[][..], Vec::as_slice),
        "file_descriptor_limit": open_files_max(),
        "raft.status": {
            "id": node.id().to_string(),
            "term": shared.term(),
            "commit": shared.commit(),
            "lead": shared.leader().unwrap_or_default().to_string(),
            "raftState": if shared.is_leader() { "StateLeader" } else { "StateFollower" },
            "applied": node.state().applied,
        },
    });
    respond::ok("application/json; charset=utf-8", format!("{vars}\n"))
}

/// This page is open to every client.
fn without_passwords(arguments: impl Iterator<Item = String>) -> Vec<String> {
    let is_secret =
        |flag: &str| flag.starts_with('-') && retcd_config::is_secret(flag.trim_start_matches('-'));
    let mut follows_secret_flag = false;
    let mask = |argument: String| match (
        std::mem::replace(&mut follows_secret_flag, is_secret(&argument)),
        argument.split_once('='),
    ) {
        (true, _) => "<hidden>".to_owned(),
        (false, Some((flag, _))) if is_secret(flag) => format!("{flag}=<hidden>"),
        (false, _) => argument,
    };
    arguments.map(mask).collect()
}

#[test]
fn secrets_are_hidden_in_each_spelling() {
    let given = "retcd --name discovery --discovery=http://u:p@h/token -discovery-password p --data-dir=d";
    let shown = "retcd --name discovery --discovery=<hidden> -discovery-password <hidden> --data-dir=d";
    assert_eq!(without_passwords(given.split(' ').map(String::from)).join(" "), shown);
}
