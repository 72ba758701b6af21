//! Shows that random command lines for etcdctl and etcdutl give the same results with retcdctl and retcdutl.

use std::path::Path;
use std::process::Output;

use fastrand::Rng;
use retcd_interop::{output_of, start};
use retcd_testkit::{Member, command, for_seeds, peer, program};
use tempfile::TempDir;

use super::help::{self, Flag};
use super::spelling::{self, ValueKind, pick};

retcd_testkit::for_each_version!(what_etcdctl_takes_retcdctl_takes);

/// Each command, its operands, and whether two runs print the same.
const CLUSTER_COMMANDS: &[(&str, &str, bool)] = &[
    ("get", "k1", true),
    ("get", "k", true),
    ("get", "k1 k9", true),
    ("put", "k1 new", true),
    ("del", "k", true),
    ("member list", "", true),
    ("mem l", "surplus", true),
    ("alarm list", "", true),
    ("lease timetolive", "1f", true),
    ("user list", "", true),
    ("endpoint status", "", false),
    ("endpoint hashkv", "", false),
    ("lock", "name true", false),
    ("snapshot save", "saved.db", false),
];

fn what_etcdctl_takes_retcdctl_takes(version: &str) {
    let etcdctl = peer(version, "etcdctl");
    let mut member = Member::new();
    start(&mut member, &peer(version, "etcd"), version, &["--unsafe-no-fsync"]);
    let reset = || {
        let mut txn = command(&etcdctl);
        let script = member.scratch().join("reset");
        std::fs::write(
            &script,
            format!("\n{}\n\n", String::from_iter((1..12).map(|n| format!("put k{n} v{}\n", n % 5)))),
        )
        .unwrap();
        txn.args(["txn", "--endpoints", &member.client_url()]).stdin(std::fs::File::open(script).unwrap());
        output_of(&mut txn)
    };
    reset();
    let globals = help::flags_in(&etcdctl, &[if version == "3.7" { "options" } else { "--help" }]);
    let mut counts = Counts::default();
    for_seeds(80, |rng| {
        let (name, operands, is_repeatable) = pick(rng, CLUSTER_COMMANDS);
        let mut own = help::flags_in(&etcdctl, &Vec::from_iter(name.split(' ').chain(["--help"])));
        own.retain(|flag| globals.iter().all(|global| global.name != flag.name));
        let mut flags = random_flags(rng, &own, 3);
        let mut variables = Vec::new();
        let (endpoints, others): (Vec<_>, Vec<_>) = globals.iter().partition(|flag| flag.name == "endpoints");
        for flag in rng.choose_multiple(others, 2).into_iter().chain(endpoints) {
            let value = match flag.name.as_str() {
                "endpoints" => help::endpoints(rng, member.client_address()),
                _ => value_for(rng, flag),
            };
            if rng.u8(..3) == 0 {
                variables.push((
                    spelling::variable("ETCDCTL", &flag.name),
                    spelling::for_go(rng, flag.kind, &value),
                ));
            } else {
                flags.push(help::spell(rng, flag, &value));
            }
        }
        let args =
            help::mix(rng, &Vec::from_iter(name.split(' ').chain(operands.split_terminator(' '))), flags);
        let run = |program: &Path| {
            let output =
                command(program).args(&args).envs(variables.clone()).current_dir(member.scratch()).output();
            if matches!(name, "put" | "del") {
                reset();
            }
            output.unwrap()
        };
        let theirs = run(&etcdctl);
        if counts.count_if_accepted(&theirs) {
            let ours = run(&program("retcdctl"));
            assert!(ours.status.success(), "{args:?} with {variables:?}: {ours:?}");
            if is_repeatable {
                assert_eq!(text(&ours.stdout), text(&theirs.stdout), "{args:?} with {variables:?}");
            }
        }
    });
    counts.assert_meaningful();
}

