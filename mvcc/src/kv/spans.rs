//! A set of keys that grows by whole ranges, and answers for one key in logarithmic time.

use std::collections::BTreeMap;

use retcd_formats::KeyRange;

/// Disjoint spans by their start.
#[derive(Default)]
pub(super) struct Spans<'a>(BTreeMap<&'a [u8], End<'a>>);

#[derive(Clone, Copy)]
enum End<'a> {
    Before(&'a [u8]),
    At(&'a [u8]),
    Never,
}

impl<'a> Spans<'a> {
    pub fn add(&mut self, range: KeyRange<'a>) {
        match range {
            KeyRange::One(key) => self.insert(key, End::At(key)),
            KeyRange::Between(start, end) if start < end => self.insert(start, End::Before(end)),
            KeyRange::Between(..) => {}
            KeyRange::From(start) => self.insert(start, End::Never),
        }
    }

    pub fn add_all(&mut self, mut other: Spans<'a>) {
        if other.0.len() > self.0.len() {
            std::mem::swap(self, &mut other);
        }
        other.0.into_iter().for_each(|(start, end)| self.insert(start, end));
    }

    pub fn contains(&self, key: &'a [u8]) -> bool {
        self.start_around(key).is_some()
    }

    fn start_around(&self, key: &'a [u8]) -> Option<&'a [u8]> {
        self.0.range(..=key).next_back().filter(|(_, end)| end.passes(key)).map(|(start, _)| *start)
    }

    fn insert(&mut self, start: &'a [u8], mut end: End<'a>) {
        let start = self.start_around(start).unwrap_or(start);
        while let Some((&overlapped, &its_end)) =
            self.0.range(start..).next().filter(|(next, _)| end.passes(next))
        {
            end = std::cmp::max_by_key(end, its_end, End::order);
            self.0.remove(overlapped);
        }
        self.0.insert(start, end);
    }
}

impl<'a> End<'a> {
    fn passes(&self, key: &[u8]) -> bool {
        self.order() >= End::At(key).order()
    }

    fn order(&self) -> (bool, &'a [u8], bool) {
        match *self {
            End::Before(key) => (false, key, false),
            End::At(key) => (false, key, true),
            End::Never => (true, &[], true),
        }
    }
}

#[test]
fn it_holds_the_keys_of_all_its_ranges_and_no_others() {
    let keys: [&[u8]; 8] = [b"a", b"a\0", b"b", b"c", b"c\0", b"d", b"e", b"f"];
    retcd_testkit::for_seeds(300, |rng| {
        let mut range = || {
            KeyRange::new(
                keys[rng.usize(..8)],
                [b"", &b"\0"[..], keys[rng.usize(..8)], keys[rng.usize(..8)]][rng.usize(..4)],
            )
        };
        let (ranges, mut halves) = ([(); 4].map(|()| range()), [Spans::default(), Spans::default()]);
        ranges.iter().enumerate().for_each(|(n, range)| halves[n % 2].add(*range));
        let [mut spans, other] = halves;
        spans.add_all(other);
        keys.iter()
            .for_each(|key| assert_eq!(spans.contains(key), ranges.iter().any(|range| range.contains(key))));
    });
}
