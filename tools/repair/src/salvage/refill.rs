//! Recreates lost rows from a log that does not go back to any base.
//!
//! The db's own history gives the keys as they were just before a hole. Matching a row with its logged put
//! gives the entry that they were at, and the log is replayed from there. The leases and accounts of that
//! moment can only be guessed. So the replay counts only if it also recreates, byte for byte, every readable
//! row after that moment.

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;
use retcd_core::Replay;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{LogIndex, Payload, Revision, RowKey, leasepb};
use retcd_mvcc::{OfflineStore, Row};

use super::SalvageReport;
use super::scratch::ScratchDb;
use crate::entries::changes_accounts;
use crate::hole::Hole;
use crate::verify::LoggedPuts;
use crate::{DirContents, Error, Result, membership};

/// A point in the db's history: an entry, and the revision just after it.
#[derive(Clone, Copy)]
struct HistoryPoint {
    index: LogIndex,
    revision: Revision,
}

/// Fills the holes above the last compaction, either all of them or none, and removes those from `holes`.
pub(super) fn from_log(
    dir_contents: &DirContents,
    logged_puts: &LoggedPuts,
    holes: &mut Vec<Hole>,
    scratch: &mut ScratchDb,
    dir: &Path,
    report: &mut SalvageReport,
) -> Result<()> {
    let db = scratch.committed_db()?;
    let offline_store = scratch.offline_store()?;
    let first = holes.partition_point(|hole| hole.rows.start.main <= offline_store.compacted());
    let Some(hole) = holes.get(first) else { return Ok(()) };
    if dir_contents.log_summary.first_unknown.is_some() {
        return Ok(());
    }
    // The replay starts from the last row before the hole whose entry is known.
    let mut moment = None;
    offline_store.for_each_row(|row| {
        if (offline_store.compacted()..hole.rows.start.main).contains(&row.main())
            && let Some(index) = logged_puts.index_of(row)
        {
            moment = Some(HistoryPoint { index, revision: row.main() });
        }
        Ok::<(), Error>(())
    })?;
    let Some(moment) = moment else { return Ok(()) };

    let path = dir.join("rewound");
    let mut rewound = ScratchDb::create(dir_contents, &path)?;
    rewind(dir_contents, &offline_store, moment, db.applied.index, &mut rewound)?;
    let mut replay = Replay::new(
        rewound.committed_db()?,
        membership::as_of(dir_contents, &db)?,
        &crate::for_reading(dir_contents.settings()),
    )?;
    dir_contents.for_each_entry(moment.index + 1..db.applied.index + 1, |entry| Ok(replay.apply(entry)?))?;
    let made = rows_for_holes(&offline_store, &replay.finish()?.0, moment, &holes[first..])?;
    dir_contents.dir.disk().remove_file(&path)?;

    let Some(made) = made else { return Ok(()) };
    for (row, encoded) in made {
        scratch.put(EtcdBucket::Key, &row.encode(), &encoded)?;
    }
    for hole in holes.drain(first..) {
        report.recoveries.push(format!("the rows of {hole}, from the log"));
    }
    Ok(())
}

/// Writes into `into` the db as it probably was at `moment`. `applied` is the last entry of the db as it is
/// now.
fn rewind(
    dir_contents: &DirContents,
    offline_store: &OfflineStore,
    moment: HistoryPoint,
    applied: LogIndex,
    into: &mut ScratchDb,
) -> Result<()> {
    // Whether each lease existed at that moment, going by the first later entry that grants or revokes it.
    let mut existed = BTreeMap::new();
    let mut kept = Vec::from(EtcdBucket::ALL);
    dir_contents.for_each_entry(moment.index + 1..applied + 1, |entry| {
        let Ok(Payload::Request(request)) = Payload::decode(entry) else { return Ok(()) };
        match &request.store_request {
            Some(StoreRequest::LeaseGrant(grant)) => {
                existed.entry(grant.id).or_insert(false);
            }
            Some(StoreRequest::LeaseRevoke(revoke)) => {
                existed.entry(revoke.id).or_insert(true);
            }
            // Alarms and auth are left out if they have changed since, so that they refuse no write in the
            // replay.
            Some(StoreRequest::Alarm(_)) => kept.retain(|bucket| *bucket != EtcdBucket::Alarm),
            _ if changes_accounts(&request) => kept.retain(|bucket| *bucket != EtcdBucket::Auth),
            _ => {}
        }
        Ok(())
    })?;
    for bucket in kept.into_iter().filter(|bucket| *bucket != EtcdBucket::Key) {
        for (key, value) in &offline_store.table(bucket)? {
            into.put(bucket, key, value)?;
        }
    }
    for (id, did_exist) in existed {
        let key = id.to_be_bytes();
        if did_exist {
            let lease = leasepb::Lease { id, ..Default::default() };
            into.put(EtcdBucket::Lease, &key, &lease.encode_to_vec())?;
        } else {
            into.delete(EtcdBucket::Lease, &key)?;
        }
    }
    into.set(schema::CONSISTENT_INDEX, &moment.index.to_be_bytes())?;
    offline_store.for_each_row(|row| {
        if row.main() <= moment.revision {
            into.put(EtcdBucket::Key, &row.key.encode(), row.encoded)
        } else {
            Ok(())
        }
    })
}

type KeyRows = BTreeMap<RowKey, Vec<u8>>;

/// Returns the replayed rows that lie in the holes, or `None` unless the two stores agree outside the holes.
fn rows_for_holes(
    stored: &OfflineStore,
    replayed: &OfflineStore,
    moment: HistoryPoint,
    holes: &[Hole],
) -> Result<Option<KeyRows>> {
    let is_later = |row: &Row| row.main() > moment.revision;
    let mut made = KeyRows::new();
    replayed.for_each_row(|row| {
        if is_later(row) {
            made.insert(row.key, row.encoded.to_vec());
        }
        Ok::<(), Error>(())
    })?;
    let is_in_hole = |row: &RowKey| Hole::containing(holes, row.revision).is_some();
    let mut agree = true;
    stored.for_each_row(|row| {
        if is_later(row) && !is_in_hole(&row.key) {
            let replayed_row = made.remove(&row.key);
            agree &= replayed_row.is_some_and(|encoded| encoded == row.encoded);
        }
        Ok::<(), Error>(())
    })?;
    Ok((agree && !made.is_empty() && made.keys().all(is_in_hole)).then_some(made))
}
