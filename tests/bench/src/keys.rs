//! The data. Keys and values follow from their numbers, so that any answer can be verified.

use bytes::Bytes;
use retcd_formats::mvccpb::KeyValue;

pub const PREFIX: &str = "/registry/pods/default/";
pub const PREFIX_END: &str = "/registry/pods/default0";
pub const VALUE_BYTES: usize = 256;
pub const EMPTY_REVISION: i64 = 1;
/// How many different keys there are.
pub const COUNT_MAX: u64 = 26u64.pow(NUMBER_LETTERS as u32);

const KEY_BYTES: usize = 64;
const NUMBER_LETTERS: usize = 6;

/// A shared prefix and then a name that looks random, as Kubernetes has them. They sort by number.
pub fn key(number: u64) -> Bytes {
    Bytes::copy_from_slice(&spell(number))
}

pub fn is_key(key: &[u8], number: u64) -> bool {
    key == spell(number)
}

/// A key's value is the key itself, repeated.
pub fn value(key: &[u8], bytes: usize) -> Bytes {
    key.repeat(bytes / KEY_BYTES).into()
}

pub fn has_its_value(kv: &KeyValue) -> bool {
    has_value_of(kv, VALUE_BYTES)
}

pub fn has_value_of(kv: &KeyValue, bytes: usize) -> bool {
    kv.value.len() == bytes && kv.value.chunks(KEY_BYTES).all(|piece| piece == kv.key)
}

/// Maps successive turns to all numbers below `count`, each far from the one before.
pub fn scatter(turn: u64, count: u64) -> u64 {
    const PRIME: u64 = 2_654_435_761;
    turn % count * PRIME % count
}

fn spell(number: u64) -> [u8; KEY_BYTES] {
    let mut key = [0; KEY_BYTES];
    let (prefix, name) = key.split_at_mut(PREFIX.len());
    prefix.copy_from_slice(PREFIX.as_bytes());
    fastrand::Rng::with_seed(number).fill(name);
    for letter in name.iter_mut() {
        *letter = b'a' + *letter % 26;
    }
    let mut rest = number;
    for letter in name[..NUMBER_LETTERS].iter_mut().rev() {
        *letter = b'a' + (rest % 26) as u8;
        rest /= 26;
    }
    key
}
