//! Branch and leaf pages: a header, a table of fixed-size elements, then their keys and values.
//!
//! Pages are read in place. An element that points outside its page gives an error, never a panic.

use bytemuck::{Pod, Zeroable};

use super::{FileLocation, HEADER_BYTES, Header, PageId, PageRun, append, read_at};
use crate::{Entry, Error, Result};

pub(crate) const ELEMENT_BYTES: usize = 16;
/// bbolt refuses a node whose count would be 0xFFFF.
pub(crate) const ELEMENTS_MAX: usize = 0xFFFE;

const IS_BUCKET: u32 = 1;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BranchElement {
    /// The number of bytes from this element to its key.
    distance: u32,
    key_len: u32,
    child: PageId,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LeafElement {
    flags: u32,
    /// The number of bytes from this element to its key. The value follows the key.
    distance: u32,
    key_len: u32,
    value_len: u32,
}

/// A stored node, read in place: an element is decoded and checked only when it is asked for.
#[derive(Clone, Copy)]
pub(crate) struct Page<'a> {
    pub bytes: &'a [u8],
    pub header: Header,
    pub location: FileLocation<'a>,
}

impl<'a> Page<'a> {
    /// Checks that the page is a branch or leaf, and that its table of elements is in bounds.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8], location: FileLocation<'a>) -> Result<Page<'a>> {
        let Some(header) = read_at::<Header>(bytes, 0) else {
            return Err(location.corrupt("a page header is cut off"));
        };
        let page = Page { bytes, header, location };
        let holds_elements = page.is_leaf() || (header.kind == Header::BRANCH && header.count > 0);
        if holds_elements && element_at(page.len()) <= bytes.len() {
            Ok(page)
        } else {
            Err(page.bad_header())
        }
    }

    #[inline]
    pub fn is_leaf(&self) -> bool {
        self.header.kind == Header::LEAF
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.header.count.into()
    }

    /// Element `index` of a leaf. For a nested bucket, the value is the bucket's stored form.
    #[inline(always)]
    pub fn entry(&self, index: usize) -> Result<Entry<'a>> {
        let element: LeafElement = self.element(index);
        let len = u64::from(element.key_len) + u64::from(element.value_len);
        let (key, value) = self.data(index, element.distance, len)?.split_at(element.key_len as usize);
        Ok(Entry { key, value, is_bucket: element.flags & IS_BUCKET != 0 })
    }

    #[inline(always)]
    pub fn key(&self, index: usize) -> Result<&'a [u8]> {
        let (distance, key_len) = if self.is_leaf() {
            let element: LeafElement = self.element(index);
            (element.distance, element.key_len)
        } else {
            let element: BranchElement = self.element(index);
            (element.distance, element.key_len)
        };
        self.data(index, distance, key_len.into())
    }

    /// The address that each element of a leaf gives for its key. The addresses are not checked, so they may
    /// be used only for prefetching.
    #[inline(always)]
    pub fn key_addresses(&self) -> impl Iterator<Item = *const u8> {
        let elements = self.bytes[HEADER_BYTES..element_at(self.len())].chunks_exact(ELEMENT_BYTES);
        elements.map(|bytes| {
            let element: LeafElement = bytemuck::pod_read_unaligned(bytes);
            bytes.as_ptr().wrapping_add(element.distance as usize)
        })
    }

    /// The page that element `index` of a branch refers to.
    #[inline]
    pub fn child(&self, index: usize) -> PageId {
        self.element::<BranchElement>(index).child
    }

    /// How many bytes the element's key and value take.
    #[inline]
    pub fn data_len(&self, index: usize) -> Result<usize> {
        if self.is_leaf() {
            self.entry(index).map(|entry| entry.key.len() + entry.value.len())
        } else {
            self.key(index).map(<[u8]>::len)
        }
    }

    pub fn location_of_element(&self, index: usize) -> FileLocation<'a> {
        self.location.after(element_at(index))
    }

    /// Where `data` is in the file. It must be a key or value of this page.
    pub fn location_of(&self, data: &[u8]) -> FileLocation<'a> {
        self.location.after(data.as_ptr().addr() - self.bytes.as_ptr().addr())
    }

    #[inline(always)]
    fn element<T: Pod>(&self, index: usize) -> T {
        read_at(self.bytes, element_at(index)).expect("parsing found the table of elements in bounds")
    }

    /// The `len` bytes that begin `distance` bytes after element `index`, if they lie within the page.
    #[inline(always)]
    fn data(&self, index: usize, distance: u32, len: u64) -> Result<&'a [u8]> {
        let start = element_at(index) as u64 + u64::from(distance);
        if start + len > self.bytes.len() as u64 {
            return Err(self.bad_element(index));
        }
        Ok(&self.bytes[start as usize..(start + len) as usize])
    }

    #[cold]
    fn bad_header(self) -> Error {
        let Header { kind, count, .. } = self.header;
        self.location.corrupt(match kind {
            Header::BRANCH if count == 0 => "a branch has no children".to_owned(),
            Header::BRANCH | Header::LEAF => format!("{count} elements are claimed, which do not fit"),
            _ => format!("a branch or leaf is expected, and the page's type is {kind:#x}"),
        })
    }

    #[cold]
    fn bad_element(self, index: usize) -> Error {
        self.location_of_element(index).corrupt(format_args!("element {index} points outside its page"))
    }
}

/// Appends a leaf, without padding. It must take less than 4 GiB.
pub(crate) fn encode_leaf<'a>(
    run: PageRun,
    entries: impl ExactSizeIterator<Item = Entry<'a>>,
    out: &mut Vec<u8>,
) {
    let mut table = ElementTable::begin(Header::new(run, Header::LEAF, entries.len()), out);
    for Entry { key, value, is_bucket } in entries {
        table.push(LeafElement {
            flags: if is_bucket { IS_BUCKET } else { 0 },
            distance: table.distance(),
            key_len: key.len() as u32,
            value_len: value.len() as u32,
        });
        table.out.extend_from_slice(key);
        table.out.extend_from_slice(value);
    }
}

/// Appends a branch, without padding.
pub(crate) fn encode_branch<'a>(
    run: PageRun,
    children: impl ExactSizeIterator<Item = (&'a [u8], PageId)>,
    out: &mut Vec<u8>,
) {
    let mut table = ElementTable::begin(Header::new(run, Header::BRANCH, children.len()), out);
    for (key, child) in children {
        table.push(BranchElement { distance: table.distance(), key_len: key.len() as u32, child });
        table.out.extend_from_slice(key);
    }
}

/// A table of elements being filled in, while their data is appended after it.
struct ElementTable<'a> {
    out: &'a mut Vec<u8>,
    /// Where in `out` the next element goes.
    next: usize,
}

impl<'a> ElementTable<'a> {
    fn begin(header: Header, out: &'a mut Vec<u8>) -> ElementTable<'a> {
        append(out, header);
        let next = out.len();
        out.resize(next + usize::from(header.count) * ELEMENT_BYTES, 0);
        ElementTable { out, next }
    }

    /// The distance from the next element to the data that is appended next.
    fn distance(&self) -> u32 {
        (self.out.len() - self.next) as u32
    }

    fn push(&mut self, element: impl Pod) {
        self.out[self.next..][..ELEMENT_BYTES].copy_from_slice(bytemuck::bytes_of(&element));
        self.next += ELEMENT_BYTES;
    }
}

/// The offset of element `index` from the start of its page.
#[inline]
fn element_at(index: usize) -> usize {
    HEADER_BYTES + index * ELEMENT_BYTES
}