#[test]
fn what_works_on_files_does_so_with_our_tools() {
    let mut member = Member::new();
    start(&mut member, &peer("3.5", "etcd"), "3.5", &[]);
    let backup = member.scratch().join("backup.db");
    for words in [&["put", "a", "b"][..], &["put", "a", "c"], &["snapshot", "save", backup.to_str().unwrap()]]
    {
        output_of(command(&peer("3.5", "etcdctl")).args(["--endpoints", &member.client_url()]).args(words));
    }
    member.stop();
    let mut counts = Counts::default();
    for_seeds(40, |rng| {
        let (version, tool) =
            pick(rng, &[("3.7", "etcdutl"), ("3.7", "etcdutl"), ("3.5", "etcdctl"), ("3.4", "etcdctl")]);
        let name = pick(rng, &["snapshot restore", "snapshot restore", "snapshot status", "hashkv"]);
        let known = help::flags_in(&peer(version, tool), &Vec::from_iter(name.split(' ').chain(["--help"])));
        let flags = random_flags(rng, &known, 4);
        let args = help::mix(rng, &Vec::from_iter(name.split(' ').chain(["backup.db"])), flags);
        let run = |program: &Path| {
            let dir = TempDir::new().unwrap();
            std::fs::copy(&backup, dir.path().join("backup.db")).unwrap();
            (command(program).args(&args).current_dir(&dir).output().unwrap(), dir)
        };
        let (theirs, their_dir) = run(&peer(version, tool));
        if counts.count_if_accepted(&theirs) {
            let (ours, our_dir) = run(&program(&format!("r{tool}")));
            assert!(ours.status.success(), "{tool} {version} {args:?}: {ours:?}");
            assert_eq!(restored(our_dir.path()), restored(their_dir.path()), "{tool} {version} {args:?}");
            if tool == "etcdutl" && name != "snapshot restore" {
                assert_eq!(text(&ours.stdout), text(&theirs.stdout), "{args:?}");
            }
        }
    });
    counts.assert_meaningful();
}

/// Each entry of `dir`, and for one that has a log, the ids of the member and the cluster.
fn restored(dir: &Path) -> Vec<(String, String)> {
    let mut entries = Vec::new();
    for entry in std::fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let has_log = entry.path().join("member/wal").is_dir();
        let mut dump = command(&program("retcdutl"));
        let log =
            if has_log { output_of(dump.args(["dump", "wal"]).arg(entry.path())) } else { String::new() };
        entries.push((
            text(entry.file_name().as_encoded_bytes()),
            log.lines().filter(|line| line.starts_with("metadata")).collect(),
        ));
    }
    entries.sort();
    entries
}

fn random_flags(rng: &mut Rng, known: &[Flag], count_max: usize) -> Vec<Vec<String>> {
    let count = rng.usize(..=count_max);
    let mut flags = Vec::new();
    for flag in rng.choose_multiple(known, count) {
        let value = value_for(rng, flag);
        flags.push(help::spell(rng, flag, &value));
    }
    flags
}

/// Its default, written out, or a value that changes the outcome.
fn value_for(rng: &mut Rng, flag: &Flag) -> String {
    let others: &[&str] = match (flag.name.as_str(), flag.kind) {
        // These would turn TLS on, or fill the output.
        ("insecure-transport" | "insecure-skip-tls-verify" | "debug", _) => &[],
        ("consistency", _) => &["s"],
        ("order", _) => &["DESCEND", "ascend"],
        ("sort-by", _) => &["key", "KEY"],
        ("limit", _) => &["8", "-1"],
        ("rev", _) => &["2", "-1"],
        ("data-dir" | "wal-dir" | "initial-cluster-token", _) => &["out", "put"],
        ("ttl" | "max-request-bytes" | "max-recv-bytes" | "initial-memory-map-size", _) => &["100000"],
        (_, ValueKind::Switch) => &["true", "true"],
        (_, ValueKind::Number) => &["2", "1000"],
        _ => &[],
    };
    pick(rng, &[others, &[&flag.default]].concat()).into()
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[derive(Default)]
struct Counts {
    tried: usize,
    accepted: usize,
}

impl Counts {
    /// Counts a run of etcd's tool, and returns whether the tool accepted the command line.
    ///
    /// etcd's tools answer some lines that name no command with their help, and call that a success.
    fn count_if_accepted(&mut self, output: &Output) -> bool {
        let printed = text(&[&output.stdout[..], &output.stderr].concat()).to_lowercase();
        let is_accepted = output.status.success() && !printed.contains("usage:");
        self.tried += 1;
        self.accepted += usize::from(is_accepted);
        is_accepted
    }

    fn assert_meaningful(&self) {
        println!("etcd's tool took {} of {}", self.accepted, self.tried);
        assert!(self.tried == 1 || self.accepted * 4 >= self.tried, "too few lines were compared");
    }
}
