//! Shows that the commands use the page checksums of a dir that retcd has run on: `check` names what a
//! damaged page held, no command passes its bytes on, and `repair` makes its rows again or says which are
//! lost.
//!
//! The dirs are written by the server's own start, which applies the log and commits the db.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use prost::Message;
use retcd_core::{DataDir, DbSource, Identity, RecoveryPlan, StageSettings, StartOptions};
use retcd_disk::{Access, Disk, Lock, OsDisk};
use retcd_formats::etcdserverpb::PutRequest;
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::raftpb::{EntryType, HardState};
use retcd_formats::{ClusterId, Dialect, EtcdVersion, Member, MemberId};
use retcd_testkit::{Fixture, tree_contents, wait_until};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::check::codes;
use crate::{Ran, overwrite, parse, utl};

const PAGE_BYTES: u64 = 4096;
/// About nine rows fill a leaf, so this many keys take several.
const KEYS: usize = 60;
const MISMATCH: &str = "does not match its checksum";
const FROM_LOG: &str = "Keys, from the log: ";
const FROM_PAGE: &str = "Keys, as read from the page and possibly altered: ";

/// A stopped member.
struct RetcdDir {
    root: PathBuf,
    scratch: TempDir,
}

impl RetcdDir {
    /// The first of `voters` founders, with so many keys under `/early/`. Its log goes back to the first
    /// entry.
    fn founded(voters: u64, keys: usize) -> RetcdDir {
        let scratch = TempDir::new().unwrap();
        let dir = RetcdDir { root: scratch.path().join("data"), scratch };
        let founders = Vec::from_iter((1..=voters).map(|id| Member {
            id: MemberId(id),
            peer_urls: vec![format!("http://m{id}:1")],
            ..Member::default()
        }));
        let identity = Identity { cluster: ClusterId(1), member: MemberId(1) };
        let settings = StageSettings::default();
        retcd_core::bootstrap(&data_dir(&dir.root), identity, &founders, EtcdVersion::NEWEST, &settings)
            .unwrap();
        dir.put("/early/", keys);
        dir
    }

    /// A sole member whose log has the puts of the keys under `/late/`, but not of those under `/early/`.
    fn with_short_log() -> RetcdDir {
        let RetcdDir { root: original, scratch } = RetcdDir::founded(1, KEYS);
        let dir = RetcdDir { root: scratch.path().join("clone"), scratch };
        utl!("clone", original, dir.root).ends(0, "Cloned");
        dir.put("/late/", KEYS);
        dir
    }

    /// Logs the puts as committed, and has one start apply them.
    fn put(&self, prefix: &str, count: usize) {
        let scan = retcd_wal::Scan::read_locked(Arc::new(OsDisk), &self.root.join("member/wal")).unwrap();
        let log = scan.log_after(&scan.snapshots().last().cloned().unwrap_or_default()).unwrap();
        let state = scan.hard_state();
        let mut index = log.last_index();
        let mut entries = Vec::new();
        for number in 0..count {
            let key = format!("{prefix}{number:03}");
            let value = format!("value of {key} ").repeat(20);
            let put = PutRequest { key: key.into(), value: value.into(), ..Default::default() };
            let request = LoggedRequest { store_request: Some(StoreRequest::Put(put)), ..Default::default() };
            index = index.next();
            let data = request.encode_to_vec().into();
            entries.push(Dialect::Google.entry(EntryType::EntryNormal, state.raft_term(), index, data));
        }
        let mut wal = scan.resume(log, Default::default()).unwrap();
        wal.append(&entries, Some(&HardState { commit: Some(index.0), ..state })).unwrap();
        wal.sync().unwrap();
        drop(wal);
        start_and_stop(&self.root);
    }

    fn db(&self) -> PathBuf {
        self.root.join("member/snap/db")
    }

