//! Stages damage to one known value in a member's db, and has a read or the apply of a write meet it.

use retcd_formats::etcdserverpb::compare::{CompareResult, CompareTarget, TargetUnion};
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{Compare, HashRequest, PutRequest, RangeRequest, RequestOp, TxnRequest};
use retcd_testkit::wait_until;
use tonic::Status;

use super::{Cluster, PATIENCE, get, put};

/// The key whose value gets damaged.
pub const JEWEL: &str = "jewel";
/// Its right value, and what the damage makes of that.
pub const PRECIOUS: &str = "precious";
pub const SPOILT: &str = "spoilt!!";
/// A key that is not on the page of [`JEWEL`].
pub const LAST_FILLER: &str = "filler11";

/// The puts that store [`JEWEL`] and fill a few pages behind it, so that no later write touches its page.
pub fn jewel_and_fillers() -> Vec<PutRequest> {
    let mut puts = vec![put(JEWEL, PRECIOUS)];
    for number in 0..12 {
        puts.push(put(&format!("filler{number:02}"), &"f".repeat(1000)));
    }
    puts
}

/// A write that happens only if [`JEWEL`] has its right value.
pub fn txn_on_jewel() -> TxnRequest {
    let is_precious = Compare {
        result: CompareResult::Equal.into(),
        target: CompareTarget::Value.into(),
        key: JEWEL.into(),
        target_union: Some(TargetUnion::Value(PRECIOUS.into())),
        ..Default::default()
    };
    let then = RequestOp { request: Some(Request::RequestPut(put("appraised", "v"))) };
    TxnRequest { compare: vec![is_precious], success: vec![then], failure: Vec::new() }
}

impl Cluster {
    /// Writes [`jewel_and_fillers`] through member 0.
    pub fn store_jewel(&self) {
        let client = self.client(0);
        for request in jewel_and_fillers() {
            wait_until("a put is answered", || {
                client.attempt(PATIENCE, client.kv().put(request.clone())).ok()
            });
        }
    }

    /// Waits until every answered write is in the db of member `n`, and so is no longer served from memory.
    pub fn flush(&self, n: usize) {
        let client = self.client(n);
        wait_until("the member has caught up", || {
            client.attempt(PATIENCE, client.kv().range(get("none"))).ok()
        });
        // The Hash call commits the db before it reads it.
        client.answer(client.maintenance().hash(HashRequest {}));
    }

    /// Alters the value of [`JEWEL`] under the running member `n`, which does not know of it yet.
    pub fn damage_jewel(&self, n: usize) {
        self.flush(n);
        self[n].alter_db(PRECIOUS, SPOILT);
    }

    /// Reads [`JEWEL`] from the db of member `n`. Panics if that gives any value but the right one.
    #[track_caller]
    pub fn read_jewel(&self, n: usize) -> Result<(), Status> {
        let client = self.client(n);
        let found =
            client.attempt(PATIENCE, client.kv().range(RangeRequest { serializable: true, ..get(JEWEL) }))?;
        assert_eq!(found.kvs[0].value, PRECIOUS, "from member {n}");
        Ok(())
    }

    /// Reads [`JEWEL`] from member `n` until that fails, as it must once the value comes from the damaged
    /// page.
    #[track_caller]
    pub fn meet_damage(&self, n: usize) -> Status {
        wait_until("a read meets the damage", || self.read_jewel(n).err())
    }

    /// Has the member `damaged` fenced, by a write through a sound member whose apply needs the value of
    /// [`JEWEL`]. It must be the first fence since that member's start.
    pub fn stall_apply(&self, damaged: usize, through: usize) {
        let client = self.client(through);
        let written = wait_until("the transaction is answered", || {
            client.attempt(PATIENCE, client.kv().txn(txn_on_jewel())).ok()
        });
        assert!(written.succeeded);
        self[damaged].wait_for_metric("retcd_fences_total", 1.0);
    }
}
