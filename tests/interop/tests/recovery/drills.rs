//! Shows that the procedures of `docs/recovery.md` bring back a cluster of three real etcd members.

use std::fs;
use std::time::Duration;

use retcd_formats::etcdserverpb::{PutRequest, RangeRequest};
use retcd_formats::mvccpb::KeyValue;
use retcd_interop::{Client, output_of};
use retcd_testkit::{Member, command, peer, wait_until};

use crate::damage::{Files, overwrite};
use crate::utl;

const FLAGS: [&str; 3] = ["--heartbeat-interval=50", "--election-timeout=500", "--snapshot-count=20"];
const PATIENCE: Duration = Duration::from_secs(3);

struct Drill {
    version: &'static str,
    members: Vec<Member>,
}

impl Drill {
    fn begin(version: &'static str) -> Drill {
        let mut drill = Drill { version, members: Member::cluster(3) };
        drill.start(&[0, 1, 2]);
        drill.write(0, "early", 50);
        drill
    }

    fn start(&mut self, numbers: &[usize]) {
        for &n in numbers {
            self.members[n].spawn(&peer(self.version, "etcd"), &FLAGS);
        }
        for &n in numbers {
            self.members[n].wait_ready();
        }
    }

    fn write(&self, n: usize, prefix: &str, count: usize) {
        let client = Client::of(&self.members[n]);
        for number in 0..count {
            let put = PutRequest {
                key: format!("{prefix}/{number}").into(),
                value: "x".repeat(300).into(),
                ..Default::default()
            };
            wait_until("a put is answered", || client.attempt(PATIENCE, client.kv().put(put.clone())).ok());
        }
    }

    fn keys(&self, n: usize) -> Vec<KeyValue> {
        let client = Client::of(&self.members[n]);
        let all = RangeRequest { key: vec![0].into(), range_end: vec![0].into(), ..Default::default() };
        wait_until("a read is answered", || client.attempt(PATIENCE, client.kv().range(all.clone())).ok()).kvs
    }

