//! The byte layouts of bbolt's pages, with their encoders and decoders.
//!
//! Integers are in the host's byte order, as in bbolt. Nothing is assumed to be aligned, and no length or
//! offset that is read from a page is used before it has been checked.

pub(crate) mod freelist;
mod meta;
mod node;

use std::fmt::Display;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use retcd_disk::File;

pub(crate) use self::meta::Meta;
pub(crate) use self::node::{ELEMENT_BYTES, ELEMENTS_MAX, Page, encode_branch, encode_leaf};
use crate::{Error, Problem};

pub(crate) const HEADER_BYTES: usize = size_of::<Header>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct PageId(pub u64);

impl PageId {
    /// Pages 0 and 1 are the metas.
    pub const FIRST_DATA: PageId = PageId(2);
}

/// `count` adjacent pages, such as a node with its overflow pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PageRun {
    pub first: PageId,
    pub count: u64,
}

impl PageRun {
    pub fn ids(self) -> Range<u64> {
        self.first.0..self.first.0 + self.count
    }
}

/// The header at the start of every page. The `overflow` pages that continue a page have no header.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub id: PageId,
    pub kind: u16,
    pub count: u16,
    pub overflow: u32,
}

impl Header {
    const BRANCH: u16 = 0x01;
    const LEAF: u16 = 0x02;
    const META: u16 = 0x04;
    pub const FREELIST: u16 = 0x10;

    fn new(run: PageRun, kind: u16, count: usize) -> Header {
        let count = count.try_into().expect("nodes are split before their count overflows");
        Header { id: run.first, kind, count, overflow: (run.count - 1) as u32 }
    }

    /// The page together with its overflow pages.
    pub fn run(&self) -> PageRun {
        PageRun { first: self.id, count: u64::from(self.overflow) + 1 }
    }
}

/// The start of the value of a leaf element that stands for a nested bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct BucketHeader {
    pub root: PageId,
    pub sequence: u64,
}

impl BucketHeader {
    pub const BYTES: usize = size_of::<BucketHeader>();
    /// A root of page 0 marks an inline bucket. Its only leaf follows this header, encoded as a page that
    /// claims to be this run.
    pub const INLINE: PageRun = PageRun { first: PageId(0), count: 1 };
}

/// Where some bytes came from, for error messages.
#[derive(Clone, Copy)]
pub(crate) struct FileLocation<'a> {
    /// The file is asked for its path only once there is an error to report.
    pub file: &'a dyn File,
    pub page: PageId,
    pub offset: u64,
}

impl FileLocation<'_> {
    /// The location `bytes` further on in the same page.
    pub fn after(self, bytes: usize) -> Self {
        FileLocation { offset: self.offset + bytes as u64, ..self }
    }

    #[cold]
    pub fn corrupt(self, what: impl Display) -> Error {
        Error::Corrupt { path: self.file.path().to_owned(), problem: self.problem(what) }
    }

    pub fn problem(self, what: impl Display) -> Problem {
        Problem { page: self.page.0, offset: self.offset, what: what.to_string() }
    }
}

/// Reads a `T` at offset `at`, or returns `None` if `bytes` ends too soon.
#[inline]
pub(crate) fn read_at<T: Pod>(bytes: &[u8], at: usize) -> Option<T> {
    bytes.get(at..at + size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

pub(crate) fn append<T: Pod>(out: &mut Vec<u8>, value: T) {
    out.extend_from_slice(bytemuck::bytes_of(&value));
}
