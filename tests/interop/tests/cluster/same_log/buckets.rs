//! Compares every bucket in the dbs of running members.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use retcd_disk::OsDisk;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_mvcc::{CommittedDb, StoreFault};

/// Members commit and compact in their own time, so a difference counts only once it has lasted this long.
const PATIENCE: Duration = Duration::from_secs(20);

pub type BucketRows = BTreeMap<(EtcdBucket, Vec<u8>), Vec<u8>>;

/// Waits until all the dbs hold the same rows. No request may be under way.
#[track_caller]
pub fn assert_same_buckets(dbs: &[PathBuf]) {
    assert!(dbs.len() > 1, "there is nothing to compare");
    let start = Instant::now();
    loop {
        // A db that is read during a commit can look damaged.
        let all: Result<Vec<BucketRows>, StoreFault> = dbs.iter().map(|db| rows_of(db)).collect();
        let difference = match all {
            Ok(all) => first_difference(&all),
            Err(fault) => Some(fault.to_string()),
        };
        let Some(difference) = difference else { return };
        assert!(start.elapsed() < PATIENCE, "the members differ: {difference}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Reads the rows of a db that may be in use, less the differences that members are allowed to have.
pub fn rows_of(db: &Path) -> Result<BucketRows, StoreFault> {
    let reader = CommittedDb::inspect(&OsDisk, db)?.reader;
    let mut rows = BucketRows::new();
    for bucket in EtcdBucket::ALL {
        rows.extend(reader.rows(bucket, |key, value| Ok(((bucket, key.to_vec()), value.to_vec())))?);
    }
    // etcd stores these only along with some other change, so they may trail its log.
    for slot in [schema::CONSISTENT_INDEX, schema::TERM] {
        rows.remove(&(slot.bucket, slot.key.to_vec()));
    }
    // etcd 3.7 lists the members in the order of a Go map after a restart.
    if let Some(mut state) = reader.get(schema::CONF_STATE, schema::parse_conf_state)? {
        state.voters.sort_unstable();
        state.learners.sort_unstable();
        let row = (schema::CONF_STATE.bucket, schema::CONF_STATE.key.to_vec());
        rows.insert(row, schema::conf_state_json(&state).into());
    }
    Ok(rows)
}

fn first_difference(all: &[BucketRows]) -> Option<String> {
    let (bucket, key) = all.iter().flat_map(BucketRows::keys).find(|row| {
        let first = all[0].get(*row);
        all.iter().any(|rows| rows.get(*row) != first)
    })?;
    let describe = |(n, rows): (usize, &BucketRows)| match rows.get(&(*bucket, key.clone())) {
        Some(value) => format!("member {n}: {}", value.escape_ascii()),
        None => format!("member {n} lacks it"),
    };
    let values = Vec::from_iter(all.iter().enumerate().map(describe));
    Some(format!("row {} of bucket {}\n{}", key.escape_ascii(), bucket.name(), values.join("\n")))
}
