//! Measures which key prefixes take the db's space. The number and the length of the prefixes are bounded, so
//! its memory does not grow with the db.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use retcd_formats::RowRevision;

use crate::{Result, StoreFault, View};

const PREFIX_BYTES_MAX: usize = 64;
const PREFIXES_MAX: usize = 10_000;

/// The bytes of all rows, history included, by the first two folders of their keys. It can be added up over
/// several views, so that no view is held for long.
#[derive(Default)]
pub struct PrefixUsage {
    bytes_by_prefix: BTreeMap<Vec<u8>, u64>,
    /// The first row that has not been counted.
    next: RowRevision,
}

impl PrefixUsage {
    /// Counts up to `rows_max` more rows. Returns true once it has counted the last one.
    pub fn add_rows(&mut self, view: &View, rows_max: usize) -> Result<bool, StoreFault> {
        for (seen, row) in view.rows(self.next).enumerate() {
            let row = row?;
            if seen == rows_max {
                self.next = row.key.revision;
                return Ok(false);
            }
            let prefix = prefix_of(row.fields.key);
            let bytes = row.encoded.len() as u64;
            if let Some(total) = self.bytes_by_prefix.get_mut(prefix) {
                *total += bytes;
            } else {
                let has_room = self.bytes_by_prefix.len() < PREFIXES_MAX;
                let counted_as = if has_room { prefix.to_vec() } else { Vec::new() };
                *self.bytes_by_prefix.entry(counted_as).or_default() += bytes;
            }
        }
        Ok(true)
    }

    /// The `count` largest prefixes with their bytes, largest first. The empty prefix stands for keys in no
    /// folder, and for the folders that were found after the limit on prefixes had been reached.
    pub fn largest(self, count: usize) -> Vec<(Vec<u8>, u64)> {
        let mut prefixes = Vec::from_iter(self.bytes_by_prefix);
        prefixes.sort_by_key(|(_, bytes)| Reverse(*bytes));
        prefixes.truncate(count);
        prefixes
    }
}

fn prefix_of(key: &[u8]) -> &[u8] {
    let folder_ends = (2..=key.len().min(PREFIX_BYTES_MAX)).filter(|end| key[end - 1] == b'/');
    &key[..folder_ends.take(2).last().unwrap_or(0)]
}

#[test]
fn a_prefix_is_two_folders_at_most_and_never_a_whole_name() {
    for (key, prefix) in
        [("/registry/pods/default/a", "/registry/pods/"), ("app/x", "app/"), ("/flat", ""), ("", "")]
    {
        assert_eq!(prefix_of(key.as_bytes()), prefix.as_bytes());
    }
}
