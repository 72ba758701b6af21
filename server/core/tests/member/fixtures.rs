//! Starts on data dirs that real etcd wrote, and compares what is served with what etcd served from them.

use base64::prelude::*;
use bytes::Bytes;
use retcd_core::{StageSettings, StartFindings};
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{EtcdVersion, Revision, v2store};
use retcd_testkit::{FIXTURES, Fixture};
use serde_json::{Value, json};

use crate::rig::{Rig, real_dir};

fn expected(fixture: &Fixture, name: &str) -> Value {
    serde_json::from_str(&fixture.expected(name)).unwrap()
}

/// Removes the fields that are zero or empty, as etcdctl does when it prints an object.
fn printed(mut object: Value) -> Value {
    object.as_object_mut().unwrap().retain(|_, value| *value != 0 && *value != "");
    object
}

fn assert_serves_as_etcd_did(rig: &Rig, fixture: &Fixture) {
    let shared = rig.member.shared();
    let served = rig.everything();
    let range = expected(fixture, "range");
    let keys = served.kvs.iter().map(|kv| {
        let key = BASE64_STANDARD.encode(&kv.key);
        let value = BASE64_STANDARD.encode(&kv.value);
        printed(json!({
            "key": key, "value": value, "lease": kv.lease,
            "create_revision": kv.create_revision, "mod_revision": kv.mod_revision, "version": kv.version,
        }))
    });
    assert!(keys.eq(range["kvs"].as_array().unwrap().iter().cloned()));
    assert_eq!(range["header"]["revision"], served.header.unwrap().revision);
    assert_eq!(range["header"]["cluster_id"], shared.identity.cluster.0);
    assert_eq!(range["header"]["member_id"], shared.identity.member.0);

    let state = shared.state();
    let hash = state.view.hash_kv(Revision::CURRENT).unwrap();
    let theirs = &expected(fixture, "hashkv")[0]["HashKV"];
    assert_eq!(
        (&theirs["hash"], &theirs["compact_revision"]),
        (&json!(hash.hash), &json!(hash.compact_revision.0))
    );

    let listed = expected(fixture, "leases")["leases"].as_array().cloned().unwrap_or_default();
    let mut listed: Vec<_> = listed.iter().map(|lease| lease["id"].as_i64().unwrap()).collect();
    let mut leases: Vec<_> = state.leases.ids().iter().map(|id| id.0).collect();
    listed.sort_unstable();
    leases.sort_unstable();
    assert_eq!(leases, listed);

    let members = state.cluster.membership.members.values().map(|member| {
        let attributes = &member.attributes;
        json!({"ID": member.id.0, "name": attributes.name, "peerURLs": member.peer_urls, "clientURLs": attributes.client_urls})
    });
    assert_eq!(members.collect::<Value>(), expected(fixture, "members")["members"]);
}

#[test]
fn each_opens_with_all_that_etcd_served_and_again_after_a_clean_stop() {
    use EtcdVersion::*;
    for (name, version) in FIXTURES.into_iter().zip([V3_4, V3_5, V3_6, V3_7, V3_6]) {
        println!("{name}");
        let fixture = Fixture::unpack(name);
        for seed in 0..2 {
            let rig = Rig::start(&real_dir(&fixture.data_dir()), &StageSettings::default(), seed).unwrap();
            assert_serves_as_etcd_did(&rig, &fixture);
            assert_eq!(rig.member.shared().announced_version(None), version);
            rig.stop();
        }
    }
}

#[test]
fn accounts_keep_their_passwords_and_rights() {
    for name in &FIXTURES[..4] {
        let fixture = Fixture::unpack(name);
        let rig = Rig::start(&real_dir(&fixture.data_dir()), &StageSettings::default(), 0).unwrap();
        let auth = &rig.member.shared().state().auth;
        let as_text = |names: Vec<Bytes>| {
            Vec::from_iter(names.iter().map(|name| String::from_utf8(name.to_vec()).unwrap()))
        };
        assert_eq!(json!(as_text(auth.user_names())), expected(&fixture, "users")["users"]);
        assert_eq!(json!(as_text(auth.role_names())), expected(&fixture, "roles")["roles"]);
        assert_eq!(auth.is_enabled(), *name == "etcd-3.6");
        if auth.is_enabled() {
            let hash = auth.password_hash(b"app").unwrap();
            assert!(
                retcd_core::verify_password("apppw", &hash) && !retcd_core::verify_password("rootpw", &hash)
            );
        }
    }
}

#[test]
fn the_v2_store_is_written_as_etcd_writes_it() {
    let fixture = Fixture::unpack("etcd-3.7");
    let snaps = real_dir(&fixture.data_dir()).snaps();
    let theirs = snaps.load(snaps.list().unwrap()[0]).unwrap().data.unwrap();
    let (membership, user_data) = v2store::parse(&theirs).unwrap();
    assert_eq!(str::from_utf8(v2store::encode(&membership, &user_data).as_ref()), str::from_utf8(&theirs));
}

#[test]
fn stale_member_rows_of_an_old_etcd_are_corrected() {
    let fixture = Fixture::unpack("etcd-3.5");
    let db = retcd_bolt::Db::open(fixture.db(), retcd_bolt::Options::default()).unwrap();
    let mut tx = db.write().unwrap();
    let ghost = br#"{"id":2748,"peerURLs":["http://gone:2380"]}"#;
    tx.bucket(EtcdBucket::Members.name().as_bytes()).unwrap().unwrap().put(b"abc", ghost).unwrap();
    tx.commit().unwrap();
    drop(db);

    let dir = real_dir(&fixture.data_dir());
    let settings = StageSettings::default();
    assert!(StartFindings::inspect(&dir, &settings).unwrap().has_stale_members);
    let rig = Rig::start(&dir, &settings, 0).unwrap();
    assert_serves_as_etcd_did(&rig, &fixture);
    assert!(rig.member.shared().is_leader());
    rig.stop();
    assert!(!StartFindings::inspect(&dir, &settings).unwrap().has_stale_members);
}

#[test]
fn the_log_may_be_linked_or_elsewhere_and_any_folder_a_mount_point() {
    let fixture = Fixture::unpack("etcd-3.7");
    let root = fixture.data_dir();
    let elsewhere = fixture.data_dir().with_file_name("log-disk");
    std::fs::rename(fixture.wal_dir(), &elsewhere).unwrap();
    for mount_point in [&root, &elsewhere, &fixture.snap_dir()] {
        std::fs::create_dir(mount_point.join("lost+found")).unwrap();
    }
    let separate = retcd_core::DataDir::new(std::sync::Arc::new(retcd_disk::OsDisk), &root, Some(&elsewhere));
    assert_serves_as_etcd_did(&Rig::start(&separate, &StageSettings::default(), 0).unwrap(), &fixture);

    std::os::unix::fs::symlink(&elsewhere, fixture.wal_dir()).unwrap();
    assert_serves_as_etcd_did(&Rig::start(&real_dir(&root), &StageSettings::default(), 1).unwrap(), &fixture);
}

#[test]
fn a_first_start_works_on_empty_mount_points() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().join("data");
    let wal = scratch.path().join("wal");
    for mount_point in [&root, &wal] {
        std::fs::create_dir_all(mount_point.join("lost+found")).unwrap();
    }
    let dir = retcd_core::DataDir::new(std::sync::Arc::new(retcd_disk::OsDisk), &root, Some(&wal));
    assert!(Rig::start(&dir, &StageSettings::default(), 0).unwrap().member.shared().is_leader());
    assert!(wal.join("lost+found").is_dir());
}
