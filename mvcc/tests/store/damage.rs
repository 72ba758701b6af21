//! Tests of reads, writes, compaction and defragmentation on a db whose pages rot, and of where its checksums
//! are kept.

use std::path::Path;
use std::sync::Arc;

use prost::Message;
use retcd_disk::{Disk, DiskFault, SimDisk};
use retcd_formats::Revision;
use retcd_formats::etcdserverpb::compare::CompareTarget;
use retcd_formats::etcdserverpb::range_request::SortOrder;
use retcd_formats::etcdserverpb::request_op::Request;
use retcd_formats::etcdserverpb::{
    Compare, DeleteRangeRequest, PutRequest, RangeRequest, RangeResponse, RequestOp, TxnRequest,
};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_mvcc::{
    ChecksumOrigin, CommittedDb, Committer, DefragmentationProgress, Error, HeaderFields, PageChecksums,
    StoreFault,
};

use crate::rig::Rig;

const CHECKSUMS: &str = "/own/checksums";

/// A value that `rot_value` can find. About three of them fill a page.
pub fn value(number: usize) -> String {
    format!("<{number:04}>{}", "v".repeat(1000))
}

pub fn rot_value(rig: &Rig, number: usize) {
    rig.rot(&format!("<{number:04}>"), &format!("[{number:04}]"));
}

/// A store whose db has the keys `k00` to `k39`. Key `n` has value `n`, from revision `n + 2`.
pub fn forty_keys() -> Rig {
    let mut rig = Rig::new();
    for number in 0..40 {
        rig.put(&format!("k{number:02}"), &value(number));
    }
    rig.flush();
    rig
}

/// A store whose db has 60 values of one key. A compaction that is to delete the first 50 has not yet begun.
fn about_to_compact() -> Rig {
    let mut rig = Rig::new();
    for number in 0..60 {
        rig.put("k", &value(number));
    }
    rig.store.compact(Revision(52)).unwrap();
    rig.seal();
    rig.flush();
    assert!(rig.committer.is_compacting());
    rig
}

fn range(rig: &Rig, request: RangeRequest) -> Result<RangeResponse, Error> {
    let mut encoded = Vec::new();
    rig.store.view().range(&request, HeaderFields::default(), &mut encoded)?;
    Ok(RangeResponse::decode(&*encoded).unwrap())
}

fn one_key(key: &str) -> RangeRequest {
    RangeRequest { key: key.to_owned().into(), ..Default::default() }
}

fn all_keys() -> RangeRequest {
    RangeRequest { range_end: "l".into(), ..one_key("k") }
}

fn checksums(committer: &Committer) -> &PageChecksums {
    committer.committed_db().reader.checksums().unwrap()
}

fn open_with_checksums(disk: &SimDisk) -> Result<Committer, StoreFault> {
    Committer::open_with_checksums(Arc::new(disk.clone()), "/db".as_ref(), CHECKSUMS.as_ref())
}

#[test]
fn a_damaged_read_names_the_key_the_db_the_page_and_the_next_step() {
    // Either way, the db's file was opened under a temporary name.
    for is_defragmented in [false, true] {
        let mut rig = forty_keys();
        if is_defragmented {
            rig.committer.defragment().unwrap().unwrap();
            rig.flush();
        }
        rot_value(&rig, 20);
        assert_eq!(rig.committer.committed_db().reader.damage(), None);

        let message = range(&rig, one_key("k20")).unwrap_err().to_string();
        let problem = checksums(&rig.committer).known_damage().remove(0);
        let expected = format!(
            "cannot read key \"k20\" at revision 22: /db is damaged: {problem}; a member with healthy peers \
             heals by itself; otherwise stop it and run `retcdutl repair`, or restore a backup"
        );
        assert_eq!(message, expected);
        assert_eq!(rig.committer.committed_db().reader.damage(), Some(format!("/db: {problem}")));

        let scans = [
            rig.store.view().hash_kv(Revision::CURRENT).unwrap_err().to_string(),
            rig.committer.committed_db().reader.hash().unwrap_err().to_string(),
        ];
        for message in scans {
            assert!(message.starts_with("/db is damaged: "), "{message}");
        }
    }
}

