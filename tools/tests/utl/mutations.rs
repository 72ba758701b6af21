use std::fs;

use retcd_testkit::{Fixture, for_seeds};

use crate::utl;

#[test]
fn no_command_crashes_on_a_damaged_db_or_alters_it() {
    for name in ["etcd-3.7", "kubernetes-1.34"] {
        let fixture = Fixture::unpack(name);
        let (backup, path) =
            (fs::read(fixture.backup()).unwrap(), fixture.backup().with_file_name("damaged"));
        let new = path.with_file_name("new");
        for_seeds(8, |rng| {
            let mut bytes = backup[..backup.len() - 32].to_vec();
            // Either where the structure is, or anywhere.
            let (pages, reach) = (bytes.len() / 4096, if rng.bool() { 96 } else { 4096 });
            for _ in 0..rng.usize(1..20) {
                bytes[rng.usize(..pages) * 4096 + rng.usize(..reach)] = rng.u8(..);
            }
            fs::write(&path, &bytes).unwrap();
            let restore = utl!("snapshot", "restore", path, "--skip-hash-check", "--data-dir", new);
            assert_eq!(fs::remove_dir_all(&new).is_ok(), restore.code == Some(0), "{restore:?}");
            for ran in [
                restore,
                utl!("snapshot", "status", path),
                utl!("hashkv", path),
                utl!("get", path, "/registry/", "--prefix"),
                utl!("history", path, "", "--prefix", "--keys-only"),
                utl!("export", path),
                utl!("du", path),
                utl!("dump", "db", path, "--limit=200"),
                utl!("dump", "db", path, "--scan", "--prefix=/app/locks/"),
                utl!("bolt", "check", path),
                utl!("bolt", "inspect", path),
                utl!("bolt", "stats", path),
                utl!("bolt", "page", path, "--all", "--format-value=redacted"),
                utl!("diff", path, fixture.backup()),
            ] {
                assert!(matches!(ran.code, Some(0..=2)), "{:?}: {}", ran.code, ran.err);
            }
            assert!(fs::read(&path).unwrap() == bytes);
        });
    }
}

#[test]
fn no_command_crashes_on_a_damaged_log() {
    let fixture = Fixture::unpack("etcd-3.5");
    let path = fixture.wal_dir().join("0000000000000000-0000000000000000.wal");
    let mut whole = fs::read(&path).unwrap();
    let records = utl!("dump", "wal", path, "-wjson").lines();
    whole.truncate(records.last().unwrap()["offset"].as_u64().unwrap() as usize);
    for_seeds(8, |rng| {
        let mut bytes = whole[..rng.usize(whole.len() / 2..whole.len())].to_vec();
        for _ in 0..rng.usize(1..20) {
            let start = rng.usize(..bytes.len());
            let (end, filler) =
                (bytes.len().min(start + rng.usize(1..600)), rng.u8(..) * u8::from(rng.bool()));
            bytes[start..end].fill(filler);
        }
        fs::write(&path, &bytes).unwrap();
        utl!("dump", "wal", fixture.data_dir(), "--hide-replaced", "--prefix=/app/locks/").ends(1, ".wal");
        utl!("hashkv", fixture.data_dir()).ends(0, "reading the db alone");
    });
}