    fn beside(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    fn offset_of_value(&self, key: &str) -> u64 {
        offset_of(&self.db(), &format!("value of {key} "))
    }

    /// Flips one bit, so that the key's value begins with a capital. Returns the page.
    fn flip_value(&self, key: &str) -> u64 {
        let offset = self.offset_of_value(key);
        overwrite(&self.db(), offset, b"V");
        offset / PAGE_BYTES
    }

    /// The output of a `check` that must find damage.
    #[track_caller]
    fn damage(&self) -> Value {
        parse(&utl!("check", self.root, "-wjson").ends(1, "").out)
    }
}

fn data_dir(root: &Path) -> DataDir {
    DataDir::new(Arc::new(OsDisk), root, None)
}

fn start_and_stop(root: &Path) {
    let dir = data_dir(root);
    let settings = StageSettings::default();
    let plan = RecoveryPlan::new(&dir, &settings).unwrap();
    drop(plan.execute(&settings, &StartOptions::default()).unwrap());
    // A child that another test is just spawning shares this process's locks, until it has run its program.
    wait_until("the db is unlocked", || {
        (!retcd_disk::is_locked_for_writing(&dir.snaps().db_path())).then_some(())
    });
}

fn offset_of(path: &Path, text: &str) -> u64 {
    let bytes = fs::read(path).unwrap();
    bytes.windows(text.len()).position(|window| window == text.as_bytes()).unwrap() as u64
}

/// What the only finding says, which must be on a checksum.
#[track_caller]
fn only_finding(verdict: &Value) -> &str {
    assert_eq!(codes(&verdict["findings"]), ["db-checksum"], "{verdict:#}");
    verdict["findings"][0]["what"].as_str().unwrap()
}

/// The keys that a finding lists after `label`.
#[track_caller]
fn keys_after<'a>(what: &'a str, label: &str) -> Vec<&'a str> {
    let (_, rest) = what.split_once(label).unwrap_or_else(|| panic!("no {label:?} in: {what}"));
    let list = rest.split(". ").next().unwrap();
    list.split(", ").map(|key| key.trim_matches('"')).collect()
}

/// The keys and revisions of the rows on one page of a sound db.
fn rows_on(dir: &RetcdDir, page: u64) -> BTreeMap<String, i64> {
    let tx = retcd_bolt::DamagedDb::open(&OsDisk, &dir.db()).unwrap().rooted_at(0).unwrap();
    let stored = tx.page(page).unwrap();
    let retcd_bolt::PageContent::Leaf(rows) = stored.content().unwrap() else {
        panic!("page {page} is no leaf")
    };
    let mut found = BTreeMap::new();
    for (row, _) in rows {
        let fields = retcd_formats::KeyValueRef::parse(row.value).unwrap();
        found.insert(String::from_utf8(fields.key.to_vec()).unwrap(), fields.mod_revision.0);
    }
    found
}

#[test]
fn check_names_the_page_the_revisions_and_the_keys_of_a_flipped_value() {
    let dir = RetcdDir::founded(1, KEYS);
    let sound = utl!("check", dir.root, "-wjson").json();
    assert_eq!(sound["page_checksums"], "confirmed");
    let rows = rows_on(&dir, dir.offset_of_value("/early/030") / PAGE_BYTES);
    let page = dir.flip_value("/early/030");

    let verdict = dir.damage();
    let what = only_finding(&verdict);
    let revisions =
        format!("revisions {} to {}.", rows.values().min().unwrap(), rows.values().max().unwrap());
    assert!(what.starts_with(&format!("page {page}: ")) && what.contains(&revisions), "{what}");
    assert_eq!(keys_after(what, FROM_LOG), Vec::from_iter(rows.keys().map(String::as_str)));
    assert!(!what.contains(FROM_PAGE), "{what}");
    assert_eq!(verdict["findings"][0]["offset"], page * PAGE_BYTES);
    // etcd notices nothing, so it starts as before.
    assert_eq!(verdict["starts_on"], sound["starts_on"]);

    // The db by itself has no log.
    let alone = parse(&utl!("check", dir.db(), "-wjson").ends(1, "").out);
    assert_eq!(keys_after(only_finding(&alone), FROM_PAGE), keys_after(what, FROM_LOG));

    overwrite(&dir.db(), page * PAGE_BYTES, &[0; PAGE_BYTES as usize]);
    let zeroed = dir.damage();
    assert_eq!(only_finding(&zeroed), what);
    assert_eq!(zeroed["starts_on"], json!([]));
}

#[test]
fn an_altered_key_is_marked_and_the_log_gives_the_true_one() {
    let dir = RetcdDir::founded(1, KEYS);
    // A row has its key before its value, which repeats the key.
    overwrite(&dir.db(), offset_of(&dir.db(), "/early/030") + 1, b"E");
    let verdict = dir.damage();
    let what = only_finding(&verdict);
    assert!(keys_after(what, FROM_LOG).contains(&"/early/030"), "{what}");
    assert_eq!(keys_after(what, FROM_PAGE), ["/Early/030"]);
}

#[test]
fn a_key_is_named_in_a_db_so_small_that_its_rows_are_on_the_root_page() {
    let dir = RetcdDir::founded(1, 1);
    let exported = utl!("export", dir.root).text();
    dir.flip_value("/early/000");
    assert_eq!(keys_after(only_finding(&dir.damage()), FROM_LOG), ["/early/000"]);
    utl!("repair", dir.root, "--output-dir", dir.beside("new")).ends(0, "To swap it in");
    assert_eq!(utl!("export", dir.beside("new")).text(), exported);
}

