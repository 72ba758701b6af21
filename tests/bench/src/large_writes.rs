//! Measures how much memory a server needs for a write with a huge response, and for a request that is huge
//! once it is decoded.

use std::io::{self, Error};
use std::time::Duration;

use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::response_op::Response;
use retcd_formats::etcdserverpb::{DeleteRangeRequest, PutRequest, RangeRequest, RequestOp, TxnRequest};
use retcd_formats::mvccpb::KeyValue;
use retcd_interop::Client;

use crate::disruptions::peak_heap_bytes_of;
use crate::report::Sample;
use crate::trial::Trial;
use crate::workloads::Puts;
use crate::{keys, process};

const VALUE_BYTES: usize = 10 << 10;
const DELETED_KEYS: u64 = 28_000;
const RANGED_KEYS: u64 = 14_000;
const RANGES: usize = 10;
const EMPTY_OPERATIONS: usize = 700_000;
const PATIENCE: Duration = Duration::from_secs(300);

impl Trial<'_> {
    /// The first member is asked, and the second only applies the entry.
    pub fn heap_for_delete_with_previous_values(&self) -> io::Result<Vec<Sample>> {
        let count = self.fill(DELETED_KEYS)?;
        let delete = DeleteRangeRequest {
            key: keys::PREFIX.into(),
            range_end: keys::PREFIX_END.into(),
            prev_kv: true,
        };
        let [asked, other] = [0, 1].map(|member| Client::of(&self.servers.members[member]));
        let (added_to_other, (added_to_asked, answer)) = self.heap_added(1, || {
            let deleted = self.heap_added(0, || {
                asked.attempt(PATIENCE, asked.kv().delete_range(delete)).map_err(Error::other)
            })?;
            // A linearizable read waits until the other member has applied the delete too.
            other.revision();
            Ok(deleted)
        })?;
        verify(&answer.prev_kvs, count)?;
        Ok(vec![
            Sample::Cost("heap added on the member asked, MB".into(), added_to_asked / 1e6),
            Sample::Cost("heap added on another, MB".into(), added_to_other / 1e6),
        ])
    }

    /// The transaction has one put, and ten ranges over all keys.
    pub fn heap_for_txn_with_ranges(&self) -> io::Result<Vec<Sample>> {
        let count = self.fill(RANGED_KEYS)?;
        let put = Request::RequestPut(PutRequest { key: "other".into(), ..Default::default() });
        let all = RangeRequest {
            key: keys::PREFIX.into(),
            range_end: keys::PREFIX_END.into(),
            ..Default::default()
        };
        let requests = std::iter::once(put).chain(std::iter::repeat_n(Request::RequestRange(all), RANGES));
        let success = requests.map(|request| RequestOp { request: Some(request) }).collect();
        let client = Client::of(&self.servers.members[0]);
        let (added, answer) = self.heap_added(0, || {
            let txn = TxnRequest { success, ..Default::default() };
            client.attempt(PATIENCE, client.kv().txn(txn)).map_err(Error::other)
        })?;
        for position in 1..=RANGES {
            match answer.responses.get(position).and_then(|op| op.response.as_ref()) {
                Some(Response::ResponseRange(range)) => verify(&range.kvs, count)?,
                _ => return Err(Error::other("a range is missing from the answer")),
            }
        }
        Ok(vec![Sample::Cost("heap added, MB".into(), added / 1e6)])
    }

    /// The peak is too brief to be sampled, so this reads the most memory that the process has ever held.
    pub fn memory_for_refused_txn(&self) -> io::Result<Vec<Sample>> {
        let client = Client::of(&self.servers.members[0]);
        let pid = self.servers.pids()[0];
        client.revision();
        let before = process::peak_resident_bytes(pid)?;
        let refusal = client.call_encoded("KV/Txn", b"\x12\x00".repeat(EMPTY_OPERATIONS), PATIENCE).err();
        if refusal.is_none_or(|refusal| !refusal.message().contains("too many operations")) {
            return Err(Error::other("the transaction was not refused for its operations"));
        }
        let added = process::peak_resident_bytes(pid)? - before;
        Ok(vec![Sample::Cost("peak resident added, MB".into(), added / 1e6)])
    }

    /// Writes this many keys, before scaling, with values of 10 KiB. Returns how many it wrote.
    pub fn fill(&self, keys: u64) -> io::Result<u64> {
        let count = self.site.scaled(keys);
        self.connect(3, Puts::of_size(count, VALUE_BYTES))?.run_calls(10, count)?;
        Ok(count)
    }

    fn heap_added<T>(&self, member: usize, work: impl FnOnce() -> io::Result<T>) -> io::Result<(f64, T)> {
        self.settled_heap_bytes()?;
        let pid = self.servers.pids()[member];
        let before = process::heap_bytes(pid)?;
        let (peak, done) = peak_heap_bytes_of(pid, work)?;
        Ok(((peak - before).max(0.0), done))
    }
}

/// Checks that these are the first `count` keys, as [`Trial::fill`] wrote them.
pub fn verify(kvs: &[KeyValue], count: u64) -> io::Result<()> {
    let is_right =
        |(kv, number): (&KeyValue, u64)| keys::is_key(&kv.key, number) && keys::has_value_of(kv, VALUE_BYTES);
    if kvs.len() as u64 == count && kvs.iter().zip(0..).all(is_right) {
        Ok(())
    } else {
        Err(Error::other("the answer has wrong keys or values"))
    }
}
