//! The log through its public API, as one test program.

mod crashes;
mod damage;
mod fixtures;
mod model;
mod scrub;
mod segments;
mod snapshots;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::{Access, Disk, File, SimDisk};
use retcd_formats::raftpb::{Entry, HardState};
use retcd_formats::walpb::{Metadata, Snapshot};
use retcd_formats::{LogIndex, Term};
use retcd_wal::{Log, Result, Scan, Wal, WalOptions};

const DIR: &str = "/member/wal";
const METADATA: Metadata = Metadata { node_id: Some(7), cluster_id: Some(9) };
const SMALL: WalOptions = WalOptions { segment_bytes: 2048 };

fn create(disk: &SimDisk, options: WalOptions) -> Result<Wal> {
    Wal::create(Arc::new(disk.clone()), DIR.as_ref(), METADATA, &[], None, options)
}

fn scan(disk: &SimDisk) -> Result<Scan> {
    Scan::read(Arc::new(disk.clone()), DIR.as_ref())
}

/// Recovers from the last snapshot, as a server would.
fn reopen(disk: &SimDisk, options: WalOptions) -> Result<Wal> {
    let scan = Scan::read_locked(Arc::new(disk.clone()), DIR.as_ref())?;
    let log = scan.log_after(&scan.snapshots().last().cloned().unwrap_or_default())?;
    scan.resume(log, options)
}

/// One sync for each entry, each committed at once.
fn append_committed(wal: &mut Wal, indexes: Range<u64>) {
    for index in indexes {
        wal.append(&[entry(index, 1, 100)], Some(&hard_state(1, index))).unwrap();
        wal.sync().unwrap();
    }
}

fn entry(index: u64, term: u64, len: usize) -> Entry {
    let data = vec![(index * 7 + term) as u8 | 1; len];
    Entry { r#type: None, term: Some(term), index: Some(index), data: Some(data.into()) }
}

fn entries(indexes: Range<u64>, term: u64) -> Vec<Entry> {
    indexes.map(|index| entry(index, term, 100)).collect()
}

fn hard_state(term: u64, commit: u64) -> HardState {
    HardState { term: Some(term), vote: Some(7), commit: Some(commit) }
}

fn snapshot(index: u64, term: u64) -> Snapshot {
    Snapshot { index: Some(index), term: Some(term), conf_state: None }
}

fn all(log: &Log) -> Vec<Entry> {
    log.entries(log.first_index()..log.last_index() + 1, usize::MAX).unwrap()
}

fn segment_paths(disk: &SimDisk) -> Vec<PathBuf> {
    let names = retcd_wal::segments(disk, DIR.as_ref()).unwrap();
    names.iter().map(|name| Path::new(DIR).join(name.to_string())).collect()
}

fn writable(disk: &SimDisk, path: &Path) -> Box<dyn File> {
    disk.open(path, Access::Write).unwrap()
}
