//! Kubernetes counts and lists the keys of whole prefixes, which must cost no page of the db.

use std::sync::Arc;

use prost::Message;
use retcd_disk::{Access, Disk, OsDisk};
use retcd_formats::etcdserverpb::{PutRequest, RangeRequest, RangeResponse};
use retcd_mvcc::{Applied, Committer, HeaderFields, Store, StoreOptions};

#[test]
fn counts_and_keys_are_served_though_the_db_is_all_zeros() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("db");
    let mut committer = Committer::create(Arc::new(OsDisk), &path).unwrap();
    let options = StoreOptions { lease_ttl_secs_min: 2, load_threads: 1 };
    let mut store = Store::load(committer.committed_db().clone(), options).unwrap();
    for pod in 0..1000 {
        let put = PutRequest { key: format!("pods/{pod}").into(), value: "v".into(), ..Default::default() };
        store.put(&put, None).unwrap();
    }
    committer.stage(store.seal(Applied::default()));
    committer.commit(0).unwrap();
    store.rebase(committer.committed_db().clone());

    let file = OsDisk.open(&path, Access::Write).unwrap();
    file.write_all_at(&vec![0; file.size().unwrap() as usize], 0).unwrap();

    let range = |request: RangeRequest| {
        let request = RangeRequest { key: "pods/".into(), range_end: "pods0".into(), ..request };
        let mut encoded = Vec::new();
        store.view().range(&request, HeaderFields::default(), &mut encoded).ok()?;
        let response = RangeResponse::decode(&*encoded).unwrap();
        Some((response.count, response.kvs.len()))
    };
    assert_eq!(range(RangeRequest::default()), None);
    assert_eq!(range(RangeRequest { count_only: true, ..Default::default() }), Some((1000, 0)));
    assert_eq!(range(RangeRequest { keys_only: true, ..Default::default() }), Some((1000, 1000)));
    assert_eq!(range(RangeRequest { keys_only: true, revision: 11, ..Default::default() }), Some((10, 10)));
}
