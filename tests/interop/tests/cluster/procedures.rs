//! The operator's procedures from etcd's manual, typed into real etcdctl and etcdutl.

use retcd_interop::cluster::{Cluster, RETCD, outcome_of, server};
use retcd_interop::{Process, output_of};
use retcd_testkit::{Port, command, peer, wait_until};

fn members(cluster: &Cluster, n: usize) -> Vec<String> {
    cluster.ctl(n, "member list").unwrap().lines().map(str::to_owned).collect()
}

/// Repeats an etcdctl command until it succeeds. The strict reconfiguration check refuses a change until the
/// members have been connected for some seconds.
fn eventually(cluster: &Cluster, n: usize, line: &str) -> String {
    wait_until(line, || cluster.ctl(n, line).ok())
}

#[test]
fn replace_a_member_with_the_variables_that_member_add_prints() {
    let mut cluster = Cluster::of(&[RETCD, "3.7", RETCD], &[]);
    cluster.make_leader(2);
    cluster.write(0, 10);
    let id = cluster.id(2);
    eventually(&cluster, 0, &format!("member remove {id:x}"));
    assert!(cluster[2].wait_exit().success());
    cluster[2].spawn(&server(RETCD), &[]);
    cluster[2].wait_exit();
    assert!(cluster[2].log().contains("permanently removed from the cluster"));
    cluster.swap(0, RETCD, &[]);
    assert_eq!(members(&cluster, 0).len(), 2);

    std::fs::remove_dir_all(cluster[2].data_dir()).unwrap();
    let printed = eventually(&cluster, 0, &format!("member add new --peer-urls={}", cluster[2].peer_url()));
    let variables = printed
        .lines()
        .filter_map(|line| line.split_once('='))
        .map(|(name, value)| (name, value.trim_matches('"')));
    let flags = cluster[2]
        .flags()
        .into_iter()
        .filter(|flag| !flag.starts_with("--name") && !flag.starts_with("--initial"));
    let mut new = Process::spawn(
        command(&server(RETCD)).envs(variables).args(flags),
        &cluster[2].scratch().join("new.log"),
    );
    wait_until("the new member is healthy", || cluster[2].is_healthy().then_some(()));
    cluster.assert_equal_hashes(&[0, 1, 2]);
    assert!(members(&cluster, 1).iter().any(|line| line.contains("started, new,")) && new.is_running());
}

#[test]
fn a_member_that_was_removed_while_down_learns_of_it_from_its_peers() {
    for (staying, leaving) in [(RETCD, "3.7"), ("3.7", RETCD)] {
        let mut cluster = Cluster::of(&[staying, staying, leaving], &[]);
        let id = cluster.id(2);
        cluster[2].stop();
        eventually(&cluster, 0, &format!("member remove {id:x}"));
        cluster[2].spawn(&server(leaving), &[]);
        cluster[2].wait_exit();
        assert!(cluster[2].log().contains("permanently removed from the cluster"));
    }
}

#[test]
fn change_a_members_urls() {
    let mut cluster = Cluster::of(&[RETCD, "3.7", RETCD], &[]);
    let peer = Port::reserve();
    let client = Port::reserve();
    cluster.ctl(0, &format!("member update {:x} --peer-urls={}", cluster.id(2), peer.url())).unwrap();
    let flags =
        [format!("--listen-peer-urls={}", peer.url()), format!("--advertise-client-urls={}", client.url())];
    cluster.swap(2, RETCD, &[&flags[0], &flags[1]]);
    cluster.make_leader(2);
    cluster.assert_equal_hashes(&[0, 1, 2]);
    assert!(members(&cluster, 1).iter().any(|line| line.contains(&format!(
        "{}, {}",
        peer.url(),
        client.url()
    ))));
}

