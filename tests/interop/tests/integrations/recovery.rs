//! Shows that a real kube-apiserver lists exactly what is stored after each procedure of `docs/recovery.md`,
//! without being restarted.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use retcd_formats::etcdserverpb::RangeRequest;
use retcd_interop::{ApiServer, Client, Kubeadm, output_of};
use retcd_testkit::{Member, command, program, wait_until};
use serde_json::Value;
use tempfile::TempDir;

const PREFIX: &str = "/registry/configmaps/shop/";

/// Three members, of which the apiserver knows the first.
struct Drill {
    api: ApiServer,
    members: Vec<Member>,
    dir: TempDir,
}

impl Drill {
    fn begin() -> Drill {
        let dir = TempDir::new().unwrap();
        let mut members = Member::cluster(3);
        for member in &mut members {
            member.spawn(&program("retcd"), &[]);
        }
        for member in &mut members {
            member.wait_ready();
        }
        let kubeadm = Kubeadm::generate(dir.path(), "v1.34.3");
        let api = ApiServer::start(dir.path(), &kubeadm, &members[0].client_url(), &[]);
        api.run("create namespace shop");
        let drill = Drill { api, members, dir };
        drill.create("first");
        drill
    }

    fn start(&mut self, numbers: &[usize], flags: &[&str]) {
        for &n in numbers {
            self.members[n].spawn(&program("retcd"), flags);
        }
        for &n in numbers {
            self.members[n].wait_ready();
        }
    }

    fn kill(&mut self, numbers: &[usize]) {
        for &n in numbers {
            self.members[n].kill();
        }
    }

    fn create(&self, name: &str) {
        wait_until("the apiserver writes", || {
            let output = self.api.kubectl(&format!("create configmap {name} -n shop")).output().unwrap();
            let is_there = String::from_utf8_lossy(&output.stderr).contains("already exists");
            (output.status.success() || is_there).then_some(())
        });
    }

    /// Creates objects that the recovery is going to lose. There are enough of them that the writes after
    /// the recovery do not reach the same revision again.
    fn write_doomed(&self, name: &str) {
        for n in 0..5 {
            self.create(&format!("{name}-{n}"));
        }
        self.wait_for_truth();
    }

    fn stored(&self) -> BTreeSet<String> {
        let client = Client::of(&self.members[0]);
        let end = retcd_formats::prefix_end(PREFIX.as_bytes());
        let range = RangeRequest { key: PREFIX.into(), range_end: end.into(), ..Default::default() };
        let pairs = client.answer(client.kv().range(range)).kvs;
        pairs.iter().map(|pair| String::from_utf8_lossy(&pair.key[PREFIX.len()..]).into_owned()).collect()
    }

    fn listed(&self, query: &str) -> Option<BTreeSet<String>> {
        let line = format!("get --raw /api/v1/namespaces/shop/configmaps{query}");
        let list: Value = serde_json::from_slice(&self.api.kubectl(&line).output().unwrap().stdout).ok()?;
        list["items"]
            .as_array()?
            .iter()
            .map(|item| Some(item["metadata"]["name"].as_str()?.to_owned()))
            .collect()
    }

    /// Waits until both the apiserver's cache and its consistent list hold what is stored, and returns that.
    fn wait_for_truth(&self) -> BTreeSet<String> {
        let stored = self.stored();
        for query in ["?resourceVersion=0", ""] {
            let what = format!("the list{query} is {stored:?}");
            wait_until(&what, || (self.listed(query)? == stored).then_some(()));
        }
        stored
    }

    /// `name` is that of the route, and of the objects that it was to lose.
    #[track_caller]
    fn assert_recovered(&self, name: &str) {
        println!("after {name}");
        self.create(&format!("after-{name}"));
        let stored = self.wait_for_truth();
        assert!(stored.contains("first") && stored.contains(&format!("after-{name}")), "{stored:?}");
        assert!(!stored.contains(&format!("{name}-4")), "{stored:?}");
    }

