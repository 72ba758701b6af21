//! Reads one segment frame by frame, checking the CRC that runs through the frames.
//!
//! A bad frame is called torn only if a crash during its write would explain it. Any other bad frame is
//! damage, and gives an error.

use std::path::Path;

use bytes::Bytes;
use prost::Message;
use retcd_disk::{Access, Disk, File};
use retcd_formats::walpb;

use crate::frame::{RECORD_HEAD_BYTES_MAX, RecordType, WORD_BYTES, declared_len, frame_bytes, record_len};
use crate::repair::{REPAIRED_BYTES_MAX, verified, with_one_bit_flipped};
use crate::{Error, Frame, Result};

/// How much is read at once. Records share the buffer that they were read into, so one record can keep this
/// much memory alive.
const READ_AHEAD_BYTES: usize = 1 << 17;
/// The unit that a device writes whole or not at all.
const SECTOR_BYTES: u64 = 512;

/// The frames of one segment, with their CRCs checked. An error is the last item.
#[derive(Debug)]
pub struct SegmentReader {
    file: Box<dyn File>,
    size: u64,
    buffer: Bytes,
    buffer_offset: u64,
    offset: u64,
    /// The running CRC before `offset`. It is `None` until the segment's first record has given it.
    crc: Option<u32>,
    has_failed: bool,
}

/// What the reader has found at its offset.
pub(crate) enum ReadStep {
    Frame(Frame),
    /// The end of the file, or a length word of zero.
    End,
    /// A frame that a crash during its write would explain: it is cut short, or has a blank sector.
    Torn(String),
}

impl SegmentReader {
    pub fn open(disk: &dyn Disk, path: &Path) -> Result<SegmentReader> {
        let file = disk.open(path, Access::Read)?;
        let size = file.size()?;
        Ok(SegmentReader::up_to(file, size))
    }

    /// Reads `file` as if it ended after `size` bytes.
    pub(crate) fn up_to(file: Box<dyn File>, size: u64) -> SegmentReader {
        SegmentReader {
            file,
            size,
            buffer: Bytes::new(),
            buffer_offset: 0,
            offset: 0,
            crc: None,
            has_failed: false,
        }
    }

    /// Where the next frame starts, or where reading stopped.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Once reading has stopped, moves on to the next frame whose CRC follows from that of the frame before
    /// it, and returns whether there is one. Recovery may use the frames found this way as evidence, but
    /// never applies them.
    pub fn skip_damage(&mut self) -> Result<bool> {
        static BLANK: [u8; SECTOR_BYTES as usize] = [0; _];
        while self.offset < self.size {
            let offset = self.offset;
            let ahead = self.read(BLANK.len())?;
            if let Some((next, crc)) = self.unverified_frame(&ahead)? {
                self.seek(next, crc);
                if let Ok(ReadStep::Frame(_)) = self.step() {
                    self.seek(next, crc);
                    self.has_failed = false;
                    return Ok(true);
                }
            }
            let skipped = if ahead == BLANK[..] { BLANK.len() } else { WORD_BYTES };
            self.offset = offset + skipped as u64;
        }
        Ok(false)
    }

    /// After a step has failed, reconstructs the frame that should be there, if the damage is to its length
    /// word or to a single bit. A torn frame is never taken for a flipped bit, however its CRC comes out.
    pub(crate) fn repair(&mut self, is_torn: bool) -> Result<Option<Frame>> {
        let start = self.read(WORD_BYTES + RECORD_HEAD_BYTES_MAX)?;
        let crc = self.crc.unwrap_or(0);
        let Some((word, head)) = start.split_first_chunk() else { return Ok(None) };
        let stated = record_len(u64::from_le_bytes(*word)).filter(|&len| len > 0);
        for len in [declared_len(head), stated].into_iter().flatten() {
            if len > REPAIRED_BYTES_MAX || frame_bytes(len) as u64 > self.size - self.offset {
                continue;
            }
            let bytes = self.read(WORD_BYTES + len)?.split_off(WORD_BYTES);
            let mut record = verified(&bytes, crc);
            if record.is_none() && stated == Some(len) && !is_torn {
                record = with_one_bit_flipped(bytes.to_vec(), crc);
            }
            if let Some(record) = record {
                let frame = Frame { offset: self.offset, record };
                self.seek(self.offset + frame_bytes(len) as u64, frame.record.crc());
                return Ok(Some(frame));
            }
        }
        Ok(None)
    }

    /// Where the frame that begins with `start` ends, and the CRC that it claims, if it is well formed.
    fn unverified_frame(&mut self, start: &[u8]) -> Result<Option<(u64, u32)>> {
        let Some((word, head)) = start.split_first_chunk() else { return Ok(None) };
        let is_sound = |&len: &usize| {
            declared_len(&head[..head.len().min(len)]) == Some(len)
                && frame_bytes(len) as u64 <= self.size - self.offset
        };
        let Some(len) = record_len(u64::from_le_bytes(*word)).filter(is_sound) else { return Ok(None) };
        let record = walpb::Record::decode(self.read(WORD_BYTES + len)?.split_off(WORD_BYTES));
        Ok(record.ok().map(|record| (self.offset + frame_bytes(len) as u64, record.crc())))
    }

