//! A row of the `key` bucket, and the ways to read rows in order from the db. Every row is checked as it is
//! read, and one that does not parse is reported with its position in the file.

use retcd_formats::schema::EtcdBucket;
use retcd_formats::{KeyValueRef, Revision, RowKey, RowRevision};

use crate::{DbReader, Result, StoreFault};

/// A row of the `key` bucket whose framing has been checked, so `encoded` can be sent as it is.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub key: RowKey,
    pub encoded: &'a [u8],
    pub fields: KeyValueRef<'a>,
}

impl<'a> Row<'a> {
    pub(crate) fn stored(reader: &DbReader, entry: retcd_bolt::Entry<'a>) -> Result<Row<'a>, StoreFault> {
        let key =
            RowKey::parse(entry.key).map_err(|cause| reader.bad_row(EtcdBucket::Key, entry.key, cause))?;
        Row::parse(reader, key, entry.value)
    }

    pub(crate) fn parse(reader: &DbReader, key: RowKey, encoded: &'a [u8]) -> Result<Row<'a>, StoreFault> {
        let fields = KeyValueRef::parse(encoded)
            .map_err(|cause| reader.bad_row(EtcdBucket::Key, &key.encode(), cause))?;
        Ok(Row { key, encoded, fields })
    }

    /// The revision of the transaction that wrote this row.
    pub fn main(&self) -> Revision {
        self.key.revision.main
    }
}

impl DbReader {
    /// Visits the `key` bucket in order, keeping no page in memory.
    pub(crate) fn for_each_row<E>(&self, mut visit: impl FnMut(&Row<'_>) -> Result<(), E>) -> Result<(), E>
    where
        E: From<StoreFault> + From<retcd_bolt::Error>,
    {
        let Some(keys) = self.keys() else { return Ok(()) };
        keys.for_each(|entry| visit(&Row::stored(self, entry)?))
    }
}

/// The db's rows at or after `from`, in order.
pub(crate) fn stored_rows(
    reader: &DbReader,
    from: RowRevision,
) -> impl Iterator<Item = Result<Row<'_>, StoreFault>> {
    let start = from.encode();
    reader
        .keys()
        .into_iter()
        .flat_map(move |keys| keys.iter_from(&start))
        .map(|entry| Row::stored(reader, entry?))
}
