//! How much memory a read needs, if its answer is made whole.

use retcd_formats::KeyRange;
use retcd_formats::etcdserverpb::RangeRequest;

use super::Listing;
use super::range::passes_filters;
use crate::index::Record;
use crate::{Fault, Result, View};

/// Field numbers and lengths around a row, or a header and the totals around all.
const ROW_FRAME_BYTES: usize = 8;
const ANSWER_FRAME_BYTES: usize = 128;
/// What `keys_only` gives besides the key.
const REVISIONS_BYTES: usize = 40;
/// An item of the list that is sorted, with room for the list to double and for the sort's scratch.
const SORTED_KEY_BYTES: usize = size_of::<(Record, &[u8])>() * 5 / 2;

/// Upper bounds, for one view.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Weight {
    pub answer_bytes: usize,
    /// Needed only until the answer is made.
    pub scratch_bytes: usize,
}

impl View {
    /// How many keys these ranges would go through. It is quick.
    pub fn keys_visited<'a>(&self, ranges: impl Iterator<Item = &'a RangeRequest>) -> i64 {
        let visited = |(request, revision): (&RangeRequest, i64)| {
            self.index
                .count(KeyRange::new(&request.key, &request.range_end), revision)
                .min(visits_max(request))
        };
        self.answerable(ranges).map(visited).sum()
    }

    /// It goes through the keys as the reads would, but copies nothing.
    pub fn weigh<'a>(&self, ranges: impl Iterator<Item = &'a RangeRequest>) -> Result<Weight, Fault> {
        let mut weight = Weight { answer_bytes: ANSWER_FRAME_BYTES, scratch_bytes: 0 };
        for (request, revision) in self.answerable(ranges) {
            let (mut keys, mut total, mut largest) = (0, 0, 0);
            self.scan(KeyRange::new(&request.key, &request.range_end), revision, |key, record| {
                if !passes_filters(request, record) {
                    return Ok(true);
                }
                let bytes = if request.keys_only {
                    key.len() + REVISIONS_BYTES
                } else {
                    self.row(record)?.encoded.len()
                };
                (keys, total) = (keys + 1, total + bytes + ROW_FRAME_BYTES);
                largest = largest.max(bytes + ROW_FRAME_BYTES);
                Ok((keys as i64) < visits_max(request))
            })?;
            let limit = usize::try_from(request.limit).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
            weight.answer_bytes += ANSWER_FRAME_BYTES + total.min(limit.saturating_mul(largest));
            if !Listing::serves(request) {
                weight.scratch_bytes = weight.scratch_bytes.max(keys * SORTED_KEY_BYTES);
            }
        }
        Ok(weight)
    }

    /// Those that will return keys, each with the revision that it reads.
    fn answerable<'a>(
        &self,
        ranges: impl Iterator<Item = &'a RangeRequest>,
    ) -> impl Iterator<Item = (&'a RangeRequest, i64)> {
        ranges
            .filter(|request| !request.count_only)
            .filter_map(|request| Some((request, self.resolve(request.revision).ok()?)))
    }
}

fn visits_max(request: &RangeRequest) -> i64 {
    if Listing::serves(request) && request.limit > 0 { request.limit } else { i64::MAX }
}
