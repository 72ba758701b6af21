//! A member never serves a damaged byte. With healthy peers it heals by itself, and while it is fenced it
//! still votes. Without them it serves what it can.

use std::fs;

use retcd_interop::cluster::{
    Cluster, JEWEL, LAST_FILLER, PATIENCE, PRECIOUS, RETCD, SPOILT, get, put, server, short_log, txn_on_jewel,
};
use retcd_interop::{Served, write_randomly};
use retcd_testkit::{Member, http, http_get, program, wait_until};
use serde_json::json;
use tonic::Code;

const HEALS: &str = "retcd_heals_total";
const FENCES: &str = "retcd_fences_total";
const FENCED_FOR_DAMAGE: &str = r#"retcd_fenced{cause="damage"}"#;
const CONFIRMED: &str = "retcd_checksums_confirmed";
/// How a failed read of the damaged key begins.
const NAMES_THE_KEY: &str = r#"cannot read key "jewel""#;

fn three_members_with_a_jewel() -> Cluster {
    let cluster = Cluster::of(&[RETCD; 3], &[]);
    cluster.make_leader(0);
    cluster.store_jewel();
    cluster
}

#[track_caller]
fn probe(member: &Member, path: &str) -> u16 {
    http_get(member.client_address(), path).unwrap().0
}

/// Waits for the first heal since the start of member `n`, and checks what it has left. `evidence` is how the
/// name of the old db must begin.
#[track_caller]
fn assert_heals(cluster: &mut Cluster, n: usize, evidence: &str) {
    cluster[n].wait_for_metric(HEALS, 1.0);
    cluster[n].wait_ready();
    cluster.read_jewel(n).unwrap();
    assert_eq!(cluster[n].metric("retcd_damaged_pages"), Some(0.0));
    assert_eq!(cluster[n].metric("retcd_kept_dbs"), Some(1.0));
    wait_until("the member is ready", || (probe(&cluster[n], "/readyz") == 200).then_some(()));
    cluster[n].take_evidence(evidence, SPOILT);
    cluster.assert_equal_hashes(&[0, 1, 2]);
}

#[track_caller]
fn assert_serves_other_keys(cluster: &Cluster, n: usize) {
    let client = cluster.client(n);
    assert_eq!(client.answer(client.kv().range(get(LAST_FILLER))).kvs[0].value, "f".repeat(1000));
    cluster.write(n, 1);
}

#[test]
fn a_flipped_value_on_a_running_follower_or_leader_is_never_served_and_is_healed() {
    let mut cluster = three_members_with_a_jewel();
    for n in [2, 0] {
        cluster.make_leader(0);
        cluster.damage_jewel(n);
        let failure = cluster.meet_damage(n);
        assert!(
            failure.code() == Code::Unavailable && failure.message().contains(NAMES_THE_KEY),
            "{failure}"
        );
        wait_until("the value is served again", || cluster.read_jewel(n).ok());
        assert_heals(&mut cluster, n, "db.damaged-");
        assert_eq!(cluster[n].metric(FENCES), Some(0.0), "a bad page alone fences nobody");
    }
    cluster[0].wait_for_log("this member needs healing; handing over the lead");
    cluster[1].assert_needed_no_healing();
}

#[test]
fn a_member_that_starts_damaged_is_fenced_votes_and_heals_from_a_db_that_can_be_checked() {
    // This may have to be built, and the pauses between the attempts to heal would grow meanwhile.
    program("retcdctl");
    let mut cluster = three_members_with_a_jewel();
    cluster.flush(2);
    cluster[2].stop();
    cluster[2].alter_db(PRECIOUS, SPOILT);
    cluster[0].kill();
    cluster[1].kill();
    // Without its checksums and without a third member, nothing vouches for the db of member 1.
    cluster[1].delete_checksums();
    cluster[2].spawn(&server(RETCD), &[]);

    // Member 1 has a quorum only with the fenced member's vote and log.
    cluster.start(1, RETCD, &[]);
    cluster.write(1, 3);
    cluster[2].wait_for_log("its db must be checked against another member's hash");
    assert_eq!(cluster[2].metric(FENCED_FOR_DAMAGE), Some(1.0));
    assert_eq!(["/readyz", "/health", "/livez"].map(|path| probe(&cluster[2], path)), [503, 503, 200]);
    assert_eq!(probe(&cluster[2], "/health?exclude=NOSPACE&serializable=true"), 200);
    cluster.read_jewel(2).unwrap_err();
    let (is_ok, said) = cluster.retcdctl(2, "endpoint status");
    assert!(is_ok && said.contains("retcd: fenced: its db is damaged"), "{said}");
    let said = wait_until("doctor reports the fence", || {
        let (is_ok, said) = cluster.retcdctl(2, "doctor --command-timeout=500ms");
        assert!(!is_ok, "{said}");
        said.contains("is fenced").then_some(said)
    });
    assert!(said.contains("cannot heal") || said.contains("trying again to heal"), "{said}");

    cluster.start(0, RETCD, &[]);
    assert_heals(&mut cluster, 2, "db.damaged-");
}

