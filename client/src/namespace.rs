//! Puts a prefix on the keys of requests, and takes it off those of answers.

use bytes::{Buf, Bytes};
use retcd_formats::prefix_end;

use crate::keys::{OPEN, join};
use crate::pb::request_op::Request;
use crate::pb::response_op::Response;
use crate::pb::*;

#[derive(Clone, Debug, Default)]
pub struct Namespace(Bytes);

impl Namespace {
    pub fn within(&self, prefix: &[u8]) -> Namespace {
        Namespace(join(&self.0, prefix))
    }

    pub fn enter(&self, key: &mut Bytes, range_end: &mut Bytes) {
        // The empty key stays so, to be refused as it is without a namespace.
        if self.0.is_empty() || (key.is_empty() && range_end.is_empty()) {
            return;
        }
        *key = join(&self.0, &key);
        if *range_end == OPEN {
            *range_end = prefix_end(&self.0).into();
        } else if !range_end.is_empty() {
            *range_end = join(&self.0, &range_end);
        }
    }

    pub fn enter_range(&self, range: &mut RangeRequest) {
        self.enter(&mut range.key, &mut range.range_end);
    }

    pub fn enter_put(&self, put: &mut PutRequest) {
        self.enter(&mut put.key, &mut Bytes::new());
    }

    pub fn enter_delete(&self, delete: &mut DeleteRangeRequest) {
        self.enter(&mut delete.key, &mut delete.range_end);
    }

    pub fn enter_txn(&self, txn: &mut TxnRequest) {
        txn.compare.iter_mut().for_each(|compare| self.enter(&mut compare.key, &mut compare.range_end));
        for request in txn.success.iter_mut().chain(&mut txn.failure).flat_map(|op| &mut op.request) {
            match request {
                Request::RequestRange(range) => self.enter_range(range),
                Request::RequestPut(put) => self.enter_put(put),
                Request::RequestDeleteRange(delete) => self.enter_delete(delete),
                Request::RequestTxn(nested) => self.enter_txn(nested),
            }
        }
    }

    pub fn leave<'a>(&self, pairs: impl IntoIterator<Item = &'a mut KeyValue>) {
        pairs.into_iter().for_each(|pair| _ = self.strip(&mut pair.key));
    }

    pub fn leave_range(&self, range: &mut RangeResponse) {
        self.leave(&mut range.kvs);
    }

    pub fn leave_put(&self, put: &mut PutResponse) {
        self.leave(&mut put.prev_kv);
    }

    pub fn leave_delete(&self, delete: &mut DeleteRangeResponse) {
        self.leave(&mut delete.prev_kvs);
    }

    pub fn leave_txn(&self, txn: &mut TxnResponse) {
        for response in txn.responses.iter_mut().flat_map(|op| &mut op.response) {
            match response {
                Response::ResponseRange(range) => self.leave_range(range),
                Response::ResponsePut(put) => self.leave_put(put),
                Response::ResponseDeleteRange(delete) => self.leave_delete(delete),
                Response::ResponseTxn(nested) => self.leave_txn(nested),
            }
        }
    }

    /// A lease may also hold keys of other namespaces.
    pub fn leave_lease(&self, lease: &mut LeaseTimeToLiveResponse) {
        lease.keys.retain_mut(|key| self.strip(key));
    }

    fn strip(&self, key: &mut Bytes) -> bool {
        key.starts_with(&self.0).then(|| key.advance(self.0.len())).is_some()
    }
}
