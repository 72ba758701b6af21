//! Shows that `export`, `get`, `history` and `du` read from files the same keys that etcd served from them.

use std::collections::BTreeMap;
use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use retcd_formats::etcdserverpb::PutRequest;
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_testkit::{FIXTURES, Fixture, tree_contents};
use serde_json::{Value, json};

use crate::{append_to_log, overwrite, parse, utl};

/// The keys that etcd served on this fixture, in the form that `export` prints.
fn served(fixture: &Fixture) -> Vec<Value> {
    let mut pairs = parse(&fixture.expected("range"))["kvs"].as_array().unwrap().clone();
    for pair in pairs.iter_mut().map(|pair| pair.as_object_mut().unwrap()) {
        pair.entry("value").or_insert("".into());
        pair.entry("lease").and_modify(|id| *id = format!("{:x}", id.as_i64().unwrap()).into());
    }
    pairs
}

fn without(mut records: Vec<Value>, fields: &[&str]) -> Vec<Value> {
    for record in &mut records {
        record.as_object_mut().unwrap().retain(|name, _| !fields.contains(&&**name));
    }
    records
}

fn bytes(field: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(field.as_str().unwrap()).unwrap()
}

#[test]
fn an_export_of_a_killed_member_is_what_etcd_served_after_its_restart() {
    let mut some_db_lags = false;
    for name in FIXTURES {
        let fixture = Fixture::unpack(name);
        let before = tree_contents(&fixture.data_dir());
        let export = utl!("export", fixture.data_dir()).ends(0, "");
        assert_eq!(export.err, "");
        assert!(export.lines().iter().all(|pair| pair["lease"].is_string() == pair["lease_ttl"].is_i64()));
        assert!(without(export.lines(), &["lease_ttl"]) == served(&fixture), "{name}");
        some_db_lags |= utl!("export", fixture.db()).text() != export.out;
        assert!(tree_contents(&fixture.data_dir()) == before);
    }
    assert!(some_db_lags, "no fixture needed its log");
}

#[test]
fn a_lost_db_is_rebuilt_in_memory_from_a_whole_log() {
    let fixture = Fixture::unpack("etcd-3.7");
    // A log with a snapshot needs its db, so it is cut before the first.
    let records = utl!("dump", "wal", fixture.data_dir(), "-wjson").lines();
    let snapshot = records.iter().filter(|record| record["kind"] == "snapshot").nth(1).unwrap();
    let segment = fs::File::options().write(true).open(records[0]["path"].as_str().unwrap()).unwrap();
    segment.set_len(snapshot["offset"].as_u64().unwrap()).unwrap();
    fs::remove_dir_all(fixture.snap_dir()).unwrap();

    let revision = utl!("hashkv", fixture.data_dir(), "-wjson").json()["hashRevision"].as_i64();
    let rebuilt = without(utl!("export", fixture.data_dir()).lines(), &["lease_ttl"]);
    let unchanged_since =
        Vec::from_iter(served(&fixture).into_iter().filter(|pair| pair["mod_revision"].as_i64() <= revision));
    assert!(!unchanged_since.is_empty() && unchanged_since.iter().all(|pair| rebuilt.contains(pair)));
    assert!(!fixture.snap_dir().exists());
}

#[test]
fn an_uncommitted_put_counts_only_for_a_sole_voter() {
    let fixture = Fixture::unpack("etcd-3.7");
    for (name, others, is_seen) in [("alone", "", true), ("paired", ",b=http://localhost:2381", false)] {
        let new = fixture.backup().with_file_name(name);
        let cluster = "default=http://localhost:2380".to_owned() + others;
        utl!("snapshot", "restore", fixture.backup(), "--data-dir", new, "--initial-cluster", cluster)
            .ends(0, "");
        let put = StoreRequest::Put(PutRequest { key: "late".into(), ..Default::default() });
        append_to_log(
            &new.join("member/wal"),
            LoggedRequest { store_request: Some(put), ..Default::default() },
        );
        let got = utl!("get", new, "late").ends(0, "");
        assert_eq!((got.out.contains("mod_revision=376"), got.err.contains("left out")), (is_seen, !is_seen));
    }
}

