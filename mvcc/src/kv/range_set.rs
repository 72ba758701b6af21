//! A set of keys that grows by whole ranges, and finds a key in logarithmic time. Validation uses it for the
//! keys that a transaction deletes.

use std::collections::BTreeMap;

use retcd_formats::KeyRange;

/// Maps the start of each range to its end. The ranges do not overlap.
#[derive(Default)]
pub(super) struct KeyRangeSet<'a>(BTreeMap<&'a [u8], RangeEnd<'a>>);

#[derive(Clone, Copy)]
enum RangeEnd<'a> {
    Before(&'a [u8]),
    At(&'a [u8]),
    Never,
}

impl<'a> KeyRangeSet<'a> {
    pub fn add(&mut self, range: KeyRange<'a>) {
        match range {
            KeyRange::One(key) => self.insert(key, RangeEnd::At(key)),
            KeyRange::Between(start, end) if start < end => self.insert(start, RangeEnd::Before(end)),
            KeyRange::Between(..) => {}
            KeyRange::From(start) => self.insert(start, RangeEnd::Never),
        }
    }

    pub fn add_all(&mut self, mut other: KeyRangeSet<'a>) {
        if other.0.len() > self.0.len() {
            std::mem::swap(self, &mut other);
        }
        for (start, end) in other.0 {
            self.insert(start, end);
        }
    }

    pub fn contains(&self, key: &'a [u8]) -> bool {
        self.start_around(key).is_some()
    }

    /// The start of the range that contains `key`, if there is one.
    fn start_around(&self, key: &'a [u8]) -> Option<&'a [u8]> {
        let (start, end) = self.0.range(..=key).next_back()?;
        end.reaches(key).then_some(*start)
    }

    /// Adds a range, and merges it with all that it overlaps.
    fn insert(&mut self, start: &'a [u8], mut end: RangeEnd<'a>) {
        let start = self.start_around(start).unwrap_or(start);
        while let Some((&overlapped, &its_end)) =
            self.0.range(start..).next().filter(|(next, _)| end.reaches(next))
        {
            end = std::cmp::max_by_key(end, its_end, RangeEnd::order);
            self.0.remove(overlapped);
        }
        self.0.insert(start, end);
    }
}

impl<'a> RangeEnd<'a> {
    /// Whether a range with this end reaches as far as `key`.
    fn reaches(&self, key: &[u8]) -> bool {
        self.order() >= RangeEnd::At(key).order()
    }

    /// A sort key for ends: whether it is unbounded, then its key, then whether that key is included.
    fn order(&self) -> (bool, &'a [u8], bool) {
        match *self {
            RangeEnd::Before(key) => (false, key, false),
            RangeEnd::At(key) => (false, key, true),
            RangeEnd::Never => (true, &[], true),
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
        let ranges = [(); 4].map(|()| range());
        let mut halves = [KeyRangeSet::default(), KeyRangeSet::default()];
        for (n, range) in ranges.iter().enumerate() {
            halves[n % 2].add(*range);
        }
        let [mut range_set, other] = halves;
        range_set.add_all(other);
        for key in keys {
            assert_eq!(range_set.contains(key), ranges.iter().any(|range| range.contains(key)));
        }
    });
}
