//! Tests that the simulated disk behaves like the real one, and that it loses what a real one may lose.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;

use retcd_disk::{Access, Disk, DiskError, DiskFault, Lock, OsDisk, SimDisk, Stat};

fn on_both_disks(test: impl Fn(&dyn Disk, &Path)) {
    test(&OsDisk, tempfile::tempdir().unwrap().path());
    test(&SimDisk::new(), Path::new("/"));
}

#[test]
fn files_and_directories_behave_alike() {
    on_both_disks(|disk, root| {
        let dir = root.join("a/b");
        disk.create_dir_all(&dir).unwrap();
        assert_eq!(disk.open(&dir.join("f"), Access::Write).unwrap_err().kind(), ErrorKind::NotFound);
        let file = disk.open(&dir.join("f"), Access::Create).unwrap();
        file.write_all_at(b"abc", 2).unwrap();
        file.allocate(7).unwrap();
        file.allocate(1).unwrap();
        assert_eq!(file.read_all(7).unwrap(), b"\0\0abc\0\0");
        assert_eq!(file.read_all(6).unwrap_err().kind(), ErrorKind::FileTooLarge);
        assert_eq!(file.read_exact_at(&mut [0; 4], 5).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        file.set_size(3).unwrap();
        disk.rename(&dir.join("f"), &dir.join("g")).unwrap();
        assert_eq!(disk.list(&dir).unwrap(), ["g"]);
        assert_eq!(disk.stat(&dir.join("g")).unwrap(), Some(Stat::File { size: 3 }));
        assert_eq!(disk.remove_dir(&dir).unwrap_err().kind(), ErrorKind::DirectoryNotEmpty);
        disk.remove_file(&dir.join("g")).unwrap();
        disk.remove_dir(&dir).unwrap();
        assert_eq!(disk.stat(&dir).unwrap(), None);
    });
}

#[test]
fn a_link_keeps_a_file_and_its_identity_when_another_takes_its_name() {
    on_both_disks(|disk, root| {
        let open = |name: &str| disk.open(&root.join(name), Access::Create).unwrap();
        let identity = |name: &str| open(name).identity().unwrap().unwrap();
        let first = identity("db");
        open("db").write_all_at(b"first", 0).unwrap();
        let link = || disk.link(&root.join("db"), &root.join("kept"));
        link().unwrap();
        assert_eq!(link().unwrap_err().kind(), ErrorKind::AlreadyExists);

        let second = identity("new");
        disk.rename(&root.join("new"), &root.join("db")).unwrap();
        assert_ne!(first, second);
        assert_eq!((identity("kept"), identity("db")), (first, second));
        assert_eq!(open("kept").read_all(5).unwrap(), b"first");
    });
}

#[test]
fn rot_outlasts_a_sync_and_a_crash_and_grows_nothing() {
    let disk = SimDisk::new();
    let path = Path::new("/f");
    let file = disk.open(path, Access::Create).unwrap();
    disk.sync_dir("/".as_ref()).unwrap();
    file.write_all_at(b"abc", 0).unwrap();
    file.sync_data().unwrap();
    file.write_all_at(b"def", 3).unwrap();

    let changes = disk.changes();
    disk.rot(path, 2, b"XY");
    disk.rot(path, 5, b"Z and more");
    disk.rot(path, u64::MAX, b"beyond");
    disk.rot("/missing".as_ref(), 0, b"x");
    assert_eq!(disk.changes(), changes);
    assert_eq!(file.read_all(100).unwrap(), b"abXYeZ");
    file.sync_data().unwrap();
    disk.crash_losing_everything_unsynced();
    assert_eq!(disk.open(path, Access::Read).unwrap().read_all(100).unwrap(), b"abXYeZ");
}

#[test]
fn lock_families_ignore_each_other() {
    on_both_disks(|disk, root| {
        let open = || disk.open(&root.join("f"), Access::Create).unwrap();
        let first = open();
        let second = open();
        first.try_lock(Lock::Record).unwrap();
        first.try_lock(Lock::Shared).unwrap();
        assert!(matches!(second.try_lock(Lock::Record), Err(DiskError::Locked { .. })));
        assert!(matches!(second.try_lock(Lock::Exclusive), Err(DiskError::Locked { .. })));
        second.try_lock(Lock::Shared).unwrap();
        drop(first);
        second.try_lock(Lock::Record).unwrap();
    });
}

#[test]
fn a_refused_lock_names_its_holder() {
    let dir = tempfile::tempdir().unwrap();
    for lock in [Lock::Exclusive, Lock::Record] {
        let open = || OsDisk.open(&dir.path().join("f"), Access::Create).unwrap();
        let holder = open();
        holder.try_lock(lock).unwrap();
        let message = open().try_lock(lock).unwrap_err().to_string();
        assert!(message.contains(&format!("(pid {})", std::process::id())), "{message}");
    }
}

#[test]
fn a_dangling_link_is_not_mistaken_for_nothing() {
    let dir = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(dir.path().join("unmounted"), dir.path().join("wal")).unwrap();
    assert!(OsDisk.stat(&dir.path().join("wal")).unwrap_err().to_string().contains("is its disk mounted?"));
}

#[test]
fn a_crash_tears_unsynced_sectors_and_forgets_unsynced_renames() {
    let disk = SimDisk::new();
    let file = disk.open("/old".as_ref(), Access::Create).unwrap();
    file.write_all_at(&[1; 1024], 0).unwrap();
    file.sync_data().unwrap();
    disk.sync_dir("/".as_ref()).unwrap();
    file.write_all_at(&[2; 1024], 0).unwrap();
    disk.rename("/old".as_ref(), "/new".as_ref()).unwrap();

    let outcomes: BTreeSet<_> = (0..200)
        .map(|seed| {
            let copy = disk.fork();
            copy.crash(seed);
            let (path, (_, bytes)) = copy.contents().pop_first().unwrap();
            (path, bytes[0], bytes[512])
        })
        .collect();
    assert_eq!(outcomes.len(), 8, "two names, and each of two sectors old or new");
}

#[test]
fn a_failed_sync_is_not_repaired_by_a_second() {
    let disk = SimDisk::new();
    let file = disk.open("/f".as_ref(), Access::Create).unwrap();
    disk.sync_dir("/".as_ref()).unwrap();
    file.write_all_at(b"x", 0).unwrap();
    disk.fail_after(0, DiskFault::Error(ErrorKind::Other));
    file.sync_data().unwrap_err();
    file.sync_data().unwrap();
    disk.crash(1);
    assert_eq!(disk.stat("/f".as_ref()).unwrap(), Some(Stat::File { size: 0 }));
    file.size().unwrap_err();
}
