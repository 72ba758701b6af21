//! Shows that `docs/migrating.md` works as it is written, with only retcd, retcdctl and retcdutl on the PATH.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use retcd_testkit::{Member, command, program, project_root, wait_until};
use tempfile::TempDir;

use crate::operator::{Ran, spoil};
use retcd_interop::cluster::{Cluster, RETCD};

const PROGRAMS: [&str; 3] = ["retcd", "retcdctl", "retcdutl"];

struct Guide {
    commands: Vec<String>,
    untried: BTreeSet<String>,
    /// The working directory, and the whole PATH.
    dir: TempDir,
}

impl Guide {
    fn read() -> Guide {
        let text = fs::read_to_string(project_root().join("docs/migrating.md")).unwrap().replace("\\\n", "");
        let mut commands = Vec::new();
        let mut is_in_block = false;
        for line in text.lines().map(str::trim) {
            if line.starts_with("```") {
                is_in_block = !is_in_block;
            } else if is_in_block {
                commands.push(line.to_owned());
            } else {
                let mut quoted = line.split('`').skip(1).step_by(2);
                let is_foreign = |words: &str| {
                    ["etcdctl ", "etcdutl ", "scripts/"].iter().any(|name| words.starts_with(name))
                };
                assert!(!quoted.any(is_foreign), "the guide needs another program: {line}");
            }
        }
        let dir = TempDir::new().unwrap();
        for name in &PROGRAMS {
            symlink(program(name), dir.path().join(name)).unwrap();
        }
        Guide { untried: commands.iter().cloned().collect(), commands, dir }
    }

    /// The command that begins like this, with the reader's own values for those of the guide.
    fn command(&mut self, beginning: &str, values: &[(&str, &str)]) -> String {
        let found = self.commands.iter().find(|line| line.starts_with(beginning)).expect(beginning);
        self.untried.remove(found);
        values.iter().fold(found.clone(), |line, (shown, own)| line.replace(shown, own))
    }

    fn run(&mut self, through: &Member, beginning: &str, values: &[(&str, &str)]) -> Ran {
        let line = self.command(beginning, values);
        let mut shell = command("/bin/sh".as_ref());
        shell.env("PATH", self.dir.path()).env("ETCDCTL_ENDPOINTS", through.client_url());
        Ran::of(shell.current_dir(&self.dir).args(["-c", &line]))
    }

    fn check(&mut self, through: &Member) -> Ran {
        self.run(through, "retcdctl doctor", &[])
    }

    fn preflight(&mut self, member: &Member) {
        self.run(member, "retcd --preflight", &[("FLAGS...", &member.flags().join(" "))]).exits(0);
    }

    fn retcd(&self) -> PathBuf {
        self.dir.path().join("retcd")
    }
}

fn in_place(guide: &mut Guide) {
    let mut cluster = Cluster::of(&["3.4"; 3], &[]);
    cluster.wait_for_version(0, "3.4", "3.4");
    cluster.write(0, 3);
    guide.check(&cluster[0]).exits(0);
    for member in cluster.iter() {
        guide.preflight(member);
    }
    for version in [RETCD, "3.4"] {
        for member in cluster.iter_mut() {
            member.stop();
        }
        cluster.start_all(&[version; 3]);
        guide.check(&cluster[0]).exits(0).says("3 of them agree, at revision 4");
    }
}

fn rolling(guide: &mut Guide) -> Cluster {
    let mut cluster = Cluster::of(&["3.6.5"; 3], &[]);
    cluster.wait_for_version(0, "3.6", "3.6");
    cluster.ctl(0, "put k old").unwrap();
    guide.run(&cluster[0], "retcdctl snapshot save", &[]).exits(0);
    cluster.make_leader(2);
    for n in 0..3 {
        guide.check(&cluster[0]).exits(0);
        guide.preflight(&cluster[n]);
        cluster[n].stop();
        if n == 1 {
            guide.check(&cluster[0]).exits(1);
        }
        cluster[n].start(&guide.retcd(), &[]);
        guide.check(&cluster[0]).exits(0).says(&format!("{} retcd, {} etcd", n + 1, 2 - n));
    }
    cluster
}

fn downgrade(guide: &mut Guide, cluster: &mut Cluster) {
    guide.run(&cluster[0], "retcdctl downgrade enable", &[("X.Y", "3.5")]).exits(0);
    for n in 0..3 {
        cluster.wait_for_version(n, "3.5", "3.5");
    }
    wait_until("no member has the old storage version", || {
        let status = guide.run(&cluster[0], "retcdctl endpoint status", &[]).exits(0);
        (!status.out.contains("3.6.0")).then_some(())
    });
    cluster.swap(1, "3.5", &[]);
    guide.check(&cluster[0]).exits(0).says("all act as etcd 3.5");
}

fn from_a_backup(guide: &mut Guide) {
    let mut cluster = Cluster::unstarted(3);
    let urls = Vec::from_iter(cluster.iter().map(Member::peer_url));
    for (member, own_url) in cluster.iter_mut().zip(&urls) {
        let name = member.name().to_owned();
        let dir = guide.dir.path().join(&name).display().to_string();
        let own_name = format!("--name {name}");
        let own_dir = format!("--data-dir {dir}");
        let advertised = format!("-urls {own_url}");
        let flags = member.flags().split_off(2).join(" ");
        let values = [
            ("--name m0", &*own_name),
            ("--data-dir m0", &own_dir),
            ("-urls https://10.0.0.1:2380", &advertised),
            ("https://10.0.0.1:2380", &urls[0]),
            ("https://10.0.0.2:2380", &urls[1]),
            ("https://10.0.0.3:2380", &urls[2]),
            ("OTHER-FLAGS...", &flags),
        ];
        guide.run(member, "retcdutl snapshot restore", &values).exits(0);
        let start = guide.command("retcd --name", &values);
        member.spawn(&guide.retcd(), &Vec::from_iter(start.split(' ').skip(1)));
    }
    for member in cluster.iter_mut() {
        member.wait_ready();
    }
    guide.check(&cluster[0]).exits(0).says("3 of them agree, at revision 2");
}

#[test]
fn the_guide_works_with_only_the_three_programs() {
    let mut guide = Guide::read();
    in_place(&mut guide);
    let mut cluster = rolling(&mut guide);
    downgrade(&mut guide, &mut cluster);
    spoil(&mut cluster, 2);
    guide.check(&cluster[0]).exits(1).says("FAIL  hashes");
    drop(cluster);
    from_a_backup(&mut guide);
    assert!(guide.untried.is_empty(), "the guide also shows {:?}", guide.untried);
}
