//! Seeded histories of appends, overwrites, snapshots, purges and restarts, compared with a `Vec`.

use prost::Message;
use retcd_testkit::for_seeds;

use crate::*;

#[test]
fn the_log_follows_the_model() {
    for_seeds(12, |rng| {
        run_history(rng);
    });
}

#[test]
fn the_same_calls_write_the_same_bytes() {
    for_seeds(1, |rng| assert!(run_history(&mut rng.clone()).contents() == run_history(rng).contents()));
}

fn run_history(rng: &mut fastrand::Rng) -> SimDisk {
    let disk = SimDisk::new();
    let options = WalOptions { segment_bytes: [512, 20_000, 400_000][rng.usize(..3)] };
    let mut wal = create(&disk, options).unwrap();
    // Entry i is at i - 1.
    let mut model: Vec<Entry> = Vec::new();
    let mut term = 1;
    let mut commit = 0;
    let mut snapshot_index = LogIndex::ZERO;
    for _ in 0..80 {
        match rng.u8(..12) {
            0 => {
                wal.sync().unwrap();
                drop(wal);
                disk.crash(rng.u64(..));
                wal = reopen(&disk, options).unwrap();
                assert_eq!(wal.log().first_index(), snapshot_index + 1);
            }
            1 if commit > 0 => {
                snapshot_index = LogIndex(commit);
                wal.append_snapshot(&snapshot(commit, model[commit as usize - 1].term())).unwrap();
                wal.sync().unwrap();
                wal.release_before(snapshot_index);
                wal.purge(rng.usize(..4)).unwrap();
            }
            choice => {
                if choice < 4 {
                    term += 1;
                    model.truncate(rng.usize(commit as usize..=model.len()));
                }
                let first = model.len() as u64 + 1;
                let len_max = [10, 300, 9000][rng.usize(..3)];
                let batch: Vec<_> = (first..first + rng.u64(1..12))
                    .map(|index| entry(index, term, rng.usize(..len_max)))
                    .collect();
                model.extend_from_slice(&batch);
                commit = rng.u64(commit..=model.len() as u64).min(commit + 8);
                wal.append(&batch, Some(&hard_state(term, commit))).unwrap();
                if rng.bool() {
                    wal.sync().unwrap();
                } else {
                    wal.flush().unwrap();
                }
            }
        }
        assert!(wal.log().first_index() <= snapshot_index + 1);
        probe(wal.log(), &model, rng);
    }
    assert!(all(wal.log()) == model[wal.log().first_index().0 as usize - 1..]);
    disk
}

fn probe(log: &Log, model: &[Entry], rng: &mut fastrand::Rng) {
    let first = log.first_index().0;
    let last = log.last_index().0;
    assert_eq!(last, model.len() as u64);
    let index = rng.u64(..last + 2);
    let term =
        if index == 0 { Some(Term::ZERO) } else { model.get(index as usize - 1).map(Entry::raft_term) };
    assert_eq!(log.term(LogIndex(index)), term.filter(|_| index + 1 >= first));

    let start = rng.u64(first..=last + 1);
    let end = rng.u64(start..=last + 1);
    let bytes_max = rng.usize(..30_000);
    let mut bytes = 0;
    let expected = model[start as usize - 1..end as usize - 1].iter().take_while(|entry| {
        bytes += entry.encoded_len();
        bytes <= bytes_max || entry.index() == start
    });
    assert!(log.entries(LogIndex(start)..LogIndex(end), bytes_max).unwrap().iter().eq(expected));
}
