//! Seeded histories of commits, rollbacks, readers and restarts, compared with the model.

use std::path::Path;

use fastrand::Rng;
use retcd_bolt::{Db, Disk, Options, ReadTx};
use retcd_disk::{OsDisk, SimDisk};
use retcd_testkit::for_seeds;

use crate::DB;
use crate::model::Model;

#[test]
fn a_mapped_file_follows_the_model() {
    for_seeds(4, |rng| {
        let dir = tempfile::tempdir().unwrap();
        run_history(&OsDisk, &dir.path().join("db"), rng);
    });
}

#[test]
fn a_simulated_file_follows_the_model() {
    for_seeds(16, |rng| run_history(&SimDisk::new(), DB.as_ref(), rng));
}

#[test]
fn the_same_calls_write_the_same_bytes() {
    for_seeds(1, |rng| {
        let [first, second] = [SimDisk::new(), SimDisk::new()].map(|disk| {
            run_history(&disk, DB.as_ref(), &mut rng.clone());
            disk.contents()
        });
        assert!(first == second);
    });
}

fn run_history(disk: &dyn Disk, path: &Path, rng: &mut Rng) {
    let page_size = [1024, 1024, 4096, 16384][rng.usize(..4)];
    let mut model = Model::default();
    for _ in 0..3 {
        let options = Options::default().create(true).page_size(page_size).store_freelist(rng.bool());
        let db = Db::open_on(disk, path, options).unwrap();
        let mut readers: Vec<(ReadTx, Model)> = Vec::new();
        for _ in 0..15 {
            let mut tx = db.write().unwrap();
            let mut edited = model.clone();
            edited.edit(&mut tx, rng);
            if rng.u8(..8) == 0 {
                assert!(Model::of(tx.root()) == edited);
                drop(tx);
            } else {
                tx.commit().unwrap();
                model = edited;
            }
            assert!(Model::of_sound(&db) == model);
            if rng.u8(..3) == 0 {
                readers.push((db.read(), model.clone()));
            }
            if !readers.is_empty() && rng.u8(..4) == 0 {
                assert_unchanged(readers.swap_remove(rng.usize(..readers.len())));
            }
        }
        for reader in readers {
            assert_unchanged(reader);
        }
        assert_size_is_as_counted_afresh(&db, disk);
    }
}

fn assert_unchanged((reader, model): (ReadTx, Model)) {
    assert_eq!(reader.check(), []);
    assert!(Model::of(reader.root()) == model);
}

fn assert_size_is_as_counted_afresh(db: &Db, disk: &dyn Disk) {
    let reader = Db::open_on(disk, db.path(), Options::default().read_only(true).lock(false)).unwrap();
    assert_eq!(db.size(), reader.size());
}