#[test]
fn a_damaged_log_costs_only_the_last_writes() {
    let fixture = Fixture::unpack("etcd-3.7");
    overwrite(&fixture.wal_dir().join("0000000000000000-0000000000000000.wal"), 5000, b"oops");
    let export = utl!("export", fixture.data_dir()).ends(0, "reading the db alone");
    assert_eq!(export.out, utl!("export", fixture.db()).text());
}

#[test]
fn get_selects_keys_as_etcdctl_does() {
    let fixture = Fixture::unpack("etcd-3.7");
    let data = fixture.data_dir();
    let all = served(&fixture);
    let expect = |keep: &dyn Fn(&[u8]) -> bool| {
        let kept = Vec::from_iter(all.iter().filter(|pair| keep(&bytes(&pair["key"]))).cloned());
        assert!(!kept.is_empty() && kept.len() < all.len());
        kept
    };
    let get = |key: &str, how: &str| utl!("get", data, key, how, "-wjson").ends(0, "").lines();
    assert_eq!(get("/app/locks/", "--prefix"), expect(&|key| key.starts_with(b"/app/locks/")));
    assert_eq!(get("/app/locks/", "--from-key"), expect(&|key| key >= &b"/app/locks/"[..]));
    assert_eq!(get("", "/app/d"), expect(&|key| key < &b"/app/d"[..]));

    let one = &expect(&|key| key.starts_with(b"/app/"))[0];
    let key = String::from_utf8(bytes(&one["key"])).unwrap();
    assert_eq!(get(&key, "--keys-only"), without(vec![one.clone()], &["value"]));
    let mut raw = retcd_testkit::command(env!("CARGO_BIN_EXE_retcdutl").as_ref());
    let raw = raw.arg("get").arg(&data).args([&key, "--print-value-only"]).output().unwrap().stdout;
    assert_eq!(raw, [bytes(&one["value"]), b"\n".to_vec()].concat());

    let text = utl!("get", data, "", "--prefix").text();
    assert!(text.contains("key=\"\\x00\\xff") && !text.contains(|c: char| c.is_control() && c != '\n'));
    utl!("get", data, "k", "--rev=164").ends(1, "has been compacted");
    utl!("get", data, "k", "--rev=381").ends(1, "has 165 to 380");
    utl!("get", data, "").ends(128, "--prefix");
    utl!("get", data, "a", "b", "--prefix").ends(1, "cannot be used with");
    utl!("get", fixture.backup(), "k", "--wal-dir", fixture.wal_dir()).ends(128, "goes with a data dir");
}

#[test]
fn playing_the_history_gives_each_revision() {
    let fixture = Fixture::unpack("etcd-3.7");
    let data = fixture.data_dir();
    for revision in [165, 201, 300, 380].map(|revision| format!("--rev={revision}")) {
        let mut state = BTreeMap::new();
        for change in
            utl!("history", data, "", "--prefix", "-wjson", revision).ends(0, "was compacted").lines()
        {
            let key = bytes(&change["key"]);
            if change["kind"] == "put" {
                state.insert(key, change);
            } else {
                state.remove(&key);
            }
        }
        let played = without(state.into_values().collect(), &["kind", "revision"]);
        assert!(played == without(utl!("export", data, revision).lines(), &["lease_ttl"]), "{revision}");
    }
    let deletion = utl!("history", data, "/app/locks/013", "--since=201", "--rev=201").text();
    assert_eq!(deletion, "delete revision=201 key=\"/app/locks/013\"\n");
}

