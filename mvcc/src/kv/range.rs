//! The Range request. A range in key order is read through a [`RangeCursor`], which can stop and resume on a
//! newer view. A range with a sort or a filter is collected as a whole. Both append the encoded response to a
//! buffer.

use std::cmp::Ordering;

use bytes::Bytes;
use retcd_formats::etcdserverpb::RangeRequest;
use retcd_formats::etcdserverpb::range_request::{SortOrder, SortTarget};
use retcd_formats::{KeyRange, KeyValueRef, Refusal, Revision, wire};

use super::HeaderFields;
use crate::index::{IndexRecord, ReadPoint};
use crate::{Result, StoreFault, View};

/// The field numbers of a `RangeResponse`.
const KVS: u32 = 2;
const MORE: u32 = 3;
const COUNT: u32 = 4;

impl View {
    /// Appends a whole `RangeResponse`.
    pub fn range(
        &self,
        request: &RangeRequest,
        header_fields: HeaderFields,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let revision = self.resolve(Revision(request.revision))?;
        header_fields.put_header(self.revision, out);
        let range = KeyRange::new(&request.key, &request.range_end);
        if !RangeCursor::serves(request) && !request.count_only {
            return Ok(self.sorted_range(request, revision.into(), out)?);
        }
        if !request.count_only
            && let KeyRange::One(key) = range
        {
            if let Some(record) = self.index.get(key, revision) {
                self.put_key_value(KVS, key, record, request.keys_only, out)?;
                wire::put_int(out, COUNT, 1);
            }
            return Ok(());
        }
        RangeCursor::at(self, request, revision.into()).fill_to_end(self, out)
    }

    /// Appends the fields after the header, for a range that has a sort or a filter.
    pub(super) fn sorted_range(
        &self,
        request: &RangeRequest,
        point: ReadPoint,
        out: &mut Vec<u8>,
    ) -> Result<(), StoreFault> {
        let range = KeyRange::new(&request.key, &request.range_end);
        let limit = usize::try_from(request.limit).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        // Given a sort target but no order and no filter, etcd applies the limit in key order first, and
        // sorts what is left.
        let in_key_order =
            request.sort_target() == SortTarget::Key && request.sort_order() != SortOrder::Descend;
        let limit_first = in_key_order || (request.sort_order() == SortOrder::None && !has_filters(request));
        let mut found = Vec::new();
        self.scan(range, point, |key, record| {
            if passes_filters(request, record) {
                let by_value = request.sort_target() == SortTarget::Value;
                let value = if by_value { self.row(key, record)?.fields.value } else { &[] };
                found.push(SortEntry { record, value });
            }
            Ok(!limit_first || found.len() <= limit)
        })?;
        sort(request, &mut found);

        for SortEntry { record, .. } in found.iter().take(limit) {
            let row = self.row_in(range, record.row_key())?;
            match (request.keys_only, request.sort_target()) {
                (true, SortTarget::Value) => {
                    KeyValueRef { value: &[], ..row.fields }.encode_as_field(out, KVS)
                }
                (true, _) => key_only(row.fields.key, *record).encode_as_field(out, KVS),
                (false, _) => wire::put_encoded(out, KVS, row.encoded),
            }
        }
        wire::put_int(out, MORE, (found.len() > limit).into());
        wire::put_int(out, COUNT, self.index.count(range, point));
        Ok(())
    }

    fn put_key_value(
        &self,
        field: u32,
        key: &[u8],
        record: IndexRecord,
        keys_only: bool,
        out: &mut Vec<u8>,
    ) -> Result<(), StoreFault> {
        if keys_only {
            key_only(key, record).encode_as_field(out, field);
        } else {
            wire::put_encoded(out, field, self.row(key, record)?.encoded);
        }
        Ok(())
    }
}

/// A range in key order that can be read in pieces, each from a newer view, all at one revision.
#[derive(Clone, Debug)]
pub struct RangeCursor {
    next_key: Bytes,
    range_end: Bytes,
    keys_only: bool,
    point: ReadPoint,
    /// For the previous values of a write, the number of the field that they go in. They have no totals.
    previous_field: Option<u32>,
    keys_left: i64,
    count: i64,
    more: bool,
}

impl RangeCursor {
    /// Whether a cursor can answer the request, which it can if there is no sort and no filter.
    pub fn serves(request: &RangeRequest) -> bool {
        request.sort_target() == SortTarget::Key
            && request.sort_order() != SortOrder::Descend
            && !has_filters(request)
    }

    /// Starts at the request's revision and first key. Sorts and filters are ignored.
    pub fn start(view: &View, request: &RangeRequest) -> Result<RangeCursor, Refusal> {
        Ok(RangeCursor::at(view, request, view.resolve(Revision(request.revision))?.into()))
    }

    pub(super) fn at(view: &View, request: &RangeRequest, point: ReadPoint) -> RangeCursor {
        let count = view.index.count(KeyRange::new(&request.key, &request.range_end), point);
        let keys_left = if request.count_only {
            0
        } else if request.limit > 0 {
            count.min(request.limit)
        } else {
            count
        };
        RangeCursor {
            next_key: request.key.clone(),
            range_end: request.range_end.clone(),
            keys_only: request.keys_only,
            point,
            previous_field: None,
            keys_left,
            count,
            more: keys_left < count && !request.count_only,
        }
    }