#[test]
fn learners_their_errors_and_a_promotion_through_a_follower() {
    for versions in [[RETCD, "3.7", RETCD], ["3.7", RETCD, RETCD]] {
        let mut cluster = Cluster::of(&versions, &[]);
        cluster.make_leader(0);
        let (n, id) = cluster.add(true);
        let spare = Port::reserve();
        for through in 0..3 {
            for (line, error) in [
                (
                    format!("member add more --learner --peer-urls={}", spare.url()),
                    "too many learner members in cluster\n",
                ),
                (
                    format!("member promote {id:x}"),
                    "can only promote a learner member which is in sync with leader\n",
                ),
                (format!("member promote {:x}", cluster.id(1)), "can only promote a learner member\n"),
                ("member promote abc".to_owned(), "member not found\n"),
            ] {
                wait_until(&format!("{line} says {error}"), || {
                    cluster.ctl(through, &line).unwrap_err().ends_with(error).then_some(())
                });
            }
        }
        cluster
            .ctl(2, &format!("member update {id:x} --peer-urls={},{}", cluster[n].peer_url(), spare.url()))
            .unwrap();
        cluster.ctl(2, &format!("member update {id:x} --peer-urls={}", cluster[n].peer_url())).unwrap();
        assert_eq!(members(&cluster, 2).iter().filter(|line| line.ends_with("true")).count(), 1);

        cluster[n].spawn(&server(RETCD), &[]);
        eventually(&cluster, 1, &format!("member promote {id:x}"));
        cluster[n].wait_ready();
        for restarted in [2, n] {
            cluster[restarted].kill();
            cluster.start(restarted, RETCD, &[]);
            let listed = members(&cluster, restarted);
            assert!(listed.len() == 4 && listed.iter().all(|line| line.ends_with("false")), "{listed:?}");
        }
    }
}

