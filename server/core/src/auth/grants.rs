//! The keys that one user may read and write, through all their roles.
//!
//! The permissions are sorted into spans, so that checking a key or a range takes one binary search.

use bytes::Bytes;
use retcd_formats::authpb::{Permission, permission};
use retcd_formats::{EtcdVersion, KeyRange};

#[derive(Clone, Debug)]
pub(super) struct Grants {
    pub is_root: bool,
    pub read: KeySet,
    pub write: KeySet,
}

impl Grants {
    pub fn new<'a>(is_root: bool, permissions: impl Iterator<Item = &'a Permission> + Clone) -> Grants {
        let of_type = |wanted: permission::Type| {
            let types = [wanted as i32, permission::Type::Readwrite as i32];
            KeySet::new(permissions.clone().filter(move |permission| types.contains(&permission.perm_type)))
        };
        Grants { is_root, read: of_type(permission::Type::Read), write: of_type(permission::Type::Write) }
    }
}

#[derive(Clone, Debug)]
pub(super) struct KeySet {
    /// The permissions that cover at least one key, sorted by their start.
    spans: Vec<GrantSpan>,
    /// All permissions, in the order of the user's roles, including those that cover no key.
    granted: Vec<GrantInterval>,
}

/// A grant as etcd's interval tree holds it. There an empty key stands for "after all keys", also as a
/// start. So a grant from the empty key, which etcd 3.4 stores, covers nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct GrantInterval {
    start: KeyPosition<Bytes>,
    end: KeyPosition<Bytes>,
}

#[derive(Clone, Debug)]
struct GrantSpan {
    start: Bytes,
    /// The furthest end of this span and all before it.
    end: KeyPosition<Bytes>,
    /// How far the spans reach from here without a gap.
    reach: KeyPosition<Bytes>,
}

/// A position among the keys: just before a key, or after all keys.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum KeyPosition<Key> {
    Before(Key),
    AfterAll,
}

impl KeyPosition<Bytes> {
    fn as_slice(&self) -> KeyPosition<&[u8]> {
        match self {
            KeyPosition::Before(key) => KeyPosition::Before(key),
            KeyPosition::AfterAll => KeyPosition::AfterAll,
        }
    }
}

impl GrantInterval {
    fn of(permission: &Permission) -> GrantInterval {
        let start = if permission.key.is_empty() {
            KeyPosition::AfterAll
        } else {
            KeyPosition::Before(permission.key.clone())
        };
        let end = match KeyRange::new(&permission.key, &permission.range_end) {
            KeyRange::One(key) => KeyPosition::Before([key, b"\0"].concat().into()),
            KeyRange::Between(..) => KeyPosition::Before(permission.range_end.clone()),
            KeyRange::From(_) => KeyPosition::AfterAll,
        };
        GrantInterval { start, end }
    }
}

impl KeySet {
    fn new<'a>(permissions: impl Iterator<Item = &'a Permission>) -> KeySet {
        let granted: Vec<_> = permissions.map(GrantInterval::of).collect();
        let mut spans = Vec::new();
        for GrantInterval { start, end } in granted.iter().filter(|interval| interval.start < interval.end) {
            if let KeyPosition::Before(start) = start {
                spans.push(GrantSpan { start: start.clone(), end: end.clone(), reach: end.clone() });
            }
        }
        spans.sort_by(|a, b| a.start.cmp(&b.start));
        for at in 1..spans.len() {
            spans[at].end = spans[at].end.clone().max(spans[at - 1].end.clone());
        }
        for at in (0..spans.len()).rev() {
            let end = &spans[at].end;
            let reach = match spans.get(at + 1) {
                Some(next) if KeyPosition::Before(&next.start[..]) <= end.as_slice() => next.reach.clone(),
                _ => end.clone(),
            };
            spans[at].reach = reach;
        }
        KeySet { spans, granted }
    }

    /// Whether every key of the range is in the set. `version` matters only for a range that ends before it
    /// starts.
    pub fn covers(&self, range: KeyRange<'_>, version: EtcdVersion) -> bool {
        let not_after_start = &self.spans[..self.spans.partition_point(|span| span.start <= range.start())];
        let around_start =
            not_after_start.last().filter(|span| span.end.as_slice() > KeyPosition::Before(range.start()));
        match range {
            KeyRange::One(_) => around_start.is_some(),
            KeyRange::From(_) => around_start.is_some_and(|span| span.reach == KeyPosition::AfterAll),
            KeyRange::Between(start, end) if start >= end => {
                around_start.is_some() && self.covers_reversed_range(start, end, version)
            }
            KeyRange::Between(_, end) => {
                around_start.is_some_and(|span| span.reach.as_slice() >= KeyPosition::Before(end))
            }
        }
    }

    /// Whether etcd permits a range that ends before it starts. Such a range holds no keys, but the answer
    /// decides whether a transaction's writes happen. etcd searches its interval tree for a grant around
    /// `start`, and never looks beneath a grant that lies between the two ends.
    fn covers_reversed_range(&self, start: &[u8], end: &[u8], version: EtcdVersion) -> bool {
        let parents = if version.orders_grants_by_end() {
            super::shape::parents(&self.granted)
        } else {
            super::shape::parents(&Vec::from_iter(self.granted.iter().map(|interval| &interval.start)))
        };
        let starts_in_time = |at: usize| self.granted[at].start.as_slice() <= KeyPosition::Before(start);
        let passes_start = |at: usize| self.granted[at].end.as_slice() > KeyPosition::Before(start);
        let is_between = |at: usize| {
            self.granted[at].start.as_slice() >= KeyPosition::Before(end)
                && starts_in_time(at)
                && !passes_start(at)
        };
        let is_hidden = |at: usize| {
            let mut ancestors = std::iter::successors(parents[at], |&above| parents[above]);
            ancestors.any(is_between)
        };
        (0..self.granted.len()).any(|at| starts_in_time(at) && passes_start(at) && !is_hidden(at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_covered_if_each_of_its_keys_is() {
        // Spans begin and end only at these keys, so testing them tests every key.
        let keys = ["a", "a\0", "b", "b\0", "c", "c\0", "d", "d\0"];
        retcd_testkit::for_seeds(300, |rng| {
            let mut random_span = || {
                let start = rng.usize(..4) * 2;
                let end = ["", "\0", keys[rng.usize(start + 1..8)]][rng.usize(..3)];
                Permission { perm_type: 0, key: keys[start].into(), range_end: end.into() }
            };
            let granted: Vec<_> = (0..3).map(|_| random_span()).collect();
            let asked = random_span();
            let holds =
                |p: &Permission, key: &str| KeyRange::new(&p.key, &p.range_end).contains(key.as_bytes());
            let expected =
                keys.iter().filter(|key| holds(&asked, key)).all(|key| granted.iter().any(|p| holds(p, key)));
            let asked = KeyRange::new(&asked.key, &asked.range_end);
            assert_eq!(KeySet::new(granted.iter()).covers(asked, EtcdVersion::NEWEST), expected);
        });
    }

    #[test]
    fn a_grant_from_the_empty_key_covers_nothing() {
        for end in ["", "\0", "z"] {
            let granted = [Permission { perm_type: 0, key: "".into(), range_end: end.into() }];
            for asked in [KeyRange::One(b"a"), KeyRange::From(b"\0"), KeyRange::Between(b"b", b"a")] {
                assert!(!KeySet::new(granted.iter()).covers(asked, EtcdVersion::V3_4), "{end:?} {asked:?}");
            }
        }
    }
}
