//! Estimates how large a db will be once it has been defragmented, from the lengths of the rows that it
//! keeps.

const PAGE_BYTES: u64 = 4096;
const PAGE_HEADER_BYTES: u64 = 16;
const LEAF_FILL_BYTES: u64 = (PAGE_BYTES as f64 * retcd_mvcc::FILL_PERCENT) as u64;
const LEAF_ROWS_MIN: u64 = 2;
/// What a page spends on each row, beside its key and its value.
const ELEMENT_BYTES: u64 = 16;
/// The length of a key in the key bucket, which is an encoded revision.
const REVISION_BYTES: usize = 17;
/// A bucket that is no larger than this has no page of its own.
const INLINE_BYTES_MAX: u64 = PAGE_BYTES / 4;
/// The meta pages, the root, and the buckets that have no page of their own.
const OTHER_PAGES: u64 = 5;

/// Fills leaves as bbolt does. Summing the rows would not do: two values of 2 KiB take two whole pages.
#[derive(Default)]
pub struct SizeEstimate {
    keys: Leaves,
    other_bucket_pages: u64,
}

/// The leaves of one bucket.
#[derive(Default)]
struct Leaves {
    full_pages: u64,
    /// What the branches spend on pointing to the full leaves.
    branch_bytes: u64,
    last_rows: u64,
    last_bytes: u64,
}

impl SizeEstimate {
    /// Adds a row of the key bucket whose value, an encoded `KeyValue`, has this length.
    pub fn add(&mut self, encoded_len: usize) {
        self.keys.add(REVISION_BYTES, encoded_len);
    }

    /// Adds a whole bucket that no compaction touches, as the lengths of each row's key and value.
    pub fn add_bucket(&mut self, rows: impl IntoIterator<Item = (usize, usize)>) {
        let mut leaves = Leaves::default();
        for (key_len, value_len) in rows {
            leaves.add(key_len, value_len);
        }
        if leaves.full_pages > 0 || PAGE_HEADER_BYTES + leaves.last_bytes > INLINE_BYTES_MAX {
            self.other_bucket_pages += leaves.pages();
        }
    }

    pub fn db_bytes(&self) -> u64 {
        (self.keys.pages() + self.other_bucket_pages + OTHER_PAGES) * PAGE_BYTES
    }
}

impl Leaves {
    fn add(&mut self, key_len: usize, value_len: usize) {
        let row_bytes = ELEMENT_BYTES + (key_len + value_len) as u64;
        let would_overfill = PAGE_HEADER_BYTES + self.last_bytes + row_bytes > LEAF_FILL_BYTES;
        if would_overfill && self.last_rows >= LEAF_ROWS_MIN {
            self.full_pages += self.last_pages();
            self.branch_bytes += ELEMENT_BYTES + key_len as u64;
            self.last_rows = 0;
            self.last_bytes = 0;
        }
        self.last_rows += 1;
        self.last_bytes += row_bytes;
    }

    fn pages(&self) -> u64 {
        self.full_pages + self.last_pages() + self.branch_bytes.div_ceil(LEAF_FILL_BYTES)
    }

    fn last_pages(&self) -> u64 {
        (PAGE_HEADER_BYTES + self.last_bytes).div_ceil(PAGE_BYTES)
    }
}
