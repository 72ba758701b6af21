//! Names the keys of a damaged page from the log.
//!
//! No file says which revision an entry made. But rows are in the order of their puts, so if the sound rows
//! on both sides of a page can be found in the log, the page's puts lie between them. That needs nothing of
//! the page, but also names a put that was refused. A key that was read from the page is vouched for by any
//! put of it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::path::Path;

use retcd_bolt::ReadTx;
use retcd_formats::schema;
use retcd_formats::{KeyValueRef, LogIndex, Revision, RowKey};
use retcd_mvcc::DbReader;
use retcd_wal::DamagedLog;

use super::{DamagedPage, key_bucket_name};
use crate::entries::puts;
use crate::hole::Hole;
use crate::{Error, Result};

/// The puts of some consecutive entries.
#[derive(Default)]
struct LoggedKeys {
    hasher: RandomState,
    /// The key of each put, in log order.
    keys: Vec<Vec<u8>>,
    /// By the hash of a key and a value, the position of their put, or `None` if there are several.
    positions: HashMap<u64, Option<usize>>,
}

/// The sound rows between two damaged pages, or between one and an end of the bucket. Tombstones do not
/// count.
#[derive(Clone, Copy)]
struct SoundRun {
    /// The hashes of the key and the value of its first row, and of its last.
    first: u64,
    last: u64,
}

/// Gives each page the keys that the log vouches for. `tx` is the verified commit that the pages belong to.
pub(crate) fn name_keys_from_log(
    pages: &mut [DamagedPage],
    tx: &ReadTx,
    path: &Path,
    log: &DamagedLog,
) -> Result<()> {
    let holes = Vec::from_iter(pages.iter().filter_map(|page| page.rows.clone()));
    if holes.is_empty() {
        return Ok(());
    }
    let progress = applied_and_compacted(tx, path);
    let entries = match progress {
        Some((applied, _)) => {
            let span = log.state.spans().find(|span| span.contains(&applied));
            span.map(|span| span.start..applied + 1).unwrap_or_default()
        }
        None => LogIndex::ZERO..LogIndex::MAX,
    };
    let logged = LoggedKeys::read(log, entries)?;
    let last_puts: HashMap<&[u8], usize> = logged.keys.iter().map(Vec::as_slice).zip(0..).collect();
    let runs = sound_runs(tx, &holes, &logged)?;

    for (number, page) in pages.iter_mut().filter(|page| page.rows.is_some()).enumerate() {
        let hole = &holes[number];
        if let Some((_, compacted)) = progress
            && let Some(positions) = logged.positions_of(number, &holes, &runs)
        {
            // A compaction has removed the rows of most puts before it. There the log is asked only if the
            // page cannot be read, and only for keys that have not been put since.
            let has_every_row = hole.rows.start.main.max(Revision::FIRST) > compacted;
            let is_unreadable = page.doubtful_keys.is_empty();
            for position in positions {
                let key = &logged.keys[position];
                if has_every_row || (is_unreadable && last_puts[key.as_slice()] == position) {
                    page.logged_keys.insert(key.clone());
                }
            }
        }
        for key in std::mem::take(&mut page.doubtful_keys) {
            if last_puts.contains_key(key.as_slice()) {
                page.logged_keys.insert(key);
            } else {
                page.doubtful_keys.insert(key);
            }
        }
    }
    Ok(())
}

impl LoggedKeys {
    fn read(log: &DamagedLog, entries: Range<LogIndex>) -> Result<LoggedKeys> {
        let mut logged = LoggedKeys::default();
        log.for_each_entry(entries, |entry| {
            for put in puts(&entry) {
                let hash = logged.hash(&put.key, &put.value);
                let position = logged.keys.len();
                logged.positions.entry(hash).and_modify(|only| *only = None).or_insert(Some(position));
                logged.keys.push(put.key.to_vec());
            }
            Ok::<(), Error>(())
        })?;
        Ok(logged)
    }

    fn hash(&self, key: &[u8], value: &[u8]) -> u64 {
        self.hasher.hash_one((key, value))
    }

    /// The positions of the puts between the rows on both sides of a hole. It is `None` unless each of those
    /// rows is the result of exactly one put, or the hole is at that end of the bucket.
    fn positions_of(&self, number: usize, holes: &[Hole], runs: &[Option<SoundRun>]) -> Option<Range<usize>> {
        let position_of = |hash: u64| self.positions.get(&hash).copied().flatten();
        let start = match runs[number] {
            Some(run) => position_of(run.last)? + 1,
            None if number == 0 => 0,
            None => return None,
        };
        let end = match runs[number + 1] {
            Some(run) => position_of(run.first)?,
            None if number + 1 == holes.len() => self.keys.len(),
            None => return None,
        };
        Some(start..end)
    }
}

/// The db's last entry and its last compaction, unless those are on a damaged page too.
fn applied_and_compacted(tx: &ReadTx, path: &Path) -> Option<(LogIndex, Revision)> {
    let reader = DbReader::of(tx.clone(), path).ok()?;
    let applied = reader.get(schema::CONSISTENT_INDEX, schema::parse_index).ok()??;
    let compaction = reader.get(schema::SCHEDULED_COMPACTION, RowKey::parse).ok()?;
    Some((applied, compaction.map_or(Revision::NOT_COMPACTED, |key| key.revision.main)))
}

/// The run before each hole, and the one after the last. A run without rows is `None`.
fn sound_runs(tx: &ReadTx, holes: &[Hole], logged: &LoggedKeys) -> Result<Vec<Option<SoundRun>>> {
    let mut runs: Vec<Option<SoundRun>> = vec![None; holes.len() + 1];
    let Ok(Some(bucket)) = tx.bucket(key_bucket_name()) else { return Ok(runs) };
    bucket.salvage(|row| {
        if let Ok(RowKey { revision, tombstone: false }) = RowKey::parse(row.key)
            && let Ok(fields) = KeyValueRef::parse(row.value)
        {
            let hash = logged.hash(fields.key, fields.value);
            let run = &mut runs[holes.partition_point(|hole| hole.rows.end <= revision)];
            run.get_or_insert(SoundRun { first: hash, last: hash }).last = hash;
        }
        Ok::<(), Error>(())
    })?;
    Ok(runs)
}
