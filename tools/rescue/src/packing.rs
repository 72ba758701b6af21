//! How large a db will be once it has been defragmented, worked out from the rows that it keeps.

const PAGE_BYTES: u64 = 4096;
const PAGE_HEADER_BYTES: u64 = 16;
const LEAF_FILL_BYTES: u64 = (PAGE_BYTES as f64 * retcd_mvcc::FILL_PERCENT) as u64;
const LEAF_ROWS_MIN: u64 = 2;
/// A page's element and its key, which is a revision. A branch spends as much on each leaf.
const ROW_OVERHEAD_BYTES: u64 = 16 + 17;
/// The meta pages, the root, and the small buckets.
const OTHER_PAGES: u64 = 5;

/// Fills leaves as bbolt does. Summing the rows would not do: two values of 2 KiB take two whole pages.
#[derive(Default)]
pub struct Packing {
    full_leaves: u64,
    full_leaf_pages: u64,
    last_leaf_rows: u64,
    last_leaf_bytes: u64,
}

impl Packing {
    /// Adds a row whose value, an encoded `KeyValue`, has this length.
    pub fn add(&mut self, encoded_len: usize) {
        let row_bytes = ROW_OVERHEAD_BYTES + encoded_len as u64;
        let would_overfill = PAGE_HEADER_BYTES + self.last_leaf_bytes + row_bytes > LEAF_FILL_BYTES;
        if would_overfill && self.last_leaf_rows >= LEAF_ROWS_MIN {
            self.full_leaves += 1;
            self.full_leaf_pages += self.last_leaf_pages();
            self.last_leaf_rows = 0;
            self.last_leaf_bytes = 0;
        }
        self.last_leaf_rows += 1;
        self.last_leaf_bytes += row_bytes;
    }

    pub fn db_bytes(&self) -> u64 {
        let branch_pages = (self.full_leaves * ROW_OVERHEAD_BYTES).div_ceil(LEAF_FILL_BYTES);
        (self.full_leaf_pages + self.last_leaf_pages() + branch_pages + OTHER_PAGES) * PAGE_BYTES
    }

    fn last_leaf_pages(&self) -> u64 {
        (PAGE_HEADER_BYTES + self.last_leaf_bytes).div_ceil(PAGE_BYTES)
    }
}
