//! Estimates how much memory a read needs if its answer is built as a whole. The estimate is an upper bound,
//! so the server can check it against its memory budget before it reads.

use retcd_formats::etcdserverpb::RangeRequest;
use retcd_formats::{KeyRange, Revision};

use super::RangeCursor;
use super::range::{SortEntry, passes_filters};
use crate::index::ReadPoint;
use crate::{Result, StoreFault, View};

/// The field number and the length before each row.
const ROW_FRAME_BYTES: usize = 8;
/// The header and the totals of a response.
const ANSWER_FRAME_BYTES: usize = 128;
/// The fields that `keys_only` returns besides the key.
const REVISIONS_BYTES: usize = 40;
/// One entry of the list that is sorted, with room for the list to double and for the sort's scratch space.
const SORTED_KEY_BYTES: usize = size_of::<SortEntry<'_>>() * 5 / 2;

/// Upper bounds on the memory of a read. They hold only for the view that they were computed on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MemoryEstimate {
    pub answer_bytes: usize,
    /// Memory that is needed only while the answer is being built.
    pub scratch_bytes: usize,
}

impl MemoryEstimate {
    /// The memory for two reads that are done one after the other.
    pub fn and(self, other: MemoryEstimate) -> MemoryEstimate {
        MemoryEstimate {
            answer_bytes: self.answer_bytes + other.answer_bytes,
            scratch_bytes: self.scratch_bytes.max(other.scratch_bytes),
        }
    }
}

impl View {
    /// How many keys these ranges would visit. This is only a count in the index, so it is fast.
    pub fn keys_visited<'a>(&self, ranges: impl Iterator<Item = &'a RangeRequest>) -> i64 {
        self.answerable(ranges).map(|(request, point)| self.keys_visited_at(request, point)).sum()
    }

    /// Estimates the memory of these ranges. It visits the keys as the reads would, but copies nothing.
    pub fn estimate_memory<'a>(
        &self,
        ranges: impl Iterator<Item = &'a RangeRequest>,
    ) -> Result<MemoryEstimate, StoreFault> {
        let mut estimate = MemoryEstimate { answer_bytes: ANSWER_FRAME_BYTES, scratch_bytes: 0 };
        for (request, point) in self.answerable(ranges) {
            estimate = estimate.and(self.estimate_memory_at(request, point)?);
        }
        Ok(estimate)
    }

    pub(super) fn keys_visited_at(&self, request: &RangeRequest, point: ReadPoint) -> i64 {
        if request.count_only {
            return 0;
        }
        self.index.count(KeyRange::new(&request.key, &request.range_end), point).min(visits_max(request))
    }

    pub(super) fn estimate_memory_at(
        &self,
        request: &RangeRequest,
        point: ReadPoint,
    ) -> Result<MemoryEstimate, StoreFault> {
        if request.count_only {
            return Ok(MemoryEstimate { answer_bytes: ANSWER_FRAME_BYTES, scratch_bytes: 0 });
        }
        let mut keys = 0;
        let mut total = 0;
        let mut largest = 0;
        self.scan(KeyRange::new(&request.key, &request.range_end), point, |key, record| {
            if !passes_filters(request, record) {
                return Ok(true);
            }
            let bytes = if request.keys_only {
                key.len() + REVISIONS_BYTES
            } else {
                self.row(key, record)?.encoded.len()
            };
            keys += 1;
            total += bytes + ROW_FRAME_BYTES;
            largest = largest.max(bytes + ROW_FRAME_BYTES);
            Ok((keys as i64) < visits_max(request))
        })?;
        let limit = usize::try_from(request.limit).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        Ok(MemoryEstimate {
            answer_bytes: ANSWER_FRAME_BYTES + total.min(limit.saturating_mul(largest)),
            scratch_bytes: if RangeCursor::serves(request) { 0 } else { keys * SORTED_KEY_BYTES },
        })
    }

    /// The ranges whose revision can be read, each with the point at which it reads.
    fn answerable<'a>(
        &self,
        ranges: impl Iterator<Item = &'a RangeRequest>,
    ) -> impl Iterator<Item = (&'a RangeRequest, ReadPoint)> {
        ranges.filter_map(|request| Some((request, self.resolve(Revision(request.revision)).ok()?.into())))
    }
}

/// The most keys that a range visits. The limit counts only if there is no sort and no filter.
fn visits_max(request: &RangeRequest) -> i64 {
    if RangeCursor::serves(request) && request.limit > 0 { request.limit } else { i64::MAX }
}
