//! Makes a stopped member's db differ from its peers', as a run of a faulty etcd could.
//!
//! The difference is one stray row, whose key no client uses. So it changes the db's hash and outlasts every
//! compaction, while each answer of the member can still be held against the model.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;
use retcd_core::DataDir;
use retcd_formats::mvccpb::KeyValue;
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{Revision, RowKey, RowRevision, decode};
use retcd_mvcc::{CommittedDb, Committer, DbReader, Edits, View};

use crate::workload;

pub const STRAY_KEY: &str = "/stray";
/// No transaction of the workload makes this many changes.
const STRAY_SUB: i64 = 100;

/// Adds the row through a writer that keeps no checksum file. Says whether the db had a revision to add it
/// to.
pub fn add_stray_row(dir: &DataDir) -> bool {
    let open = || Committer::open(Arc::clone(dir.disk()), &dir.snaps().db_path()).expect("a sound db");
    let main = open().committed_db().revision;
    if main == Revision::FIRST {
        return false;
    }
    let row = KeyValue {
        key: STRAY_KEY.into(),
        create_revision: main.0,
        mod_revision: main.0,
        version: 1,
        ..KeyValue::default()
    };
    let mut edits = Edits::default();
    edits.put(EtcdBucket::Key, RowRevision { main, sub: STRAY_SUB }.encode(), row.encode_to_vec());
    // Any run of etcd commits more than once, and so leaves neither meta as retcd wrote it.
    for _ in 0..2 {
        open().amend(&edits).expect("a sound disk");
    }
    true
}

pub fn has_stray_row(view: &View) -> retcd_mvcc::Result<bool> {
    let only_stray = Bytes::from(STRAY_KEY)..Bytes::from(format!("{STRAY_KEY}\0"));
    Ok(!workload::read(view, &only_stray, Revision::CURRENT)?.is_empty())
}

/// Whether one of the dbs that the member has kept as evidence has the row.
pub fn is_kept(dir: &DataDir) -> bool {
    for path in dir.snaps().kept_dbs().expect("a sound disk") {
        if !path.to_string_lossy().contains("diverged") {
            continue;
        }
        let db = CommittedDb::inspect(&**dir.disk(), &path).expect("a sound db");
        if rows(&db.reader).iter().any(|(_, row)| row.key == STRAY_KEY) {
            return true;
        }
    }
    false
}

/// All rows of the `key` bucket of a db that must be sound.
pub(super) fn rows(db: &DbReader) -> Vec<(RowKey, KeyValue)> {
    let rows =
        db.rows(EtcdBucket::Key, |key, value| Ok((RowKey::parse(key)?, decode::<KeyValue>("a row", value)?)));
    rows.expect("a sound db")
}
