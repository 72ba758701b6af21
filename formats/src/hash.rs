//! The hash behind etcd's Hash and HashKV calls. It is one CRC-32C over bucket names, keys and values, with
//! no lengths or separators between them.

use crate::schema::{self, EtcdBucket};

#[derive(Clone, Copy, Debug, Default)]
pub struct RowHasher(u32);

impl RowHasher {
    /// A hasher for HashKV, which starts with the name of the `key` bucket.
    pub fn for_key_bucket() -> RowHasher {
        let mut hasher = RowHasher::default();
        hasher.bucket(EtcdBucket::Key.name().as_bytes());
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

/// Whether the Hash call leaves this row out, because it can differ between members that hold the same data.
pub fn is_local_row(bucket: &[u8], key: &[u8]) -> bool {
    [schema::CONSISTENT_INDEX, schema::TERM, schema::STORAGE_VERSION]
        .iter()
        .any(|slot| slot.bucket.name().as_bytes() == bucket && slot.key == key)
}
