//! Shows, for each kind of damage and each etcd version, that `check` names the damage, and that `repair`
//! recovers all data or lists what is lost.

use std::fs;
use std::time::Duration;

use retcd_formats::etcdserverpb::StatusRequest;
use retcd_interop::{Client, start};
use retcd_testkit::{Member, for_seeds, peer, project_root};

use crate::damage::{Files, overwrite, truncate};
use crate::specimen::{Log, Specimen};
use crate::{Ran, copy_dir, utl};

/// Damage after which all data is still in some file.
struct Case {
    name: &'static str,
    damage: fn(&Files, &Specimen),
    /// The code of the finding that `check` must report.
    code: &'static str,
    /// Text that the repair's route must contain, with a whole log and with a purged one. It is empty where
    /// the case does not apply.
    routes: [&'static str; 2],
    /// Flags without which `repair` must refuse, because the end of the log may be lost.
    flags: &'static str,
}

const fn case(
    name: &'static str,
    code: &'static str,
    routes: [&'static str; 2],
    damage: fn(&Files, &Specimen),
) -> Case {
    Case { name, damage, code, routes, flags: "" }
}

const AROUND_DB: [&str; 2] = ["take the db, which is sound"; 2];
const FRAME_REPAIRED: [&str; 2] = ["mend the frame"; 2];
const REBUILT: &str = "rebuild the db";
const FROM_BACKUP: [&str; 2] = [REBUILT, "backup.db"];

const CASES: &[Case] = &[
    case("cut inside an unacknowledged record", "wal-torn", ["trim the torn tail"; 2], |files, _| {
        let (path, offset) = files.entry(0);
        let bytes = fs::read(&path).unwrap();
        let end = files.end_of_log();
        truncate(&path, end);
        overwrite(&path, end, &bytes[offset as usize..][..100]);
    }),
    Case {
        flags: "--trust-db",
        ..case("cut inside a record", "wal-short", AROUND_DB, |files, _| files.cut_log(20))
    },
    case("bit flipped in an applied entry", "wal-frame", FRAME_REPAIRED, |files, _| files.flip_log_bit(30)),
    case("bit flipped in an unapplied entry", "wal-frame", FRAME_REPAIRED, |files, kept| {
        replace_db(files, kept, "lagging.db");
        files.flip_log_bit(2);
    }),
    case("absurd length", "wal-frame", FRAME_REPAIRED, |files, kept| {
        replace_db(files, kept, "lagging.db");
        files.spoil_length(2);
    }),
    case("zeroed sector", "wal-corrupt", AROUND_DB, |files, kept| {
        replace_db(files, kept, "lagging.db");
        files.zero_sector(30);
    }),
    case("middle segment missing", "wal-segment-missing", ["", AROUND_DB[1]], |files, _| {
        fs::remove_file(files.entry(40).0).unwrap();
    }),
    Case {
        flags: "--trust-db",
        ..case("last segment missing", "wal-short", ["", AROUND_DB[1]], |files, _| {
            fs::remove_file(files.entry(0).0).unwrap()
        })
    },
    Case {
        flags: "--trust-db",
        ..case("all segments missing", "wal-missing", AROUND_DB, |files, _| {
            for path in &files.segments() {
                fs::remove_file(path).unwrap();
            }
        })
    },
    case("leaf zeroed", "db-page", [REBUILT, "from the log"], |files, _| files.zero_page(files.late_leaf())),
    case("root page zeroed", "db-page", ["older meta page"; 2], |files, _| {
        files.zero_page(files.root_page())
    }),
    case("page cycle", "db-page", ["roll it forward"; 2], |files, _| files.make_cycle()),
    case("both metas bad", "db-meta", ["from its root page"; 2], |files, _| {
        files.zero_page(0);
        files.zero_page(1);
    }),
    case("truncated", "db-truncated", FROM_BACKUP, |files, _| truncate(&files.db(), 3 * 4096 + 100)),
    case("all zeros", "db-meta", FROM_BACKUP, |files, _| fs::write(files.db(), vec![0; 1 << 20]).unwrap()),
    case("db missing", "db-missing", FROM_BACKUP, |files, _| fs::remove_file(files.db()).unwrap()),
    case("db older than the snapshot", "db-stale", ["roll it forward"; 2], |files, kept| {
        replace_db(files, kept, "old.db")
    }),
    case("value altered", "db-altered", [REBUILT, "from the log"], |files, _| files.alter_value()),
    case("all .snap files missing", "snap-missing", AROUND_DB, |files, _| {
        for path in &files.snaps() {
            fs::remove_file(path).unwrap();
        }
    }),
    case(".snap corrupt", "snap-corrupt", AROUND_DB, |files, _| {
        overwrite(files.snaps().last().unwrap(), 500, b"????")
    }),
    case("stale learner flag", "members-stale", ["mend the membership"; 2], |files, _| {
        files.mark_as_learner()
    }),
];

fn replace_db(files: &Files, specimen: &Specimen, name: &str) {
    fs::copy(specimen.kept(name), files.db()).unwrap();
}

fn all_damage_is_named_and_repaired(version: &'static str) {
    for_seeds(1, |rng| {
        let specimen = Specimen::grow(version, rng);
        for (number, log) in [Log::Whole, Log::Purged].into_iter().enumerate() {
            let sound = utl("check", specimen.copy(log).data_dir(), "", &[]).exits(0);
            assert!(
                sound.codes("findings").is_empty() && sound.json["compared_since_revision"].is_i64(),
                "{sound:#?}"
            );
            for case in CASES.iter().filter(|case| !case.routes[number].is_empty()) {
                println!("{log:?} log, {}", case.name);
                repairs_in_full(&specimen, log, case, case.routes[number], &sound);
            }
            loses_only_what_it_lists(&specimen, log);
        }
    });
}

fn repairs_in_full(specimen: &Specimen, log: Log, case: &Case, route: &str, sound: &Ran) {
    let mut member = specimen.copy(log);
    (case.damage)(&Files::of(&member), specimen);
    let dir = member.data_dir().to_owned();
    let new = member.scratch().join("new");
    let backup = specimen.kept("backup.db");
    let check = utl("check", &dir, "", &[]);
    assert!(check.codes("findings").contains(&case.code), "{check:#?}");
    let mut unrepaired = Member::new();
    copy_dir(&dir, unrepaired.data_dir());
    if check.code == 0 {
        specimen.serve(&mut unrepaired).assert_same_data(&specimen.served, "where check said that it starts");
    } else if check.json["starts_on"] == serde_json::json!([]) {
        its_last_words_are_in_the_guide(&mut unrepaired, specimen.version, case.code);
    }

    let backup = if route == "backup.db" { format!("--backup {}", backup.display()) } else { String::new() };
    if check.code == 1 {
        the_printed_repair_works(&check, &backup, specimen, &member);
    }
    if !case.flags.is_empty() {
        assert_eq!(utl("repair", &dir, "--output-dir", &[&new]).exits(1).codes("losses"), ["log-end"]);
    }
    let repair = utl("repair", &dir, &format!("{} {backup} --output-dir", case.flags), &[&new]).exits(0);
    assert!(
        repair.codes("losses").is_empty() && repair.json["route"].to_string().contains(route),
        "{repair:#?}"
    );
    repair.swap_in();
    let after = utl("check", &dir, "", &[]).exits(0);
    assert!(after.codes("findings").is_empty(), "{after:#?}");
    let term = |check: &Ran| check.json["standing"]["term"].as_u64().unwrap();
    assert!(term(&after) >= term(sound));
    assert_eq!(after.json["standing"]["cluster"], sound.json["standing"]["cluster"]);
    specimen.serve(&mut member).assert_same_data(&specimen.served, "after the repair");
}

/// The last `repair` in the remedy is the one that writes. `backup_flag` is set where there is no other way.
fn the_printed_repair_works(check: &Ran, backup_flag: &str, specimen: &Specimen, member: &Member) {
    let remedy = check.json["findings"][0]["remedy"].as_str().unwrap();
    let (_, arguments) = remedy.rsplit_once("retcdutl repair ").unwrap_or_else(|| panic!("{remedy}"));
    let mut words = arguments.split('`').next().unwrap().to_owned();
    if !words.contains("--backup") && remedy.contains("add --backup") {
        words += &format!(" {backup_flag}");
    }
    let advised = member.scratch().join("advised");
    let words = words.replace("NEW", advised.to_str().unwrap());
    let words = words.replace("FILE", specimen.kept("backup.db").to_str().unwrap());
    let (dir, flags) = words.split_once(' ').unwrap();
    utl("repair", dir.as_ref(), flags, &[]).exits(0);
    assert!(utl("check", &advised, "", &[]).exits(0).codes("findings").is_empty());
    fs::remove_dir_all(advised).unwrap();
}

/// If etcd exits on the damage, `docs/recovery.md` must quote what it logged. On some damage etcd stays up
/// without serving, and logs nothing that could be looked up.
fn its_last_words_are_in_the_guide(member: &mut Member, version: &str, code: &str) {
    member.spawn(&peer(version, "etcd"), &[]);
    if !member.exits_within(Duration::from_secs(2)) {
        return;
    }
    let guide = fs::read_to_string(project_root().join("docs/recovery.md")).unwrap();
    let rows = guide.lines().filter(|row| row.split('|').nth(2).is_some_and(|codes| codes.contains(code)));
    let mut quotes = rows.flat_map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2));
    let log = member.log();
    assert!(quotes.any(|quote| log.contains(quote)), "the guide lacks what etcd says on {code}");
}

