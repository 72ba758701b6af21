//! Shows that `defrag` and `migrate`, which change a db in place, keep its rows and permissions, and leave a
//! locked or damaged db alone.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};

use retcd_disk::{Access, Disk, Lock, OsDisk};
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::logpb::{LoggedRequest, SetVersion};
use retcd_testkit::{Fixture, tree_contents};

use crate::{append_to_log, overwrite, parse, utl};

fn rows(fixture: &Fixture) -> Vec<String> {
    utl!("dump", "db", fixture.db()).text().lines().skip(1).map(String::from).collect()
}

#[test]
fn defrag_keeps_every_row_the_owner_the_mode_and_a_link() {
    let fixture = Fixture::unpack("etcd-3.4");
    let real = fixture.backup().with_file_name("elsewhere");
    fs::rename(fixture.db(), &real).unwrap();
    symlink(&real, fixture.db()).unwrap();
    fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
    // Only root can change the owner. For any other user this test still checks the mode.
    _ = chown(&real, Some(4321), Some(1234));
    let before = rows(&fixture);
    let old = real.metadata().unwrap();

    let sizes =
        parse(&utl!("defrag", "--data-dir", fixture.data_dir(), "-wjson").ends(0, "Defragmented").out);
    assert!(sizes["bytes_after"].as_u64().unwrap() < sizes["bytes_before"].as_u64().unwrap(), "{sizes}");
    let new = real.metadata().unwrap();
    assert_eq!((new.uid(), new.gid(), new.mode()), (old.uid(), old.gid(), old.mode()));
    assert!(new.len() < old.len() && fixture.db().is_symlink() && rows(&fixture) == before);
}

#[test]
fn either_of_etcds_locks_keeps_defrag_and_migrate_out() {
    let fixture = Fixture::unpack("etcd-3.7");
    let data = fixture.data_dir();
    let before = fs::read(fixture.db()).unwrap();
    let segment = fixture.wal_dir().join("0000000000000000-0000000000000000.wal");
    for (path, lock) in [(fixture.db(), Lock::Exclusive), (segment, Lock::Record)] {
        let holder = OsDisk.open(&path, Access::Write).unwrap();
        holder.try_lock(lock).unwrap();
        utl!("defrag", "--data-dir", data, "--timeout=1ms").ends(1, "is locked by");
        utl!("defrag", "--data-dir", fixture.db(), "--timeout=1ms").ends(1, "is locked by");
        utl!("migrate", "--data-dir", data, "--target-version=3.6", "--timeout=1ms").ends(1, "is locked by");
    }
    assert!(fs::read(fixture.db()).unwrap() == before);
}

#[test]
fn a_backup_or_a_damaged_db_is_left_as_it_is() {
    let fixture = Fixture::unpack("etcd-3.7");
    utl!("defrag", "--data-dir", fixture.backup()).ends(1, "is a backup");
    overwrite(&fixture.db(), 2 * 4096, &vec![0; 100 * 4096]);
    let before = tree_contents(&fixture.snap_dir());
    utl!("defrag", "--data-dir", fixture.data_dir()).ends(1, "is damaged");
    assert!(tree_contents(&fixture.snap_dir()) == before);
}

#[test]
fn a_downgrade_waits_for_newer_entries_unless_forced() {
    let fixture = Fixture::unpack("etcd-3.7");
    let migrate = |flags: [&str; 2]| utl!("migrate", "--data-dir", fixture.data_dir(), flags[0], flags[1]);
    let stated = || rows(&fixture).into_iter().find(|row| row.contains("storageVersion"));
    migrate(["--target-version", "3.6"]).ends(0, "cluster version is still 3.7.0");
    assert!(stated().unwrap().ends_with("\"3.6.0\""));

    let admin = Some(AdminRequest::DowngradeVersionTest(SetVersion { version: "3.6.0".into() }));
    append_to_log(&fixture.wal_dir(), LoggedRequest { admin_request: admin, ..Default::default() });

    migrate(["--target-version", "3.5"]).ends(1, "WAL contains newer entries");
    assert!(stated().is_some());
    migrate(["--target-version=3.5", "--force"]).ends(0, "by force");
    assert_eq!(stated(), None);
}
