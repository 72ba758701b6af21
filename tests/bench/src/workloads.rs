//! The calls that the rows make, and what their answers must be.

use prost::Message;
use retcd_formats::etcdserverpb::compare::{CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{
    CompactionRequest, CompactionResponse, Compare, DefragmentRequest, DefragmentResponse, PutRequest,
    PutResponse, RangeRequest, RangeResponse, RequestOp, ResponseHeader, TxnRequest, TxnResponse,
};
use retcd_formats::mvccpb::KeyValue;

use crate::client::Workload;
use crate::keys::{self, key, scatter};

const OBJECT_BYTES: usize = 1024;
const PAGE_KEYS: u64 = 500;
const RANGE: &str = "/etcdserverpb.KV/Range";

/// Puts that cycle through the first `keys` keys.
pub struct Puts {
    keys: u64,
    value_bytes: usize,
    revisions: Revisions,
}

impl Puts {
    pub fn of(keys: u64) -> Puts {
        Puts::of_size(keys, keys::VALUE_BYTES)
    }

    pub fn of_size(keys: u64, value_bytes: usize) -> Puts {
        Puts { keys, value_bytes, revisions: Revisions::default() }
    }
}

impl Workload for Puts {
    const PATH: &str = "/etcdserverpb.KV/Put";
    type Response = PutResponse;

    fn request(&self, number: u64) -> impl Message {
        put(scatter(number, self.keys), self.value_bytes)
    }

    fn is_right(&mut self, _: u64, answer: &PutResponse) -> bool {
        self.revisions.is_new(answer.header.as_ref())
    }
}

/// A put to the server that does nothing.
pub struct NullCalls;

impl Workload for NullCalls {
    const PATH: &str = Puts::PATH;
    type Response = PutResponse;

    fn request(&self, number: u64) -> impl Message {
        put(number, keys::VALUE_BYTES)
    }

    fn is_right(&mut self, _: u64, answer: &PutResponse) -> bool {
        *answer == PutResponse::default()
    }
}

/// As Kubernetes creates an object: a put, on condition that the key is new.
#[derive(Default)]
pub struct Creates(Revisions);

impl Workload for Creates {
    const PATH: &str = "/etcdserverpb.KV/Txn";
    type Response = TxnResponse;

    fn request(&self, number: u64) -> impl Message {
        let put = put(scatter(number, keys::COUNT_MAX), OBJECT_BYTES);
        let is_new = Compare {
            key: put.key.clone(),
            target: CompareTarget::Mod.into(),
            target_union: Some(TargetUnion::ModRevision(0)),
            ..Default::default()
        };
        let success = vec![RequestOp { request: Some(Request::RequestPut(put)) }];
        TxnRequest { compare: vec![is_new], success, failure: Vec::new() }
    }

    fn is_right(&mut self, _: u64, answer: &TxnResponse) -> bool {
        answer.succeeded && answer.responses.len() == 1 && self.0.is_new(answer.header.as_ref())
    }
}

pub struct Gets {
    pub keys: u64,
    pub serializable: bool,
}

impl Gets {
    /// Scattered twice, or the gets would follow the puts' order, and so read the db from end to end.
    fn key_number(&self, number: u64) -> u64 {
        scatter(scatter(number, self.keys), self.keys)
    }
}

impl Workload for Gets {
    const PATH: &str = RANGE;
    type Response = RangeResponse;

    fn request(&self, number: u64) -> impl Message {
        RangeRequest {
            key: key(self.key_number(number)),
            serializable: self.serializable,
            ..Default::default()
        }
    }

    fn is_right(&mut self, number: u64, answer: &RangeResponse) -> bool {
        answer.count == 1 && are_keys(&answer.kvs, self.key_number(number), 1)
    }
}

/// As Kubernetes lists: each page starts somewhere in the prefix, and counts all keys from there on.
pub struct Pages {
    pub keys: u64,
    /// The revision to read at. `None` means the current one.
    pub revision: Option<i64>,
}

impl Pages {
    fn first_key(&self, number: u64) -> u64 {
        scatter(number, self.keys.div_ceil(PAGE_KEYS)) * PAGE_KEYS
    }
}

impl Workload for Pages {
    const PATH: &str = RANGE;
    type Response = RangeResponse;

    fn request(&self, number: u64) -> impl Message {
        RangeRequest {
            key: key(self.first_key(number)),
            range_end: keys::PREFIX_END.into(),
            limit: PAGE_KEYS as i64,
            revision: self.revision.unwrap_or(0),
            ..Default::default()
        }
    }

    fn is_right(&mut self, number: u64, answer: &RangeResponse) -> bool {
        let first = self.first_key(number);
        let count = self.keys - first;
        (answer.count, answer.more) == (count as i64, count > PAGE_KEYS)
            && are_keys(&answer.kvs, first, count.min(PAGE_KEYS))
            && self.revision.is_none_or(|revision| answer.kvs.iter().all(|kv| kv.mod_revision <= revision))
    }
}

/// All keys in one answer.
pub struct Everything {
    pub keys: u64,
}

impl Workload for Everything {
    const PATH: &str = RANGE;
    type Response = RangeResponse;

    fn request(&self, _: u64) -> impl Message {
        RangeRequest { key: keys::PREFIX.into(), range_end: keys::PREFIX_END.into(), ..Default::default() }
    }

    fn is_right(&mut self, _: u64, answer: &RangeResponse) -> bool {
        are_keys(&answer.kvs, 0, self.keys)
    }
}

pub struct Defragmentation;

impl Workload for Defragmentation {
    const PATH: &str = "/etcdserverpb.Maintenance/Defragment";
    type Response = DefragmentResponse;

    fn request(&self, _: u64) -> impl Message {
        DefragmentRequest {}
    }

    /// The response has nothing to verify but its status, which the client checks.
    fn is_right(&mut self, _: u64, _: &DefragmentResponse) -> bool {
        true
    }
}

/// A physical compaction, which is answered once the rows are gone from the db.
pub struct Compaction {
    pub revision: i64,
}

impl Workload for Compaction {
    const PATH: &str = "/etcdserverpb.KV/Compact";
    type Response = CompactionResponse;

    fn request(&self, _: u64) -> impl Message {
        CompactionRequest { revision: self.revision, physical: true }
    }

    fn is_right(&mut self, _: u64, answer: &CompactionResponse) -> bool {
        answer.header.as_ref().is_some_and(|header| header.revision >= self.revision)
    }
}

/// The revisions that writes have been answered with. No two writes may get the same one.
#[derive(Default)]
struct Revisions(Vec<bool>);

impl Revisions {
    fn is_new(&mut self, header: Option<&ResponseHeader>) -> bool {
        let Some(header) = header.filter(|header| header.revision > keys::EMPTY_REVISION) else {
            return false;
        };
        let revision = header.revision as usize;
        self.0.resize(self.0.len().max(revision + 1), false);
        !std::mem::replace(&mut self.0[revision], true)
    }
}

fn put(number: u64, value_bytes: usize) -> PutRequest {
    let key = key(number);
    PutRequest { value: keys::value(&key, value_bytes), key, ..Default::default() }
}

fn are_keys(kvs: &[KeyValue], first: u64, count: u64) -> bool {
    kvs.len() as u64 == count
        && kvs
            .iter()
            .zip(first..)
            .all(|(kv, number)| keys::is_key(&kv.key, number) && keys::has_its_value(kv))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_that_is_wrong_in_any_way_is_refused() {
        let is_right_after = |change: fn(&mut RangeResponse)| {
            let stored = |PutRequest { key, value, .. }| KeyValue { key, value, ..Default::default() };
            let kvs = (0..PAGE_KEYS).map(|number| stored(put(number, keys::VALUE_BYTES))).collect();
            let mut page = RangeResponse { header: None, kvs, more: true, count: 700 };
            change(&mut page);
            Pages { keys: 700, revision: Some(9) }.is_right(0, &page)
        };
        assert!(is_right_after(|_| {}));
        assert!(!is_right_after(|page| page.count = 500));
        assert!(!is_right_after(|page| page.more = false));
        assert!(!is_right_after(|page| page.kvs.truncate(499)));
        assert!(!is_right_after(|page| page.kvs.swap(3, 4)));
        assert!(!is_right_after(|page| page.kvs[3].value = page.kvs[4].value.clone()));
        assert!(!is_right_after(|page| page.kvs[3].mod_revision = 10));
    }
}