    fn ctl(&self, line: &str) -> String {
        let mut ctl = command(&program("retcdctl"));
        ctl.args(["--endpoints", &self.members[0].client_url()]).args(line.split(' '));
        // Members refuse a change of membership until they have been connected for some seconds.
        let output = wait_until(line, || ctl.output().ok().filter(|output| output.status.success()));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a command that makes a new dir for member `n`, and then the commands that swap that in.
    fn rewrite(&self, n: usize, name: &str, flags: &[&str]) {
        let new = TempDir::new_in(self.dir.path()).unwrap();
        let mut utl = command(&program("retcdutl"));
        utl.args(["-wjson", name])
            .arg(self.members[n].data_dir())
            .args(flags)
            .arg("--output-dir")
            .arg(new.path());
        let done: Value = serde_json::from_str(&output_of(&mut utl)).unwrap();
        let commands = done["commands"].as_array().unwrap();
        assert!(!commands.is_empty(), "{done}");
        for line in commands {
            output_of(Command::new("sh").args(["-c", line.as_str().unwrap()]));
        }
    }

    /// Returns the count by which the revision was raised.
    fn restore(&self, n: usize, backup: &Path, flags: &[&str]) -> u64 {
        let member = &self.members[n];
        fs::remove_dir_all(member.data_dir()).unwrap();
        let cluster =
            Vec::from_iter(self.members.iter().map(|it| format!("{}={}", it.name(), it.peer_url())));
        let mut utl = command(&program("retcdutl"));
        utl.args(["-wjson", "snapshot", "restore"]).arg(backup).arg("--data-dir").arg(member.data_dir());
        utl.args(["--name", member.name(), "--initial-cluster", &cluster.join(",")]);
        utl.args(["--initial-advertise-peer-urls", &member.peer_url()]).args(flags);
        serde_json::from_str::<Value>(&output_of(&mut utl)).unwrap()["bump_revision"].as_u64().unwrap()
    }

    fn add(&mut self, n: usize) {
        fs::remove_dir_all(self.members[n].data_dir()).unwrap();
        let member = &self.members[n];
        let advice = self.ctl(&format!("member add {} --peer-urls={}", member.name(), member.peer_url()));
        let cluster = advice.split("ETCD_INITIAL_CLUSTER=").nth(1).unwrap().split('"').nth(1).unwrap();
        self.start(&[n], &[&format!("--initial-cluster={cluster}"), "--initial-cluster-state=existing"]);
    }

    /// Stops all members, and leaves the first as a survivor that missed the objects named `name`.
    fn leave_lagging_survivor(&mut self, name: &str) {
        let dir = self.members[0].data_dir().to_owned();
        let copy = self.dir.path().join(name);
        self.kill(&[0]);
        output_of(Command::new("cp").arg("-a").args([&dir, &copy]));
        self.start(&[0], &[]);
        self.write_doomed(name);
        self.kill(&[0, 1, 2]);
        fs::remove_dir_all(&dir).unwrap();
        fs::rename(copy, dir).unwrap();
    }

    /// Spoils the log entry that created this object, in a member's newest segment.
    fn spoil_entry(&self, n: usize, object: &str) {
        let files = fs::read_dir(self.members[n].data_dir().join("member/wal")).unwrap();
        let files = files.map(|file| file.unwrap().path());
        let segment = files.filter(|path| path.extension().is_some_and(|it| it == "wal")).max().unwrap();
        let key = format!("{PREFIX}{object}");
        let at = fs::read(&segment).unwrap().windows(key.len()).position(|bytes| bytes == key.as_bytes());
        let segment = fs::File::options().write(true).open(segment).unwrap();
        segment.write_all_at(b"more than one bit", at.unwrap() as u64).unwrap();
    }
}

#[test]
fn an_apiserver_lists_the_truth_after_every_route() {
    let mut drill = Drill::begin();

    let dead = Client::of(&drill.members[2]);
    let id = dead.everything(0).unwrap().header.unwrap().member_id;
    drill.kill(&[2]);
    drill.ctl(&format!("member remove {id:x}"));
    drill.add(2);
    drill.assert_recovered("replacing");

    let revision = Client::of(&drill.members[0]).revision().to_string();
    drill.api.run("delete configmap first -n shop");
    assert!(!drill.wait_for_truth().contains("first"));
    let mut export = command(&program("retcdutl"));
    let lines = drill.dir.path().join("lost.jsonl");
    export.arg("export").arg(drill.members[0].data_dir()).args(["--prefix", PREFIX, "--rev", &revision]);
    fs::write(&lines, output_of(&mut export)).unwrap();
    drill.ctl(&format!("import {}", lines.display()));
    drill.assert_recovered("undoing");

    for member in &mut drill.members {
        member.stop();
    }
    for n in 0..3 {
        drill.rewrite(n, "edit", &["--clear-alarms"]);
    }
    drill.start(&[0, 1, 2], &[]);
    drill.assert_recovered("editing");

    drill.kill(&[0, 1, 2]);
    for n in 0..3 {
        let db = fs::File::options().write(true).open(drill.members[n].db()).unwrap();
        db.write_all_at(&[0; 8192], 0).unwrap();
        drill.rewrite(n, "repair", &[]);
    }
    drill.start(&[0, 1, 2], &[]);
    drill.assert_recovered("repairing");

    drill.leave_lagging_survivor("keeping");
    drill.rewrite(0, "edit", &["--keep-members=m0"]);
    drill.start(&[0], &[]);
    drill.assert_recovered("keeping");
    for n in [1, 2] {
        drill.add(n);
    }

    let backup = drill.dir.path().join("backup.db");
    drill.ctl(&format!("snapshot save {}", backup.display()));
    for name in ["restoring", "restoring-again"] {
        drill.write_doomed(name);
        drill.kill(&[0, 1, 2]);
        let told = format!("--bump-revision={}", drill.restore(0, &backup, &[]));
        for n in [1, 2] {
            drill.restore(n, &backup, &[&told, "--mark-compacted"]);
        }
        drill.start(&[0, 1, 2], &[]);
        drill.assert_recovered(name);
    }

    drill.leave_lagging_survivor("forcing");
    drill.start(&[0], &["--force-new-cluster"]);
    drill.assert_recovered("forcing");

    let old_db = drill.dir.path().join("old.db");
    drill.members[0].stop();
    output_of(command(&program("retcdutl")).arg("check").arg(drill.members[0].data_dir()));
    fs::copy(drill.members[0].db(), &old_db).unwrap();
    drill.start(&[0], &[]);
    drill.write_doomed("losing");
    drill.kill(&[0]);
    fs::copy(old_db, drill.members[0].db()).unwrap();
    drill.spoil_entry(0, "losing-0");
    drill.rewrite(0, "repair", &["--accept-data-loss"]);
    drill.start(&[0], &[]);
    drill.assert_recovered("losing");
}