    pub(crate) fn crc(&self) -> Option<u32> {
        self.crc
    }

    pub(crate) fn file(&self) -> &dyn File {
        &*self.file
    }

    /// Moves to the frame at `offset`. `crc` is the running value before that frame.
    pub(crate) fn seek(&mut self, offset: u64, crc: u32) {
        self.offset = offset;
        self.crc = Some(crc);
    }

    /// Reads the frame at the current offset, and moves past it if it is sound.
    pub(crate) fn step(&mut self) -> Result<ReadStep> {
        let start = self.read(WORD_BYTES + RECORD_HEAD_BYTES_MAX)?;
        let Some((word, head)) = start.split_first_chunk() else {
            let is_end = start.iter().all(|&byte| byte == 0);
            return Ok(if is_end {
                ReadStep::End
            } else {
                ReadStep::Torn("the file ends inside a length".to_owned())
            });
        };
        let word = u64::from_le_bytes(*word);
        if word == 0 {
            return Ok(ReadStep::End);
        }
        let Some(len) = record_len(word) else {
            return Err(self.corrupt(format!("{word:#018x} is no frame length")));
        };
        let head = &head[..head.len().min(len)];
        if let Some(declared) = declared_len(head).filter(|&declared| declared != len) {
            return self.reject(head, format!("a frame of {len} bytes holds a record of {declared}"));
        }
        if frame_bytes(len) as u64 > self.size - self.offset {
            return Ok(ReadStep::Torn(format!("a frame of {len} bytes runs past the end of the file")));
        }
        let padded = self.read(frame_bytes(len))?.split_off(WORD_BYTES);
        match self.verify(padded.slice(..len)) {
            Ok(record) => {
                let frame = Frame { offset: self.offset, record };
                self.seek(self.offset + frame_bytes(len) as u64, frame.record.crc());
                Ok(ReadStep::Frame(frame))
            }
            Err(what) => self.reject(&padded, what),
        }
    }

    pub(crate) fn corrupt(&self, what: String) -> Error {
        Error::corrupt(self.file.path(), self.offset, what)
    }

    /// Decodes a record and checks its CRC. The error says what is wrong with it.
    fn verify(&self, bytes: Bytes) -> Result<walpb::Record, String> {
        let record =
            walpb::Record::decode(bytes).map_err(|cause| format!("a record is malformed: {cause}"))?;
        let is_crc = record.r#type() == RecordType::Crc as i64;
        if self.offset == 0 && !is_crc {
            return Err("the segment does not begin with a CRC record".to_owned());
        }
        let computed = crc32c::crc32c_append(self.crc.unwrap_or(record.crc()), record.data());
        match record.crc {
            Some(stored) if stored == computed => Ok(record),
            Some(stored) if is_crc => Err(format!(
                "the segment continues from CRC {stored:08x}, but the log before it ends on {computed:08x}"
            )),
            Some(stored) => {
                Err(format!("a record has CRC {computed:08x}, not the {stored:08x} stored with it"))
            }
            None => Err("a record has no CRC".to_owned()),
        }
    }

    /// Decides whether a bad frame is torn or damaged, by `body`, the bytes after its length word. Frames are
    /// only ever written over zeros, so a sector that a crash has lost reads as zeros.
    fn reject(&self, body: &[u8], what: String) -> Result<ReadStep> {
        let start = self.offset + WORD_BYTES as u64;
        let bytes_to_next_sector = (start.next_multiple_of(SECTOR_BYTES) - start) as usize;
        let (first, rest) = body.split_at(body.len().min(bytes_to_next_sector));
        let is_blank = |piece: &[u8]| !piece.is_empty() && piece.iter().all(|&byte| byte == 0);
        if is_blank(first) || rest.chunks(SECTOR_BYTES as usize).any(is_blank) {
            return Ok(ReadStep::Torn(format!("a frame has a blank sector, and {what}")));
        }
        Err(self.corrupt(what))
    }

    /// The next `len` bytes, or as many as the file holds.
    fn read(&mut self, len: usize) -> Result<Bytes> {
        let left = self.size.saturating_sub(self.offset);
        let len = left.min(len as u64);
        let buffered = self.buffer_offset..self.buffer_offset + self.buffer.len() as u64;
        if self.offset < buffered.start || self.offset + len > buffered.end {
            let mut buffer = vec![0; left.min(len.max(READ_AHEAD_BYTES as u64)) as usize];
            self.file.read_exact_at(&mut buffer, self.offset)?;
            self.buffer = buffer.into();
            self.buffer_offset = self.offset;
        }
        let start = (self.offset - self.buffer_offset) as usize;
        Ok(self.buffer.slice(start..start + len as usize))
    }
}

impl Iterator for SegmentReader {
    type Item = Result<Frame>;

    fn next(&mut self) -> Option<Result<Frame>> {
        if self.has_failed {
            return None;
        }
        let error = match self.step() {
            Ok(ReadStep::Frame(frame)) => return Some(Ok(frame)),
            Ok(ReadStep::End) => return None,
            Ok(ReadStep::Torn(what)) => self.corrupt(what),
            Err(error) => error,
        };
        self.has_failed = true;
        Some(Err(error))
    }
}
