//! Shows that `retcdctl watch -i` resumes after its member restarts, and neither misses nor repeats an event.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use retcd_interop::{output_of, start};
use retcd_testkit::{Member, command, peer, program, wait_until};

fn ctl(program: &Path, member: &Member, args: &str) -> Command {
    let mut ctl = command(program);
    ctl.args(["--endpoints", &member.client_url()]).args(args.split(' '));
    ctl
}

struct Watcher(Child);

impl Drop for Watcher {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn an_interactive_watch_outlives_its_member_without_a_gap_or_a_repeat() {
    let etcd = peer("3.7", "etcd");
    let retcdctl = program("retcdctl");
    let mut member = Member::new();
    start(&mut member, &etcd, "3.7", &[]);
    let printed = member.scratch().join("printed");
    let mut watch = ctl(&retcdctl, &member, "watch -i");
    let mut watcher =
        Watcher(watch.stdin(Stdio::piped()).stdout(File::create(&printed).unwrap()).spawn().unwrap());
    let mut type_in = |line: &str| writeln!(watcher.0.stdin.as_mut().unwrap(), "{line}").unwrap();
    let await_line =
        |line: &str| wait_until(line, || fs::read_to_string(&printed).ok().filter(|all| all.contains(line)));

    output_of(&mut ctl(&retcdctl, &member, "put k1 before"));
    type_in("nonsense\nwatch --prefix 'k' --rev 1");
    await_line("before\n");
    member.kill();

    // The watcher cannot see this write happen: the member is on another port.
    let mut elsewhere = Member::on(member.data_dir());
    start(&mut elsewhere, &etcd, "3.7", &[]);
    output_of(&mut ctl(&retcdctl, &elsewhere, "put k2 meanwhile"));
    elsewhere.kill();
    start(&mut member, &etcd, "3.7", &[]);
    await_line("meanwhile\n");
    type_in("progress");
    assert_eq!(await_line("notify: 3\n"), "PUT\nk1\nbefore\nPUT\nk2\nmeanwhile\nprogress notify: 3\n");
}
