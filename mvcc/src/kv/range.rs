use std::cmp::Ordering;

use bytes::Bytes;
use retcd_formats::etcdserverpb::RangeRequest;
use retcd_formats::etcdserverpb::range_request::{SortOrder, SortTarget};
use retcd_formats::{KeyRange, KeyValueRef, Refusal, wire};

use super::HeaderFields;
use crate::index::{Moment, Record};
use crate::{Fault, Result, View};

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
        let revision = self.resolve(request.revision)?;
        header_fields.put_header(self.revision, out);
        let range = KeyRange::new(&request.key, &request.range_end);
        if !RangeCursor::serves(request) && !request.count_only {
            return Ok(self.sorted_range(request, revision.into(), out)?);
        }
        if let (KeyRange::One(key), false) = (range, request.count_only) {
            if let Some(record) = self.index.get(key, revision) {
                self.put_key_value(KVS, key, record, request.keys_only, out)?;
                wire::put_int(out, COUNT, 1);
            }
            return Ok(());
        }
        RangeCursor::at(self, request, revision.into()).fill_to_end(self, out)
    }

    /// Appends what follows the header.
    pub(super) fn sorted_range(
        &self,
        request: &RangeRequest,
        moment: Moment,
        out: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        let range = KeyRange::new(&request.key, &request.range_end);
        let limit = usize::try_from(request.limit).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        // Given a sort target but no order and no filter, etcd cuts by key first and sorts what is left.
        let in_key_order =
            request.sort_target() == SortTarget::Key && request.sort_order() != SortOrder::Descend;
        let cut_first = in_key_order || request.sort_order() == SortOrder::None && !has_filters(request);
        let mut found = Vec::new();
        self.scan(range, moment, |_, record| {
            if passes_filters(request, record) {
                let by_value = request.sort_target() == SortTarget::Value;
                found.push((record, if by_value { self.row(record)?.fields.value } else { &[] }));
            }
            Ok(!cut_first || found.len() <= limit)
        })?;
        sort(request, &mut found);

        for (record, _) in found.iter().take(limit) {
            let row = self.row(*record)?;
            match (request.keys_only, request.sort_target()) {
                (true, SortTarget::Value) => {
                    KeyValueRef { value: &[], ..row.fields }.encode_as_field(out, KVS)
                }
                (true, _) => key_only(row.fields.key, *record).encode_as_field(out, KVS),
                (false, _) => wire::put_encoded(out, KVS, row.encoded),
            }
        }
        wire::put_int(out, MORE, (found.len() > limit).into());
        wire::put_int(out, COUNT, self.index.count(range, moment));
        Ok(())
    }

    fn put_key_value(
        &self,
        field: u32,
        key: &[u8],
        record: Record,
        keys_only: bool,
        out: &mut Vec<u8>,
    ) -> Result<(), Fault> {
        if keys_only {
            key_only(key, record).encode_as_field(out, field);
        } else {
            wire::put_encoded(out, field, self.row(record)?.encoded);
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
    moment: Moment,
    /// Set if these are the previous values of a write, which go in that field and have no totals.
    previous_field: Option<u32>,
    keys_left: i64,
    count: i64,
    more: bool,
}

impl RangeCursor {
    /// Whether the request has no sort and no filter.
    pub fn serves(request: &RangeRequest) -> bool {
        request.sort_target() == SortTarget::Key
            && request.sort_order() != SortOrder::Descend
            && !has_filters(request)
    }

    /// Takes no notice of sorts and filters.
    pub fn start(view: &View, request: &RangeRequest) -> Result<RangeCursor, Refusal> {
        Ok(RangeCursor::at(view, request, view.resolve(request.revision)?.into()))
    }

    pub(super) fn at(view: &View, request: &RangeRequest, moment: Moment) -> RangeCursor {
        let count = view.index.count(KeyRange::new(&request.key, &request.range_end), moment);
        let keys_left = match request.limit {
            _ if request.count_only => 0,
            ..=0 => count,
            limit => count.min(limit),
        };
        RangeCursor {
            next_key: request.key.clone(),
            range_end: request.range_end.clone(),
            keys_only: request.keys_only,
            moment,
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
    pub fn revision(&self) -> i64 {
        self.moment.whole_revision()
    }

    /// Keys in the whole range.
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
        })
        .map(drop)
    }

    /// Like [`RangeCursor::fill`], but only returns how many bytes that would append.
    pub fn skip(&mut self, view: &View, bytes_max: usize) -> Result<usize> {
        let keys_only = self.keys_only;
        let field = self.previous_field.unwrap_or(KVS);
        self.advance(view, bytes_max, |key, record| {
            let len =
                if keys_only { key_only(key, record).encoded_len() } else { view.row(record)?.encoded.len() };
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

    fn advance(
        &mut self,
        view: &View,
        bytes_max: usize,
        mut take: impl FnMut(&[u8], Record) -> Result<usize, Fault>,
    ) -> Result<usize> {
        if self.is_done() {
            return Ok(0);
        }
        if self.revision() < view.floor {
            return Err(Refusal::Compacted.into());
        }
        let (mut bytes, mut stopped_at) = (0, None);
        view.scan(KeyRange::new(&self.next_key, &self.range_end), self.moment, |key, record| {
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

/// All that the index knows. As in etcd 3.7, that leaves out the lease.
fn key_only(key: &[u8], record: Record) -> KeyValueRef<'_> {
    let Record { revision, create_revision, version, .. } = record;
    KeyValueRef { key, create_revision, mod_revision: revision.main, version, ..KeyValueRef::default() }
}

pub(super) fn has_filters(request: &RangeRequest) -> bool {
    [
        request.min_mod_revision,
        request.max_mod_revision,
        request.min_create_revision,
        request.max_create_revision,
    ] != [0; 4]
}

pub(super) fn passes_filters(request: &RangeRequest, record: Record) -> bool {
    let within = |value, min, max| (min == 0 || value >= min) && (max == 0 || value <= max);
    within(record.revision.main, request.min_mod_revision, request.max_mod_revision)
        && within(record.create_revision, request.min_create_revision, request.max_create_revision)
}

/// `found` is in key order, and ties stay so.
fn sort(request: &RangeRequest, found: &mut [(Record, &[u8])]) {
    type Found<'a> = (Record, &'a [u8]);
    let descending = request.sort_order() == SortOrder::Descend;
    let ascending: fn(&Found, &Found) -> Ordering = match request.sort_target() {
        SortTarget::Key if descending => return found.reverse(),
        SortTarget::Key => return,
        SortTarget::Version => |a, b| a.0.version.cmp(&b.0.version),
        SortTarget::Create => |a, b| a.0.create_revision.cmp(&b.0.create_revision),
        SortTarget::Mod => |a, b| a.0.revision.main.cmp(&b.0.revision.main),
        SortTarget::Value => |a, b| a.1.cmp(b.1),
    };
    found.sort_by(|a, b| if descending { ascending(b, a) } else { ascending(a, b) });
}
