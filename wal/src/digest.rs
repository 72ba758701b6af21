//! A few numbers that stand for all the frames of a segment.
//!
//! The writer keeps them in memory. A check that compares them with the file also notices what no frame shows
//! by itself: frames that are lost from the end, a segment that is not the one written, or a changed type.

use crate::Frame;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SegmentDigest {
    /// Where the last frame ends.
    pub bytes: u64,
    /// The running CRC after the last frame, which the next segment continues from.
    pub crc: u32,
    /// The sum of the records' types, which the CRC does not cover.
    pub type_sum: u64,
}

impl SegmentDigest {
    /// Takes in the next frame that has been read, which ends at `end`.
    pub fn add(&mut self, frame: &Frame, end: u64) {
        self.bytes = end;
        self.crc = frame.record.crc();
        self.type_sum = self.type_sum.wrapping_add_signed(frame.record.r#type());
    }
}
