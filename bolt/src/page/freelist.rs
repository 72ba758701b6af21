//! The stored freelist: a page header followed by the ids of the free pages, in ascending order.

use super::{FileLocation, HEADER_BYTES, Header, PageId, PageRun, append, read_at};
use crate::Result;

const ID_BYTES: usize = size_of::<PageId>();
/// When the header's count has this value, the real count is the first word after the header.
const LONG: usize = u16::MAX as usize;

/// How many bytes a freelist of `count` ids takes, without padding.
pub(crate) fn encoded_bytes(count: usize) -> usize {
    HEADER_BYTES + (count + usize::from(count >= LONG)) * ID_BYTES
}

/// Appends the freelist that is to be stored in `run`, without padding.
pub(crate) fn encode(run: PageRun, ids: &[PageId], out: &mut Vec<u8>) {
    debug_assert!(ids.is_sorted_by(|a, b| a < b), "a stored freelist ascends and names no page twice");
    append(out, Header::new(run, Header::FREELIST, ids.len().min(LONG)));
    if ids.len() >= LONG {
        append(out, ids.len() as u64);
    }
    out.extend_from_slice(bytemuck::cast_slice(ids));
}

/// Returns the pages that the list itself takes, and the ids in it. The ids are not checked.
pub(crate) fn decode<'a>(
    bytes: &'a [u8],
    location: FileLocation,
) -> Result<(PageRun, impl Iterator<Item = PageId> + use<'a>)> {
    let header = read_at::<Header>(bytes, 0).filter(|header| header.kind == Header::FREELIST);
    let header =
        header.ok_or_else(|| location.corrupt("the freelist is expected, and this page is not one"))?;
    let (start, count) = match usize::from(header.count) {
        LONG => (HEADER_BYTES + ID_BYTES, read_at(bytes, HEADER_BYTES).unwrap_or(u64::MAX)),
        count => (HEADER_BYTES, count as u64),
    };
    let ids = bytes.get(start..).unwrap_or_default().chunks_exact(ID_BYTES);
    if count > ids.len() as u64 {
        return Err(
            location.corrupt(format_args!("the freelist claims {count} ids and has room for {}", ids.len()))
        );
    }
    Ok((header.run(), ids.take(count as usize).map(bytemuck::pod_read_unaligned)))
}

#[cfg(test)]
mod tests {
    use retcd_disk::{Access, Disk, SimDisk};

    use super::*;

    #[test]
    fn lists_on_both_sides_of_the_count_limit_round_trip() {
        let file = SimDisk::new().open("/db".as_ref(), Access::Create).unwrap();
        for count in [0, 1, LONG - 1, LONG, LONG + 1] {
            let ids: Vec<_> = (0..count as u64).map(|id| PageId(id + 2)).collect();
            let run = PageRun { first: PageId(7), count: 129 };
            let mut bytes = Vec::new();
            encode(run, &ids, &mut bytes);
            assert_eq!(bytes.len(), encoded_bytes(count));
            let location = FileLocation { file: &*file, page: run.first, offset: 0 };
            let (decoded_run, decoded) = decode(&bytes, location).unwrap();
            assert_eq!((decoded_run, decoded.collect()), (run, ids));
        }
    }
}