#[test]
fn force_a_new_cluster_and_grow_it_again() {
    let mut cluster = Cluster::of(&[RETCD, "3.7", "3.7"], &["--snapshot-count=10"]);
    cluster.add(true);
    let revision = cluster.write(0, 30);
    cluster.truncate(3);
    for member in cluster.iter_mut() {
        member.stop();
    }
    cluster.start(0, RETCD, &["--force-new-cluster"]);
    let bumped = cluster.client(0).revision();
    assert!(members(&cluster, 0).len() == 1 && bumped > revision + 1_000_000_000);
    assert!(cluster.client(0).everything(revision).unwrap_err().message().contains("compacted"));
    cluster[0].kill();
    output_of(command(&retcd_testkit::program("retcdutl")).arg("check").arg(cluster[0].data_dir()));
    cluster.start(0, "3.7", &[]);
    assert_eq!((members(&cluster, 0).len(), cluster.client(0).revision()), (1, bumped));
    cluster.swap(0, RETCD, &["--force-new-cluster"]);
    assert_eq!(cluster.client(0).revision(), bumped);

    cluster.truncate(1);
    cluster.urls.truncate(1);
    for version in ["3.7", RETCD] {
        let (n, _) = cluster.add(false);
        // On an empty dir the flag means nothing.
        cluster.start(n, version, &["--force-new-cluster"]);
    }
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

#[test]
fn restore_three_members_from_a_backup() {
    let old = Cluster::of(&[RETCD; 3], &[]);
    let revision = old.write(1, 20);
    let backup = old[0].scratch().join("backup.db");
    old.ctl(1, &format!("snapshot save {}", backup.display())).unwrap();

    let mut cluster = Cluster::unstarted(3);
    for member in cluster.iter() {
        let flags = member
            .flags()
            .into_iter()
            .filter(|flag| ["--name", "--data-dir", "--initial"].iter().any(|kept| flag.starts_with(kept)));
        let mut restore = command(&peer("3.7", "etcdutl"));
        output_of(
            restore
                .args(["snapshot", "restore", "--bump-revision=1000", "--mark-compacted"])
                .arg(&backup)
                .args(flags),
        );
    }
    cluster.start_all(&[RETCD, RETCD, "3.7"]);
    assert_eq!(cluster.client(0).revision(), revision + 1000);
    assert_eq!(cluster.client(0).everything(0).unwrap().kvs, old.client(0).everything(0).unwrap().kvs);
    assert_eq!(members(&cluster, 0).len(), 3);
    cluster.assert_equal_hashes(&[0, 1, 2]);
    cluster.ctl(0, "defrag --cluster").unwrap();
}

/// Alters a stored value of a stopped member so that only hashes can find it, and keeps retcd from healing
/// that.
pub fn corrupt(cluster: &mut Cluster, n: usize) {
    cluster[n].alter_db("precious", "spoilt!!");
    cluster[n].delete_checksums();
    // Unlike the flag, the variable does not keep etcd from starting.
    cluster[n].set_variable("RETCD_SELF_HEAL", "false");
}

#[test]
fn each_hash_check_finds_a_corrupt_member() {
    for (leader, spoilt) in [(RETCD, "3.7"), ("3.7", RETCD)] {
        for check in [
            &["--corrupt-check-time=300ms"][..],
            &["--feature-gates=CompactHashCheck=true", "--compact-hash-check-time=300ms"],
        ] {
            let mut cluster = Cluster::of(&[leader, RETCD, spoilt], check);
            cluster.ctl(2, "put k precious").unwrap();
            cluster.make_leader(0);
            cluster.assert_equal_hashes(&[0, 1, 2]);
            let id = cluster.id(2);
            cluster[2].stop();
            corrupt(&mut cluster, 2);
            cluster[2].spawn(&server(spoilt), &["--feature-gates=InitialCorruptCheck=true"]);
            assert!(!cluster[2].wait_exit().success());
            assert!(cluster[2].log().contains("found data inconsistency with peers"));
            // The start's own check raises no alarm, but the leader's periodic one may have come in between.
            if check.len() > 1 {
                assert_eq!(cluster.ctl(0, "alarm list").unwrap(), "");
            }

            cluster[2].spawn(&server(spoilt), &[]);
            cluster[2].wait_for_log("ready to serve client requests");
            // Only the compaction check gets a compaction, since etcd's periodic check cannot compare a cluster
            // that has been idle since one.
            if check.len() > 1 {
                cluster.ctl(0, "compact 3").unwrap();
            }
            let alarms = wait_until("the alarm is raised", || {
                cluster.ctl(1, "alarm list").ok().filter(|list| !list.is_empty())
            });
            assert!(alarms.split_whitespace().eq([&format!("memberID:{id}"), "alarm:CORRUPT"]), "{alarms}");
            assert!(cluster.ctl(1, "put k v").unwrap_err().contains("corrupt cluster"));

            cluster[2].kill();
            eventually(&cluster, 0, &format!("member remove {id:x}"));
            cluster.ctl(0, "alarm disarm").unwrap();
            cluster.assert_equal_hashes(&[0, 1]);
        }
    }
}

#[test]
fn the_local_cluster_script_starts_three_members() {
    let scratch = tempfile::tempdir().unwrap();
    let ports = [(); 6].map(|()| Port::reserve());
    let numbers: Vec<_> = ports.iter().map(|port| port.address().port().to_string()).collect();
    let mut script = command(&retcd_testkit::project_root().join("scripts/local-cluster"));
    script.env("PROGRAM", server(RETCD)).env("PORTS", numbers.join(" ")).current_dir(scratch.path());
    let mut script = script.stdout(std::process::Stdio::null()).spawn().unwrap();
    let health = || {
        outcome_of(command(&peer("3.7", "etcdctl")).args([
            "endpoint",
            "health",
            "--cluster",
            "--endpoints",
            &ports[0].url(),
        ]))
    };
    let healthy = std::panic::catch_unwind(|| wait_until("all three are healthy", || health().ok()));
    output_of(std::process::Command::new("kill").arg(script.id().to_string()));
    script.wait().unwrap();
    healthy.unwrap();
    assert!(ports.iter().all(|port| std::net::TcpStream::connect(port.address()).is_err()));
}
