//! A row of the `key` bucket, and the ways to read rows in order from the db. Every row is checked as it is
//! read, and one that does not parse is reported with its position in the file.

use retcd_formats::schema::EtcdBucket;
use retcd_formats::{FormatError, KeyValueRef, Revision, RowKey, RowRevision};

use crate::{CommittedDb, DbReader, Result, StoreFault};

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

/// Why a walk over the rows has ended early.
enum WalkError<E> {
    Db(retcd_bolt::Error),
    Visitor(E),
}

impl<E> From<retcd_bolt::Error> for WalkError<E> {
    fn from(error: retcd_bolt::Error) -> WalkError<E> {
        WalkError::Db(error)
    }
}

impl DbReader {
    /// Visits the `key` bucket in order, keeping no page in memory.
    pub(crate) fn for_each_row<E: From<StoreFault>>(
        &self,
        mut visit: impl FnMut(&Row<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(keys) = self.keys() else { return Ok(()) };
        let walked: Result<(), WalkError<E>> = keys.for_each(|entry| match Row::stored(self, entry) {
            Ok(row) => visit(&row).map_err(WalkError::Visitor),
            Err(fault) => Err(WalkError::Visitor(E::from(fault))),
        });
        walked.map_err(|error| match error {
            WalkError::Db(error) => E::from(StoreFault::Db(error)),
            WalkError::Visitor(error) => error,
        })
    }
}

/// The db's rows at or after `from`, in order.
///
/// A cursor does not check the order of keys, and in a db without checksums a damaged key goes unnoticed. So
/// a row that does not follow the one before it, or that is beyond the db's revision, is a fault here.
pub(crate) fn stored_rows(
    db: &CommittedDb,
    from: RowRevision,
) -> impl Iterator<Item = Result<Row<'_>, StoreFault>> {
    let reader = &db.reader;
    let start = from.encode();
    let entries = reader.keys().into_iter().flat_map(move |keys| keys.iter_from(&start));
    let mut lowest = from;
    entries.map(move |entry| {
        let row = Row::stored(reader, entry?)?;
        if row.key.revision < lowest || row.main() > db.revision {
            return Err(out_of_order(reader, row.key));
        }
        lowest = row.key.revision.successor();
        Ok(row)
    })
}

#[cold]
fn out_of_order(reader: &DbReader, key: RowKey) -> StoreFault {
    let RowRevision { main, sub } = key.revision;
    let cause = FormatError::new("a row's key", format_args!("revision {main}.{sub} is out of order"));
    reader.bad_row(EtcdBucket::Key, &key.encode(), cause)
}
