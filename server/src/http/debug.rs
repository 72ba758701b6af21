//! `/debug/vars`.

use http::Response;
use retcd_net::{Body, respond};
use rustix::process::{Resource, getrlimit};
use serde_json::json;

use crate::node::Node;

pub fn vars(node: &Node) -> Response<Body> {
    let board = &node.board;
    let vars = json!({
        "cmdline": without_passwords(std::env::args_os().map(|argument| argument.to_string_lossy().into_owned())),
        "file_descriptor_limit": open_files_max(),
        "raft.status": {
            "id": node.id().to_string(),
            "term": board.term(),
            "commit": board.commit(),
            "lead": board.leader().unwrap_or_default().to_string(),
            "raftState": if board.is_leader() { "StateLeader" } else { "StateFollower" },
            "applied": node.state().applied,
        },
    });
    respond::ok("application/json; charset=utf-8", format!("{vars}\n"))
}

pub fn open_files_max() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(i64::MAX as u64)
}

/// This page is open to every client.
fn without_passwords(arguments: impl Iterator<Item = String>) -> Vec<String> {
    let is_secret =
        |flag: &str| matches!(flag.trim_start_matches('-'), "discovery-password" | "discovery-user");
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
