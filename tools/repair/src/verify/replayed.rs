//! Compares a db with the result of replaying the log on an earlier db. What may differ between sound
//! members, such as the progress of a compaction or a password's salt, is ignored.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use prost::Message;
use retcd_core::Replay;
use retcd_formats::authpb::User;
use retcd_formats::leasepb::Lease;
use retcd_formats::schema::{AUTH_REVISION, EtcdBucket};
use retcd_formats::{RowKey, decode};
use retcd_mvcc::OfflineStore;

use crate::base::Base;
use crate::{DirContents, Finding, Result, quoted};

const DIFFERENCES_MAX: usize = 100;
/// The highest value of the minimum TTL. A lease lasts at least one and a half election timeouts, and those
/// are at most 50 s.
const LEAST_TTL_SECS_MAX: i64 = 75;
const MEANING: &str = "etcd would start, and serve other data than was written";

/// Returns the differences between `base` and `replay`, which must have reached the last entry of `base`.
pub(super) fn compare(dir_contents: &DirContents, replay: Replay, base: &Base) -> Result<Vec<Finding>> {
    let (replayed, cluster) = replay.finish()?;
    let stored = base.offline_store()?;
    let differs = |what| Finding::damage("db-differs", stored.reader().path(), what, MEANING);

    let mut findings = compare_rows(&stored, &replayed)?;
    if stored.revision() != replayed.revision() {
        let what = format!(
            "it is at revision {}, and a replay of the log at {}",
            stored.revision(),
            replayed.revision()
        );
        findings.insert(0, differs(what));
    }
    // etcd 3.4 commits the other buckets without the index of their entries, so they cannot be compared.
    if !cluster.effective_version().stores_raft_state() {
        return Ok(findings);
    }
    for bucket in [EtcdBucket::Lease, EtcdBucket::AuthUsers, EtcdBucket::AuthRoles, EtcdBucket::Auth] {
        let ours = comparable(dir_contents, &stored, bucket)?;
        let theirs = comparable(dir_contents, &replayed, bucket)?;
        if let Some(name) = ours.keys().chain(theirs.keys()).find(|name| ours.get(*name) != theirs.get(*name))
        {
            let name = quoted(name);
            let bucket = bucket.name();
            findings.push(differs(format!(
                "row {name} of bucket {bucket} is not as a replay of the log leaves it"
            )));
        }
    }
    Ok(findings)
}

pub(super) fn altered(offline_store: &OfflineStore, row: RowKey, key: &[u8]) -> Finding {
    let what =
        format!("the row of {} at revision {} is not what the log wrote", quoted(key), row.revision.main);
    let offset = offline_store.reader().locate(EtcdBucket::Key, &row.encode());
    Finding::damage("db-altered", offline_store.reader().path(), what, MEANING).at(offset)
}

/// A row that the replay has made, and that the db should have too.
struct ExpectedRow {
    key: RowKey,
    hash: u64,
    was_seen: bool,
}

/// Compares the rows that can still be read. The others may or may not be there, depending on how far a
/// compaction has got.
fn compare_rows(stored: &OfflineStore, replayed: &OfflineStore) -> Result<Vec<Finding>> {
    let hasher = RandomState::new();
    let compacted = replayed.compacted();
    let mut expected: Vec<ExpectedRow> = Vec::new();
    replayed.for_each_row_with_liveness(compacted, |row, is_live| {
        if is_live || row.main() > compacted {
            expected.push(ExpectedRow { key: row.key, hash: hasher.hash_one(row.encoded), was_seen: false });
        }
    })?;
    let mut findings = Vec::new();
    stored.for_each_row_with_liveness(compacted, |row, is_live| {
        let is_right = match expected.binary_search_by_key(&row.key, |expected| expected.key) {
            Ok(found) => {
                expected[found].was_seen = true;
                expected[found].hash == hasher.hash_one(row.encoded)
            }
            Err(_) => !is_live && row.main() <= compacted,
        };
        if !is_right && findings.len() < DIFFERENCES_MAX {
            findings.push(altered(stored, row.key, row.fields.key));
        }
    })?;
    let missing = expected.iter().filter(|row| !row.was_seen).take(DIFFERENCES_MAX);
    findings.extend(missing.map(|ExpectedRow { key, .. }| {
        let what = format!("it lacks a row that the log wrote at revision {}", key.revision.main);
        Finding::damage("db-rows-missing", stored.reader().path(), what, MEANING)
    }));
    Ok(findings)
}

/// The rows of a bucket, without what depends on a member's settings or on chance.
fn comparable(
    dir_contents: &DirContents,
    offline_store: &OfflineStore,
    bucket: EtcdBucket,
) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let mut rows = offline_store.table(bucket)?;
    rows.retain(|key, _| (bucket, &**key) != (AUTH_REVISION.bucket, AUTH_REVISION.key));
    for value in rows.values_mut() {
        match bucket {
            EtcdBucket::Lease => {
                let Lease { id, ttl, .. } = decode("a lease", &**value).unwrap_or_default();
                *value = Lease { id, ttl: ttl.max(LEAST_TTL_SECS_MAX), remaining_ttl: 0 }.encode_to_vec();
            }
            EtcdBucket::AuthUsers => {
                let User { password, roles, .. } = decode("a user", &**value).unwrap_or_default();
                let password =
                    if dir_contents.log_summary.has_clear_passwords { Default::default() } else { password };
                *value = User { password, roles, ..User::default() }.encode_to_vec();
            }
            _ => {}
        }
    }
    Ok(rows)
}
