//! Ranges of keys, as etcd's requests give them. An empty `range_end` means the one key, and a single zero
//! byte means every key from `key` on.

/// The keys that a request's `key` and `range_end` stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyRange<'a> {
    One(&'a [u8]),
    /// From the first, inclusive, to the second, exclusive. Empty if they are out of order.
    Between(&'a [u8], &'a [u8]),
    From(&'a [u8]),
}

impl<'a> KeyRange<'a> {
    pub const ALL: KeyRange<'static> = KeyRange::From(b"");

    pub fn new(key: &'a [u8], range_end: &'a [u8]) -> KeyRange<'a> {
        match range_end {
            [] => KeyRange::One(key),
            [0] => KeyRange::From(key),
            end => KeyRange::Between(key, end),
        }
    }

    pub fn start(self) -> &'a [u8] {
        let (KeyRange::One(start) | KeyRange::Between(start, _) | KeyRange::From(start)) = self;
        start
    }

    pub fn contains(self, key: &[u8]) -> bool {
        key >= self.start() && !self.ends_before(key)
    }

    pub fn overlaps(self, other: KeyRange<'_>) -> bool {
        let later_start = self.start().max(other.start());
        self.contains(later_start) && other.contains(later_start)
    }

    /// Whether `key` lies above the whole range.
    pub fn ends_before(self, key: &[u8]) -> bool {
        match self {
            KeyRange::One(only) => key > only,
            KeyRange::Between(_, end) => key >= end,
            KeyRange::From(_) => false,
        }
    }
}

/// The `range_end` that selects every key beginning with `prefix`.
pub fn prefix_end(prefix: &[u8]) -> Vec<u8> {
    match prefix.iter().rposition(|&byte| byte < 0xff) {
        Some(last) => [&prefix[..last], &[prefix[last] + 1]].concat(),
        None => vec![0],
    }
}