#[test]
fn a_member_whose_apply_stalls_is_fenced_and_heals_as_it_runs() {
    let mut cluster = three_members_with_a_jewel();
    cluster.damage_jewel(2);
    cluster.stall_apply(2, 0);
    assert_heals(&mut cluster, 2, "db.damaged-");
    // Had it compared the altered value, it would have taken the other branch.
    let client = cluster.client(2);
    assert_eq!(client.answer(client.kv().range(get("appraised"))).count, 1);
}

#[test]
fn a_fenced_member_and_one_other_elect_a_leader_and_go_on_writing() {
    let mut cluster = three_members_with_a_jewel();
    cluster.swap(2, RETCD, &["--self-heal=false"]);
    cluster.make_leader(0);
    cluster.damage_jewel(2);
    cluster.stall_apply(2, 0);
    wait_until("the member refuses even undamaged keys", || {
        let client = cluster.client(2);
        client.attempt(PATIENCE, client.kv().range(get(LAST_FILLER))).err()
    });

    cluster[0].kill();
    // The fenced member may win the election, but it then hands over.
    wait_until("the sound member leads", || (cluster.leader_among(&[1, 2]) == 1).then_some(()));
    cluster.write(1, 5);
    cluster.read_jewel(1).unwrap();
    assert_eq!(cluster[2].metric(FENCED_FOR_DAMAGE), Some(1.0));
    assert_eq!(cluster[2].metric(HEALS), Some(0.0));

    cluster.start(0, RETCD, &[]);
    cluster.swap(2, RETCD, &[]);
    assert_heals(&mut cluster, 2, "db.damaged-");
}

#[test]
fn a_member_that_joins_while_the_leader_has_a_damaged_page_gets_no_wrong_byte() {
    let mut cluster = Cluster::of(&[RETCD; 3], &short_log(RETCD));
    cluster.store_jewel();
    cluster.write(0, 30);
    let (new, _) = cluster.add(false);
    cluster.make_leader_among(0, &[0, 1, 2]);
    cluster.damage_jewel(0);

    // No client reads the page, so it is the snapshot for the new member that meets the damage.
    cluster.start(new, RETCD, &[]);
    cluster.read_jewel(new).unwrap();
    assert_heals(&mut cluster, 0, "db.damaged-");
    cluster.assert_equal_hashes(&cluster.all());
    cluster[new].assert_needed_no_healing();
}

#[test]
fn one_bad_page_on_every_member_does_not_stop_the_cluster() {
    let cluster = three_members_with_a_jewel();
    for n in cluster.all() {
        cluster.damage_jewel(n);
    }
    for n in cluster.all() {
        cluster.meet_damage(n);
        assert_serves_other_keys(&cluster, n);
    }
    for n in cluster.all() {
        wait_until("the member no longer expects to heal", || {
            (cluster.read_jewel(n).unwrap_err().code() == Code::DataLoss).then_some(())
        });
        // In the log, this write would stall every member.
        let client = cluster.client(n);
        assert_eq!(
            client.attempt(PATIENCE, client.kv().txn(txn_on_jewel())).unwrap_err().code(),
            Code::DataLoss
        );
        assert_eq!(probe(&cluster[n], "/readyz"), 200);
    }

    let client = cluster.client(0);
    client.answer(client.kv().put(put(JEWEL, "replaced")));
    for n in cluster.all() {
        let client = cluster.client(n);
        assert_eq!(client.answer(client.kv().range(get(JEWEL))).kvs[0].value, "replaced");
        assert_eq!([FENCES, HEALS].map(|series| cluster[n].metric(series)), [Some(0.0); 2]);
        assert_eq!(cluster[n].metric("retcd_heal_blocked"), Some(1.0));
    }
}

