//! A data dir that real etcd wrote, with what it served and what an operator might have kept of it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::OsDisk;
use retcd_formats::LogIndex;
use retcd_formats::etcdserverpb::PutRequest;
use retcd_interop::{Client, Served, output_of, start, write_randomly};
use retcd_testkit::{Member, command, peer, wait_until};
use retcd_wal::{RecordContent, SegmentReader, Wal, WalOptions};

use crate::damage::segments;
use crate::{copy_dir, utl};

/// Snapshots fall at about entries 150 and 300, and the log ends at about 420.
const SNAPSHOT_COUNT: &str = "--snapshot-count=150";
/// This index lies between the first snapshot and the oldest copy of the db.
const PURGED_BELOW_INDEX: LogIndex = LogIndex(175);
const SEGMENT_BYTES: u64 = 4000;

pub struct Specimen {
    pub version: &'static str,
    pub served: Served,
    member: Member,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Log {
    /// As etcd left it: one segment, from the first entry on.
    Whole,
    /// In small segments, the first of which are gone, as they are in any cluster of some age.
    Purged,
}

impl Specimen {
    pub fn grow(version: &'static str, rng: &mut fastrand::Rng) -> Specimen {
        let mut member = Member::new();
        start(&mut member, &peer(version, "etcd"), version, &[SNAPSHOT_COUNT]);
        let client = Client::of(&member);
        let scratch = member.scratch().to_owned();
        write_randomly(&client, rng, 190);
        keep_db(&mut member, &scratch.join("old.db"));
        write_randomly(&client, rng, 60);
        let mut etcdctl = command(&peer(version, "etcdctl"));
        output_of(
            etcdctl
                .args(["--endpoints", &member.client_url(), "snapshot", "save"])
                .arg(scratch.join("backup.db")),
        );
        write_randomly(&client, rng, 110);
        // Enough for several leaves above the last compaction.
        let put = |number: usize| {
            let key = format!("/late/{number}");
            let value = format!("value {number:03} ").repeat(40);
            client.answer(client.kv().put(PutRequest {
                key: key.into(),
                value: value.into(),
                ..Default::default()
            }));
        };
        for number in 0..50 {
            put(number);
        }
        keep_db(&mut member, &scratch.join("lagging.db"));
        for number in 50..55 {
            put(number);
        }
        keep_db(&mut member, &scratch.join("last.db"));
        let served = Served::by(&member);
        member.kill();
        Specimen { version, served, member }
    }

    /// `old.db` is from before the last snapshot, `lagging.db` lacks five puts, and `backup.db` lies between.
    pub fn kept(&self, name: &str) -> PathBuf {
        self.member.scratch().join(name)
    }

    /// Returns a stopped member on a copy of the dir.
    pub fn copy(&self, log: Log) -> Member {
        let member = Member::new();
        copy_dir(self.member.data_dir(), member.data_dir());
        if log == Log::Purged {
            purge(&member.data_dir().join("member/wal"));
        }
        member
    }

    /// Runs etcd on the member's dir for long enough to record what it serves.
    pub fn serve(&self, member: &mut Member) -> Served {
        start(member, &peer(self.version, "etcd"), self.version, &[]);
        let served = Served::by(member);
        member.kill();
        served
    }
}

/// Copies the db once it has reached the member's revision. etcd commits its db only every 100 ms.
fn keep_db(member: &mut Member, to: &Path) {
    let revision = Client::of(member).revision();
    wait_until("the db is up to date", || {
        member.pause();
        copy_dir(&member.db(), to);
        member.resume();
        (utl("check", to, "", &[]).json["standing"]["revision"] == revision).then_some(())
    });
}

/// Rewrites the log in small segments, and removes those that etcd would have purged.
fn purge(dir: &Path) {
    let frames = SegmentReader::open(&OsDisk, &segments(dir)[0]).unwrap();
    let contents = Vec::from_iter(frames.map(|frame| frame.unwrap().decode().unwrap()));
    let [RecordContent::Crc(_), RecordContent::Metadata(metadata), RecordContent::Snapshot(_), rest @ ..] =
        &contents[..]
    else {
        panic!("the log begins with {:?}", &contents[..3]);
    };
    fs::remove_dir_all(dir).unwrap();
    let options = WalOptions { segment_bytes: SEGMENT_BYTES };
    let mut wal = Wal::create(Arc::new(OsDisk), dir, *metadata, &[], None, options).unwrap();
    for (number, content) in rest.iter().enumerate() {
        match content {
            RecordContent::Entry(entry) => wal.append(std::slice::from_ref(entry), None),
            RecordContent::HardState(state) => wal.append(&[], Some(state)),
            RecordContent::Snapshot(record) => wal.append_snapshot(record),
            other => panic!("{other:?} in mid-segment"),
        }
        .unwrap();
        // The last records are not synced, so that the last segment holds some entries.
        if number % 8 == 0 && number + 30 < rest.len() {
            wal.sync().unwrap();
        } else {
            wal.flush().unwrap();
        }
    }
    let names = retcd_wal::segments(&OsDisk, dir).unwrap();
    let purged = &names[..names.iter().rposition(|name| name.index < PURGED_BELOW_INDEX).unwrap()];
    assert!(!purged.is_empty());
    for name in purged {
        fs::remove_file(dir.join(name.to_string())).unwrap();
    }
}