#[test]
fn no_command_reads_or_copies_a_flipped_value() {
    let dir = RetcdDir::with_short_log();
    let page = dir.flip_value("/early/030");
    let new = dir.beside("new");
    let before = tree_contents(&dir.root.join("member/snap"));
    let checksums = tree_contents(&dir.root.join("member/retcd"));
    for path in [dir.root.clone(), dir.db()] {
        for line in [
            "get PATH /early/030",
            "history PATH /early/ --prefix",
            "export PATH",
            "hashkv PATH",
            "du PATH",
            "dump db PATH",
            "dump db PATH --raw",
            "dump db PATH --scan",
            "dump db PATH --summary",
            "bolt check PATH",
            "bolt keys PATH key",
            "snapshot status PATH",
            "snapshot restore PATH --skip-hash-check --data-dir NEW",
            "defrag --data-dir PATH",
            "migrate --data-dir PATH --target-version 3.6",
        ] {
            let args = line.split(' ').map(|word| match word {
                "PATH" => path.as_os_str(),
                "NEW" => new.as_os_str(),
                _ => OsStr::new(word),
            });
            let ran = Ran::with(&Vec::from_iter(args));
            assert_eq!(ran.code, Some(1), "{line}: {ran:?}");
            assert!(ran.out.contains(MISMATCH) || ran.err.contains(MISMATCH), "{line}: {ran:?}");
            assert!(!ran.out.contains("Value of") && !new.exists(), "{line}: {ran:?}");
        }
    }
    utl!("diff", dir.root, dir.beside("data")).ends(2, MISMATCH);
    utl!("clone", dir.db(), new).ends(1, MISMATCH);
    utl!("clone", dir.root, new).ends(1, "retcdutl check");
    utl!("edit", dir.root, "--clear-alarms", "--output-dir", new).ends(1, "retcdutl check");
    assert!(!new.exists() && tree_contents(&dir.root.join("member/snap")) == before);
    assert!(tree_contents(&dir.root.join("member/retcd")) == checksums);

    let shown =
        utl!("bolt", "page", dir.root, page.to_string(), "--format-value=ascii-encoded").ends(0, MISMATCH);
    assert!(shown.out.contains("Value of /early/030"), "{shown:?}");

    let holder = OsDisk.open(&dir.db(), Access::Write).unwrap();
    holder.try_lock(Lock::Exclusive).unwrap();
    utl!("export", dir.root).ends(1, "may be caught mid-write and look damaged");
}

/// Repairs the dir, which must lose nothing, and returns the route.
#[track_caller]
fn repair_in_full(dir: &RetcdDir, exported: &str) -> String {
    let new = dir.beside("new");
    let repair = parse(&utl!("repair", dir.root, "--output-dir", new, "-wjson").ends(0, "To swap it in").out);
    assert_eq!(repair["losses"], json!([]));
    assert_eq!(utl!("export", new).text(), exported);
    assert_eq!(utl!("check", new, "-wjson").json()["findings"], json!([]));
    repair["route"].to_string()
}

#[test]
fn repair_makes_the_rows_of_a_damaged_page_again() {
    let whole_log = RetcdDir::founded(1, KEYS);
    let late_commit = RetcdDir::with_short_log();
    // After one more commit, the older meta page leads to the damaged page too.
    let shared_page = RetcdDir::with_short_log();
    start_and_stop(&shared_page.root);
    for (dir, key, step) in [
        (whole_log, "/early/030", "rebuild the db"),
        (late_commit, "/late/030", "older meta page"),
        (shared_page, "/late/030", "recover the rows of revisions"),
    ] {
        let exported = utl!("export", dir.root).text();
        dir.flip_value(key);
        assert!(keys_after(only_finding(&dir.damage()), FROM_LOG).contains(&key));
        let route = repair_in_full(&dir, &exported);
        assert!(route.contains(step), "{route}");
    }
}

