//! Shows that `diff` finds the keys, leases, accounts and members in which two stores differ, and the
//! revision at which their histories diverge.

use std::fs;
use std::path::PathBuf;

use retcd_bolt::{Db, Options, WriteTx};
use retcd_formats::{Revision, RowRevision};
use retcd_testkit::Fixture;
use serde_json::{Value, json};

use crate::utl;

fn altered(fixture: &Fixture, alter: impl FnOnce(&mut WriteTx)) -> PathBuf {
    let path = fixture.backup().with_file_name("altered");
    fs::copy(fixture.backup(), &path).unwrap();
    let mut tx = Db::open(&path, Options::default()).unwrap().write().unwrap();
    alter(&mut tx);
    tx.commit().unwrap();
    path
}

fn kinds(records: &[Value]) -> Vec<&str> {
    records.iter().map(|record| record["kind"].as_str().unwrap()).collect()
}

#[test]
fn a_backup_is_only_behind_its_member() {
    let fixture = Fixture::unpack("etcd-3.7");
    let backup = fixture.backup();
    let data = fixture.data_dir();
    let records = utl!("diff", backup, data, "-wjson").ends(1, "").lines();
    assert_eq!(kinds(&records), ["key", "key", "key", "key", "key", "history"]);
    assert!(records[..5].iter().all(|key| key["b"]["mod_revision"].as_i64() > Some(375)));
    assert_eq!(
        records[5],
        json!({"kind": "history", "a": 375, "b": 380, "verdict": "agree_through", "revision": 375})
    );

    let same = "A is at revision 375 and B at 375. Their histories agree through revision 375.\n";
    let elsewhere = backup.with_file_name("log");
    fs::rename(fixture.wal_dir(), &elsewhere).unwrap();
    assert_eq!(utl!("diff", backup, data, "--rev=375", "--wal-dir-b", elsewhere).text(), same);
    utl!("diff", backup, data, "--rev=376").ends(2, "future revision");
    utl!("diff", backup, data.join("nothing")).ends(2, "No such file");
}

#[test]
fn one_altered_value_is_found_with_its_revision() {
    let fixture = Fixture::unpack("etcd-3.7");
    let live = utl!("export", fixture.backup()).lines();
    let revision_of = |pair: &&Value| pair["mod_revision"].as_i64().unwrap();
    let plain = || live.iter().filter(|pair| pair["value"] != "" && pair["lease"].is_null());
    for (pair, verdict) in
        [(plain().max_by_key(revision_of), "part_at"), (plain().min_by_key(revision_of), "part_by")]
    {
        let pair = pair.unwrap();
        let revision = revision_of(&pair);
        let other = altered(&fixture, |tx| {
            let mut keys = tx.bucket(b"key").unwrap().unwrap();
            let row = keys
                .view()
                .iter_from(&RowRevision::first_of(Revision(revision)).encode())
                .next()
                .unwrap()
                .unwrap();
            let key = row.key.to_vec();
            let mut value = row.value.to_vec();
            *value.last_mut().unwrap() ^= 1;
            keys.put(&key, &value).unwrap();
        });
        let records = utl!("diff", fixture.backup(), other, "-wjson").ends(1, "").lines();
        assert_eq!(kinds(&records), ["key", "history"]);
        assert_eq!((&records[0]["key"], &records[0]["same_value"]), (&pair["key"], &json!(false)));
        assert_eq!(
            (&records[1]["verdict"], &records[1]["revision"]),
            (&json!(verdict), &json!(revision.max(165)))
        );
    }
}

#[test]
fn leases_accounts_and_members_are_compared_and_passwords_masked() {
    let fixture = Fixture::unpack("etcd-3.6");
    let other = altered(&fixture, |tx| {
        for name in ["lease", "authUsers", "authRoles", "members"] {
            let mut bucket = tx.bucket(name.as_bytes()).unwrap().unwrap();
            let first = bucket.cursor().first().unwrap().unwrap().key.to_vec();
            bucket.delete(&first).unwrap();
        }
        tx.bucket(b"auth").unwrap().unwrap().put(b"authEnabled", &[0]).unwrap();
    });
    let records = utl!("diff", fixture.backup(), other, "-wjson").ends(1, "").lines();
    assert_eq!(kinds(&records), ["lease", "user", "role", "auth_enabled", "member", "history"]);
    assert_eq!((&records[1]["a"]["password"], &records[1]["b"]), (&json!("<masked>"), &Value::Null));
}

#[test]
fn histories_that_a_bump_has_parted_are_not_compared() {
    let fixture = Fixture::unpack("etcd-3.7");
    let new = fixture.backup().with_file_name("new");
    utl!("snapshot", "restore", fixture.backup(), "--data-dir", new, "--bump-revision=9", "--mark-compacted")
        .ends(0, "");
    let records = utl!("diff", fixture.backup(), new, "-wjson").ends(1, "").lines();
    assert_eq!(kinds(&records), ["member", "member", "history"]);
    assert_eq!(records[2]["verdict"], "do_not_overlap");
}
