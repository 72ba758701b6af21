//! The paths of a member's files, in etcd's layout: `member/snap` holds the db and the snapshots, and
//! `member/wal` holds the log. `member/retcd` holds our own files, which etcd never reads.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::Disk;
use retcd_snap::SnapDir;

/// Where one member's files are.
#[derive(Clone, Debug)]
pub struct DataDir {
    disk: Arc<dyn Disk>,
    root: PathBuf,
    snaps: PathBuf,
    wal: PathBuf,
}

impl DataDir {
    /// `root` is the `--data-dir`. If `wal` is given, the log is there instead of in `member/wal`.
    pub fn new(disk: Arc<dyn Disk>, root: &Path, wal: Option<&Path>) -> DataDir {
        DataDir { root: root.to_owned(), ..DataDir::of_member(disk, &root.join("member"), wal) }
    }

    /// Like [`DataDir::new`], but from the folder that holds `snap`, which need not be called `member`.
    pub fn of_member(disk: Arc<dyn Disk>, member: &Path, wal: Option<&Path>) -> DataDir {
        DataDir {
            disk,
            root: retcd_disk::parent_dir(member).to_owned(),
            snaps: member.join("snap"),
            wal: wal.map_or_else(|| member.join("wal"), Path::to_owned),
        }
    }

    pub fn disk(&self) -> &Arc<dyn Disk> {
        &self.disk
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn wal(&self) -> &Path {
        &self.wal
    }

    /// The folder of our own files. All of them can be made again, so deleting it loses no data.
    pub fn own_dir(&self) -> PathBuf {
        self.snaps.with_file_name("retcd")
    }

    pub fn checksums_path(&self) -> PathBuf {
        self.own_dir().join("page-checksums")
    }

    pub fn snaps(&self) -> SnapDir {
        SnapDir::new(Arc::clone(&self.disk), self.snaps.clone())
    }
}
