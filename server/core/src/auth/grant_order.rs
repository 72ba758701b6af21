//! The order of a role's permissions.
//!
//! etcd appends a new permission and sorts the list by key, with a sort that is not stable. The order of
//! permissions with the same key is stored, and decides which of them a later grant replaces. So every
//! member must arrive at Go's order.
//!
//! For a sorted list plus one item, Go does a plain insertion unless the list has 13 to 49 items. Only for
//! those does this module retrace the moves of its pattern-defeating quicksort.

use std::ops::Range;

/// The lengths at which Go partitions a list. Shorter ones get an insertion sort. In longer ones it
/// notices that a single item is out of place.
const PARTITIONED_LENGTHS: Range<usize> = 13..50;

/// Whether every build of etcd gives the order that [`insert`] gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum OrderAgreement {
    AllBuilds,
    /// The sort shuffled some items, as it does when many keys are equal. Go 1.24 changed the generator
    /// that picks them, and retcd follows the newer one.
    SinceGo124,
}

/// A part of the list that is yet to be sorted, with what is known of the partition that made it.
struct UnsortedPart {
    span: Range<usize>,
    was_lopsided: bool,
    had_swaps: bool,
}

/// Inserts `new` into `list`, which must be sorted by `key`, and leaves equal keys in the order that Go's
/// sort gives them.
pub(super) fn insert<T>(list: &mut Vec<T>, new: T, key: impl Fn(&T) -> &[u8]) -> OrderAgreement {
    if !PARTITIONED_LENGTHS.contains(&(list.len() + 1)) {
        let place = list.partition_point(|held| key(held) <= key(&new));
        list.insert(place, new);
        return OrderAgreement::AllBuilds;
    }
    list.push(new);
    let mut agreement = OrderAgreement::AllBuilds;
    let mut parts = vec![UnsortedPart::fresh(0..list.len())];
    // Go turns to a heap sort after as many lopsided partitions in a row as the length has bits. A search
    // of eight million lists of this shape found none that gets so far.
    while let Some(part) = parts.pop() {
        let items = &mut list[part.span.clone()];
        if items.len() < PARTITIONED_LENGTHS.start {
            items.sort_by(|a, b| key(a).cmp(key(b)));
        } else if part.was_lopsided {
            agreement = OrderAgreement::SinceGo124;
            shuffle_middle(items);
            parts.extend(part.divide(list, &key));
        } else if part.had_swaps || !items.is_sorted_by_key(&key) {
            parts.extend(part.divide(list, &key));
        }
    }
    agreement
}

impl UnsortedPart {
    fn fresh(span: Range<usize>) -> UnsortedPart {
        UnsortedPart { span, was_lopsided: false, had_swaps: false }
    }

    /// Partitions this part around the median of its quartiles, and returns what is left to sort.
    fn divide<T>(self, list: &mut [T], key: &impl Fn(&T) -> &[u8]) -> Vec<UnsortedPart> {
        let Range { start, end } = self.span;
        let mut quartiles = [1, 2, 3].map(|quarter| start + (end - start) / 4 * quarter);
        quartiles.sort_by_key(|&at| key(&list[at]));
        list.swap(start, quartiles[1]);
        let pivot = key(&list[start]).to_vec();

        // Nothing in a part is smaller than the item before it. So if that equals the pivot, the items
        // that equal the pivot are the part's smallest, and are done once they are at its front.
        let repeats_last_pivot = start > 0 && key(&list[start - 1]) == pivot;
        if repeats_last_pivot {
            let (equal, _) = move_to_front(&mut list[start + 1..end], |item| key(item) == pivot);
            return vec![UnsortedPart { span: start + 1 + equal..end, ..self }];
        }

        let (smaller, had_swaps) = move_to_front(&mut list[start + 1..end], |item| key(item) < &pivot[..]);
        let middle = start + smaller;
        list.swap(start, middle);
        let mut shorter = middle + 1..end;
        let mut longer = start..middle;
        if longer.len() <= shorter.len() {
            std::mem::swap(&mut shorter, &mut longer);
        }
        // The pivot counts as part of the upper side.
        let was_lopsided = smaller.min(end - middle) < (end - start) / 8;
        vec![UnsortedPart::fresh(shorter), UnsortedPart { span: longer, was_lopsided, had_swaps }]
    }
}

/// Exchanges the first item that is not wanted with the last that is, until the wanted ones lead.
/// Returns how many there are, and whether any had to move.
fn move_to_front<T>(items: &mut [T], is_wanted: impl Fn(&T) -> bool) -> (usize, bool) {
    let count = items.iter().filter(|item| is_wanted(item)).count();
    let (front, back) = items.split_at_mut(count);
    let misplaced_in_front = front.iter_mut().filter(|item| !is_wanted(item));
    let misplaced_at_back = back.iter_mut().rev().filter(|item| is_wanted(item));
    let mut had_swaps = false;
    for (unwanted, wanted) in misplaced_in_front.zip(misplaced_at_back) {
        std::mem::swap(unwanted, wanted);
        had_swaps = true;
    }
    (count, had_swaps)
}

/// Exchanges the three items around the middle with others, picked by a xorshift that the length seeds.
fn shuffle_middle<T>(items: &mut [T]) {
    let len = items.len();
    let middle = len / 4 * 2;
    let modulus = (len as u64 + 1).next_power_of_two();
    let mut random = len as u64;
    for at in middle - 1..=middle + 1 {
        random ^= random << 13;
        random ^= random >> 7;
        random ^= random << 17;
        items.swap(at, (random % modulus) as usize % len);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `runs` gives the keys of the sorted list, each with its count. Returns the old place of each item.
    fn order_after(runs: &[(u8, usize)], new: u8) -> (Vec<usize>, OrderAgreement) {
        let keys = runs.iter().flat_map(|&(key, count)| std::iter::repeat_n([key], count));
        let mut list: Vec<_> = keys.zip(0..).collect();
        let new = ([new], list.len());
        let agreement = insert(&mut list, new, |(key, _)| key);
        (list.into_iter().map(|(_, place)| place).collect(), agreement)
    }

    // The expected orders are those that Go 1.26 gives.
    #[test]
    fn two_grants_on_each_of_eight_keys_change_places_as_in_go() {
        let pairs = Vec::from_iter((0..8).map(|key| (key, 2)));
        let expected = vec![16, 1, 0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        assert_eq!(order_after(&pairs, 0), (expected, OrderAgreement::AllBuilds));
    }

    #[test]
    fn many_grants_on_one_key_are_shuffled_as_in_go() {
        let expected = vec![
            0, 1, 2, 48, 24, 19, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 28, 18, 27, 20, 21, 22, 23, 4, 25,
            5, 26, 17, 29, 30, 3, 31, 33, 34, 35, 36, 37, 38, 32, 41, 40, 42, 43, 44, 45, 46, 47, 39,
        ];
        assert_eq!(
            order_after(&[(2, 3), (4, 28), (6, 8), (8, 9)], 3),
            (expected, OrderAgreement::SinceGo124)
        );
    }

    #[test]
    fn short_and_long_lists_keep_their_order() {
        for count in [11, 49] {
            let expected = Vec::from_iter(std::iter::once(count).chain(0..count));
            assert_eq!(order_after(&[(1, count)], 0), (expected, OrderAgreement::AllBuilds));
        }
    }
}
