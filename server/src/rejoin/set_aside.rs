//! Moves a member's files out of the way of a new member's. Nothing is deleted or overwritten, and a move
//! that was cut short can be made again.
//!
//! The folders go into `member.old-ID` in the data dir, which may itself be a mount point. A folder that is a
//! link, a mount point or `--wal-dir` stays, so that the new files land on the same disk. Its files go into
//! `old-ID` within it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use retcd_core::{DataDir, FatalError};
use retcd_disk::{Access, Disk, DiskError, File, Lock, Stat};

/// The folders in `member`. The log is first, since a dir that has a db and no log is refused, whereas one
/// that has only a log may start.
const FOLDERS: [&str; 3] = ["wal", "snap", "retcd"];
/// The endings of the log's files. A `--wal-dir` may hold other files too.
const LOG_FILE_ENDINGS: [&str; 3] = [".wal", ".broken", ".tmp"];

/// Sets the member's files aside under a name that ends in `label`.
pub fn set_aside(dir: &DataDir, label: &str) -> Result<(), FatalError> {
    let disk = &**dir.disk();
    let member = dir.root().join("member");
    let _db_lock = lock_db(dir)?;
    if dir.wal() != member.join("wal") && disk.stat(dir.wal())?.is_some() {
        let is_log_file = |name: &str| LOG_FILE_ENDINGS.iter().any(|ending| name.ends_with(ending));
        move_files(disk, dir.wal(), label, is_log_file)?;
    }
    for name in FOLDERS {
        let folder = member.join(name);
        if disk.stat(&folder)?.is_none() {
            continue;
        }
        let aside = free_place(disk, dir.root(), &format!("member.old-{label}"), name)?;
        let has_moved = move_folder(disk, &member, &aside, name)?;
        if !has_moved {
            move_files(disk, &folder, label, |_| true)?;
        }
    }
    Ok(())
}

/// Takes etcd's lock on the db, so that no files are moved from under another process.
fn lock_db(dir: &DataDir) -> Result<Option<Box<dyn File>>, DiskError> {
    let path = dir.snaps().db_path();
    if dir.disk().stat(&path)?.is_none() {
        return Ok(None);
    }
    let db = dir.disk().open(&path, Access::Read)?;
    db.try_lock(Lock::Exclusive)?;
    Ok(Some(db))
}

/// Moves the folder `name` from `member` into `aside`. Returns false if it is a link or on another mount.
fn move_folder(disk: &dyn Disk, member: &Path, aside: &Path, name: &str) -> Result<bool, DiskError> {
    let folder = member.join(name);
    if folder.is_symlink() {
        return Ok(false);
    }
    disk.create_dir_all(aside)?;
    match fs::rename(&folder, aside.join(name)) {
        Ok(()) => {}
        Err(cause) if matches!(cause.kind(), ErrorKind::CrossesDevices | ErrorKind::ResourceBusy) => {
            // This fails, as it should, if another folder has been moved there.
            _ = disk.remove_dir(aside);
            return Ok(false);
        }
        Err(cause) => return Err(DiskError::io("set aside", &folder, cause)),
    }
    disk.sync_dir(aside)?;
    disk.sync_dir(member)?;
    log_move(&folder, &aside.join(name));
    Ok(true)
}

/// Moves those files of `folder` whose names pass the test into a folder within it.
fn move_files(
    disk: &dyn Disk,
    folder: &Path,
    label: &str,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<(), DiskError> {
    for name in disk.list(folder)? {
        let file = folder.join(&name);
        if !is_wanted(&name) || disk.stat(&file)? == Some(Stat::Dir) {
            continue;
        }
        let aside = free_place(disk, folder, &format!("old-{label}"), &name)?;
        disk.create_dir_all(&aside)?;
        fs::rename(&file, aside.join(&name)).map_err(|cause| DiskError::io("set aside", &file, cause))?;
        disk.sync_dir(&aside)?;
        log_move(&file, &aside.join(&name));
    }
    disk.sync_dir(folder)
}

/// The first of the folders `stem`, `stem-2`, `stem-3` and so on in `parent` that holds nothing called
/// `name`.
fn free_place(disk: &dyn Disk, parent: &Path, stem: &str, name: &str) -> Result<PathBuf, DiskError> {
    let mut place = parent.join(stem);
    let mut number = 1;
    while disk.stat(&place.join(name))?.is_some() {
        number += 1;
        place = parent.join(format!("{stem}-{number}"));
    }
    Ok(place)
}

fn log_move(from: &Path, to: &Path) {
    tracing::info!(from = %from.display(), to = %to.display(), "set the old member's files aside");
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use retcd_disk::OsDisk;

    use super::*;

    fn write(root: &Path, files: &[&str], content: &str) {
        for file in files {
            let path = root.join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
    }

    #[test]
    fn an_earlier_set_of_files_with_the_same_label_is_kept() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path();
        let dir = DataDir::new(Arc::new(OsDisk), root, None);
        for content in ["first", "second"] {
            write(root, &["member/snap/db", "member/wal/0.wal"], content);
            set_aside(&dir, "a").unwrap();
            assert!(!retcd_core::is_initialised(&dir).unwrap());
        }
        assert_eq!(fs::read_to_string(root.join("member.old-a/snap/db")).unwrap(), "first");
        assert_eq!(fs::read_to_string(root.join("member.old-a-2/wal/0.wal")).unwrap(), "second");
    }

    #[test]
    fn a_folder_on_another_disk_stays_where_it_is() {
        let scratch = tempfile::tempdir().unwrap();
        let root = scratch.path();
        write(root, &["logs/0.wal", "logs/notes", "snaps/db", "data/member/retcd/page-checksums"], "old");
        std::os::unix::fs::symlink(root.join("snaps"), root.join("data/member/snap")).unwrap();
        let dir = DataDir::new(Arc::new(OsDisk), &root.join("data"), Some(&root.join("logs")));
        set_aside(&dir, "a").unwrap();

        assert!(!retcd_core::is_initialised(&dir).unwrap());
        assert!(root.join("data/member/snap").is_symlink());
        for kept in
            ["logs/old-a/0.wal", "logs/notes", "snaps/old-a/db", "data/member.old-a/retcd/page-checksums"]
        {
            assert!(root.join(kept).is_file(), "{kept}");
        }
    }
}
