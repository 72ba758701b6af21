//! A row of the `key` bucket has a revision as its key and a `KeyValue` as its value. The keys sort by
//! revision. Parsing checks the framing of a value, so that its bytes can be copied into a response as they
//! are.

use std::ops::Deref;

use prost::encoding::decode_varint;

use crate::{FormatError, LeaseId, Revision, wire};

/// A point in the store's history: `main` counts transactions, `sub` the changes within one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowRevision {
    pub main: Revision,
    pub sub: i64,
}

impl RowRevision {
    /// The first change of a transaction.
    pub const fn first_of(main: Revision) -> RowRevision {
        RowRevision { main, sub: 0 }
    }

    /// The least revision above this one.
    pub const fn successor(self) -> RowRevision {
        RowRevision { main: self.main, sub: self.sub + 1 }
    }

    /// The key of this revision's row, unless that is a tombstone, which sorts just after it.
    pub fn encode(self) -> [u8; REVISION_BYTES] {
        let mut bytes = [SEPARATOR; REVISION_BYTES];
        bytes[..8].copy_from_slice(&self.main.0.to_be_bytes());
        bytes[9..].copy_from_slice(&self.sub.to_be_bytes());
        bytes
    }
}

const REVISION_BYTES: usize = 17;
const SEPARATOR: u8 = b'_';
const TOMBSTONE: u8 = b't';
/// A stored revision must be below this. No store reaches it by counting, and the margin keeps arithmetic on
/// revisions from overflowing.
const REVISION_MAX: i64 = i64::MAX - (1 << 48);

/// The key of a row: the main revision, `_`, the sub-revision, and `t` if the row is a tombstone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RowKey {
    pub revision: RowRevision,
    pub tombstone: bool,
}

impl RowKey {
    pub fn parse(bytes: &[u8]) -> Result<RowKey, FormatError> {
        let malformed = || {
            FormatError::new(
                "a revision",
                format_args!("\"{}\"", bytes[..bytes.len().min(40)].escape_ascii()),
            )
        };
        let Some((main, [SEPARATOR, rest @ ..])) = bytes.split_first_chunk() else { return Err(malformed()) };
        let Some((sub, mark @ ([] | [TOMBSTONE]))) = rest.split_first_chunk() else {
            return Err(malformed());
        };
        let revision =
            RowRevision { main: Revision(i64::from_be_bytes(*main)), sub: i64::from_be_bytes(*sub) };
        if ![revision.main.0, revision.sub].iter().all(|part| (0..REVISION_MAX).contains(part)) {
            return Err(malformed());
        }
        Ok(RowKey { revision, tombstone: !mark.is_empty() })
    }

    pub fn encode(self) -> impl Deref<Target = [u8]> {
        let mut bytes = [TOMBSTONE; REVISION_BYTES + 1];
        bytes[..REVISION_BYTES].copy_from_slice(&self.revision.encode());
        EncodedRowKey { bytes, len: REVISION_BYTES + usize::from(self.tombstone) }
    }
}

struct EncodedRowKey {
    bytes: [u8; REVISION_BYTES + 1],
    len: usize,
}

impl Deref for EncodedRowKey {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// A `KeyValue` that borrows from its encoding. Parsing steps over the value without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct KeyValueRef<'a> {
    pub key: &'a [u8],
    pub create_revision: Revision,
    pub mod_revision: Revision,
    pub version: i64,
    pub value: &'a [u8],
    pub lease: LeaseId,
}

impl<'a> KeyValueRef<'a> {
    /// Accepts only the six known fields, well framed, so that bytes that parse are safe to splice.
    pub fn parse(mut bytes: &'a [u8]) -> Result<KeyValueRef<'a>, FormatError> {
        let malformed = |cause: &str| FormatError::new("a stored key-value", cause);
        let mut parsed = KeyValueRef::default();
        while let Some(&tag) = bytes.split_off_first() {
            let number = decode_varint(&mut bytes).map_err(|_| malformed("a number is cut short"))?;
            let mut content =
                || bytes.split_off(..number as usize).ok_or_else(|| malformed("a field runs past its end"));
            match tag {
                0x0a => parsed.key = content()?,
                0x10 => parsed.create_revision = Revision(number as i64),
                0x18 => parsed.mod_revision = Revision(number as i64),
                0x20 => parsed.version = number as i64,
                0x2a => parsed.value = content()?,
                0x30 => parsed.lease = LeaseId(number as i64),
                _ => return Err(malformed("it has an unknown field")),
            }
        }
        Ok(parsed)
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        wire::put_bytes(out, 1, self.key);
        wire::put_int(out, 2, self.create_revision.0);
        wire::put_int(out, 3, self.mod_revision.0);
        wire::put_int(out, 4, self.version);
        wire::put_bytes(out, 5, self.value);
        wire::put_int(out, 6, self.lease.0);
    }

    pub fn encoded_len(&self) -> usize {
        wire::bytes_len(1, self.key)
            + wire::int_len(2, self.create_revision.0)
            + wire::int_len(3, self.mod_revision.0)
            + wire::int_len(4, self.version)
            + wire::bytes_len(5, self.value)
            + wire::int_len(6, self.lease.0)
    }

    /// Appends this as a message field of another message.
    pub fn encode_as_field(&self, out: &mut Vec<u8>, field: u32) {
        wire::put_prefix(out, field, self.encoded_len());
        self.encode(out);
    }
}
