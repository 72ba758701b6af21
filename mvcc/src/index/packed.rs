//! A node's sorted keys, each with a payload, in one buffer that stores their shared prefix once. Copying a
//! node therefore takes two allocations for its keys, however many it has.

use std::cmp::Ordering;

#[derive(Debug, Default)]
pub(super) struct PackedKeys {
    /// The prefix, then each key's suffix followed by its payload.
    bytes: Vec<u8>,
    cells: Vec<PackedCell>,
    prefix_len: u32,
}

/// Where one key's suffix and its payload end in the buffer. The suffix starts where the cell before it ends.
#[derive(Clone, Copy, Debug)]
struct PackedCell {
    suffix_end: u32,
    end: u32,
}

/// A node is copied in order to be changed, so the copy has room for the change.
const HEADROOM_BYTES: usize = 64;

impl Clone for PackedKeys {
    fn clone(&self) -> PackedKeys {
        let mut bytes = Vec::with_capacity(self.bytes.len() + HEADROOM_BYTES);
        bytes.extend_from_slice(&self.bytes);
        let mut cells = Vec::with_capacity(self.cells.len() + 1);
        cells.extend_from_slice(&self.cells);
        PackedKeys { bytes, cells, prefix_len: self.prefix_len }
    }
}

impl PackedKeys {
    pub fn len(&self) -> usize {
        self.cells.len()
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn prefix(&self) -> &[u8] {
        &self.bytes[..self.prefix_len as usize]
    }

    pub fn suffix(&self, at: usize) -> &[u8] {
        &self.bytes[self.start(at)..self.cells[at].suffix_end as usize]
    }

    pub fn key(&self, at: usize) -> Vec<u8> {
        [self.prefix(), self.suffix(at)].concat()
    }

    pub fn payload(&self, at: usize) -> &[u8] {
        &self.bytes[self.cells[at].suffix_end as usize..self.cells[at].end as usize]
    }

    /// Where `key` is, or else where it would go.
    pub fn search(&self, key: &[u8]) -> Result<usize, usize> {
        let Some(suffix) = key.strip_prefix(self.prefix()) else {
            return Err(if key < self.prefix() { 0 } else { self.len() });
        };
        let mut low = 0;
        let mut high = self.len();
        while low < high {
            let middle = low.midpoint(high);
            match self.suffix(middle).cmp(suffix) {
                Ordering::Less => low = middle + 1,
                Ordering::Equal => return Ok(middle),
                Ordering::Greater => high = middle,
            }
        }
        Err(low)
    }

    /// How many keys are below `key`.
    pub fn rank(&self, key: &[u8]) -> usize {
        self.search(key).unwrap_or_else(|at| at)
    }

    /// Inserts a key at position `at`, which must keep the keys sorted.
    pub fn insert(&mut self, at: usize, key: &[u8], payload: &[u8]) {
        if self.cells.is_empty() {
            self.bytes = key.to_vec();
            self.prefix_len = offset(key.len());
        } else if !key.starts_with(self.prefix()) {
            *self = self.repack(0..self.len(), shared_len(self.prefix(), key));
        }
        let suffix = &key[self.prefix_len as usize..];
        let start = self.start(at);
        self.cells.reserve_exact(1);
        self.cells.insert(at, PackedCell { suffix_end: offset(start + suffix.len()), end: offset(start) });
        let room = self.resize_cell(at, start..start, suffix.len() + payload.len());
        room[..suffix.len()].copy_from_slice(suffix);
        room[suffix.len()..].copy_from_slice(payload);
    }

    pub fn push(&mut self, key: &[u8], payload: &[u8]) {
        self.insert(self.len(), key, payload);
    }

    /// Replaces the first `replaced` bytes of a payload.
    pub fn splice_payload(&mut self, at: usize, replaced: usize, new: &[u8]) {
        let start = self.cells[at].suffix_end as usize;
        self.resize_cell(at, start..start + replaced, new.len()).copy_from_slice(new);
    }

    /// A copy of some cells, under the longest prefix they share.
    pub fn slice(&self, cells: std::ops::Range<usize>) -> PackedKeys {
        if cells.is_empty() {
            return PackedKeys::default();
        }
        let shared = shared_len(self.suffix(cells.start), self.suffix(cells.end - 1));
        self.repack(cells, self.prefix_len as usize + shared)
    }

    /// Packs sorted keys in one go.
    pub fn from_sorted<'a>(cells: impl ExactSizeIterator<Item = (&'a [u8], &'a [u8])> + Clone) -> PackedKeys {
        let (Some((first, _)), Some((last, _))) = (cells.clone().next(), cells.clone().last()) else {
            return PackedKeys::default();
        };
        debug_assert!(cells.clone().is_sorted_by(|a, b| a.0 < b.0), "a node's keys ascend");
        let prefix_len = shared_len(first, last);
        let size: usize = cells.clone().map(|(key, payload)| key.len() - prefix_len + payload.len()).sum();
        let mut packed = PackedKeys::with_prefix(&first[..prefix_len], cells.len(), size);
        for (key, payload) in cells {
            packed.append(&[], &key[prefix_len..], payload);
        }
        packed
    }

