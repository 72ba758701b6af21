//! Simulates a stalled disk by having `strace` delay a member's syncs. That also works on etcd, which makes
//! its system calls without libc.

use std::process::Command;
use std::time::Duration;

use retcd_testkit::{Member, wait_until};

use crate::Process;

/// Each sync that the member begins while this lives takes `time` longer, or until this is dropped.
pub struct Stall(Process);

impl Stall {
    pub fn of(member: &Member, time: Duration) -> Stall {
        let mut strace = Command::new("strace");
        strace.args(["-f", "-e", "trace=fdatasync", "-p", &member.pid().to_string(), "-e"]);
        strace.arg(format!("inject=fdatasync:delay_enter={}", time.as_micros()));
        let strace = Process::spawn(&mut strace, &member.scratch().join("strace.log"));
        wait_until("strace has attached", || strace.log().contains("attached").then_some(()));
        Stall(strace)
    }

    pub fn has_held_a_sync(&self) -> bool {
        self.0.log().contains("(DELAYED)")
    }
}
