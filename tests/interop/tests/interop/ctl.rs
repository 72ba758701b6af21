//! retcdctl prints what etcdctl prints, and exits as it does.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use retcd_formats::etcdserverpb::LeaseGrantRequest;
use retcd_interop::{Client, output_of, start};
use retcd_testkit::{Member, command, peer, program, wait_until};

/// Shell lines, run once in each output format. A watch ends when its command meets the key `end`.
const SCRIPT: &str = r#"
ctl put a 1
ctl put a 2 --prev-kv
ctl put --lease=1f b/1 'two words' --prev-kv=false
ctl put b/1 --ignore-value --ignore-lease --prev-kv
ctl put -- b/2 -dash
ctl put b/3 ''
printf 'line\n\0\377"é\302\240' | ctl put "$(printf 'b/\376\t')"
ctl put c 3 --lease 99
ctl put '' x
ctl put c </dev/null
ctl put c 3 --ignore-value
ctl put end 0
ctl get a
ctl get missing
ctl get a --rev 2
ctl get a --rev 9999
ctl get a c --limit 2
ctl get --prefix b/ --order descend
ctl get --prefix b/ --sort-by VALUE --consistency=s
ctl get --prefix '' --sort-by modify --order DESCEND --keys-only
ctl get --from-key b --print-value-only
ctl get --from-key '' --count-only
ctl get --from-key '' --stream --limit 3
ctl get a z --min-mod-rev 4 --max-mod-rev 7 --min-create-rev 5 --max-create-rev 6
ctl get a z --min-mod-rev 4 --max-mod-rev 3
ctl get a b --prefix
ctl get a --keys-only --count-only
ctl get a --order sideways
ctl get a --consistency eventual
ctl get a --limit many
ctl get
ETCDCTL_DIAL_TIMEOUT=1s ctl get a --dial-timeout 1s
ctl del a --prev-kv
ctl del missing
ctl del b/1 b/3 --range --prev-kv
ctl del a b c
ctl watch --prefix '' --rev 2 --prev-kv -- sh -c "$UNTIL_END"
ETCDCTL_WATCH_KEY=b ETCDCTL_WATCH_RANGE_END=f ctl watch --rev 5 -- sh -c "$UNTIL_END"
ctl watch z a
ctl watch
ctl del --prefix b
ctl del --from-key ''
"#;
const UNTIL_END: &str = r#"echo "$ETCD_WATCH_REVISION $ETCD_WATCH_EVENT_TYPE $ETCD_WATCH_KEY $ETCD_WATCH_VALUE"; [ "$ETCD_WATCH_KEY" != '"end"' ]"#;
const FORMATS: [&str; 6] = ["", "--hex", "-w json", "-wfields", "--write-out=fields --hex", "-w=protobuf"];

#[test]
fn retcdctl_matches_etcdctl() {
    compare_with_the_real_pair(&program("retcdctl"), &peer("3.7", "etcd"));
}

#[test]
fn etcdctl_cannot_tell_retcd_from_etcd() {
    compare_with_the_real_pair(&peer("3.7", "etcdctl"), &program("retcd"));
}

fn compare_with_the_real_pair(ctl: &Path, server: &Path) {
    let (mut real, mut other) = (Member::new(), Member::new());
    start(&mut real, &peer("3.7", "etcd"), "3.7", &[]);
    // Advertising the same peer URL gives the same ids.
    let url = real.peer_url();
    let same_ids =
        [format!("--initial-advertise-peer-urls={url}"), format!("--initial-cluster=default={url}")];
    start(&mut other, server, "3.7", &same_ids.each_ref().map(String::as_str));
    for client in [&real, &other].map(Client::of) {
        client.answer(client.lease().lease_grant(LeaseGrantRequest { id: 0x1f, ttl: 3600 }));
    }
    let compare = |format: &str, line: &str| {
        let expected = shell(&peer("3.7", "etcdctl"), &real, format, line);
        assert_eq!(shell(ctl, &other, format, line), expected, "{line} {format}");
    };
    for format in FORMATS {
        SCRIPT.trim().lines().for_each(|line| compare(format, line));
    }
    [&real, &other].map(Client::of).iter().for_each(|client| client.compact(5));
    for format in FORMATS {
        ["ctl get a --rev 2", "ctl watch a --rev 2"].into_iter().for_each(|line| compare(format, line));
    }
}

/// The exit code and the escaped output.
fn shell(ctl: &Path, member: &Member, format: &str, line: &str) -> (Option<i32>, String) {
    let script = format!("ctl() {{ timeout 60 \"$CTL\" {format} \"$@\"; }}; {line}");
    let mut shell = command("sh".as_ref());
    shell.env("CTL", ctl).env("ETCDCTL_ENDPOINTS", member.client_url()).env("UNTIL_END", UNTIL_END);
    let output = shell.args(["-c", &script]).output().unwrap();
    assert!(!matches!(output.status.code(), Some(124..=127)), "{line}: {output:?}");
    (output.status.code(), output.stdout.escape_ascii().to_string())
}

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
    let (etcd, retcdctl, mut member) = (peer("3.7", "etcd"), program("retcdctl"), Member::new());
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

#[test]
fn retcdctl_logs_in() {
    let (retcdctl, mut member) = (program("retcdctl"), Member::new());
    start(&mut member, &peer("3.7", "etcd"), "3.7", &["--bcrypt-cost=4"]);
    assert_eq!(output_of(&mut ctl(&retcdctl, &member, "put a 1 --user=root:early")), "OK\n");
    for step in ["user add root:secret", "auth enable"] {
        output_of(&mut ctl(&peer("3.7", "etcdctl"), &member, step));
    }
    for login in ["--user root:secret", "--user=root --password=secret", "--user=root:wrong", "--hex=false"] {
        let [ours, real] =
            [&retcdctl, &peer("3.7", "etcdctl")].map(|ctl| shell(ctl, &member, login, "ctl get a"));
        assert_eq!(ours, real, "{login}");
        assert_eq!(ours.0 == Some(0), login.contains("secret"));
    }
}
