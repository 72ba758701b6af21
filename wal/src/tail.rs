//! Examines what lies after a segment's last good frame.
//!
//! That should be only zeros. Anything else in the last segment is described as a [`TornTail`], from which
//! the caller decides whether the lost part can have been synced.

use std::fmt;
use std::path::{Path, PathBuf};

use retcd_disk::{Disk, File};
use retcd_formats::{LogIndex, Term};

use crate::reader::ReadStep;
use crate::{Error, RecordContent, Result, SegmentReader};

const CHUNK_BYTES: usize = 1 << 16;

/// An incomplete frame in the last segment, and all that follows it.
///
/// A power cut during a write leaves such a tail, but so does the loss of a sector that had been synced. The
/// sectors of one write land in any order, and one sync covers many frames, so readable frames beyond the
/// tear do not by themselves tell the two cases apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TornTail {
    pub segment: PathBuf,
    /// The end of the last good frame. A repair drops everything from here on.
    pub offset: u64,
    /// How many entries can be read beyond the tear.
    pub later_entries: u64,
    /// The highest commit index in a hard state beyond the tear, or 0.
    pub later_commit: LogIndex,
    /// The highest commit index among those hard states beyond the tear that an entry follows, or 0.
    pub later_commit_before_entry: LogIndex,
    /// The highest term in a hard state beyond the tear, or 0.
    pub later_term: Term,
}

impl TornTail {
    /// Reads what follows the tear at `offset`. `crc` is the running value up to there.
    pub(crate) fn read(disk: &dyn Disk, segment: &Path, offset: u64, crc: u32) -> Result<TornTail> {
        let mut tail = TornTail {
            segment: segment.to_owned(),
            offset,
            later_entries: 0,
            later_commit: LogIndex::ZERO,
            later_commit_before_entry: LogIndex::ZERO,
            later_term: Term::ZERO,
        };
        let nothing_follows = tail.clone();
        let mut reader = SegmentReader::open(disk, segment)?;
        reader.seek(offset, crc);
        while reader.skip_damage()? {
            tail.read_frames(&mut reader)?;
        }

        // If a member is running, the tear may have been a write in progress. If its frame can be read now,
        // the later frames were simply written after it, and are no evidence of damage.
        let mut reader = SegmentReader::open(disk, segment)?;
        reader.seek(offset, crc);
        let has_healed = matches!(reader.step(), Ok(ReadStep::Frame(_)));
        Ok(if has_healed { nothing_follows } else { tail })
    }

    /// Counts the frames up to the next piece of damage.
    fn read_frames(&mut self, reader: &mut SegmentReader) -> Result<()> {
        for frame in reader {
            let frame = match frame {
                Ok(frame) => frame,
                Err(Error::Corrupt { .. }) => break,
                Err(unreadable) => return Err(unreadable),
            };
            match frame.decode() {
                Ok(RecordContent::Entry(_)) => {
                    self.later_entries += 1;
                    self.later_commit_before_entry = self.later_commit;
                }
                Ok(RecordContent::HardState(state)) => {
                    self.later_commit = self.later_commit.max(state.commit_index());
                    self.later_term = self.later_term.max(state.raft_term());
                }
                Ok(_) | Err(_) => {}
            }
        }
        Ok(())
    }
}

impl fmt::Display for TornTail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} has an incomplete record at byte {}", self.segment.display(), self.offset)?;
        if self.later_entries > 0 {
            write!(f, ", and {} readable entries after it", self.later_entries)?;
        }
        Ok(())
    }
}

/// Whether there are only zeros from `offset` on.
pub(crate) fn is_blank(file: &dyn File, offset: u64) -> Result<bool> {
    static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];
    let mut buffer = vec![0; CHUNK_BYTES];
    for chunk_offset in (offset..file.size()?).step_by(CHUNK_BYTES) {
        let len = file.read_at(&mut buffer, chunk_offset)?;
        if buffer[..len] != ZEROS[..len] {
            return Ok(false);
        }
    }
    Ok(true)
}
