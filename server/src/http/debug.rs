//! `/debug/vars`, which shows the command line, the limit on open files and Raft's status as JSON.

use std::sync::OnceLock;

use http::Response;
use retcd_net::{Body, respond};
use serde_json::json;

use crate::limits::open_files_max;
use crate::runtime::MemberHandle;

/// The command line with its secrets hidden. It stays unset for an embedded member, because the host
/// program's arguments may hold secrets that retcd cannot recognise.
static COMMAND_LINE: OnceLock<Vec<String>> = OnceLock::new();

/// Logs the command line, and makes `/debug/vars` show it.
pub fn show_command_line() {
    let args = COMMAND_LINE.get_or_init(|| {
        without_passwords(std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()))
    });
    tracing::info!(?args, "Running: ");
}

pub fn vars(handle: &MemberHandle) -> Response<Body> {
    let shared = &handle.shared;
    let vars = json!({
        "cmdline": COMMAND_LINE.get().map_or(&[][..], Vec::as_slice),
        "file_descriptor_limit": open_files_max(),
        "raft.status": {
            "id": handle.id().to_string(),
            "term": shared.term().0,
            "commit": shared.commit().0,
            "lead": shared.leader().unwrap_or_default().to_string(),
            "raftState": if shared.is_leader() { "StateLeader" } else { "StateFollower" },
            "applied": handle.state().applied.0,
        },
    });
    respond::ok("application/json; charset=utf-8", format!("{vars}\n"))
}

/// Hides the values of secret flags, since `/debug/vars` is open to every client.
fn without_passwords(arguments: impl Iterator<Item = String>) -> Vec<String> {
    let is_secret =
        |flag: &str| flag.starts_with('-') && retcd_config::is_secret(flag.trim_start_matches('-'));
    let mut follows_secret_flag = false;
    let mut shown = Vec::new();
    for argument in arguments {
        let is_secret_flag = is_secret(&argument);
        if follows_secret_flag {
            shown.push("<hidden>".to_owned());
        } else if let Some((flag, _)) = argument.split_once('=')
            && is_secret(flag)
        {
            shown.push(format!("{flag}=<hidden>"));
        } else {
            shown.push(argument);
        }
        follows_secret_flag = is_secret_flag;
    }
    shown
}

#[test]
fn secrets_are_hidden_in_each_spelling() {
    let given = "retcd --name discovery --discovery=http://u:p@h/token -discovery-password p --data-dir=d";
    let shown = "retcd --name discovery --discovery=<hidden> -discovery-password <hidden> --data-dir=d";
    assert_eq!(without_passwords(given.split(' ').map(String::from)).join(" "), shown);
}
