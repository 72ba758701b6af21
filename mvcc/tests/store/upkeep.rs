//! Tests of physical compaction, hashes and defragmentation, also across crashes and disk errors.

use std::io::ErrorKind;

use retcd_disk::{Disk, DiskFault};
use retcd_formats::Revision;
use retcd_formats::etcdserverpb::DeleteRangeRequest;
use retcd_formats::hash::RowHasher;
use retcd_mvcc::{DefragmentationProgress, OfflineStore};

use crate::rig::Rig;

/// A store in which ten keys have been overwritten many times, and whose compaction has not removed a row
/// yet.
fn churned() -> Rig {
    let mut rig = Rig::new();
    for round in 0..400 {
        rig.put(&format!("k{}", round % 10), &"v".repeat(500));
    }
    rig.store.compact(Revision(400)).unwrap();
    rig
}

#[test]
fn a_compaction_resumes_after_a_crash() {
    let mut rig = churned();
    for _ in 0..2 {
        rig.seal();
    }
    for _ in 0..3 {
        rig.commit(50);
    }
    let hash = rig.store.view().hash_kv(Revision::CURRENT).unwrap();
    let mut rig = rig.crash(1);
    assert_eq!((rig.stored_rows(), rig.store.view().compacted()), (300, Revision(400)));
    rig.settle();
    assert_eq!((rig.stored_rows(), rig.store.view().hash_kv(Revision::CURRENT).unwrap()), (11, hash));
}

#[test]
fn the_hash_of_an_emptied_store_does_not_depend_on_how_far_a_compaction_has_got() {
    let mut rig = churned();
    let delete = DeleteRangeRequest { key: "k".into(), range_end: "l".into(), ..Default::default() };
    rig.store.delete_range(&delete, None).unwrap();
    let early = rig.store.view().hash_kv(Revision::CURRENT).unwrap();
    for _ in 0..2 {
        rig.seal();
    }
    for _ in 0..3 {
        rig.commit(50);
    }
    let midway = rig.store.view().hash_kv(Revision::CURRENT).unwrap();
    let offline = OfflineStore::new(rig.committer.committed_db().clone(), None)
        .unwrap()
        .hash_kv(Revision(402))
        .unwrap();
    rig.settle();

    let mut all_that_is_left = RowHasher::for_key_bucket();
    let offline_store = OfflineStore::new(rig.committer.committed_db().clone(), None).unwrap();
    let visited = offline_store.for_each_row(|row| {
        all_that_is_left.row(&row.key.encode(), row.encoded);
        Ok::<(), retcd_mvcc::StoreFault>(())
    });
    visited.unwrap();
    let hashes = [early, midway, offline, rig.store.view().hash_kv(Revision::CURRENT).unwrap()];
    assert_eq!(hashes.map(|hash| hash.hash), [all_that_is_left.finish(); 4]);
}

#[test]
fn the_current_hash_follows_writes_after_a_compaction_at_revision_zero() {
    let mut rig = Rig::new();
    rig.store.compact(Revision(0)).unwrap();
    rig.put("k", "v");
    rig.settle();
    let view = rig.store.view();
    assert_eq!(view.hash_kv(Revision::CURRENT).unwrap(), view.hash_kv(Revision(2)).unwrap());
}

#[test]
fn the_revision_does_not_fall_when_compaction_removes_the_last_rows() {
    let mut rig = Rig::new();
    rig.put("k", "v");
    let delete = DeleteRangeRequest { key: "k".into(), ..Default::default() };
    rig.store.delete_range(&delete, None).unwrap();
    rig.store.compact(Revision(3)).unwrap();
    rig.store.advance_compaction(rig.now, retcd_formats::EtcdVersion::V3_4);
    rig.settle();
    assert_eq!(rig.stored_rows(), 0);
    assert_eq!(rig.crash(0).store.view().revision(), Revision(3));
}

#[test]
fn defragmentation_survives_a_full_disk_or_a_power_cut_at_every_step() {
    for fault in [DiskFault::Error(ErrorKind::StorageFull), DiskFault::PowerCut] {
        for step in 0.. {
            let mut rig = churned();
            rig.settle();
            let size = rig.committer.committed_db().reader.size_bytes();
            let hash = rig.store.view().hash_kv(Revision::CURRENT).unwrap();
            rig.disk.fail_after(step, fault);
            let outcome = rig.committer.defragment();
            if let (Ok(Err(_)), DiskFault::Error(_)) = (&outcome, fault) {
                assert_eq!(rig.disk.list("/".as_ref()).unwrap(), ["db"]);
                rig.commit(0);
            }
            let rig = rig.crash(step);
            assert_eq!(rig.store.view().hash_kv(Revision::CURRENT).unwrap(), hash);
            if let Ok(Ok(())) = outcome {
                assert!(step > 3 && rig.committer.committed_db().reader.size_bytes() < size / 4);
                break;
            }
        }
    }
}

#[test]
fn a_copy_made_between_commits_and_compactions_equals_the_db() {
    let mut pieces = 0;
    retcd_testkit::for_seeds(20, |rng| {
        let mut rig = churned();
        for _ in 0..300 {
            match rng.u8(..10) {
                0..4 => rig.put(&format!("k{}", rng.u8(..40)), &"v".repeat(rng.usize(..900))),
                4 => {
                    let revision = rig.store.view().revision() - rng.i64(0..20);
                    // It is refused if that revision is already compacted.
                    _ = rig.store.compact(revision);
                }
                5 | 6 => {
                    rig.seal();
                    rig.commit(rng.usize(..40));
                }
                _ => {
                    let before = rig.committer.committed_db().reader.hash().unwrap();
                    match rig.committer.defragment_piece(rng.usize(1..20_000)).unwrap() {
                        DefragmentationProgress::UnderWay => pieces += 1,
                        DefragmentationProgress::Done => {
                            assert_eq!(rig.committer.committed_db().reader.hash().unwrap(), before)
                        }
                        DefragmentationProgress::Failed(fault) => panic!("{fault}"),
                    }
                }
            }
        }
        rig.settle();
        let hash = rig.store.view().hash_kv(Revision::CURRENT).unwrap().hash;
        assert_eq!(rig.crash(rng.u64(..)).store.view().hash_kv(Revision::CURRENT).unwrap().hash, hash);
    });
    assert!(pieces > 100);
}
