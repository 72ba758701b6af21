//! etcd's hashes: one CRC-32C over stored bytes, with no lengths or separators.

use crate::schema::{self, Bucket};

#[derive(Clone, Copy, Debug, Default)]
pub struct RowHasher(u32);

impl RowHasher {
    /// The start of a HashKV.
    pub fn for_key_bucket() -> RowHasher {
        let mut hasher = RowHasher::default();
        hasher.bucket(Bucket::Key.name().as_bytes());
        hasher
    }

    pub fn bucket(&mut self, name: &[u8]) {
        self.0 = crc32c::crc32c_append(self.0, name);
    }

    pub fn row(&mut self, key: &[u8], value: &[u8]) {
        self.0 = crc32c::crc32c_append(crc32c::crc32c_append(self.0, key), value);
    }

    pub fn finish(self) -> u32 {
        self.0
    }
}

/// Whether the Hash call leaves this row out, as one that differs between equal members.
pub fn is_local_row(bucket: &[u8], key: &[u8]) -> bool {
    [schema::CONSISTENT_INDEX, schema::TERM, schema::STORAGE_VERSION]
        .iter()
        .any(|slot| slot.bucket.name().as_bytes() == bucket && slot.key == key)
}