#[test]
fn a_lone_member_names_the_lost_key_serves_the_others_and_gives_no_backup() {
    let mut cluster = Cluster::of(&[RETCD], &[]);
    cluster.store_jewel();
    let client = cluster.client(0);
    client.backup(PATIENCE).unwrap();
    cluster.damage_jewel(0);

    let failure = cluster.meet_damage(0);
    assert_eq!(failure.code(), Code::DataLoss);
    assert!(
        failure.message().contains(NAMES_THE_KEY) && failure.message().contains("retcdutl repair"),
        "{failure}"
    );
    assert!(client.everything(0).is_err());
    assert_serves_other_keys(&cluster, 0);
    assert_eq!(client.backup(PATIENCE).map(drop).unwrap_err().code(), Code::DataLoss);
    assert_eq!(probe(&cluster[0], "/readyz"), 200);

    // After a restart it could not know which keys the page held.
    cluster[0].stop();
    cluster[0].spawn(&server(RETCD), &[]);
    assert_eq!(cluster[0].wait_exit().code(), Some(1));
    assert!(cluster[0].log().contains("does not match its checksum"));
}

#[test]
fn a_member_that_has_diverged_is_fenced_is_healed_and_keeps_its_db() {
    let mut cluster = three_members_with_a_jewel();
    cluster.flush(2);
    cluster[2].stop();
    cluster[2].alter_db(PRECIOUS, SPOILT);
    cluster[2].delete_checksums();
    cluster[2].spawn(&server(RETCD), &[]);
    assert_heals(&mut cluster, 2, "db.diverged-");
    assert_eq!(cluster[2].metric(FENCES), Some(1.0));
    cluster[2].wait_for_log("its data differs from the majority's");
    for n in [0, 1] {
        cluster[n].assert_needed_no_healing();
    }

    // No fence is left behind for the next start.
    cluster[2].kill();
    cluster.start(2, RETCD, &[]);
    cluster[2].assert_needed_no_healing();
}

#[test]
fn deleting_or_damaging_the_checksums_loses_nothing() {
    /// Starts member 2 after harm to its checksums, and waits until they vouch for its db again.
    #[track_caller]
    fn assert_loses_nothing(cluster: &mut Cluster, harm: &str) {
        cluster.start(2, RETCD, &[]);
        Served::by(&cluster[2]).assert_same_data(&Served::by(&cluster[0]), harm);
        cluster[2].wait_for_metric(CONFIRMED, 1.0);
        cluster[2].assert_needed_no_healing();
    }

    let mut cluster = three_members_with_a_jewel();
    write_randomly(&cluster.client(2), &mut fastrand::Rng::with_seed(1), 30);
    cluster[2].stop();
    cluster[2].delete_checksums();
    assert_loses_nothing(&mut cluster, "after a deletion");
    cluster[2].wait_for_log("rebuilt the db's page checksums");

    cluster.flush(2);
    cluster[2].delete_checksums();
    cluster.write(2, 5);
    cluster.flush(2);
    cluster[2].kill();
    assert_loses_nothing(&mut cluster, "after a deletion under the running member");

    cluster[2].stop();
    let path = cluster[2].data_dir().join("member/retcd/page-checksums");
    let mut checksums = fs::read(&path).unwrap();
    // This byte is in the first record, on which all the others build.
    checksums[40] ^= 1;
    fs::write(&path, checksums).unwrap();
    assert_loses_nothing(&mut cluster, "after damage");
    cluster[2].wait_for_log("rebuilt the db's page checksums");

    cluster.damage_jewel(2);
    cluster.meet_damage(2);
    assert_heals(&mut cluster, 2, "db.damaged-");
}

#[test]
fn the_db_is_given_to_no_caller_that_is_not_a_member() {
    let cluster = three_members_with_a_jewel();
    let of_this_cluster = format!("X-Etcd-Cluster-ID: {:x}", cluster.status(0).header.unwrap().cluster_id);
    let ask = |headers: &[&str], requester: u64| {
        let request = json!({"requester": requester, "token": "made up", "index_min": 0});
        let connection = Box::new(http::connect(cluster[0].peer_address()).unwrap());
        let response = http::send(connection, "POST /retcd/db", headers, &request.to_string()).unwrap();
        (response.status, String::from_utf8_lossy(&response.bytes()).into_owned())
    };
    for (headers, requester, status, cause) in [
        (&[][..], cluster.id(1), 412, "cluster ID mismatch"),
        (&["X-Etcd-Cluster-ID: 1"][..], cluster.id(1), 412, "cluster ID mismatch"),
        (&[of_this_cluster.as_str()][..], 7, 403, "is no peer of this member"),
        (&[of_this_cluster.as_str()][..], cluster.id(0), 403, "is no peer of this member"),
        (&[of_this_cluster.as_str()][..], cluster.id(1), 403, "has not asked for the db"),
    ] {
        let (found_status, body) = ask(headers, requester);
        assert!(found_status == status && body.contains(cause), "{found_status}: {body}");
        assert!(!body.contains(PRECIOUS));
    }
    assert!(!cluster[0].log().contains("sending the db"));
}
