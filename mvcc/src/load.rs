//! Rebuilds the revision index from the `key` bucket at start. The bucket is in revision order and the index
//! in key order, so parts of the bucket are sorted in parallel and then merged.

use std::ops::Range;

use itertools::Itertools;
use retcd_formats::LeaseId;

use crate::index::{Index, IndexBuilder, IndexRecord};
use crate::row::Row;
use crate::{DbReader, Result, StoreFault};

/// Scans and sorts parts of the bucket on up to `threads` threads, and merges them into an index.
/// `attach` is told of each live key that has a lease.
pub(crate) fn load_index(
    reader: &DbReader,
    threads: usize,
    mut attach: impl FnMut(&[u8], LeaseId),
) -> Result<Index, StoreFault> {
    let cuts = reader.keys().map(|keys| keys.split_keys(threads)).transpose()?.unwrap_or_default();
    let starts = [&b""[..]].into_iter().chain(cuts.iter().copied());
    let ends = cuts.iter().copied().map(Some).chain([None]);
    let parts: Vec<SortedPart> = std::thread::scope(|scope| {
        let scans: Vec<_> = starts
            .zip(ends)
            .map(|(start, end)| scope.spawn(move || SortedPart::scan(reader, start, end)))
            .collect();
        scans.into_iter().map(|scan| scan.join().expect("a scan does not panic")).try_collect()
    })?;

    let sorted = parts
        .iter()
        .map(SortedPart::rows)
        .kmerge_by(|(a_key, a), (b_key, b)| (a_key, a.record.revision) < (b_key, b.record.revision));
    let mut builder = IndexBuilder::default();
    let mut records = Vec::new();
    let mut sorted = sorted.peekable();
    while let Some((key, row)) = sorted.next() {
        records.push(row.record);
        let is_newest_of_key = sorted.peek().is_none_or(|(next, _)| *next != key);
        if is_newest_of_key {
            builder.push(key, &records);
            records.clear();
            if row.lease != LeaseId::NONE && !row.record.tombstone {
                attach(key, row.lease);
            }
        }
    }
    Ok(builder.finish())
}

/// The rows of one part of the bucket, sorted by key and then by revision. The keys are copied into one
/// buffer, so that sorting does not read pages all over the db.
#[derive(Default)]
struct SortedPart {
    keys: Vec<u8>,
    rows: Vec<LoadedRow>,
}

struct LoadedRow {
    /// Where the key is in the part's buffer.
    key: Range<usize>,
    record: IndexRecord,
    lease: LeaseId,
}

impl SortedPart {
    fn scan(reader: &DbReader, start: &[u8], end: Option<&[u8]>) -> Result<SortedPart, StoreFault> {
        let mut part = SortedPart::default();
        if start.is_empty() && end.is_none() {
            // A db that is being inspected has no map, and a cursor would keep a copy of every page.
            reader.for_each_row(|row| {
                part.push(row);
                Ok::<(), StoreFault>(())
            })?;
        } else {
            for entry in reader.keys().into_iter().flat_map(|keys| keys.iter_from(start)) {
                let entry = entry?;
                if end.is_some_and(|end| entry.key >= end) {
                    break;
                }
                part.push(&Row::stored(reader, entry)?);
            }
        }
        let SortedPart { keys, rows } = &mut part;
        rows.sort_unstable_by_key(|row| (&keys[row.key.clone()], row.record.revision));
        Ok(part)
    }

    #[inline]
    fn push(&mut self, Row { key, fields, .. }: &Row<'_>) {
        let record = if key.tombstone {
            IndexRecord::tombstone(key.revision)
        } else {
            IndexRecord {
                revision: key.revision,
                create_revision: fields.create_revision,
                version: fields.version,
                tombstone: false,
            }
        };
        let key_start = self.keys.len();
        self.keys.extend_from_slice(fields.key);
        self.rows.push(LoadedRow { key: key_start..self.keys.len(), record, lease: fields.lease });
    }

    fn rows(&self) -> impl Iterator<Item = (&[u8], &LoadedRow)> {
        self.rows.iter().map(|row| (&self.keys[row.key.clone()], row))
    }
}
