//! Shows that real etcd serves what `clone` and `edit` write, and that `check` is right about which versions
//! of etcd start on a dir.

use std::io::Write;
use std::process::Stdio;

use retcd_formats::etcdserverpb::alarm_request::AlarmAction;
use retcd_formats::etcdserverpb::{AlarmRequest, AlarmType, MemberListRequest, PutRequest};
use retcd_interop::{Client, Served, start, write_randomly};
use retcd_testkit::{Fixture, Member, command, peer, program, tree_contents};

use crate::{copy_dir, utl};

fn a_clone_of_a_running_member_serves_its_data_apart_from_it(version: &'static str) {
    let etcd = peer(version, "etcd");
    let mut members = Member::cluster(2);
    for member in &mut members {
        member.spawn(&etcd, &["--snapshot-count=40"]);
    }
    for member in &mut members {
        member.wait_ready();
    }
    write_randomly(&Client::of(&members[0]), &mut fastrand::Rng::with_seed(1), 100);
    let served = Served::by(&members[0]);

    for server in [etcd, program("retcd")] {
        let mut copy = Member::new();
        let ports = format!(
            "--client-port {} --peer-port {}",
            copy.client_address().port(),
            copy.peer_address().port()
        );
        let cloned = utl("clone", members[0].data_dir(), &ports, &[copy.data_dir()]).exits(0);
        assert!(cloned.remarks.contains("is in use"));
        let flags = cloned.json["flags"].as_str().unwrap().to_owned();
        start(&mut copy, &server, version, &Vec::from_iter(flags.split(' ')));
        Served::by(&copy).assert_same_data(&served, "in the clone");

        let client = Client::of(&copy);
        client.answer(client.kv().put(PutRequest { key: "only here".into(), ..Default::default() }));
        let listed = client.answer(client.cluster().member_list(MemberListRequest::default()));
        assert_eq!(
            Vec::from_iter(listed.members.iter().flat_map(|member| &member.peer_ur_ls)),
            [&copy.peer_url()]
        );
        assert_eq!(cloned.json["cluster_id"], format!("{:x}", listed.header.unwrap().cluster_id));
    }
    Served::by(&members[0]).assert_same(&served, "in the original");
}

fn a_whole_cluster_moves_to_other_urls(version: &'static str) {
    let etcd = peer(version, "etcd");
    let mut old = Member::cluster(3);
    for member in &mut old {
        member.spawn(&etcd, &[]);
    }
    for member in &mut old {
        member.wait_ready();
    }
    write_randomly(&Client::of(&old[0]), &mut fastrand::Rng::with_seed(2), 40);
    let served = Served::by(&old[0]);
    for member in &mut old {
        member.kill();
    }

    let mut new = Member::cluster(3);
    let urls =
        Vec::from_iter(new.iter().map(|member| format!("{}={}", member.name(), member.peer_url()))).join(",");
    for (old, new) in old.iter().zip(&mut new) {
        let edited =
            utl("edit", old.data_dir(), &format!("--peer-urls {urls} --output-dir"), &[new.data_dir()])
                .exits(0);
        assert!(edited.remarks.contains("make the same one on each"));
        new.spawn(&etcd, &[]);
    }
    for member in &mut new {
        member.wait_ready();
    }
    for member in &new {
        Served::by(member).assert_same_data(&served, "after the move");
    }
}

#[test]
fn an_edit_clears_alarms_and_resets_the_root_password() {
    let fixture = Fixture::unpack("etcd-3.6");
    let etcd = peer("3.6", "etcd");
    let mut member = Member::on(fixture.data_dir());
    start(&mut member, &etcd, "3.6", &[]);
    let root = Client::of(&member).as_user("root", "rootpw").unwrap();
    let put = PutRequest { key: "k".into(), ..Default::default() };
    let alarm =
        AlarmRequest { action: AlarmAction::Activate.into(), member_id: 7, alarm: AlarmType::Nospace.into() };
    root.answer(root.maintenance().alarm(alarm));
    assert!(root.wait(root.kv().put(put.clone())).is_err());
    member.stop();
    assert_eq!(utl("check", member.data_dir(), "", &[]).exits(0).codes("findings"), ["alarm"]);

    let mut edited = Member::new();
    let before = tree_contents(&fixture.snap_dir());
    let mut edit = command(&program("retcdutl"));
    edit.arg("edit").arg(member.data_dir()).args(["--clear-alarms", "--reset-root-password", "--output-dir"]);
    let mut edit = edit.arg(edited.data_dir()).stdin(Stdio::piped()).spawn().unwrap();
    edit.stdin.take().unwrap().write_all(b"new password\n").unwrap();
    assert!(edit.wait().unwrap().success() && tree_contents(&fixture.snap_dir()) == before);

    start(&mut edited, &etcd, "3.6", &[]);
    assert!(Client::of(&edited).as_user("root", "rootpw").is_err());
    assert!(Client::of(&edited).as_user("app", "apppw").is_ok());
    let root = Client::of(&edited).as_user("root", "new password").unwrap();
    root.answer(root.kv().put(put));
}

/// A restart of 3.4 or 3.5 logs an entry that 3.7 cannot read.
fn each_etcd_starts_if_check_says_so(version: &'static str) {
    let fixture = Fixture::unpack(&format!("etcd-{version}"));
    let mut member = Member::new();
    copy_dir(&fixture.data_dir(), member.data_dir());
    start(&mut member, &peer(version, "etcd"), version, &[]);
    member.kill();
    for dir in [&fixture.data_dir(), member.data_dir()] {
        let check = utl("check", dir, "", &[]).exits(0);
        for other in ["3.4", "3.5", "3.6", "3.7"] {
            let mut copy = Member::new();
            copy_dir(dir, copy.data_dir());
            let flags = ["--heartbeat-interval=20", "--election-timeout=200"];
            if check.json["starts_on"].as_array().unwrap().contains(&other.into()) {
                copy.spawn(&peer(other, "etcd"), &flags);
                copy.wait_ready();
            } else {
                // A version is listed only if all its releases start, and later ones of 3.7 take more.
                let strictest = if other == "3.7" { "3.7.0" } else { other };
                copy.spawn(&peer(strictest, "etcd"), &flags);
                assert!(!copy.wait_exit().success(), "{strictest} on the dir of {version}");
            }
        }
    }
}

retcd_testkit::for_each_version!(
    a_clone_of_a_running_member_serves_its_data_apart_from_it,
    a_whole_cluster_moves_to_other_urls,
    each_etcd_starts_if_check_says_so,
);
