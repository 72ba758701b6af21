//! The `bolt` commands that see a file as buckets: `buckets`, `keys`, `get`, `inspect` and `stats`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use retcd_bolt::{Bucket, ReadTx, Stats};
use serde::Serialize;
use serde_json::ser::PrettyFormatter;

use super::encoding::Encoding;
use crate::quote::Quoted;
use crate::utl::output::{Output, without_controls};
use crate::value::Record;
use crate::{Exit, Failure, Result};

/// The deepest nesting of buckets that `inspect` follows. It keeps the recursion within the stack.
const NESTING_MAX: usize = 200;

/// A bucket and those nested in it, as `inspect` prints them.
#[derive(Serialize)]
struct BucketOutline {
    name: String,
    #[serde(rename = "keyN")]
    keys: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    buckets: Vec<BucketOutline>,
}

pub(super) fn keys(tx: &ReadTx, path: &[OsString], encoding: Encoding, out: &mut Output) -> Result {
    find(tx, path)?.for_each(|entry| encoding.print("key", entry.key, out))
}

pub(super) fn get(
    tx: &ReadTx,
    path: &[OsString],
    key: &[u8],
    encoding: Encoding,
    out: &mut Output,
) -> Result {
    let value = find(tx, path)?.get(key)?.ok_or_else(|| {
        Exit::Error
            .because(format_args!("key not found: {}; `bolt keys` lists those that exist", Quoted(key)))
    })?;
    encoding.print("value", value, out)
}

pub(super) fn inspect(tx: &ReadTx, out: &mut Output) -> Result {
    // One walk through all the buckets finds any that a damaged file reaches twice.
    tx.root().stats()?;
    let outline = outline(b"root", tx.root(), 0)?;
    if out.is_json() {
        return out.line(without_controls(serde_json::to_string(&outline).expect("plain data")));
    }
    let mut json = serde_json::Serializer::with_formatter(Vec::new(), PrettyFormatter::with_indent(b"    "));
    outline.serialize(&mut json).expect("plain data");
    for line in String::from_utf8_lossy(&json.into_inner()).lines() {
        out.line(without_controls(line.into()))?;
    }
    Ok(())
}

pub(super) fn stats(tx: &ReadTx, prefix: &OsStr, out: &mut Output) -> Result {
    let mut all = Vec::new();
    tx.root().for_each(|entry| {
        if let Some(bucket) = tx.bucket(entry.key)?
            && entry.key.starts_with(prefix.as_bytes())
        {
            all.push(bucket.stats()?);
        }
        Ok::<(), retcd_bolt::Error>(())
    })?;
    let sum = |field: fn(&Stats) -> u64| all.iter().map(field).sum::<u64>();
    let branches = sum(|s| s.branch_pages);
    let branch_overflow = sum(|s| s.branch_overflow_pages);
    let leaves = sum(|s| s.leaf_pages);
    let leaf_overflow = sum(|s| s.overflow_pages) - branch_overflow;
    let branch_bytes = (branches + branch_overflow) * u64::from(tx.page_size());
    let leaf_bytes = sum(|s| s.allocated_bytes) - branch_bytes;
    let branch_used = sum(|s| s.branch_used_bytes);
    let leaf_used = sum(|s| s.used_bytes - s.branch_used_bytes);
    let buckets = sum(|s| s.buckets);
    let depth = all.iter().map(|s| s.nested_depth as u64).max().unwrap_or(0);

    // The name in JSON, the label, the count, and what it is a percentage of.
    type StatLine = (&'static str, &'static str, u64, Option<u64>);
    #[rustfmt::skip]
    let sections: [(&str, &[StatLine]); 4] = [
        ("Page count statistics", &[
            ("branch_pages", "Number of logical branch pages", branches, None),
            ("branch_overflow_pages", "Number of physical branch overflow pages", branch_overflow, None),
            ("leaf_pages", "Number of logical leaf pages", leaves, None),
            ("leaf_overflow_pages", "Number of physical leaf overflow pages", leaf_overflow, None),
        ]),
        ("Tree statistics", &[
            ("keys", "Number of keys/value pairs", sum(|s| s.keys), None),
            ("depth", "Number of levels in B+tree", depth, None),
        ]),
        ("Page size utilization", &[
            ("branch_bytes", "Bytes allocated for physical branch pages", branch_bytes, None),
            ("branch_used_bytes", "Bytes actually used for branch data", branch_used, Some(branch_bytes)),
            ("leaf_bytes", "Bytes allocated for physical leaf pages", leaf_bytes, None),
            ("leaf_used_bytes", "Bytes actually used for leaf data", leaf_used, Some(leaf_bytes)),
        ]),
        ("Bucket statistics", &[
            ("buckets", "Total number of buckets", buckets, None),
            ("inline_buckets", "Total number on inlined buckets", sum(|s| s.inline_buckets), Some(buckets)),
            ("inline_used_bytes", "Bytes used for inlined buckets", sum(|s| s.inline_used_bytes), Some(leaf_used)),
        ]),
    ];
    if out.is_json() {
        let lines = sections.iter().flat_map(|(_, lines)| *lines);
        return out
            .record(lines.fold(Record::default(), |record, (name, _, count, _)| record.with(name, *count)));
    }
    out.line(format_args!("Aggregate statistics for {} buckets\n", all.len()))?;
    for (heading, lines) in sections {
        out.line(heading)?;
        for (_, label, count, whole) in lines {
            let share = whole
                .map(|whole| format!(" ({}%)", count.saturating_mul(100).checked_div(whole).unwrap_or(0)));
            out.line(format_args!("\t{label}: {count}{}", share.unwrap_or_default()))?;
        }
    }
    Ok(())
}

/// The bucket that the names in `path` lead to, from the root.
fn find<'tx>(tx: &'tx ReadTx, path: &[OsString]) -> Result<Bucket<'tx>> {
    path.iter().try_fold(tx.root(), |parent, name| {
        parent.bucket(name.as_bytes())?.ok_or_else(|| {
            Exit::Error
                .because(format_args!("bucket not found: {name:?}; `bolt inspect` lists those that exist"))
        })
    })
}

fn outline(name: &[u8], bucket: Bucket<'_>, nesting: usize) -> Result<BucketOutline> {
    if nesting > NESTING_MAX {
        return Err(
            Exit::Error.because(format_args!("buckets are nested over {NESTING_MAX} deep; use `bolt keys`"))
        );
    }
    let mut keys = 0;
    let mut names = Vec::new();
    bucket.for_each(|entry| {
        if entry.is_bucket {
            names.push(entry.key.to_vec())
        } else {
            keys += 1
        }
        Ok::<(), Failure>(())
    })?;
    let mut buckets = Vec::new();
    for name in names {
        if let Some(child) = bucket.bucket(&name)? {
            buckets.push(outline(&name, child, nesting + 1)?);
        }
    }
    Ok(BucketOutline { name: String::from_utf8_lossy(name).into_owned(), keys, buckets })
}