#[test]
fn the_marker_of_a_bumped_revision_is_no_key() {
    let fixture = Fixture::unpack("etcd-3.7");
    let new = fixture.backup().with_file_name("new");
    utl!("snapshot", "restore", fixture.backup(), "--data-dir", new, "--bump-revision=9", "--mark-compacted")
        .ends(0, "");
    assert_eq!(utl!("export", new).text(), utl!("export", fixture.backup()).text());
    assert_eq!(utl!("du", new, "-wjson").lines().last().unwrap()["keys"], 197);
}

#[test]
fn kubernetes_objects_show_the_names_that_their_keys_have() {
    let fixture = Fixture::unpack("kubernetes-1.34");
    let pods = utl!("get", fixture.data_dir(), "/registry/pods/shop/", "--prefix", "-wjson").lines();
    assert!(!pods.is_empty());
    for pod in pods {
        let object = &pod["kubernetes"];
        let key = String::from_utf8(bytes(&pod["key"])).unwrap();
        let shown = json!([object["kind"], object["metadata"]["namespace"], object["metadata"]["name"]]);
        assert_eq!(shown, json!(["Pod", "shop", key.rsplit('/').next()]));
        assert!(object["fields"]["2"].is_object() && bytes(&pod["value"]).starts_with(b"k8s\0"));
    }
    let text = utl!("history", fixture.data_dir(), "/registry/", "--prefix").ends(0, "").out;
    assert!(text.contains("kind=\"Secret\" apiVersion=\"v1\"") && !text.contains("value=\"k8s"));
}

#[test]
fn du_splits_the_db_by_prefix() {
    let fixture = Fixture::unpack("etcd-3.4");
    let db = fixture.db();
    let live = utl!("export", fixture.db()).lines();
    let mut groups = utl!("du", db, "-wjson").lines();
    let total = groups.pop().unwrap();
    let number = |record: &Value, field: &str| record[field].as_u64().unwrap();
    for field in ["keys", "live_bytes", "old_rows", "history_bytes"] {
        assert_eq!(groups.iter().map(|group| number(group, field)).sum::<u64>(), number(&total, field));
    }
    let locks = groups.iter().find(|group| bytes(&group["prefix"]) == b"/app/locks/").unwrap();
    let sizes = live.iter().filter(|pair| bytes(&pair["key"]).starts_with(b"/app/locks/"));
    let sizes = Vec::from_iter(sizes.map(|pair| bytes(&pair["value"]).len() as u64));
    assert_eq!(locks["keys"], sizes.len());
    assert!(
        (45..70).contains(&((number(locks, "live_bytes") - sizes.iter().sum::<u64>()) / sizes.len() as u64))
    );
    assert_eq!(utl!("du", db, "--prefix=/app/locks/", "-wjson").lines()[0], *locks);
    assert!(utl!("du", db, "--depth=1").text().contains("  \"/app/\"\n"));

    utl!("defrag", "--data-dir", db).ends(0, "");
    let after = utl!("du", db, "-wjson").lines().pop().unwrap();
    assert!(
        number(&after, "free_bytes") < number(&total, "free_bytes")
            && after["live_bytes"] == total["live_bytes"]
    );
}

#[test]
fn an_export_takes_every_prefix_and_other_flags_are_given_once() {
    let fixture = Fixture::unpack("kubernetes-1.34");
    let backup = fixture.backup();
    let maps = "/registry/configmaps/";
    let pods = "/registry/pods/";
    let [of_maps, of_pods] = [maps, pods].map(|prefix| utl!("export", backup, "--prefix", prefix).text());
    assert!(!of_maps.is_empty() && !of_pods.is_empty());
    let all = utl!("export", backup, "--prefix", pods, "--prefix", maps, "--prefix", "/registry/pods/shop");
    assert_eq!(all.text(), of_maps + &of_pods);

    utl!("du", backup, "--prefix", pods, "--prefix", maps).ends(128, "--prefix is given more than once");
    utl!("dump", "db", backup, "--bucket=key", "--bucket=meta").ends(128, "--bucket is given more than once");
    utl!("--wal-dir=a", "check", backup, "--wal-dir=b").ends(128, "--wal-dir is given more than once");
}