#[test]
fn only_the_reads_that_need_a_damaged_row_fail() {
    let rig = forty_keys();
    rot_value(&rig, 20);
    let descending = RangeRequest { sort_order: SortOrder::Descend.into(), ..all_keys() };
    for request in [all_keys(), descending] {
        let Err(Error::Fault(fault)) = range(&rig, request) else { panic!("the damage went unnoticed") };
        let StoreFault::DamagedKey { key, revision, .. } = *fault else { panic!("the key is not named") };
        assert_eq!(key, format!("k{:02}", revision.0 - 2));
    }
    assert_eq!(range(&rig, one_key("k30")).unwrap().kvs[0].value, value(30));
    assert_eq!(range(&rig, RangeRequest { count_only: true, ..all_keys() }).unwrap().count, 40);
    assert_eq!(range(&rig, RangeRequest { keys_only: true, ..all_keys() }).unwrap().kvs.len(), 40);
}

#[test]
fn a_key_in_a_fault_is_escaped_and_cut_short() {
    let mut rig = Rig::new();
    let key = format!("a\n\"{}", "b".repeat(2000));
    rig.put(&key, &value(0));
    rig.flush();
    rot_value(&rig, 0);
    let message = range(&rig, one_key(&key)).unwrap_err().to_string();
    let start = format!(r#"cannot read key "a\n\"{}..." at revision 2: "#, "b".repeat(253));
    assert!(message.starts_with(&start), "{message}");
}

#[test]
fn a_write_is_checked_for_the_rows_that_apply_may_read_and_for_no_others() {
    let rig = forty_keys();
    rot_value(&rig, 20);
    let txn = |compare: Vec<Compare>, failure: Vec<Request>| {
        let failure = failure.into_iter().map(|request| RequestOp { request: Some(request) }).collect();
        TxnRequest { compare, success: Vec::new(), failure }
    };
    let compare = |key: &str, target: CompareTarget| Compare {
        key: key.to_owned().into(),
        target: target.into(),
        ..Default::default()
    };
    let put = |key: &str| PutRequest { key: key.to_owned().into(), prev_kv: true, ..Default::default() };
    let needing_rows = |key: &str| {
        let keeps_value = PutRequest { ignore_value: true, ..put(key) };
        let nested = txn(vec![compare(key, CompareTarget::Value)], Vec::new());
        [
            StoreRequest::Put(keeps_value.clone()),
            StoreRequest::Put(PutRequest { ignore_lease: true, ..put(key) }),
            StoreRequest::Txn(nested.clone()),
            StoreRequest::Txn(txn(vec![compare(key, CompareTarget::Lease)], Vec::new())),
            StoreRequest::Txn(txn(Vec::new(), vec![Request::RequestPut(keeps_value)])),
            StoreRequest::Txn(txn(Vec::new(), vec![Request::RequestTxn(nested)])),
        ]
    };
    let view = rig.store.view();

    let delete = DeleteRangeRequest { key: "k20".into(), prev_kv: true, ..Default::default() };
    let operations = vec![Request::RequestPut(put("k20")), Request::RequestRange(one_key("k20"))];
    let needing_none = [
        StoreRequest::Put(put("k20")),
        StoreRequest::DeleteRange(delete),
        StoreRequest::Txn(txn(vec![compare("k20", CompareTarget::Mod)], operations)),
    ];
    for request in needing_none.into_iter().chain(needing_rows("k30")).chain(needing_rows("missing")) {
        view.check_rows_for(&request).unwrap();
    }
    // This comparison is false from its first key on.
    let over_range = Compare { range_end: "k30".into(), ..compare("k10", CompareTarget::Value) };
    let over_range = StoreRequest::Txn(txn(vec![over_range], Vec::new()));
    assert!(view.check_rows_for(&over_range).unwrap_err().is_damage());
    for request in needing_rows("k20") {
        let fault = view.check_rows_for(&request).unwrap_err();
        assert!(fault.is_damage() && fault.to_string().starts_with("cannot read key \"k20\""), "{fault}");
    }
}

#[test]
fn damage_halts_a_compaction_wherever_it_is_met_and_the_batches_are_committed() {
    // With small steps, some damaged pages are first met as a commit merges their neighbours with them.
    for damaged in [0, 3, 4, 7, 50] {
        for step_rows in [1, 2, 100] {
            let mut rig = about_to_compact();
            rot_value(&rig, damaged);
            while rig.committer.is_compacting() {
                rig.put("new", "v");
                rig.seal();
                rig.commit(step_rows);
                assert_eq!(rig.committer.committed_db().revision, rig.store.view().revision());
                assert_eq!(range(&rig, one_key("new")).unwrap().kvs.len(), 1);
            }
            let halt = rig.committer.compaction_halt().unwrap().to_string();
            assert!(halt.starts_with("/db is damaged: "), "{halt}");
            assert_eq!(rig.committer.committed_db().finished_compaction, Revision::NOT_COMPACTED);
        }
    }
}

#[test]
fn a_copy_that_is_under_way_at_a_halt_is_right_and_lifts_it_for_the_newest_compaction() {
    let mut rig = about_to_compact();
    let progress = rig.committer.defragment_piece(30_000).unwrap();
    assert!(matches!(progress, DefragmentationProgress::UnderWay));
    rig.flush();
    rot_value(&rig, 15);
    rig.commit(100);
    for revision in [55, 58] {
        rig.store.compact(Revision(revision)).unwrap();
        rig.settle();
    }
    assert!(rig.committer.compaction_halt().is_some() && !rig.committer.is_compacting());

    assert!(matches!(rig.committer.defragment_piece(usize::MAX).unwrap(), DefragmentationProgress::Done));
    assert_eq!(rig.stored_rows(), 60);
    assert_eq!(rig.committer.committed_db().reader.damage(), None);
    assert!(rig.committer.is_compacting());

    let finished = rig.committer.commit(100).unwrap().unwrap();
    assert_eq!((finished.revision, finished.rows_deleted), (Revision(58), 56));
    assert!(!rig.committer.is_compacting() && rig.committer.committed_db().compaction_hashes.is_empty());
}

#[test]
fn a_commit_that_needs_a_damaged_page_fails_and_leaves_the_db_readable() {
    let mut rig = forty_keys();
    rot_value(&rig, 39);
    rig.put("new", "v");
    rig.seal();
    let fault = rig.committer.commit(0).unwrap_err();
    assert!(fault.is_damage() && fault.to_string().starts_with("/db is damaged: "), "{fault}");
    assert_eq!(rig.committer.committed_db().revision, Revision(41));
    assert!(rig.committer.read().unwrap().damage().is_some());
    for key in ["k00", "new"] {
        assert_eq!(range(&rig, one_key(key)).unwrap().kvs.len(), 1);
    }
}

#[test]
fn a_compacting_commit_that_cannot_save_the_checksums_of_a_damaged_db_fails_as_damage() {
    let mut rig = about_to_compact();
    // No file can be made below a file.
    rig.committer.keep_checksums_in("/db/checksums".as_ref());
    rot_value(&rig, 30);
    assert!(rig.committer.read().unwrap().hash().unwrap_err().is_damage());
    let fault = rig.committer.commit(1).unwrap_err();
    assert!(fault.is_damage() && fault.to_string().contains("/db/checksums"), "{fault}");
    assert!(rig.committer.compaction_halt().is_none());
}

#[test]
fn a_failed_write_is_not_damage_and_halts_nothing() {
    let mut rig = about_to_compact();
    rig.disk.fail_after(0, DiskFault::Error(std::io::ErrorKind::StorageFull));
    let fault = rig.committer.commit(100).unwrap_err();
    assert!(!fault.is_damage() && fault.to_string().contains(" /db: "), "{fault}");
    assert!(rig.committer.compaction_halt().is_none());
}

#[test]
fn damage_fails_a_defragmentation_and_leaves_all_as_it_was() {
    let mut rig = forty_keys();
    rig.committer.keep_checksums_in(CHECKSUMS.as_ref());
    rot_value(&rig, 20);
    let before = rig.disk.contents();
    let fault = rig.committer.defragment().unwrap().unwrap_err();
    assert!(fault.is_damage() && fault.to_string().starts_with("/db is damaged: "), "{fault}");
    assert!(rig.disk.contents() == before);
    rig.put("new", "v");
    rig.flush();
    assert_eq!(range(&rig, one_key("new")).unwrap().kvs.len(), 1);
}

#[test]
fn a_defragmentation_keeps_the_checksum_file_and_confirms_nothing() {
    for is_confirmed in [false, true] {
        let old = forty_keys();
        old.disk.crash_losing_everything_unsynced();
        let mut committer = open_with_checksums(&old.disk).unwrap();
        if is_confirmed {
            checksums(&committer).confirm();
        }
        committer.defragment().unwrap().unwrap();
        assert_eq!(checksums(&committer).is_confirmed(), is_confirmed);

        old.disk.crash_losing_everything_unsynced();
        let reopened = open_with_checksums(&old.disk).unwrap();
        assert_eq!(checksums(&reopened).origin(), ChecksumOrigin::Loaded);
        assert_eq!(checksums(&reopened).is_confirmed(), is_confirmed);
    }
}

#[test]
fn a_power_cut_in_a_defragmentation_never_looks_like_damage() {
    for step in 0.. {
        let mut rig = forty_keys();
        rig.committer.keep_checksums_in(CHECKSUMS.as_ref());
        let hash = rig.committer.committed_db().reader.hash().unwrap();
        rig.disk.fail_after(step, DiskFault::PowerCut);
        let is_done = matches!(rig.committer.defragment(), Ok(Ok(())));
        let is_saved = checksums(&rig.committer).save_error().is_none();
        rig.disk.crash(step);
        let reopened = open_with_checksums(&rig.disk).unwrap();
        assert_eq!(reopened.committed_db().reader.hash().unwrap(), hash);
        if is_done && is_saved {
            break;
        }
    }
}

#[test]
fn rot_in_a_stopped_db_is_found_only_with_its_checksums() {
    let mut rig = forty_keys();
    rig.committer.keep_checksums_in(CHECKSUMS.as_ref());
    rig.disk.crash_losing_everything_unsynced();
    rot_value(&rig, 20);
    assert!(open_with_checksums(&rig.disk).is_err_and(|fault| fault.is_damage()));

    let disk: Arc<dyn Disk> = Arc::new(rig.disk.clone());
    let verified = CommittedDb::inspect_with_checksums(&disk, "/db".as_ref(), CHECKSUMS.as_ref()).unwrap();
    assert!(verified.reader.hash().unwrap_err().is_damage());
    let unverified = CommittedDb::inspect(&*disk, "/db".as_ref()).unwrap();
    assert!(unverified.reader.checksums().is_none() && unverified.reader.hash().is_ok());
}

#[test]
fn a_db_that_takes_the_place_of_another_has_its_name_from_then_on() {
    let old = forty_keys();
    let disk = old.disk.clone();
    let mut committer = Committer::create(Arc::new(disk.clone()), "/received".as_ref()).unwrap();
    committer.take_place_of("/db".as_ref()).unwrap();
    assert_eq!(committer.committed_db().reader.path(), Path::new("/db"));
    let durable = disk.fork();
    durable.crash_losing_everything_unsynced();
    assert_eq!(durable.list("/".as_ref()).unwrap(), ["db"]);
    assert_eq!(CommittedDb::inspect(&durable, "/db".as_ref()).unwrap().revision, Revision::FIRST);

    let mut rig = Rig::on(committer, disk);
    for number in 0..10 {
        rig.put("k", &value(number));
    }
    rig.flush();
    rot_value(&rig, 9);
    let message = range(&rig, one_key("k")).unwrap_err().to_string();
    assert!(message.contains(": /db is damaged: "), "{message}");
    assert_eq!(range(&old, one_key("k09")).unwrap().kvs[0].value, value(9));
}
