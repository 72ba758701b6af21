//! The keys that one user may read and write, through all their roles.

use bytes::Bytes;
use retcd_formats::KeyRange;
use retcd_formats::authpb::{Permission, permission};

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
    /// Sorted by their start.
    spans: Vec<Span>,
    /// In the order of the user's roles.
    granted: Vec<(Bytes, End<Bytes>)>,
}

#[derive(Clone, Debug)]
struct Span {
    start: Bytes,
    /// The furthest end of this span and all before it.
    end: End<Bytes>,
    /// How far the spans reach from here without a gap.
    reach: End<Bytes>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum End<Key> {
    Before(Key),
    Never,
}

impl End<Bytes> {
    fn as_slice(&self) -> End<&[u8]> {
        match self {
            End::Before(key) => End::Before(key),
            End::Never => End::Never,
        }
    }
}

impl KeySet {
    fn new<'a>(permissions: impl Iterator<Item = &'a Permission>) -> KeySet {
        let span = |permission: &Permission| {
            let end = match KeyRange::new(&permission.key, &permission.range_end) {
                KeyRange::One(key) => End::Before([key, b"\0"].concat().into()),
                KeyRange::Between(..) => End::Before(permission.range_end.clone()),
                KeyRange::From(_) => End::Never,
            };
            Span { start: permission.key.clone(), reach: end.clone(), end }
        };
        let mut spans: Vec<_> = permissions.map(span).collect();
        let granted = spans.iter().map(|span| (span.start.clone(), span.end.clone())).collect();
        spans.sort_by(|a, b| a.start.cmp(&b.start));
        for at in 1..spans.len() {
            spans[at].end = spans[at].end.clone().max(spans[at - 1].end.clone());
        }
        for at in (0..spans.len()).rev() {
            let next =
                spans.get(at + 1).filter(|next| End::Before(&next.start[..]) <= spans[at].end.as_slice());
            spans[at].reach = next.map_or(&spans[at].end, |next| &next.reach).clone();
        }
        KeySet { spans, granted }
    }

    pub fn covers(&self, range: KeyRange<'_>) -> bool {
        let not_after_start = &self.spans[..self.spans.partition_point(|span| span.start <= range.start())];
        let around_start =
            not_after_start.last().filter(|span| span.end.as_slice() > End::Before(range.start()));
        match range {
            KeyRange::One(_) => around_start.is_some(),
            KeyRange::From(_) => around_start.is_some_and(|span| span.reach == End::Never),
            KeyRange::Between(start, end) if start >= end => {
                around_start.is_some() && self.finds_backwards(start, end)
            }
            KeyRange::Between(_, end) => {
                around_start.is_some_and(|span| span.reach.as_slice() >= End::Before(end))
            }
        }
    }

    /// Such a range holds no keys, but its verdict decides whether a transaction's writes happen. etcd
    /// looks for a grant around `start`, and never looks beneath one that lies between the two ends.
    fn finds_backwards(&self, start: &[u8], end: &[u8]) -> bool {
        let parents = super::shape::parents(&self.granted);
        let passes_start = |at: usize| self.granted[at].1.as_slice() > End::Before(start);
        let is_between = |at: usize| self.granted[at].0 >= end && !passes_start(at);
        (0..self.granted.len())
            .filter(|&at| self.granted[at].0 <= start && passes_start(at))
            .any(|at| !std::iter::successors(parents[at], |&above| parents[above]).any(is_between))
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
            let (granted, asked): (Vec<_>, _) = ((0..3).map(|_| random_span()).collect(), random_span());
            let holds =
                |p: &Permission, key: &str| KeyRange::new(&p.key, &p.range_end).contains(key.as_bytes());
            let expected =
                keys.iter().filter(|key| holds(&asked, key)).all(|key| granted.iter().any(|p| holds(p, key)));
            assert_eq!(
                KeySet::new(granted.iter()).covers(KeyRange::new(&asked.key, &asked.range_end)),
                expected
            );
        });
    }
}
