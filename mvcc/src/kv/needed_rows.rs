//! Reads, before a write is proposed, the rows that applying it may need. Apply cannot go past a damaged row,
//! so such a write would stall this member, and every other one that has the same bad page.
//!
//! Apply reads rows only to compare a value or a lease, and for a put that keeps either. Everything else
//! comes from the index, and the ranges and previous values of an answer are read after apply. So for most
//! writes this is no more than a look at the request.

use retcd_formats::KeyRange;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{PutRequest, TxnRequest};
use retcd_formats::logpb::logged_request::StoreRequest;

use super::txn::needs_rows;
use crate::{Result, StoreFault, View};

impl View {
    /// Fails if a row that applying `request` may need cannot be read. It does not say whether the request
    /// would be refused.
    pub fn check_rows_for(&self, request: &StoreRequest) -> Result<(), StoreFault> {
        match request {
            StoreRequest::Put(put) => self.check_rows_for_put(put),
            StoreRequest::Txn(txn) => self.check_rows_for_txn(txn),
            _ => Ok(()),
        }
    }

    fn check_rows_for_put(&self, put: &PutRequest) -> Result<(), StoreFault> {
        if put.ignore_value || put.ignore_lease {
            self.get(&put.key, self.revision)?;
        }
        Ok(())
    }

    /// Checks every comparison and both branches. Other writes may be applied before this one, so the way
    /// that it would take now need not be the one that it takes.
    fn check_rows_for_txn(&self, txn: &TxnRequest) -> Result<(), StoreFault> {
        for compare in &txn.compare {
            if needs_rows(compare) {
                // The comparison stops at the first key for which it is false, which may be a later one by then.
                let range = KeyRange::new(&compare.key, &compare.range_end);
                self.scan(range, self.revision, |key, record| self.row(key, record).map(|_| true))?;
            }
        }
        for op in txn.success.iter().chain(&txn.failure) {
            match &op.request {
                Some(Request::RequestPut(put)) => self.check_rows_for_put(put)?,
                Some(Request::RequestTxn(nested)) => self.check_rows_for_txn(nested)?,
                Some(Request::RequestRange(_) | Request::RequestDeleteRange(_)) | None => {}
            }
        }
        Ok(())
    }
}
