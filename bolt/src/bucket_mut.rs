//! Changing a bucket. This module checks the caller's arguments, and leaves the edits to [`Editor`].

use std::fmt;

use crate::tree::{BucketId, SlotContent};
use crate::write::Editor;
use crate::{Bucket, Cursor, Error, Iter, KEY_BYTES_MAX, Result, VALUE_BYTES_MAX};

/// A bucket in a write transaction. Reads see the changes made so far.
///
/// It remembers the leaf that it last changed, so that keys put or deleted in order, and above all
/// keys appended at the end, cost no descent.
pub struct BucketMut<'tx>(pub(crate) Editor<'tx>);

impl<'tx> BucketMut<'tx> {
    /// Sets a value. Fails if the key names a bucket.
    pub fn put(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        check_key(key)?;
        if value.len() > VALUE_BYTES_MAX {
            return Err(Error::ValueSize(value.len()));
        }
        self.0.put(key, value, SlotContent::Value)
    }

    /// Deletes a value, and says whether it existed. Fails if the key names a bucket.
    pub fn delete(&mut self, key: &[u8]) -> Result<bool> {
        self.0.delete(key, SlotContent::Value)
    }

    /// The value of `key`, or `None` if the key is missing or names a bucket.
    pub fn get(&self, key: &[u8]) -> Result<Option<&[u8]>> {
        self.view().get(key)
    }

    /// See [`Bucket::cursor`].
    pub fn cursor(&self) -> Cursor<'_> {
        self.view().cursor()
    }

    /// See [`Bucket::iter`].
    pub fn iter(&self) -> Iter<'_> {
        self.view().iter()
    }

    /// A read-only view of the bucket with the changes made so far, which has all the other ways of reading.
    pub fn view(&self) -> Bucket<'_> {
        self.0.view()
    }

    /// How full this transaction leaves the pages that it splits, from 0.1 to 1.0. The default of
    /// 0.5 leaves room for inserts anywhere; a bucket that only grows at its end wants more.
    pub fn set_fill_percent(&mut self, fill_percent: f64) {
        if !fill_percent.is_nan() {
            self.0.state().fill_percent = fill_percent.clamp(0.1, 1.0);
        }
    }

    /// See [`Bucket::sequence`].
    pub fn sequence(&self) -> u64 {
        self.view().sequence()
    }

    /// Sets the bucket's sequence, which is stored with the commit.
    pub fn set_sequence(&mut self, sequence: u64) {
        let state = self.0.state();
        state.sequence = sequence;
        state.is_changed = true;
    }

    /// Adds one to the sequence, and returns it.
    pub fn next_sequence(&mut self) -> u64 {
        self.set_sequence(self.sequence().wrapping_add(1));
        self.sequence()
    }

    /// The nested bucket `name`, or `None` if the name is missing or is that of a value.
    pub fn bucket(&mut self, name: &[u8]) -> Result<Option<BucketMut<'_>>> {
        self.reborrow().into_bucket(name)
    }

    /// Creates a nested bucket. Fails if the name is taken.
    pub fn create_bucket(&mut self, name: &[u8]) -> Result<BucketMut<'_>> {
        self.reborrow().into_new_bucket(name)
    }

    /// Returns a nested bucket, creating it if it does not exist. Fails if the name is that of a value.
    pub fn create_bucket_if_missing(&mut self, name: &[u8]) -> Result<BucketMut<'_>> {
        self.reborrow().into_bucket_if_missing(name)
    }

    /// Deletes a bucket with all that is in it, and says whether it existed. Fails if the name is
    /// that of a value.
    pub fn delete_bucket(&mut self, name: &[u8]) -> Result<bool> {
        self.0.delete_bucket(name)
    }

    /// Like [`bucket`](BucketMut::bucket), for following a path of names in a loop.
    pub fn into_bucket(mut self, name: &[u8]) -> Result<Option<BucketMut<'tx>>> {
        Ok(self.0.open_bucket(name)?.map(|id| self.moved_to(id)))
    }

    pub(crate) fn into_new_bucket(mut self, name: &[u8]) -> Result<BucketMut<'tx>> {
        if self.view().bucket(name)?.is_some() {
            return Err(Error::BucketExists);
        }
        check_key(name)?;
        let id = self.0.create_bucket(name)?;
        Ok(self.moved_to(id))
    }

    pub(crate) fn into_bucket_if_missing(mut self, name: &[u8]) -> Result<BucketMut<'tx>> {
        match self.0.open_bucket(name)? {
            Some(id) => Ok(self.moved_to(id)),
            None => self.into_new_bucket(name),
        }
    }

    fn moved_to(self, bucket: BucketId) -> BucketMut<'tx> {
        BucketMut(Editor { bucket, ..self.0 })
    }

    fn reborrow(&mut self) -> BucketMut<'_> {
        BucketMut(Editor { pages: self.0.pages, draft: self.0.draft, bucket: self.0.bucket })
    }
}

impl fmt::Debug for BucketMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BucketMut").field(&self.view()).finish()
    }
}

fn check_key(key: &[u8]) -> Result<()> {
    if (1..=KEY_BYTES_MAX).contains(&key.len()) { Ok(()) } else { Err(Error::KeySize(key.len())) }
}
