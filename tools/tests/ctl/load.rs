//! Shows that `retcdctl bench` and `retcdctl check` do the work that they report, however fast they do it.
//! The commands that work on files, and the shell completions, are tested here too.

use serde_json::Value;

use crate::import::Shell;

#[test]
fn each_workload_makes_its_calls() {
    let shell = Shell::new(&[]);
    let json =
        |command: &str| serde_json::from_str::<Value>(&shell.ok(&format!("$ctl {command} -w json"))).unwrap();
    let revision = || json("get x")["header"]["revision"].as_u64().unwrap();
    for (workload, samples, writes) in [
        ("put --rate 1000", 40, 40),
        ("range /retcdctl-bench/ --prefix --consistency s", 40, 0),
        ("range a z --stream", 40, 0),
        ("txn-put --txn-ops 3 --key-space-size 5", 40, 40),
        ("txn-mixed --rw-ratio 0", 40, 40),
        ("stm --keys-per-txn 2 --key-space-size 4 --txn-wr-percent 100 --isolation ss", 40, 40),
        ("lease-keepalive", 40, 0),
        ("watch --watchers 3", 120, 40),
    ] {
        let before = revision();
        let report = json(&format!("bench --clients 4 --conns 2 {workload} --total 40"));
        assert_eq!((report["count"].as_u64(), revision() - before), (Some(samples), writes), "{workload}");
    }
    let text = shell.ok("$ctl bench put --total 25");
    let bars = text
        .lines()
        .filter_map(|line| line.split_once("up to")?.1.split_whitespace().nth(2)?.parse::<u64>().ok());
    assert_eq!(bars.sum::<u64>(), 25, "{text}");
    let (code, text) = shell.run("$ctl bench range a --rev 9999 --total 3");
    assert!(code == 1 && text.contains("3 etcdserver: mvcc: required revision is a future"), "{text}");
}

#[test]
fn a_check_gives_a_verdict_and_cleans_up() {
    let shell = Shell::new(&[]);
    let (code, text) = shell.run("$ctl check perf --duration 1s --auto-compact --auto-defrag");
    assert!(
        text.contains("writes/s") && text.contains("Compacted with") && text.contains("Defragmented"),
        "{text}"
    );
    assert_eq!(text.lines().last(), Some(if code == 0 { "PASS" } else { "FAIL" }));
    assert_eq!(shell.ok("$ctl get --from-key ''"), "");
}

#[test]
fn the_commands_on_files_and_the_completions_still_work() {
    let mut shell = Shell::new(&[]);
    shell.ok("$ctl put a 1; $ctl snapshot save backup; test ! -e backup.part");
    shell.0.stop();
    let status = shell.ok("$ctl snapshot status backup --dial-timeout 1s -w json");
    assert!(status.starts_with("Deprecated") && status.contains("\"revision\":2"), "{status}");
    shell.ok("$ctl snapshot restore --data-dir restored backup; $ctl defrag --data-dir restored");
    assert!(shell.ok("$utl get restored a").contains("\"1\""));
    assert!(shell.ok("ln -s $ctl etcdctl; ./etcdctl completion bash >script; bash -c '. ./script; complete -p etcdctl'").contains("-F"));
    assert!(shell.ok("$ctl options").contains("--insecure-discovery"));
}
