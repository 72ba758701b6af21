//! What lies after a segment's last good frame. It should be only zeros.

use std::fmt;
use std::path::PathBuf;

use retcd_disk::File;

use crate::Result;
use crate::frame::{RECORD_HEAD_BYTES_MAX, WORD_BYTES, declared_len, record_len};

const CHUNK_BYTES: usize = 1 << 16;

/// The remains of a write that a crash interrupted, at the end of the last segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TornTail {
    pub segment: PathBuf,
    /// The end of the last good frame. A repair drops everything from here on.
    pub offset: u64,
    /// Well-formed frames lie beyond the tear. A power cut can leave that, since sectors land in any
    /// order, but so can a sector lost from what was already synced and acknowledged. Only evidence
    /// from outside the log, such as how far the database got, tells the two apart.
    pub valid_frames_follow: bool,
}

impl fmt::Display for TornTail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ending = if self.valid_frames_follow { ", and further frames follow it" } else { "" };
        write!(f, "{} has an incomplete write at byte {}{ending}", self.segment.display(), self.offset)
    }
}

/// `None` if there are only zeros from `offset` on.
pub(crate) fn inspect(file: &dyn File, offset: u64) -> Result<Option<TornTail>> {
    static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];
    let mut torn = None;
    // Chunks overlap, so that each frame's start is whole in one of them.
    let mut buffer = vec![0; CHUNK_BYTES + WORD_BYTES + RECORD_HEAD_BYTES_MAX];
    for chunk_offset in (offset..file.size()?).step_by(CHUNK_BYTES) {
        let len = file.read_at(&mut buffer, chunk_offset)?;
        let own_len = len.min(CHUNK_BYTES);
        if buffer[..own_len] == ZEROS[..own_len] {
            continue;
        }
        let mut starts = (0..own_len).step_by(WORD_BYTES).skip(usize::from(chunk_offset == offset));
        let valid_frames_follow = starts.any(|start| begins_frame(&buffer[start..len]));
        torn = Some(TornTail { segment: file.path().to_owned(), offset, valid_frames_follow });
        if valid_frames_follow {
            break;
        }
    }
    Ok(torn)
}

/// The CRC chain is broken by the tear, so this asks only that two lengths agree.
fn begins_frame(bytes: &[u8]) -> bool {
    let Some((word, rest)) = bytes.split_first_chunk() else { return false };
    record_len(u64::from_le_bytes(*word)).is_some_and(|len| declared_len(rest) == Some(len))
}