    pub(super) fn of_previous_values(self, field: u32) -> RangeCursor {
        RangeCursor { previous_field: Some(field), ..self }
    }

    /// The revision that must not be compacted away while it is read.
    pub fn revision(&self) -> Revision {
        self.point.whole_revision()
    }

    /// The number of keys in the whole range, whatever the limit.
    pub fn count(&self) -> i64 {
        self.count
    }

    pub fn is_done(&self) -> bool {
        self.keys_left == 0
    }

    /// Appends key-values until they take `bytes_max` or more.
    pub fn fill(&mut self, view: &View, bytes_max: usize, out: &mut Vec<u8>) -> Result<()> {
        let keys_only = self.keys_only;
        let field = self.previous_field.unwrap_or(KVS);
        self.advance(view, bytes_max, |key, record| {
            let before = out.len();
            view.put_key_value(field, key, record, keys_only, out)?;
            Ok(out.len() - before)
        })?;
        Ok(())
    }

    /// Like [`RangeCursor::fill`], but only returns how many bytes that would append.
    pub fn skip(&mut self, view: &View, bytes_max: usize) -> Result<usize> {
        let keys_only = self.keys_only;
        let field = self.previous_field.unwrap_or(KVS);
        self.advance(view, bytes_max, |key, record| {
            let len = if keys_only {
                key_only(key, record).encoded_len()
            } else {
                view.row(key, record)?.encoded.len()
            };
            Ok(wire::encoded_len(field, len))
        })
    }

    /// Appends the fields that end the response.
    pub fn put_totals(&self, out: &mut Vec<u8>) {
        if self.previous_field.is_none() {
            wire::put_int(out, MORE, self.more.into());
            wire::put_int(out, COUNT, self.count);
        }
    }

    pub(super) fn fill_to_end(mut self, view: &View, out: &mut Vec<u8>) -> Result<()> {
        self.fill(view, usize::MAX, out)?;
        self.put_totals(out);
        Ok(())
    }

    /// Passes keys to `take`, which returns the bytes of each, until they add up to `bytes_max` or more.
    /// Returns their sum.
    fn advance(
        &mut self,
        view: &View,
        bytes_max: usize,
        mut take: impl FnMut(&[u8], IndexRecord) -> Result<usize, StoreFault>,
    ) -> Result<usize> {
        if self.is_done() {
            return Ok(0);
        }
        if self.revision() < view.floor {
            return Err(Refusal::Compacted.into());
        }
        let mut bytes = 0;
        let mut stopped_at = None;
        view.scan(KeyRange::new(&self.next_key, &self.range_end), self.point, |key, record| {
            if bytes >= bytes_max {
                stopped_at = Some(Bytes::copy_from_slice(key));
                return Ok(false);
            }
            bytes += take(key, record)?;
            self.keys_left -= 1;
            Ok(self.keys_left > 0)
        })?;
        match stopped_at {
            Some(key) => self.next_key = key,
            None => assert!(self.is_done(), "the index counted keys that it does not have"),
        }
        Ok(bytes)
    }
}

/// A key-value with only the fields that the index knows. As in etcd 3.7, that leaves out the lease.
fn key_only(key: &[u8], record: IndexRecord) -> KeyValueRef<'_> {
    let IndexRecord { revision, create_revision, version, .. } = record;
    KeyValueRef { key, create_revision, mod_revision: revision.main, version, ..KeyValueRef::default() }
}

pub(super) fn has_filters(request: &RangeRequest) -> bool {
    request.min_mod_revision != 0
        || request.max_mod_revision != 0
        || request.min_create_revision != 0
        || request.max_create_revision != 0
}

pub(super) fn passes_filters(request: &RangeRequest, record: IndexRecord) -> bool {
    let within = |value, min, max| (min == 0 || value >= min) && (max == 0 || value <= max);
    within(record.revision.main.0, request.min_mod_revision, request.max_mod_revision)
        && within(record.create_revision.0, request.min_create_revision, request.max_create_revision)
}

/// A key that is to be sorted.
pub(super) struct SortEntry<'a> {
    record: IndexRecord,
    /// Empty unless the sort is by value.
    value: &'a [u8],
}

/// Sorts entries that are given in key order. Entries that compare equal stay in that order.
fn sort(request: &RangeRequest, found: &mut [SortEntry<'_>]) {
    let descending = request.sort_order() == SortOrder::Descend;
    let ascending: fn(&SortEntry<'_>, &SortEntry<'_>) -> Ordering = match request.sort_target() {
        SortTarget::Key => {
            if descending {
                found.reverse();
            }
            return;
        }
        SortTarget::Version => |a, b| a.record.version.cmp(&b.record.version),
        SortTarget::Create => |a, b| a.record.create_revision.cmp(&b.record.create_revision),
        SortTarget::Mod => |a, b| a.record.revision.main.cmp(&b.record.revision.main),
        SortTarget::Value => |a, b| a.value.cmp(b.value),
    };
    found.sort_by(|a, b| if descending { ascending(b, a) } else { ascending(a, b) });
}
