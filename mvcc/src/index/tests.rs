//! Checks the index against a model that keeps every record of every key in a plain map.

use std::collections::BTreeMap;

use fastrand::Rng;
use retcd_formats::{Revision, RowRevision};

use super::*;

#[derive(Clone, Default)]
struct IndexModel(BTreeMap<Vec<u8>, Vec<IndexRecord>>);

impl IndexModel {
    fn live(&self, range: KeyRange<'_>, main: Revision) -> Vec<(Vec<u8>, IndexRecord)> {
        let state =
            |records: &[IndexRecord]| query::live(records.iter().rfind(|r| r.revision.main <= main).copied());
        let in_range = self.0.iter().filter(|(key, _)| range.contains(key));
        in_range.filter_map(|(key, records)| Some((key.clone(), state(records)?))).collect()
    }
}

fn random_key(rng: &mut Rng, keys: u32) -> Vec<u8> {
    let number = if rng.u8(..4) == 0 { rng.u32(..3) } else { rng.u32(..keys) };
    let padding = if number % 97 == 96 { 3000 } else { number as usize % 3 };
    [format!("/{}/{number}", number % 5).as_bytes(), &vec![0xff; padding]].concat()
}

fn check(
    index: &Index,
    model: &IndexModel,
    revisions: std::ops::RangeInclusive<Revision>,
    rng: &mut Rng,
    keys: u32,
) {
    let a = random_key(rng, keys);
    let b = random_key(rng, keys);
    let main = Revision(rng.i64(revisions.start().0..=revisions.end().0));
    for range in [KeyRange::One(&a), KeyRange::Between(&a, &b), KeyRange::From(&b), KeyRange::ALL] {
        let mut seen = Vec::new();
        let _ = index.scan::<()>(range, main, |key, record| {
            seen.push((key.to_vec(), record));
            ControlFlow::Continue(())
        });
        assert_eq!(seen, model.live(range, main));
        assert_eq!(index.count(range, main), seen.len() as i64);
        let records = model.0.iter().filter(|(key, _)| range.contains(key)).flat_map(|(_, records)| records);
        let window = main.next()..main + 300;
        let mut changes: Vec<_> = records
            .map(|record| record.row_key())
            .filter(|row| window.contains(&row.revision.main))
            .collect();
        changes.sort_unstable();
        if let Some(first) = changes.first() {
            let key = index.key_of(range, first.revision).unwrap();
            assert!(model.0[&key].iter().any(|record| record.revision == first.revision));
        }
        assert_eq!(index.changes_in(range, window, 100), (changes.len() <= 100).then_some(changes));
    }
}

/// Returns the number of records, having checked every summary against its node.
fn audit(subtree: &Subtree) -> usize {
    // `liveness_changed_at` is only a bound, which `check` holds against the model.
    let fresh = Subtree::new((*subtree.node).clone()).summary;
    assert_eq!(
        subtree.summary,
        summary::SubtreeSummary { liveness_changed_at: subtree.summary.liveness_changed_at, ..fresh }
    );
    match &*subtree.node {
        IndexNode::Leaf(leaf) => (0..leaf.keys.len()).map(|at| leaf.history(at).newest_first().count()).sum(),
        IndexNode::Branch(branch) => branch.children.iter().map(audit).sum(),
    }
}

#[test]
fn agrees_with_a_model_through_pruning_rebuilds_and_snapshots() {
    retcd_testkit::for_seeds(6, |rng| {
        let keys = [10, 300, 4000][rng.usize(..3)];
        let mut index = Index::default();
        let mut model = IndexModel::default();
        let mut compacted = Revision::FIRST;
        let mut snapshot = (index.clone(), model.clone(), Revision::FIRST..=Revision::FIRST);
        for main in (2..12_000).map(Revision) {
            let key = random_key(rng, keys);
            let revision = RowRevision { main, sub: rng.i64(..200).max(0) };
            let before = index.get(&key, main);
            let deletes_percent = if main.0 / 3000 % 2 == 0 { 10 } else { 95 };
            let record = match before {
                Some(_) if rng.u8(..100) < deletes_percent => IndexRecord::tombstone(revision),
                Some(before) => IndexRecord { revision, version: before.version + 1, ..before },
                None => IndexRecord { revision, create_revision: main, version: 1, tombstone: false },
            };
            index.append(&key, |_| record);
            model.0.entry(key).or_default().push(record);
            match rng.u32(..3000) {
                0 => compacted = Revision(rng.i64(compacted.0..=main.0)),
                1 => {
                    let mut builder = IndexBuilder::default();
                    for (key, records) in &model.0 {
                        builder.push(key, records);
                    }
                    index = builder.finish();
                }
                2..100 => index.prune(compacted, 3),
                100..110 => {
                    check(&snapshot.0, &snapshot.1, snapshot.2, rng, keys);
                    check(&index, &model, compacted..=main, rng, keys);
                    audit(&index.root);
                    snapshot = (index.clone(), model.clone(), compacted..=main);
                }
                _ => {}
            }
        }
        index.prune(Revision(12_000), usize::MAX);
        assert!(!index.is_prunable(Revision(12_000)));
        assert_eq!(audit(&index.root), model.live(KeyRange::ALL, Revision(12_000)).len());
    });
}

#[test]
fn only_creating_and_deleting_make_an_older_count_descend() {
    let record = |main, tombstone| IndexRecord {
        revision: RowRevision::first_of(main),
        tombstone,
        ..IndexRecord::default()
    };
    let mut index = Index::default();
    for (main, tombstone, liveness_changed_at) in
        [(2, false, 2), (3, false, 2), (4, true, 4), (5, false, 5), (6, false, 5)]
    {
        index.append(b"key", |_| record(Revision(main), tombstone));
        assert_eq!(index.root.summary.liveness_changed_at, Revision(liveness_changed_at));
        assert_eq!(
            Subtree::new((*index.root.node).clone()).summary.liveness_changed_at,
            Revision(liveness_changed_at)
        );
    }
}
