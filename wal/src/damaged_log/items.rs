//! Reads one segment as a series of frames and stretches of damage. A bad frame is repaired if that is
//! possible, and otherwise skipped, up to the next frame that can be verified.

use std::path::Path;

use retcd_disk::Disk;
use retcd_formats::{LogIndex, raftpb};

use crate::reader::ReadStep;
use crate::{Error, RecordContent, Result, SegmentReader, tail};

pub(super) enum SegmentItem {
    /// A frame that is sound or was repaired. `repaired` says what was wrong with it.
    Frame {
        offset: u64,
        content: RecordContent,
        repaired: Option<String>,
    },
    Damage {
        offset: u64,
        what: String,
        is_torn: bool,
    },
}

pub(super) struct SegmentItems {
    reader: SegmentReader,
    entries_read: u64,
    is_over: bool,
}

impl SegmentItems {
    pub fn open(disk: &dyn Disk, path: &Path) -> Result<SegmentItems> {
        Ok(SegmentItems { reader: SegmentReader::open(disk, path)?, entries_read: 0, is_over: false })
    }

    pub fn file_bytes(&self) -> Result<u64> {
        Ok(self.reader.file().size()?)
    }

    pub fn offset(&self) -> u64 {
        self.reader.offset()
    }

    pub fn crc(&self) -> Option<u32> {
        self.reader.crc()
    }

    /// The position of the last entry read among the segment's entries, counting from 1.
    pub fn ordinal(&self) -> u64 {
        self.entries_read
    }

    /// Reads on to an entry that an earlier pass has seen.
    pub fn entry(&mut self, ordinal: u64, index: LogIndex) -> Result<raftpb::Entry> {
        while let Some(item) = self.next()? {
            if self.entries_read > ordinal {
                break;
            }
            if let SegmentItem::Frame { content: RecordContent::Entry(entry), .. } = item
                && self.entries_read == ordinal
                && entry.log_index() == index
            {
                return Ok(entry);
            }
        }
        Err(self.reader.corrupt(format!("entry {index} is no longer where it was written")))
    }

    /// The next frame or damage, or `None` at the end of the segment.
    pub fn next(&mut self) -> Result<Option<SegmentItem>> {
        if self.is_over {
            return Ok(None);
        }
        let offset = self.reader.offset();
        let crc = self.reader.crc();
        let (what, is_torn) = match self.reader.step() {
            Ok(ReadStep::Frame(frame)) => match frame.decode() {
                Ok(content) => return Ok(Some(self.frame(offset, content, None))),
                Err(cause) => (cause.to_string(), false),
            },
            Ok(ReadStep::End) if !tail::is_blank(self.reader.file(), offset)? => {
                ("there are zeros where a frame should be".to_owned(), true)
            }
            Ok(ReadStep::End) if offset == 0 => ("the segment is blank".to_owned(), true),
            Ok(ReadStep::End) => return Ok(None),
            Ok(ReadStep::Torn(what)) => (what, true),
            Err(Error::Corrupt { what, .. }) => (what, false),
            Err(unreadable) => return Err(unreadable),
        };
        self.reader.seek(offset, crc.unwrap_or(0));
        if let Some(content) = self.reader.repair(is_torn)?.and_then(|frame| frame.decode().ok()) {
            return Ok(Some(self.frame(offset, content, Some(what))));
        }
        self.is_over = !self.reader.skip_damage()?;
        Ok(Some(SegmentItem::Damage { offset, what, is_torn }))
    }

    fn frame(&mut self, offset: u64, content: RecordContent, repaired: Option<String>) -> SegmentItem {
        if matches!(content, RecordContent::Entry(_)) {
            self.entries_read += 1;
        }
        SegmentItem::Frame { offset, content, repaired }
    }
}
