//! Signals, locked memory and arguments that are not text.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use retcd_testkit::{Member, command};
use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process};
use serde_json::json;

use crate::like_etcd::{answer, started};
use crate::{assert_says, server};

#[test]
fn signals_that_go_ignores_leave_the_member_serving() {
    let member = started(&[]);
    let pid = Pid::from_raw(member.pid() as i32).unwrap();
    for (signal, name) in [
        (Signal::USR1, "SIGUSR1"),
        (Signal::USR2, "SIGUSR2"),
        (Signal::ALARM, "SIGALRM"),
        (Signal::PROF, "SIGPROF"),
        (Signal::XCPU, "SIGXCPU"),
        (Signal::XFSZ, "SIGXFSZ"),
    ] {
        kill_process(pid, signal).unwrap();
        member.wait_for_log(name);
        kill_process(pid, signal).unwrap();
        answer(&member, "", "kv/put", json!({"key": "YQ=="}));
    }
}

#[test]
fn memory_is_locked_where_the_kernel_allows_it_and_a_warning_says_where_not() {
    let member = started(&["--memory-mlock"]);
    answer(&member, "", "kv/put", json!({"key": "YQ=="}));
    let status = std::fs::read_to_string(format!("/proc/{}/status", member.pid())).unwrap();
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
    let is_locked = field("VmLck:") != "0 kB";
    assert_eq!(member.log().contains("--memory-mlock has no effect"), !is_locked);

    // A capability that was gained in a user namespace does not lift the limit.
    let is_in_first_namespace = std::fs::read_to_string("/proc/self/uid_map").unwrap().contains("4294967295");
    let has_ipc_lock = u64::from_str_radix(field("CapEff:"), 16).unwrap() & 1 << 14 != 0;
    let is_unlimited = getrlimit(Resource::Memlock).maximum.is_none();
    assert_eq!(is_locked, is_unlimited || (has_ipc_lock && is_in_first_namespace));
}

#[test]
fn a_path_that_is_not_utf8_is_refused_and_not_replaced() {
    let member = Member::new();
    let path = OsStr::from_bytes(b"caf\xe9");
    let mut by_flag = command(&server());
    by_flag.args(member.flags()).arg("--wal-dir").arg(path);
    let mut by_variable = command(&server());
    by_variable.args(member.flags()).env("ETCD_WAL_DIR", path);
    for mut start in [by_flag, by_variable] {
        let output = start.arg("--preflight").current_dir(member.scratch()).output().unwrap();
        assert!(!output.status.success());
        assert_says(&String::from_utf8_lossy(&output.stderr), &["is not UTF-8", "rename"]);
    }
}
