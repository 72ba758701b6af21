//! Checks the segments of a log that is in use, from any thread and without holding up the writer.
//!
//! A check reads only what had been written when the segment was listed. Those bytes never change, so neither
//! an append nor a cut can look like damage. A purge can: the caller must disregard what it finds in a
//! segment that the writer no longer lists afterwards.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use retcd_disk::{DiskError, File};

use crate::digest::SegmentDigest;
use crate::reader::ReadStep;
use crate::{Error, Result, SegmentName, SegmentReader, tail};

/// A segment, and what the writer knew it to hold at one moment.
#[derive(Clone, Debug)]
pub struct WrittenSegment {
    pub(crate) path: PathBuf,
    pub(crate) digest: SegmentDigest,
    /// Whether a later segment has been begun, so that nothing more is written to this one.
    pub(crate) is_closed: bool,
}

/// What is wrong with a segment. Unlike an [`Error`], it gives no advice, since a running member needs none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentDamage {
    pub segment: SegmentName,
    pub what: String,
}

impl WrittenSegment {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Checks that the segment still holds exactly the records that were written. `file` is a handle on
    /// [`path`](WrittenSegment::path), such as one that bypasses the system's cache. [`Error::as_damage`]
    /// tells damage from a failure to check.
    pub fn check(&self, file: Box<dyn File>) -> Result<()> {
        let written = self.digest;
        let size = file.size()?.min(written.bytes);
        let mut reader = SegmentReader::up_to(file, size);
        let mut found = SegmentDigest::default();
        loop {
            let frame = match reader.step()? {
                ReadStep::Frame(frame) => frame,
                ReadStep::End => break,
                // These frames were written whole, so no crash explains a tear.
                ReadStep::Torn(what) => return Err(reader.corrupt(what)),
            };
            frame.decode().map_err(|cause| Error::corrupt(&self.path, frame.offset, cause))?;
            found.add(&frame, reader.offset());
        }
        if found.bytes < written.bytes {
            let what = format!("the frames end, though they were written up to byte {}", written.bytes);
            return Err(reader.corrupt(what));
        }
        if found != written {
            return Err(Error::corrupt(&self.path, 0, "the records are not those that were written"));
        }
        if self.is_closed && !tail::is_blank(reader.file(), written.bytes)? {
            return Err(reader.corrupt("the last frame is followed by more than zeros".to_owned()));
        }
        Ok(())
    }
}

impl Error {
    /// The damage that this error from reading a segment shows, or `None` if the segment may well be sound.
    pub fn as_damage(&self) -> Option<SegmentDamage> {
        let (path, what) = match self {
            Error::Corrupt { segment, offset, what } => (segment, format!("at byte {offset}, {what}")),
            Error::Disk(error @ DiskError::Io { path, .. }) if is_lost(error) => (path, error.to_string()),
            _ => return None,
        };
        Some(SegmentDamage { segment: SegmentName::of_path(path)?, what })
    }
}

/// Whether a failure to read a file means that its bytes are lost: the file is gone, or the device cannot
/// read it. Other failures, such as a lack of file descriptors, say nothing of the file.
pub fn is_lost(error: &DiskError) -> bool {
    let DiskError::Io { action, cause, .. } = error else { return false };
    let is_gone = *action == "open" && cause.kind() == ErrorKind::NotFound;
    is_gone || cause.raw_os_error() == Some(libc::EIO)
}
