//! Nested `BTreeMap`s that say what a database should hold, and random edits made to both.

use std::collections::BTreeMap;

use fastrand::Rng;
use retcd_bolt::{Bucket, BucketMut, Db, Entry, Error, WriteTx};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Model {
    pub sequence: u64,
    pub items: BTreeMap<Vec<u8>, Item>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Value(Vec<u8>),
    Bucket(Model),
}

impl Model {
    pub fn of(bucket: Bucket) -> Model {
        let item = |entry: Entry| {
            if entry.is_bucket {
                Item::Bucket(Model::of(bucket.bucket(entry.key).unwrap().unwrap()))
            } else {
                Item::Value(entry.value.to_vec())
            }
        };
        let items = bucket.iter().map(Result::unwrap).map(|entry| (entry.key.to_vec(), item(entry)));
        Model { sequence: bucket.sequence(), items: items.collect() }
    }

    /// What the newest commit holds, once it has passed the check.
    pub fn of_sound(db: &Db) -> Model {
        let tx = db.read();
        assert_eq!(tx.check(), []);
        Model::of(tx.root())
    }

    /// Makes a few runs of edits to the top-level buckets.
    pub fn edit(&mut self, tx: &mut WriteTx, rng: &mut Rng) {
        for _ in 0..rng.usize(1..5) {
            let name = [b'a' + rng.u8(..2)];
            if rng.u8(..30) == 0 {
                assert_eq!(tx.delete_bucket(&name).unwrap(), self.items.remove(&name[..]).is_some());
            } else {
                let mut bucket = tx.create_bucket_if_missing(&name).unwrap();
                self.nested(&name).unwrap().edit_bucket(&mut bucket, rng);
            }
        }
    }

    fn edit_bucket(&mut self, bucket: &mut BucketMut, rng: &mut Rng) {
        let count = [1, 5, 40, 400][rng.usize(..4)];
        let start = rng.u32(..KEYS);
        match rng.u8(..14) {
            0..=2 => {
                for _ in 0..count {
                    self.put(bucket, key(rng.u32(..KEYS)), rng);
                }
            }
            3..=4 => {
                for number in start..start + count {
                    self.put(bucket, key(number), rng);
                }
            }
            5 => {
                for number in (start..start + count).rev() {
                    self.put(bucket, key(number), rng);
                }
            }
            6 => {
                for _ in 0..count {
                    self.delete(bucket, &key(rng.u32(..KEYS)));
                }
            }
            7..=8 => {
                let kept_one_in = [3, 20, 200, usize::MAX][rng.usize(..4)];
                let from = if rng.bool() { Vec::new() } else { key(start) };
                let keys = self.items.range(from..).take(count as usize * 4).map(|(key, _)| key.clone());
                let keys: Vec<_> = keys.filter(|_| rng.usize(..kept_one_in) != 0).collect();
                for key in &keys {
                    self.delete(bucket, key);
                }
            }
            9 => {
                self.sequence += 1;
                assert_eq!(bucket.next_sequence(), self.sequence);
                bucket.set_fill_percent(rng.f64() * 1.2);
            }
            10 => self.delete_bucket(bucket, &bucket_name(rng)),
            _ => {
                let name = bucket_name(rng);
                match (self.nested(&name), bucket.create_bucket_if_missing(&name)) {
                    (Some(model), Ok(mut nested)) => model.edit_bucket(&mut nested, rng),
                    (None, Err(Error::NotBucket)) => {}
                    (model, found) => panic!("{found:?}, and the model has {model:?}"),
                }
            }
        }
        self.probe(bucket.view(), rng);
    }

    fn put(&mut self, bucket: &mut BucketMut, key: Vec<u8>, rng: &mut Rng) {
        let len = if rng.u8(..50) == 0 { rng.usize(..6000) } else { rng.usize(..60) };
        let value = vec![rng.u8(..); len];
        match (self.items.get(&key), bucket.put(&key, &value)) {
            (Some(Item::Bucket(_)), result) => assert!(matches!(result, Err(Error::IsBucket))),
            (_, result) => {
                result.unwrap();
                self.items.insert(key, Item::Value(value));
            }
        }
    }

    fn delete(&mut self, bucket: &mut BucketMut, key: &[u8]) {
        match (self.items.get(key), bucket.delete(key)) {
            (Some(Item::Bucket(_)), result) => assert!(matches!(result, Err(Error::IsBucket))),
            (_, result) => assert_eq!(result.unwrap(), self.items.remove(key).is_some()),
        }
    }

    fn delete_bucket(&mut self, bucket: &mut BucketMut, name: &[u8]) {
        match (self.items.get(name), bucket.delete_bucket(name)) {
            (Some(Item::Value(_)), result) => assert!(matches!(result, Err(Error::NotBucket))),
            (_, result) => assert_eq!(result.unwrap(), self.items.remove(name).is_some()),
        }
    }

    /// The nested bucket `name`, which is created if it is missing. `None` if the name is that of a value.
    fn nested(&mut self, name: &[u8]) -> Option<&mut Model> {
        match self.items.entry(name.to_vec()).or_insert(Item::Bucket(Model::default())) {
            Item::Bucket(model) => Some(model),
            Item::Value(_) => None,
        }
    }

    /// Compares the bucket with the model, by one lookup and a short random walk of a cursor.
    pub fn probe(&self, bucket: Bucket, rng: &mut Rng) {
        let sought = key(rng.u32(..KEYS));
        let value = match self.items.get(&sought) {
            Some(Item::Value(value)) => Some(&value[..]),
            _ => None,
        };
        assert_eq!(bucket.get(&sought).unwrap(), value);

        let keys: Vec<&[u8]> = self.items.keys().map(Vec::as_slice).collect();
        let mut cursor = bucket.cursor();
        let (mut found, mut at) = match rng.u8(..3) {
            0 => (cursor.first(), 0),
            1 => (cursor.last(), keys.len() as isize - 1),
            _ => (cursor.seek(&sought), keys.partition_point(|&key| key < &sought[..]) as isize),
        };
        let forward_percent = [10, 50, 90][rng.usize(..3)];
        for _ in 0..40 {
            assert_eq!(found.unwrap().map(|entry| entry.key), keys.get(at as usize).copied());
            if rng.u8(..100) < forward_percent {
                found = cursor.next();
                at = (at + 1).min(keys.len() as isize);
            } else {
                found = cursor.prev();
                at = (at - 1).max(-1);
            }
        }
    }
}

const KEYS: u32 = 3000;

/// The key for a number. Keys sort as their numbers do. The long ones make narrow branches, and so tall
/// trees.
fn key(number: u32) -> Vec<u8> {
    let mut key = number.to_be_bytes().to_vec();
    key.resize([4, 9, 17, 90, 4, 300, 17][number as usize % 7], b'k');
    key
}

/// A name for a nested bucket. It is one of the keys, so that buckets and values sometimes collide.
fn bucket_name(rng: &mut Rng) -> Vec<u8> {
    key(rng.u32(..3) * 1000)
}
