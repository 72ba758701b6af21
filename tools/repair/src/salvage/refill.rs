//! Making lost rows again from a log that does not go back to any base.
//!
//! The db's own history gives the keys as they were just before a hole, and a witness gives the entry
//! that they were at. The leases and accounts of that moment can only be guessed. So the replay counts
//! only if it makes, byte for byte, every readable row after that moment too.

use std::collections::BTreeMap;
use std::path::Path;

use prost::Message;
use retcd_core::Replay;
use retcd_formats::logpb::logged_request::Store;
use retcd_formats::schema::{self, Bucket};
use retcd_formats::{Payload, RowKey, leasepb};
use retcd_mvcc::{OfflineStore, Row};

use super::Outcome;
use super::holes::Hole;
use super::scratch::Scratch;
use crate::entries::changes_accounts;
use crate::verify::LoggedPuts;
use crate::{Error, Evidence, Result, membership};

/// The db just after one entry.
#[derive(Clone, Copy)]
struct Moment {
    index: u64,
    revision: i64,
}

/// Removes the holes that it fills.
pub(super) fn from_log(
    evidence: &Evidence,
    logged_puts: &LoggedPuts,
    holes: &mut Vec<Hole>,
    scratch: &mut Scratch,
    dir: &Path,
    outcome: &mut Outcome,
) -> Result<()> {
    let (db, offline_store) = (scratch.committed()?, scratch.offline_store()?);
    let first = holes.partition_point(|hole| hole.rows.start.main <= offline_store.compacted());
    let Some(hole) = holes.get(first).filter(|_| evidence.requests.first_unknown.is_none()) else {
        return Ok(());
    };
    let mut moment = None;
    offline_store.for_each_row(|row| {
        if (offline_store.compacted()..hole.rows.start.main).contains(&row.main()) {
            moment = logged_puts.index_of(row).map(|index| Moment { index, revision: row.main() }).or(moment);
        }
        Ok::<(), Error>(())
    })?;
    let Some(moment) = moment else { return Ok(()) };

    let path = dir.join("rewound");
    let mut rewound = Scratch::create(evidence, &path)?;
    rewind(evidence, &offline_store, moment, db.applied.index, &mut rewound)?;
    let mut replay = Replay::new(
        rewound.committed()?,
        membership::as_of(evidence, &db)?,
        &crate::for_reading(evidence.settings()),
    )?;
    evidence.for_each_entry(moment.index + 1..db.applied.index + 1, |entry| Ok(replay.apply(entry)?))?;
    let made = rows_for_holes(&offline_store, &replay.finish()?.0, moment, &holes[first..])?;
    evidence.dir.disk().remove_file(&path)?;

    let Some(made) = made else { return Ok(()) };
    made.into_iter().try_for_each(|(row, encoded)| scratch.put(Bucket::Key, &row.encode(), &encoded))?;
    outcome.recoveries.extend(holes.drain(first..).map(|hole| format!("the rows of {hole}, from the log")));
    Ok(())
}

fn rewind(
    evidence: &Evidence,
    offline_store: &OfflineStore,
    moment: Moment,
    applied: u64,
    into: &mut Scratch,
) -> Result<()> {
    let (mut existed, mut kept) = (BTreeMap::new(), Vec::from(Bucket::ALL));
    evidence.for_each_entry(moment.index + 1..applied + 1, |entry| {
        let Ok(Payload::Request(request)) = Payload::decode(entry) else { return Ok(()) };
        match &request.store {
            Some(Store::LeaseGrant(grant)) => _ = existed.entry(grant.id).or_insert(false),
            Some(Store::LeaseRevoke(revoke)) => _ = existed.entry(revoke.id).or_insert(true),
            // What changed since is left out, so that it refuses nothing.
            Some(Store::Alarm(_)) => kept.retain(|bucket| *bucket != Bucket::Alarm),
            _ if changes_accounts(&request) => kept.retain(|bucket| *bucket != Bucket::Auth),
            _ => {}
        }
        Ok(())
    })?;
    for bucket in kept.into_iter().filter(|bucket| *bucket != Bucket::Key) {
        offline_store.table(bucket)?.iter().try_for_each(|(key, value)| into.put(bucket, key, value))?;
    }
    for (id, did_exist) in existed {
        let (key, lease) = (id.to_be_bytes(), leasepb::Lease { id, ..Default::default() });
        if did_exist {
            into.put(Bucket::Lease, &key, &lease.encode_to_vec())
        } else {
            into.delete(Bucket::Lease, &key)
        }?;
    }
    into.set(schema::CONSISTENT_INDEX, &moment.index.to_be_bytes())?;
    offline_store.for_each_row(|row| {
        if row.main() <= moment.revision {
            into.put(Bucket::Key, &row.key.encode(), row.encoded)
        } else {
            Ok(())
        }
    })
}

type Rows = BTreeMap<RowKey, Vec<u8>>;

/// `None` unless the two agree outside the holes.
fn rows_for_holes(
    stored: &OfflineStore,
    replayed: &OfflineStore,
    moment: Moment,
    holes: &[Hole],
) -> Result<Option<Rows>> {
    let (is_later, mut made) = (|row: &Row| row.main() > moment.revision, Rows::new());
    replayed.for_each_row(|row| {
        made.extend(is_later(row).then(|| (row.key, row.encoded.to_vec())));
        Ok::<(), Error>(())
    })?;
    let (is_in_hole, mut agree) = (|row: &RowKey| Hole::containing(holes, row.revision).is_some(), true);
    stored.for_each_row(|row| {
        if is_later(row) && !is_in_hole(&row.key) {
            agree &= made.remove(&row.key).is_some_and(|encoded| encoded == row.encoded);
        }
        Ok::<(), Error>(())
    })?;
    Ok((agree && !made.is_empty() && made.keys().all(is_in_hole)).then_some(made))
}
