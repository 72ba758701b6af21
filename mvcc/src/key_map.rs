//! A map from keys that costs no allocation for each, for one pass over millions of rows.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};

/// Remembers the order in which keys first came, and never forgets one.
pub struct KeyMap<V> {
    keys: Vec<u8>,
    /// Where each key ends, and its value.
    entries: Vec<(usize, V)>,
    slots: HashTable<Slot>,
    hasher: DefaultHashBuilder,
}

/// It holds the hash, so that growing the table touches no key.
struct Slot {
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
                self.slots.insert_unique(widen(hash), Slot { hash, entry }, |slot| widen(slot.hash));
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
        let is_it = |slot: &Slot| slot.hash == hash && self.key(slot.entry as usize) == key;
        self.slots.find(widen(hash), is_it).map(|slot| slot.entry as usize)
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

/// The table uses both ends of a hash.
fn widen(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}
