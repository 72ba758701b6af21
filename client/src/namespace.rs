//! Confines a client to the keys below a prefix. The prefix is added to the keys of requests and removed from
//! those of responses, including those in nested transactions.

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

    pub fn add_prefix(&self, key: &mut Bytes, range_end: &mut Bytes) {
        // An empty key is left empty, so that the member refuses it as it would without a namespace.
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

    pub fn prefix_range(&self, range: &mut RangeRequest) {
        self.add_prefix(&mut range.key, &mut range.range_end);
    }

    pub fn prefix_put(&self, put: &mut PutRequest) {
        self.add_prefix(&mut put.key, &mut Bytes::new());
    }

    pub fn prefix_delete(&self, delete: &mut DeleteRangeRequest) {
        self.add_prefix(&mut delete.key, &mut delete.range_end);
    }

    pub fn prefix_txn(&self, txn: &mut TxnRequest) {
        for compare in &mut txn.compare {
            self.add_prefix(&mut compare.key, &mut compare.range_end);
        }
        for request in txn.success.iter_mut().chain(&mut txn.failure).flat_map(|op| &mut op.request) {
            match request {
                Request::RequestRange(range) => self.prefix_range(range),
                Request::RequestPut(put) => self.prefix_put(put),
                Request::RequestDeleteRange(delete) => self.prefix_delete(delete),
                Request::RequestTxn(nested) => self.prefix_txn(nested),
            }
        }
    }

    pub fn strip_prefix<'a>(&self, pairs: impl IntoIterator<Item = &'a mut KeyValue>) {
        for pair in pairs {
            self.strip(&mut pair.key);
        }
    }

    pub fn strip_range(&self, range: &mut RangeResponse) {
        self.strip_prefix(&mut range.kvs);
    }

    pub fn strip_put(&self, put: &mut PutResponse) {
        self.strip_prefix(&mut put.prev_kv);
    }

    pub fn strip_delete(&self, delete: &mut DeleteRangeResponse) {
        self.strip_prefix(&mut delete.prev_kvs);
    }

    pub fn strip_txn(&self, txn: &mut TxnResponse) {
        for response in txn.responses.iter_mut().flat_map(|op| &mut op.response) {
            match response {
                Response::ResponseRange(range) => self.strip_range(range),
                Response::ResponsePut(put) => self.strip_put(put),
                Response::ResponseDeleteRange(delete) => self.strip_delete(delete),
                Response::ResponseTxn(nested) => self.strip_txn(nested),
            }
        }
    }

    /// A lease may also hold keys of other namespaces. Those are left out.
    pub fn strip_lease(&self, lease: &mut LeaseTimeToLiveResponse) {
        lease.keys.retain(|key| key.starts_with(&self.0));
        for key in &mut lease.keys {
            self.strip(key);
        }
    }

    fn strip(&self, key: &mut Bytes) {
        if key.starts_with(&self.0) {
            key.advance(self.0.len());
        }
    }
}
