//! Unpacks the data dirs that real etcd has written. Each test gets a copy of its own.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

/// Every archive in `tests/fixtures` that real etcd wrote.
pub const FIXTURES: [&str; 5] = ["etcd-3.4", "etcd-3.5", "etcd-3.6", "etcd-3.7", "kubernetes-1.34"];

/// A private copy of a data dir from `tests/fixtures`, removed on drop.
pub struct Fixture {
    root: PathBuf,
    _scratch: TempDir,
}

impl Fixture {
    pub fn unpack(name: &str) -> Fixture {
        let archive = crate::project_root().join(format!("tests/fixtures/{name}.tar.xz"));
        let archive = fs::File::open(archive).expect("no such fixture");
        let scratch = TempDir::new().unwrap();
        tar::Archive::new(liblzma::read::XzDecoder::new(archive)).unpack(scratch.path()).unwrap();
        Fixture { root: scratch.path().join(name), _scratch: scratch }
    }

    pub fn data_dir(&self) -> PathBuf {
        self.root.join("data")
    }

    pub fn wal_dir(&self) -> PathBuf {
        self.root.join("data/member/wal")
    }

    pub fn snap_dir(&self) -> PathBuf {
        self.root.join("data/member/snap")
    }

    pub fn db(&self) -> PathBuf {
        self.snap_dir().join("db")
    }

    pub fn backup(&self) -> PathBuf {
        self.root.join("backup.db")
    }

    /// What real etcd answered on this dir, as `etcdctl -w json` printed it: `range`, `hashkv`, ...
    pub fn expected(&self, name: &str) -> String {
        fs::read_to_string(self.root.join(format!("expected/{name}.json"))).unwrap()
    }
}

/// Every file below `dir` with its bytes, to show that something left it untouched.
pub fn tree_contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let mut contents = BTreeMap::new();
    for entry in fs::read_dir(dir).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            contents.append(&mut tree_contents(&path));
            contents.insert(path, Vec::new());
        } else {
            contents.insert(path.clone(), fs::read(path).unwrap());
        }
    }
    contents
}