    /// A copy of some cells under a prefix of `prefix_len` bytes, which they must all share.
    fn repack(&self, cells: std::ops::Range<usize>, prefix_len: usize) -> PackedKeys {
        // With a shorter prefix each suffix regains some bytes, and with a longer one it loses some.
        let regained = self.prefix().get(prefix_len..).unwrap_or_default();
        let lost = prefix_len.saturating_sub(self.prefix_len as usize);
        let size = self.start(cells.end) - self.start(cells.start) + cells.len() * regained.len()
            - cells.len() * lost;
        let mut packed = PackedKeys::with_prefix(&self.key(cells.start)[..prefix_len], cells.len(), size);
        for at in cells {
            packed.append(regained, &self.suffix(at)[lost..], self.payload(at));
        }
        packed
    }

    fn with_prefix(prefix: &[u8], cells: usize, cell_bytes: usize) -> PackedKeys {
        let mut bytes = Vec::with_capacity(prefix.len() + cell_bytes);
        bytes.extend_from_slice(prefix);
        PackedKeys { bytes, cells: Vec::with_capacity(cells), prefix_len: offset(prefix.len()) }
    }

    fn append(&mut self, suffix_head: &[u8], suffix_tail: &[u8], payload: &[u8]) {
        self.bytes.extend_from_slice(suffix_head);
        self.bytes.extend_from_slice(suffix_tail);
        let suffix_end = offset(self.bytes.len());
        self.bytes.extend_from_slice(payload);
        self.cells.push(PackedCell { suffix_end, end: offset(self.bytes.len()) });
    }

    /// Makes `old`, a part of cell `at`, `new_len` bytes long, and returns those bytes to be filled.
    fn resize_cell(&mut self, at: usize, old: std::ops::Range<usize>, new_len: usize) -> &mut [u8] {
        let total = self.bytes.len();
        let new_end = old.start + new_len;
        let new_total = total - old.len() + new_len;
        if new_total > self.bytes.capacity() {
            // Doubling would leave the average node a third empty.
            self.bytes.reserve_exact(new_total - total + HEADROOM_BYTES);
        }
        self.bytes.resize(total.max(new_total), 0);
        self.bytes.copy_within(old.end..total, new_end);
        self.bytes.truncate(new_total);

        // The cell may have shrunk, and wrapping arithmetic then moves the offsets down.
        let shift = offset(new_total).wrapping_sub(offset(total));
        self.cells[at].end = self.cells[at].end.wrapping_add(shift);
        for cell in &mut self.cells[at + 1..] {
            *cell = PackedCell {
                suffix_end: cell.suffix_end.wrapping_add(shift),
                end: cell.end.wrapping_add(shift),
            };
        }
        &mut self.bytes[old.start..new_end]
    }

    fn start(&self, at: usize) -> usize {
        at.checked_sub(1).map_or(self.prefix_len, |before| self.cells[before].end) as usize
    }
}

/// The shortest key above `left` and not above `right`.
pub(super) fn separator(left: &[u8], right: &[u8]) -> Vec<u8> {
    right[..=shared_len(left, right)].to_vec()
}

fn shared_len(a: &[u8], b: &[u8]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

fn offset(len: usize) -> u32 {
    u32::try_from(len).expect("nodes split long before 4 GiB")
}
