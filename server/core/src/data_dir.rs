use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::Disk;
use retcd_snap::SnapDir;

/// Where one member's files are.
#[derive(Clone, Debug)]
pub struct DataDir {
    disk: Arc<dyn Disk>,
    root: PathBuf,
    wal: PathBuf,
}

impl DataDir {
    /// `wal` replaces `member/wal`.
    pub fn new(disk: Arc<dyn Disk>, root: &Path, wal: Option<&Path>) -> DataDir {
        DataDir {
            disk,
            root: root.to_owned(),
            wal: wal.map_or_else(|| root.join("member/wal"), Path::to_owned),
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

    pub fn snaps(&self) -> SnapDir {
        SnapDir::new(Arc::clone(&self.disk), self.root.join("member/snap"))
    }
}
