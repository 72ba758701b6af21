//! A db that has left its member, with a snapshot or as a backup.

use std::path::Path;
use std::sync::Arc;

use retcd_disk::{Access, Disk, SimDisk};
use retcd_formats::RowKey;
use retcd_formats::schema::EtcdBucket;
use retcd_mvcc::{CommittedDb, Committer, Edits};

use super::divergence::{self, STRAY_KEY};
use crate::history::SimHistory;

const PATH: &str = "/db";

/// The copy lies on a disk of its own, which never fails.
pub struct DbCopy(SimDisk);

impl DbCopy {
    pub fn new(bytes: &[u8]) -> DbCopy {
        let disk = SimDisk::new();
        let file = disk.open(Path::new(PATH), Access::Create).expect("a sound disk");
        file.write_all_at(bytes, 0).expect("a sound disk");
        DbCopy(disk)
    }

    /// Checks the copy's trees, and holds each of its rows against the model. The stray row of a divergence
    /// is returned instead, if the copy has it.
    pub fn check(&self, history: &SimHistory) -> Option<RowKey> {
        let db = CommittedDb::inspect(&self.0, Path::new(PATH)).expect("a db that was sent opens");
        let problems = db.reader.tx().check();
        assert!(problems.is_empty(), "a damaged db was sent: {problems:?}");
        let mut rows = divergence::rows(&db.reader);
        let stray_row = rows.iter().find(|(_, row)| row.key == STRAY_KEY).map(|(key, _)| *key);
        rows.retain(|(key, _)| Some(*key) != stray_row);
        history.check_rows(db.applied.index, db.revision, rows);
        stray_row
    }

    /// The bytes of the copy once this row has been deleted.
    pub fn without(self, row: RowKey) -> Vec<u8> {
        let mut edits = Edits::default();
        edits.delete(EtcdBucket::Key, row.revision.encode());
        let committer = Committer::open(Arc::new(self.0.clone()), Path::new(PATH)).expect("a sound db");
        committer.amend(&edits).expect("a sound disk");
        let file = self.0.open(Path::new(PATH), Access::Read).expect("a sound disk");
        file.read_all(u64::MAX).expect("a sound disk")
    }
}