    /// Members refuse a change until they have been connected for some seconds.
    fn etcdctl(&self, n: usize, args: &[&str]) -> String {
        let mut etcdctl = command(&peer("3.7", "etcdctl"));
        etcdctl.args(["--endpoints", &self.members[n].client_url()]).args(args);
        let output =
            wait_until("etcdctl succeeds", || etcdctl.output().ok().filter(|output| output.status.success()));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Adds member `n` afresh, through a running one.
    fn add(&mut self, n: usize, through: usize) {
        fs::remove_dir_all(self.members[n].data_dir()).unwrap();
        let name = self.members[n].name();
        let urls = format!("--peer-urls={}", self.members[n].peer_url());
        let advice = self.etcdctl(through, &["member", "add", name, &urls]);
        let cluster = advice.split("ETCD_INITIAL_CLUSTER=").nth(1).unwrap().split('"').nth(1).unwrap();
        self.members[n]
            .add_flags(&[&format!("--initial-cluster={cluster}"), "--initial-cluster-state=existing"]);
        self.start(&[n]);
    }

    /// The one to found a new cluster on, by the rule in the guide.
    fn best_of(&self, numbers: &[usize]) -> usize {
        let rank = |&n: &usize| {
            let standing = utl("check", self.members[n].data_dir(), "", &[]).json["standing"].clone();
            (standing["last_term"].as_u64(), standing["last_index"].as_u64())
        };
        numbers.iter().copied().max_by_key(rank).unwrap()
    }

    fn found_on(&mut self, n: usize) {
        let member = &self.members[n];
        let keep = format!("--keep-members {} --output-dir", self.members[n].name());
        utl("edit", member.data_dir(), &keep, &[&member.scratch().join("alone")]).exits(0).swap_in();
        self.start(&[n]);
    }

    #[track_caller]
    fn assert_whole(&self, keys: &[KeyValue]) {
        assert!(keys.len() >= 50);
        for n in 0..3 {
            assert!(self.keys(n) == keys, "member {n} serves other keys");
        }
        self.write(2, "afterwards", 1);
        let mut etcdctl = command(&peer("3.7", "etcdctl"));
        let members =
            output_of(etcdctl.args(["--endpoints", &self.members[0].client_url(), "member", "list"]));
        assert_eq!(members.matches(", started,").count(), 3, "{members}");
    }
}

fn one_dead_is_replaced(version: &'static str) {
    let mut drill = Drill::begin(version);
    drill.members[2].kill();
    fs::write(drill.members[2].db(), [0; 8192]).unwrap();
    let check = utl("check", drill.members[2].data_dir(), "", &[]).exits(1);
    // Healing takes retcd. An operator who stays with etcd follows the next remedy.
    let remedies = &check.json["findings"][0]["remedy_codes"];
    assert!(remedies[0] == "heal" && remedies[1] == "replace", "{check:#?}");
    assert!(check.json["findings"][0]["remedy"].as_str().unwrap().contains("if other members have a quorum"));
    drill.write(0, "late", 5);
    drill.etcdctl(0, &["member", "remove", check.json["standing"]["member"].as_str().unwrap()]);
    drill.add(2, 0);
    drill.assert_whole(&drill.keys(0));
}

fn two_dead_leave_one_to_found_on(version: &'static str) {
    let mut drill = Drill::begin(version);
    let keys = drill.keys(0);
    for member in &mut drill.members {
        member.kill();
    }
    drill.found_on(0);
    for n in [1, 2] {
        drill.add(n, 0);
    }
    drill.assert_whole(&keys);
}

/// Each has lost nothing that it ever acknowledged, so the same cluster comes back.
fn all_damaged_but_repairable_rejoin(version: &'static str) {
    let mut drill = Drill::begin(version);
    let keys = drill.keys(0);
    for member in &mut drill.members {
        member.kill();
    }
    Files::of(&drill.members[0]).flip_log_bit(1);
    fs::remove_file(drill.members[1].db()).unwrap();
    overwrite(&drill.members[2].db(), 0, &[0; 8192]);
    for member in &drill.members {
        utl("check", member.data_dir(), "", &[]).exits(1);
        let repair =
            utl("repair", member.data_dir(), "--output-dir", &[&member.scratch().join("new")]).exits(0);
        assert_eq!(repair.json["may_rejoin"], true);
        repair.swap_in();
    }
    drill.start(&[0, 1, 2]);
    drill.assert_whole(&keys);
}

/// All have lost the ends of their logs, and member 1 the least.
fn all_damaged_are_founded_on_the_best(version: &'static str) {
    let mut drill = Drill::begin(version);
    drill.members[0].kill();
    drill.write(1, "late", 5);
    let keys = drill.keys(1);
    for member in &mut drill.members[1..] {
        member.stop();
    }
    fs::remove_file(drill.members[2].db()).unwrap();
    for member in &drill.members {
        Files::of(member).cut_log(3);
    }
    assert_eq!(drill.best_of(&[0, 1, 2]), 1);

    let best = &drill.members[1];
    let before = utl("check", best.data_dir(), "", &[]).exits(1);
    let repair =
        utl("repair", best.data_dir(), "--accept-data-loss --output-dir", &[&best.scratch().join("new")])
            .exits(0);
    assert!(repair.json["may_rejoin"] == false && repair.remarks.contains("must not rejoin"), "{repair:#?}");
    assert_ne!(repair.json["cluster_id"], before.json["standing"]["cluster"]);
    repair.swap_in();
    drill.found_on(1);
    for n in [0, 2] {
        drill.add(n, 1);
    }
    drill.assert_whole(&keys);
}

retcd_testkit::for_each_version!(
    from 3.5:
    one_dead_is_replaced,
    two_dead_leave_one_to_found_on,
    all_damaged_but_repairable_rejoin,
    all_damaged_are_founded_on_the_best,
);
