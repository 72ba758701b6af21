//! One key of a bucket with its value, as pages, trees and cursors all hand it out.

/// A key with its value, or the name of a nested bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<'tx> {
    /// The key, which is never empty.
    pub key: &'tx [u8],
    /// The value, which is empty for a bucket.
    pub value: &'tx [u8],
    /// Whether the key names a nested bucket, which [`Bucket::bucket`](crate::Bucket::bucket) enters.
    pub is_bucket: bool,
}

impl Entry<'_> {
    /// The entry as callers see it: a nested bucket has an empty value in place of its stored form.
    #[inline]
    pub(crate) fn public(self) -> Self {
        let Entry { key, value, is_bucket } = self;
        Entry { key, value: if is_bucket { &[] } else { value }, is_bucket }
    }
}
