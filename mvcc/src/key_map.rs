//! A hash map from byte keys that stores all keys in one buffer. It needs no allocation per key, which
//! matters in a pass over millions of rows.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

/// Iterates in the order in which keys were first inserted. Keys cannot be removed.
pub struct KeyMap<V> {
    keys: Vec<u8>,
    /// For each key, the position in `keys` where it ends, and its value.
    entries: Vec<(usize, V)>,
    slots: HashTable<HashedEntry>,
    hasher: DefaultHashBuilder,
}

/// A position in `entries` with its key's hash, so that growing the table reads no key.
struct HashedEntry {
    hash: u32,
    entry: u32,
}

impl<V> KeyMap<V> {
    pub fn insert(&mut self, key: &[u8], value: V) {
        let hash = self.hasher.hash_one(key) as u32;
        match self.find(hash, key) {
            Some(entry) => self.entries[entry].1 = value,
            None => {
                let entry = self.entries.len().try_into().expect("memory ends before 2^32 keys");
                self.keys.extend_from_slice(key);
                self.entries.push((self.keys.len(), value));
                self.slots.insert_unique(widen(hash), HashedEntry { hash, entry }, |slot| widen(slot.hash));
            }
        }
    }

    pub fn get(&self, key: &[u8]) -> Option<&V> {
        self.find(self.hasher.hash_one(key) as u32, key).map(|entry| &self.entries[entry].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &V)> {
        self.entries.iter().enumerate().map(|(entry, (_, value))| (self.key(entry), value))
    }

    fn find(&self, hash: u32, key: &[u8]) -> Option<usize> {
        let has_key = |slot: &HashedEntry| slot.hash == hash && self.key(slot.entry as usize) == key;
        self.slots.find(widen(hash), has_key).map(|slot| slot.entry as usize)
    }

    fn key(&self, entry: usize) -> &[u8] {
        let start = entry.checked_sub(1).map_or(0, |before| self.entries[before].0);
        &self.keys[start..self.entries[entry].0]
    }
}

impl<V> Default for KeyMap<V> {
    fn default() -> KeyMap<V> {
        KeyMap { keys: Vec::new(), entries: Vec::new(), slots: HashTable::new(), hasher: Default::default() }
    }
}

/// Repeats the hash in both halves, because the table uses both the highest and the lowest bits.
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
