//! The Put and DeleteRange requests, alone and inside a transaction. Each takes the header fields for its
//! answer, or `None` if no client of this member waits for one.

use retcd_formats::etcdserverpb::{DeleteRangeRequest, PutRequest, RangeRequest};
use retcd_formats::{KeyRange, LeaseId, Refusal};

use super::answer::OutlineBuilder;
use super::{HeaderFields, WriteAnswer};
use crate::{Lessor, Result, Store, StoreFault, View};

/// The field numbers of a `PutResponse` and of a `DeleteRangeResponse`.
const PUT_PREV_KV: u32 = 2;
const DELETED: u32 = 2;
const DELETE_PREV_KVS: u32 = 3;

impl Store {
    /// Answers with a `PutResponse`.
    pub fn put(&mut self, request: &PutRequest, header_fields: Option<HeaderFields>) -> Result<WriteAnswer> {
        self.view.check_put(request, self.leases())?;
        let mut answer = OutlineBuilder::new(header_fields);
        self.put_in_txn(request, &mut answer)?;
        Ok(self.end_with(answer))
    }

    /// Answers with a `DeleteRangeResponse`.
    pub fn delete_range(
        &mut self,
        request: &DeleteRangeRequest,
        header_fields: Option<HeaderFields>,
    ) -> Result<WriteAnswer> {
        let mut answer = OutlineBuilder::new(header_fields);
        let needs_header = false;
        self.delete_in_txn(request, &mut answer, needs_header)?;
        Ok(self.end_with(answer))
    }

    /// Ends the transaction and finishes its answer.
    pub(super) fn end_with(&mut self, answer: OutlineBuilder) -> WriteAnswer {
        self.end_txn();
        answer.finish(self.view.revision, self.pins())
    }

    /// Applies a put, and records the fields of its response that follow the header.
    pub(super) fn put_in_txn(
        &mut self,
        request: &PutRequest,
        answer: &mut OutlineBuilder,
    ) -> Result<(), StoreFault> {
        if request.prev_kv {
            let key = RangeRequest { key: request.key.clone(), ..RangeRequest::default() };
            answer.previous(PUT_PREV_KV, key, self.read_point());
        }
        let mut kept_value = None;
        let mut lease = LeaseId(request.lease);
        if (request.ignore_value || request.ignore_lease)
            && let Some(previous) = self.view.get(&request.key, self.view.revision)?
        {
            kept_value = request.ignore_value.then(|| previous.fields.value.to_vec());
            if request.ignore_lease {
                lease = previous.fields.lease;
            }
        }
        self.write_value(&request.key, kept_value.as_deref().unwrap_or(&request.value), lease);
        Ok(())
    }

    /// Applies a delete and records its response. With `needs_header` it also records the inner header, whose
    /// revision depends on whether anything was deleted.
    pub(super) fn delete_in_txn(
        &mut self,
        request: &DeleteRangeRequest,
        answer: &mut OutlineBuilder,
        needs_header: bool,
    ) -> Result<(), StoreFault> {
        let before = self.read_point();
        let mut deleted = Vec::new();
        self.view.scan(KeyRange::new(&request.key, &request.range_end), self.view.revision, |key, _| {
            deleted.push(key.to_vec());
            Ok(true)
        })?;
        for key in &deleted {
            self.write_tombstone(key);
        }
        if needs_header {
            answer.inner_header(self.view.revision);
        }
        answer.int(DELETED, deleted.len() as i64);
        if request.prev_kv && !deleted.is_empty() {
            let DeleteRangeRequest { key, range_end, .. } = request.clone();
            let range = RangeRequest { key, range_end, ..RangeRequest::default() };
            answer.previous(DELETE_PREV_KVS, range, before);
        }
        Ok(())
    }
}

impl View {
    /// Refuses a put whose lease does not exist, or that keeps the value or the lease of a key that does not
    /// exist.
    pub(super) fn check_put(&self, request: &PutRequest, leases: &Lessor) -> Result<(), Refusal> {
        if request.lease != 0 && !leases.contains(LeaseId(request.lease)) {
            return Err(Refusal::LeaseNotFound);
        }
        if (request.ignore_value || request.ignore_lease)
            && self.index.get(&request.key, self.revision).is_none()
        {
            return Err(Refusal::KeyNotFound);
        }
        Ok(())
    }
}
