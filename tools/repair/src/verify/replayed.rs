//! A db beside what the log makes of an earlier one.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};

use prost::Message;
use retcd_core::Replay;
use retcd_formats::authpb::User;
use retcd_formats::leasepb::Lease;
use retcd_formats::schema::{AUTH_REVISION, Bucket};
use retcd_formats::{RowKey, decode};
use retcd_mvcc::OfflineStore;

use crate::base::Base;
use crate::{Evidence, Finding, Result, quoted};

const DIFFERENCES_MAX: usize = 100;
/// A lease lasts at least one and a half election timeouts, and those are at most 50 s.
const LEAST_TTL_SECS_MAX: i64 = 75;
const MEANING: &str = "etcd would start, and serve other data than was written";

/// `replay` must have reached the last entry of `base`.
pub(super) fn compare(evidence: &Evidence, replay: Replay, base: &Base) -> Result<Vec<Finding>> {
    let ((replayed, cluster), stored) = (replay.finish()?, base.offline_store()?);
    let differs = |what| Finding::damage("db-differs", stored.tables().path(), what, MEANING);

    let mut findings = compare_rows(&stored, &replayed)?;
    if stored.revision() != replayed.revision() {
        let (stored, replayed) = (stored.revision(), replayed.revision());
        findings
            .insert(0, differs(format!("it is at revision {stored}, and a replay of the log at {replayed}")));
    }
    // etcd 3.4 commits these without the index of their entries.
    let tables = [Bucket::Lease, Bucket::AuthUsers, Bucket::AuthRoles, Bucket::Auth];
    for bucket in tables.into_iter().filter(|_| cluster.effective_version().stores_raft_state()) {
        let (ours, theirs) =
            (comparable(evidence, &stored, bucket)?, comparable(evidence, &replayed, bucket)?);
        if let Some(name) = ours.keys().chain(theirs.keys()).find(|name| ours.get(*name) != theirs.get(*name))
        {
            let (name, bucket) = (quoted(name), bucket.name());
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
    let offset = offline_store.tables().locate(Bucket::Key, &row.encode());
    Finding::damage("db-altered", offline_store.tables().path(), what, MEANING).at(offset)
}

/// Only rows that can still be read count: how far a compaction has got with the others is free.
fn compare_rows(stored: &OfflineStore, replayed: &OfflineStore) -> Result<Vec<Finding>> {
    let (hasher, compacted, mut expected) = (RandomState::new(), replayed.compacted(), Vec::new());
    replayed.sift(compacted, |row, is_live| {
        if is_live || row.main() > compacted {
            expected.push((row.key, hasher.hash_one(row.encoded), false));
        }
    })?;
    let mut findings = Vec::new();
    stored.sift(compacted, |row, is_live| {
        let found = expected.binary_search_by_key(&row.key, |(key, ..)| *key).ok();
        let is_right = found.map_or(!is_live && row.main() <= compacted, |found| {
            expected[found].2 = true;
            expected[found].1 == hasher.hash_one(row.encoded)
        });
        if !is_right && findings.len() < DIFFERENCES_MAX {
            findings.push(altered(stored, row.key, row.fields.key));
        }
    })?;
    let missing = expected.iter().filter(|(.., was_seen)| !was_seen).take(DIFFERENCES_MAX);
    findings.extend(missing.map(|(key, ..)| {
        let what = format!("it lacks a row that the log wrote at revision {}", key.revision.main);
        Finding::damage("db-rows-missing", stored.tables().path(), what, MEANING)
    }));
    Ok(findings)
}

/// Without what depends on a member's settings or on chance.
fn comparable(
    evidence: &Evidence,
    offline_store: &OfflineStore,
    bucket: Bucket,
) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let mut rows = offline_store.table(bucket)?;
    rows.retain(|key, _| (bucket, &**key) != (AUTH_REVISION.bucket, AUTH_REVISION.key));
    for value in rows.values_mut() {
        match bucket {
            Bucket::Lease => {
                let Lease { id, ttl, .. } = decode("a lease", &**value).unwrap_or_default();
                *value = Lease { id, ttl: ttl.max(LEAST_TTL_SECS_MAX), remaining_ttl: 0 }.encode_to_vec();
            }
            Bucket::AuthUsers => {
                let User { password, roles, .. } = decode("a user", &**value).unwrap_or_default();
                let password =
                    if evidence.requests.has_clear_passwords { Default::default() } else { password };
                *value = User { password, roles, ..User::default() }.encode_to_vec();
            }
            _ => {}
        }
    }
    Ok(rows)
}
