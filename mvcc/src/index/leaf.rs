//! A leaf of the index holds sorted keys with their histories. Its size is bounded, because a write copies
//! the whole leaf if a view shares it.

use std::ops::Range;
use std::sync::Arc;

use retcd_formats::Revision;

use super::history::{Archive, IndexRecord, KeyHistory, encode_history};
use super::packed::{PackedKeys, separator};
use super::summary::SubtreeSummary;

/// Keys with their histories.
#[derive(Clone, Debug, Default)]
pub(super) struct Leaf {
    /// Each key's payload is its recent records.
    pub keys: PackedKeys,
    /// One per key, or empty while no key has an archive, which is usual.
    archives: Vec<Option<Arc<Archive>>>,
}

impl Leaf {
    pub const KEYS_MAX: usize = 48;
    const BYTES_MAX: usize = 4096;

    pub fn history(&self, at: usize) -> KeyHistory<'_> {
        KeyHistory {
            recent: self.keys.payload(at),
            archive: self.archives.get(at).and_then(Option::as_deref),
        }
    }

    /// Adds a key's newest record, which `make` derives from the previous one. Returns the previous record
    /// and the new one.
    pub fn append(
        &mut self,
        key: &[u8],
        make: impl FnOnce(Option<IndexRecord>) -> IndexRecord,
    ) -> (Option<IndexRecord>, IndexRecord) {
        let found = self.keys.search(key);
        let previous = found.ok().map(|at| self.history(at).newest());
        let record = make(previous);
        let mut buffer = [0; IndexRecord::ENCODED_BYTES_MAX];
        let mut unused = &mut buffer[..];
        record.encode(&mut unused);
        let len = IndexRecord::ENCODED_BYTES_MAX - unused.len();
        match found {
            Ok(at) => {
                let archived_bytes = self.archive_if_long(at);
                self.keys.splice_payload(at, archived_bytes, &buffer[..len]);
            }
            Err(at) => {
                self.keys.insert(at, key, &buffer[..len]);
                if !self.archives.is_empty() {
                    self.archives.insert(at, None);
                }
            }
        }
        (previous, record)
    }

    /// Copies a key's recent records to its archive if they have grown too long. Returns how many bytes the
    /// caller must then remove from the key's payload.
    fn archive_if_long(&mut self, at: usize) -> usize {
        let bytes = self.keys.payload(at).len();
        if bytes < KeyHistory::RECENT_BYTES_MAX {
            return 0;
        }
        let mut run: Vec<_> = self.history(at).recent_records().collect();
        run.reverse();
        self.archives.resize(self.keys.len(), None);
        Arc::make_mut(self.archives[at].get_or_insert_default()).append(run);
        bytes
    }

    pub fn is_overfull(&self) -> bool {
        self.keys.len() > Self::KEYS_MAX || (self.keys.size_bytes() > Self::BYTES_MAX && self.keys.len() > 1)
    }

    /// Splits off the upper half of the keys, and returns it with the separator between the halves.
    pub fn split(&mut self) -> (Vec<u8>, Leaf) {
        let middle = self.keys.len() / 2;
        let boundary = separator(&self.keys.key(middle - 1), &self.keys.key(middle));
        let right = self.slice(middle..self.keys.len());
        *self = self.slice(0..middle);
        (boundary, right)
    }

    fn slice(&self, cells: Range<usize>) -> Leaf {
        let archives =
            self.archives.get(cells.clone()).filter(|archives| archives.iter().any(Option::is_some));
        Leaf { keys: self.keys.slice(cells), archives: archives.unwrap_or_default().to_vec() }
    }

    /// A copy without the records that a compaction at `main` drops.
    pub fn pruned(&self, main: Revision) -> Leaf {
        let mut leaf_builder = LeafBuilder::default();
        for at in 0..self.keys.len() {
            let history = self.history(at);
            if history.prunable_at() > main {
                leaf_builder.copy(self, at);
            } else {
                leaf_builder.push(&self.keys.key(at), &history.kept_at(main));
            }
        }
        leaf_builder.finish()
    }

    /// Both leaves as one, if that leaves room to grow.
    pub fn merged(&self, right: &Leaf) -> Option<Leaf> {
        if self.keys.len() + right.keys.len() > Self::KEYS_MAX * 3 / 4 {
            return None;
        }
        let mut leaf_builder = LeafBuilder::default();
        for leaf in [self, right] {
            for at in 0..leaf.keys.len() {
                leaf_builder.copy(leaf, at);
            }
        }
        let merged = leaf_builder.finish();
        if merged.is_overfull() { None } else { Some(merged) }
    }

    pub fn summary(&self) -> SubtreeSummary {
        let mut summary = SubtreeSummary::EMPTY;
        for at in 0..self.keys.len() {
            let history = self.history(at);
            let newest = history.newest();
            summary = summary.plus(SubtreeSummary {
                live: i64::from(!newest.tombstone),
                liveness_changed_at: history.liveness_changed_at(),
                newest: newest.revision.main,
                prunable_at: history.prunable_at(),
            });
        }
        summary
    }
}

/// Collects sorted keys for a leaf.
#[derive(Default)]
pub(super) struct LeafBuilder {
    bytes: Vec<u8>,
    /// Where each key and its history lie in `bytes`.
    cells: Vec<(Range<usize>, Range<usize>)>,
    archives: Vec<Option<Arc<Archive>>>,
}

impl LeafBuilder {
    /// Adds a key with its records, oldest first. A key without records is left out.
    pub fn push(&mut self, key: &[u8], records: &[IndexRecord]) {
        if !records.is_empty() {
            self.add(&[], key, |out| encode_history(records, out));
        }
    }

    fn copy(&mut self, leaf: &Leaf, at: usize) {
        self.add(leaf.keys.prefix(), leaf.keys.suffix(at), |out| {
            out.extend_from_slice(leaf.keys.payload(at));
            leaf.archives.get(at).cloned().flatten()
        });
    }

    fn add(
        &mut self,
        prefix: &[u8],
        suffix: &[u8],
        write_history: impl FnOnce(&mut Vec<u8>) -> Option<Arc<Archive>>,
    ) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(prefix);
        self.bytes.extend_from_slice(suffix);
        let key_end = self.bytes.len();
        let archive = write_history(&mut self.bytes);
        self.archives.push(archive);
        self.cells.push((start..key_end, key_end..self.bytes.len()));
    }

    pub fn is_full(&self) -> bool {
        self.cells.len() >= Leaf::KEYS_MAX * 5 / 6 || self.bytes.len() >= Leaf::BYTES_MAX
    }

    /// Returns the leaf, and empties the builder for the next one.
    pub fn finish(&mut self) -> Leaf {
        let cells =
            self.cells.iter().map(|(key, history)| (&self.bytes[key.clone()], &self.bytes[history.clone()]));
        let archives =
            if self.archives.iter().any(Option::is_some) { self.archives.clone() } else { Vec::new() };
        let leaf = Leaf { keys: PackedKeys::from_sorted(cells), archives };
        self.bytes.clear();
        self.cells.clear();
        self.archives.clear();
        leaf
    }
}
