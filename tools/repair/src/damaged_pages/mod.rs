//! Says what each page that fails its checksum held: which bucket, which revisions and which keys.
//!
//! The bucket and the revisions come from the verified pages above it. The keys come from the log where it
//! still has their puts. Any other key is read from the damaged page itself, and is marked as possibly
//! altered. No value is ever taken from such a page.

mod logged_keys;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;

use retcd_bolt::{Bucket, DamagedDb, DamagedRange, Problem, ReadTx};
use retcd_disk::Disk;
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{KeyValueRef, RowKey};

pub(crate) use self::logged_keys::name_keys_from_log;
use crate::checksums::failed_pages;
use crate::hole::{END, Hole};
use crate::{Finding, Result, quoted};

/// The most rows that are read for one page. A leaf has fewer, but a branch may stand for millions.
const ROWS_MAX: usize = 1000;
/// The most keys in one list. The rest are only counted.
const KEYS_SHOWN_MAX: usize = 200;

/// A page that fails its checksum.
pub(crate) struct DamagedPage {
    pub problem: Problem,
    /// The bucket that it belongs to, or `None` if it is one of the pages that list the buckets.
    bucket: Option<Vec<u8>>,
    /// The rows of the `key` bucket that were on it or below it.
    pub rows: Option<Hole>,
    /// The keys of those rows that the log vouches for.
    logged_keys: BTreeSet<Vec<u8>>,
    /// The other keys, as the damaged page has them.
    doubtful_keys: BTreeSet<Vec<u8>>,
}

impl DamagedPage {
    /// The pages that a check of `tx` has found to fail their checksums. Those of the `key` bucket are in the
    /// order of their revisions.
    pub fn found_in(disk: &dyn Disk, path: &Path, tx: &ReadTx) -> Result<Vec<DamagedPage>> {
        let failed = failed_pages(tx);
        if failed.is_empty() {
            return Ok(Vec::new());
        }
        let commits = DamagedDb::open(disk, path)?.commits();
        let unverified = commits.into_iter().flatten().map(|(tx, _)| tx).find(|other| other.id() == tx.id());
        let failed_ranges = |bucket: Bucket| -> Result<Vec<DamagedRange>> {
            let mut ranges = bucket.damaged_ranges()?;
            ranges.retain(|range| failed.contains(&range.problem));
            Ok(ranges)
        };

        let mut pages = Vec::new();
        for range in failed_ranges(tx.root())? {
            let holds_keys = has_key_bucket(&range) && unverified.as_ref().is_some_and(is_key_bucket_inline);
            let mut page = DamagedPage::new(range.problem, None);
            if holds_keys {
                page.read_rows(unverified.clone(), None, None);
            }
            pages.push(page);
        }
        let mut names = Vec::new();
        tx.root().salvage(|entry| {
            names.push(entry.key.to_vec());
            Ok::<(), retcd_bolt::Error>(())
        })?;
        for name in names {
            let Ok(Some(bucket)) = tx.bucket(&name) else { continue };
            for DamagedRange { problem, from, before } in failed_ranges(bucket)? {
                let mut page = DamagedPage::new(problem, Some(name.clone()));
                if name == key_bucket_name() {
                    page.read_rows(unverified.clone(), from.as_deref(), before.as_deref());
                }
                pages.push(page);
            }
        }
        Ok(pages)
    }

    /// Adds to the finding on each of these pages what the page held.
    pub fn describe_in(pages: &[DamagedPage], findings: &mut [Finding]) {
        for finding in findings.iter_mut().filter(|finding| finding.code == Finding::CHECKSUM) {
            if let Some(page) = pages.iter().find(|page| Some(page.problem.offset) == finding.offset) {
                finding.what = page.to_string();
            }
        }
    }

    fn new(problem: Problem, bucket: Option<Vec<u8>>) -> DamagedPage {
        DamagedPage {
            problem,
            bucket,
            rows: None,
            logged_keys: BTreeSet::new(),
            doubtful_keys: BTreeSet::new(),
        }
    }

    /// Notes that the page held the rows between these two row keys, and reads their keys as far as it can.
    /// `unverified` is the same commit without its checksums.
    fn read_rows(&mut self, unverified: Option<ReadTx>, from: Option<&[u8]>, before: Option<&[u8]>) {
        let revision_of = |key: Option<&[u8]>| Some(RowKey::parse(key?).ok()?.revision);
        let start = revision_of(from).unwrap_or_default();
        let end = revision_of(before).unwrap_or(END);
        self.rows = Some(Hole::of_page(start..end));

        let Some(tx) = unverified else { return };
        let Ok(Some(bucket)) = tx.bucket(key_bucket_name()) else { return };
        for row in bucket.iter_from(from.unwrap_or_default()).take(ROWS_MAX) {
            let Ok(row) = row else { break };
            if Some(row.key) == before {
                break;
            }
            // The row with which a restore marks its bumped revision has no key.
            if let Ok(fields) = KeyValueRef::parse(row.value)
                && !fields.key.is_empty()
            {
                self.doubtful_keys.insert(fields.key.to_vec());
            }
        }
    }
}

impl fmt::Display for DamagedPage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "page {}: {}. ", self.problem.page, self.problem.what)?;
        match (&self.bucket, &self.rows) {
            (None, None) => return write!(f, "It lists the buckets, and holds the small ones"),
            (Some(name), None) => return write!(f, "It belongs to the bucket {}", quoted(name)),
            (None, Some(rows)) => write!(f, "It lists the buckets, and held the rows of {rows}")?,
            (Some(_), Some(rows)) => write!(f, "It held the rows of {rows}")?,
        }
        if self.logged_keys.is_empty() && self.doubtful_keys.is_empty() {
            return write!(f, ". Neither the log nor the page still tells their keys");
        }
        if !self.logged_keys.is_empty() {
            write!(f, ". Keys, from the log: {}", list(&self.logged_keys))?;
        }
        if !self.doubtful_keys.is_empty() {
            write!(f, ". Keys, as read from the page and possibly altered: {}", list(&self.doubtful_keys))?;
        }
        Ok(())
    }
}

fn list(keys: &BTreeSet<Vec<u8>>) -> String {
    let shown = Vec::from_iter(keys.iter().take(KEYS_SHOWN_MAX).map(|key| quoted(key))).join(", ");
    match keys.len().saturating_sub(KEYS_SHOWN_MAX) {
        0 => shown,
        more => format!("{shown} and at least {more} more"),
    }
}

fn key_bucket_name() -> &'static [u8] {
    EtcdBucket::Key.name().as_bytes()
}

/// Whether the name of the `key` bucket lies in a range of the list of buckets.
fn has_key_bucket(range: &DamagedRange) -> bool {
    let name = key_bucket_name();
    range.from.as_deref().is_none_or(|from| from <= name)
        && range.before.as_deref().is_none_or(|before| name < before)
}

/// Whether the `key` bucket is so small that its rows are on the page that lists it.
fn is_key_bucket_inline(tx: &ReadTx) -> bool {
    let Ok(Some(bucket)) = tx.bucket(key_bucket_name()) else { return false };
    bucket.stats().is_ok_and(|stats| stats.inline_buckets > 0)
}