/// The db lacks the last five puts, and the log the second of them.
fn loses_only_what_it_lists(specimen: &Specimen, log: Log) {
    let mut member = specimen.copy(log);
    let files = Files::of(&member);
    let dir = member.data_dir().to_owned();
    let new = member.scratch().join("new");
    replace_db(&files, specimen, "lagging.db");
    let (path, offset) = files.entry(3);
    overwrite(&path, offset + 60, b"more than one bit");
    let before = utl("check", &dir, "", &[]).exits(1).json["standing"].clone();

    let refused = utl("repair", &dir, "--output-dir", &[&new]).exits(1);
    assert!(refused.remarks.contains("--accept-data-loss") && !new.exists(), "{refused:#?}");
    assert_eq!(
        refused.codes("losses"),
        ["entries-missing", "entry-left-out", "entry-left-out", "entry-left-out"]
    );
    assert!(refused.json["losses"][3]["what"].as_str().unwrap().ends_with(r#"put "/late/54""#));

    utl("repair", &dir, "--accept-data-loss --output-dir", &[&new]).exits(0).swap_in();
    start(&mut member, &peer(specimen.version, "etcd"), specimen.version, &[]);
    let client = Client::of(&member);
    let revision = before["revision"].as_i64().unwrap();
    let late = client.everything(0).unwrap().kvs.into_iter().filter(|pair| pair.key.starts_with(b"/late/"));
    assert!(late.count() == 51 && client.revision() > revision + 1_000_000_000);
    assert!(client.everything(revision).unwrap_err().message().contains("compacted"));
    let status = client.answer(client.maintenance().status(StatusRequest {}));
    assert!(status.raft_term > before["term"].as_u64().unwrap());
}

/// Rows from before the last compaction are in no other file, and nothing says which they were.
#[test]
fn a_salvage_keeps_every_readable_key() {
    for_seeds(1, |rng| {
        let specimen = Specimen::grow("3.6", rng);
        let mut member = specimen.copy(Log::Purged);
        let files = Files::of(&member);
        let dir = member.data_dir().to_owned();
        let new = member.scratch().join("new");
        let keys_of = |member: &mut Member| {
            start(member, &peer("3.6", "etcd"), "3.6", &[]);
            Client::of(member).everything(0).unwrap().kvs
        };
        let original = keys_of(&mut specimen.copy(Log::Whole));
        files.zero_page(files.key_pages().1[0]);

        let repair = utl("repair", &dir, "--accept-data-loss --output-dir", &[&new]).exits(0);
        let loss = repair.json["losses"][0]["what"].as_str().unwrap();
        let last_lost: i64 = loss.split(' ').nth(5).unwrap().parse().expect(loss);
        repair.swap_in();
        utl("check", &dir, "", &[]).exits(0);
        let salvaged = keys_of(&mut member);
        let safe = Vec::from_iter(original.iter().filter(|pair| pair.mod_revision > last_lost));
        assert!(safe.len() > 55 && safe.iter().all(|pair| salvaged.contains(pair)));
    });
}

retcd_testkit::for_each_version!(all_damage_is_named_and_repaired);
