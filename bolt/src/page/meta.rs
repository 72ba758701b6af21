//! The meta page, which names a commit's root bucket, freelist and high-water mark.
//!
//! A commit takes effect when its meta is written. The meta is the only page that holds a checksum, so a torn
//! write of it is noticed and the other meta is used.

use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};

use super::{BucketHeader, HEADER_BYTES, Header, PageId, PageRun, append, read_at};

const MAGIC: u32 = 0xED0C_DAED;
const VERSION: u32 = 2;
const NO_FREELIST: PageId = PageId(u64::MAX);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Meta {
    magic: u32,
    pub version: u32,
    pub page_size: u32,
    pub flags: u32,
    pub root: BucketHeader,
    freelist: PageId,
    /// The first page that was never used.
    pub high_water: PageId,
    pub txid: u64,
}

impl Meta {
    /// How much of its page a meta takes, with the header and the checksum.
    pub const BYTES: usize = HEADER_BYTES + size_of::<Meta>() + size_of::<u64>();
    const PAGE_SIZES: RangeInclusive<u32> = 128..=1 << 24;

    /// The meta of a new file, whose pages 2 and 3 are an empty freelist and an empty root.
    pub fn initial(page_size: u32) -> Meta {
        Meta {
            magic: MAGIC,
            version: VERSION,
            page_size,
            flags: 0,
            root: BucketHeader { root: PageId(3), sequence: 0 },
            freelist: PageId(2),
            high_water: PageId(4),
            txid: 0,
        }
    }

    /// Decodes and validates a meta. The error is the rest of a sentence that begins "the meta page".
    pub fn decode(page: &[u8]) -> Result<Meta, &'static str> {
        let checksum: u64 = read_at(page, Meta::BYTES - size_of::<u64>()).ok_or("is cut off")?;
        let meta: Meta = read_at(page, HEADER_BYTES).ok_or("is cut off")?;
        if page.iter().all(|&byte| byte == 0) {
            Err("is all zeros")
        } else if meta.magic != MAGIC {
            Err("lacks bbolt's magic number")
        } else if meta.version != VERSION {
            Err("has an unknown format version")
        } else if meta.checksum() != checksum {
            Err("fails its checksum")
        } else if !meta.is_plausible() {
            Err("holds impossible numbers")
        } else {
            Ok(meta)
        }
    }

    /// Appends the meta as page `page`, padded to the page size.
    pub fn encode(&self, page: PageId, out: &mut Vec<u8>) {
        assert!(page < PageId::FIRST_DATA, "a meta is written only to page 0 or 1");
        let end = out.len() + self.page_size as usize;
        append(out, Header::new(PageRun { first: page, count: 1 }, Header::META, 0));
        append(out, *self);
        append(out, self.checksum());
        out.resize(end, 0);
    }

    pub fn with_txid(self, txid: u64) -> Meta {
        Meta { txid, ..self }
    }

    /// The first page of the stored freelist, if this commit stores one.
    pub fn freelist(&self) -> Option<PageId> {
        (self.freelist != NO_FREELIST).then_some(self.freelist)
    }

    pub fn set_freelist(&mut self, page: Option<PageId>) {
        self.freelist = page.unwrap_or(NO_FREELIST);
    }

    /// The byte offset of a page. It saturates, because an id from a damaged file can be anything.
    pub fn offset_of(&self, page: PageId) -> u64 {
        page.0.saturating_mul(self.page_size.into())
    }

    /// The size of all pages below the high-water mark.
    pub fn size_bytes(&self) -> u64 {
        self.offset_of(self.high_water)
    }

    /// Whether fields that come from elsewhere than a meta page would pass [`Meta::decode`].
    pub fn is_valid(&self) -> bool {
        self.magic == MAGIC && self.version == VERSION && self.is_plausible()
    }

    /// The meta page that this commit writes.
    pub fn page(&self) -> PageId {
        PageId(self.txid % 2)
    }

    /// Whether the numbers are in the ranges that the rest of this crate's arithmetic relies on.
    fn is_plausible(&self) -> bool {
        Meta::PAGE_SIZES.contains(&self.page_size)
            && self.high_water > PageId::FIRST_DATA
            && self.size_bytes() <= i64::MAX as u64
            && self.txid <= i64::MAX as u64
    }

    /// The 64-bit FNV-1a hash of the fields.
    pub fn checksum(&self) -> u64 {
        let mix = |hash: u64, &byte: &u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        bytemuck::bytes_of(self).iter().fold(0xcbf2_9ce4_8422_2325, mix)
    }
}