/// The rows are in no other file, and the older meta page leads to the same damaged page.
#[test]
fn repair_lists_the_keys_that_it_cannot_make_again_and_keeps_all_others() {
    let dir = RetcdDir::with_short_log();
    let new = dir.beside("new");
    let values_in = |root: &Path| utl!("get", root, "/", "--prefix", "--print-value-only").text();
    let values = values_in(&dir.root);
    let rows = rows_on(&dir, dir.offset_of_value("/early/030") / PAGE_BYTES);
    let lost = Vec::from_iter(rows.keys().map(String::as_str));
    dir.flip_value("/early/030");
    assert_eq!(keys_after(only_finding(&dir.damage()), FROM_PAGE), lost);

    let refused =
        parse(&utl!("repair", dir.root, "--output-dir", new, "-wjson").ends(1, "--accept-data-loss").out);
    assert_eq!(codes(&refused["losses"]), ["rows-missing", "page-damaged"]);
    assert_eq!(keys_after(refused["losses"][1]["what"].as_str().unwrap(), FROM_PAGE), lost);

    utl!("repair", dir.root, "--output-dir", new, "--accept-data-loss").ends(0, "To swap it in");
    let kept = values.lines().filter(|value| !lost.iter().any(|key| value.contains(key)));
    assert_eq!(Vec::from_iter(values_in(&new).lines()), Vec::from_iter(kept));
}

#[test]
fn check_and_a_start_agree_on_whether_a_damaged_member_heals() {
    let sole = RetcdDir::founded(1, KEYS);
    let of_three = RetcdDir::founded(3, KEYS);
    for (dir, heals, remedies) in
        [(sole, false, json!(["repair"])), (of_three, true, json!(["heal", "replace", "repair"]))]
    {
        dir.flip_value("/early/030");
        let verdict = dir.damage();
        assert_eq!(verdict["retcd_heals"], heals);
        assert_eq!(verdict["findings"][0]["remedy_codes"], remedies);
        let plan = RecoveryPlan::new(&data_dir(&dir.root), &StageSettings::default());
        assert_eq!(plan.ok().map(|plan| plan.findings.db), heals.then_some(DbSource::Damaged));
    }
}

#[test]
fn deleting_or_damaging_our_own_folder_changes_nothing() {
    let dir = RetcdDir::founded(1, KEYS);
    let own_dir = dir.root.join("member/retcd");
    let file = own_dir.join("page-checksums");
    let saved = fs::read(&file).unwrap();
    let exported = utl!("export", dir.root).text();
    let standing = utl!("check", dir.root, "-wjson").json()["standing"].clone();
    let nothing_changes = || {
        let verdict = utl!("check", dir.root, "-wjson").json();
        assert_eq!(verdict["page_checksums"], "absent");
        assert_eq!((&verdict["findings"], &verdict["standing"]), (&json!([]), &standing));
        assert_eq!(utl!("export", dir.root).text(), exported);
    };

    let mut flipped = saved.clone();
    flipped[40] ^= 1;
    for damaged in [flipped, saved[..30].to_vec(), vec![0; saved.len()], Vec::new()] {
        fs::write(&file, damaged).unwrap();
        nothing_changes();
    }
    fs::remove_dir_all(&own_dir).unwrap();
    nothing_changes();
    fs::write(&own_dir, "not a folder").unwrap();
    nothing_changes();
    repair_in_full(&dir, &exported);
}

#[test]
fn a_kept_db_is_mentioned_and_is_no_finding() {
    let dir = RetcdDir::founded(1, KEYS);
    let kept = ["db.damaged-000000000000002a", "db.diverged-000000000000002b"]
        .map(|name| dir.db().with_file_name(name));
    for path in &kept {
        fs::write(path, "anything").unwrap();
    }
    let verdict = utl!("check", dir.root, "-wjson").json();
    assert_eq!((&verdict["findings"], &verdict["kept_dbs"]), (&json!([]), &json!(kept)));
    let text = utl!("check", dir.root).text();
    assert!(kept.iter().all(|path| text.contains(path.to_str().unwrap())), "{text}");
}

#[test]
fn defrag_and_migrate_keep_the_checksums_current_and_give_etcds_dir_none() {
    let fixture = Fixture::unpack("etcd-3.7");
    let root = fixture.data_dir();
    let checksums = || utl!("check", root, "-wjson").json()["page_checksums"].clone();
    utl!("defrag", "--data-dir", root).ends(0, "Defragmented");
    assert!(checksums() == "absent" && !root.join("member/retcd").exists());

    start_and_stop(&root);
    utl!("migrate", "--data-dir", root, "--target-version=3.6").ends(0, "Changed");
    assert_eq!(checksums(), "rebuilt");
    utl!("defrag", "--data-dir", fixture.db()).ends(0, "Defragmented");
    assert_eq!(checksums(), "rebuilt");
    overwrite(&fixture.db(), offset_of(&fixture.db(), "/app/locks/033") + 1, b"A");
    utl!("hashkv", root).ends(1, MISMATCH);
}
