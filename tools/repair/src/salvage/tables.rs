//! Salvages the buckets other than `key`. Only rows that can be decoded are kept, and each bucket that is
//! incomplete is reported as a loss.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use retcd_bolt::{Entry, ReadTx};
use retcd_formats::etcdserverpb::AlarmMember;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{
    DowngradeState, LeaseId, LogIndex, Member, MemberId, RowKey, Version, authpb, decode, go_json, leasepb,
};

use super::SalvageReport;
use super::scratch::ScratchDb;
use crate::roots::DbRoot;
use crate::{DirContents, Loss, Result};

/// The TTL of a lease whose row is lost. It is long enough for its owner to come back and renew it.
const RESTORED_TTL_SECS: i64 = 600;

type BucketRows = BTreeMap<Vec<u8>, Vec<u8>>;

/// Copies the buckets under `root`. One that is damaged there is completed from the other trees or the
/// backup, which are older.
pub(super) fn copy(
    dir_contents: &DirContents,
    root: Option<&DbRoot>,
    others: &[DbRoot],
    applied: LogIndex,
    scratch: &mut ScratchDb,
    report: &mut SalvageReport,
) -> Result<()> {
    for bucket in EtcdBucket::ALL.into_iter().filter(|bucket| *bucket != EtcdBucket::Key) {
        let (mut rows, is_whole) = root.map_or((BucketRows::new(), false), |root| read_under(root, bucket));
        if !is_whole {
            let in_trees = others.iter().map(|other| read_under(other, bucket));
            let in_backup = dir_contents.backup.iter().map(|backup| read(backup.db.reader.tx(), bucket));
            let stand_in = in_trees.chain(in_backup).find(|(_, is_whole)| *is_whole);
            let fate = if stand_in.is_some() { "taken from an older state" } else { "missing" };
            // Rows that were read from the damaged bucket replace the older ones.
            rows = stand_in.into_iter().flat_map(|(older, _)| older).chain(rows).collect();
            let what = format_args!("bucket {} is damaged, and some of its rows are {fate}", bucket.name());
            report.losses.push(Loss::new("bucket-damaged", 1, what));
        }
        for (key, value) in &rows {
            scratch.put(bucket, key, value)?;
        }
    }
    scratch.set(schema::CONSISTENT_INDEX, &applied.to_be_bytes())
}

/// Grants again each lost lease that a key refers to, since that key would otherwise never expire.
pub(super) fn restore_leases(scratch: &mut ScratchDb, report: &mut SalvageReport) -> Result<()> {
    let offline_store = scratch.offline_store()?;
    let mut used = BTreeSet::new();
    offline_store.for_each_row_with_liveness(offline_store.revision(), |row, is_live| {
        if is_live {
            used.insert(row.fields.lease);
        }
    })?;
    let leases = offline_store.table(EtcdBucket::Lease)?;
    for LeaseId(id) in used.into_iter().filter(|id| *id != LeaseId::NONE) {
        if !leases.contains_key(&id.to_be_bytes()[..]) {
            let lease = leasepb::Lease { id, ttl: RESTORED_TTL_SECS, remaining_ttl: 0 };
            scratch.put(EtcdBucket::Lease, &id.to_be_bytes(), &lease.encode_to_vec())?;
            let what =
                format_args!("lease {id:x} is granted again for {RESTORED_TTL_SECS} s, as keys refer to it");
            report.losses.push(Loss::new("lease-doubtful", 0, what));
        }
    }
    Ok(())
}

/// Like [`read`], but it takes no row from an older tree whose bucket has a page that is not trusted.
fn read_under(root: &DbRoot, bucket: EtcdBucket) -> (BucketRows, bool) {
    if root.is_safe_to_read(|name| name == bucket.name().as_bytes()) {
        read(&root.tx, bucket)
    } else {
        (BucketRows::new(), false)
    }
}

/// Returns the sound rows of a bucket, and whether they are all of its rows.
fn read(tx: &ReadTx, bucket: EtcdBucket) -> (BucketRows, bool) {
    let mut rows = BucketRows::new();
    let mut are_sound = true;
    let Ok(Some(stored)) = tx.bucket(bucket.name().as_bytes()) else { return (rows, false) };
    let damage = stored.salvage(|row| {
        if is_sound(bucket, row) {
            rows.insert(row.key.to_vec(), row.value.to_vec());
        } else {
            are_sound = false;
        }
        Ok::<(), retcd_bolt::Error>(())
    });
    (rows, are_sound && damage.is_ok_and(|damage| damage.is_empty()))
}

fn is_sound(bucket: EtcdBucket, Entry { key, value, is_bucket, .. }: Entry) -> bool {
    let is_one_of =
        |slots: &[schema::FixedKey]| slots.iter().any(|slot| (slot.bucket, slot.key) == (bucket, key));
    let is_value_sound = match bucket {
        EtcdBucket::Alarm => decode::<AlarmMember>("an alarm", key).is_ok(),
        EtcdBucket::AuthRoles => decode::<authpb::Role>("a role", value).is_ok(),
        EtcdBucket::AuthUsers => decode::<authpb::User>("a user", value).is_ok(),
        EtcdBucket::Lease => decode::<leasepb::Lease>("a lease", value).is_ok(),
        EtcdBucket::Members => go_json::parse::<Member>("a member", value).is_ok(),
        EtcdBucket::MembersRemoved => schema::parse_text::<MemberId>(key).is_ok(),
        _ if is_one_of(&[schema::CONSISTENT_INDEX, schema::TERM]) => schema::parse_index(value).is_ok(),
        _ if is_one_of(&[schema::AUTH_REVISION]) => schema::parse_u64(value).is_ok(),
        _ if is_one_of(&[schema::SCHEDULED_COMPACTION, schema::FINISHED_COMPACTION]) => {
            RowKey::parse(value).is_ok()
        }
        _ if is_one_of(&[schema::CLUSTER_VERSION, schema::STORAGE_VERSION]) => {
            schema::parse_text::<Version>(value).is_ok()
        }
        _ if is_one_of(&[schema::DOWNGRADE]) => {
            go_json::parse::<DowngradeState>("the downgrade", value).is_ok()
        }
        _ => true,
    };
    is_value_sound && !is_bucket && key.len() <= retcd_bolt::KEY_BYTES_MAX
}
