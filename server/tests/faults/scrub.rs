//! The scrub reads the db and the log in the background, and reports damage without stopping the member.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use retcd_formats::etcdserverpb::{AlarmRequest, DefragmentRequest};
use retcd_testkit::wait_until;

use crate::server::{Server, put, range};

/// The newest file with this extension in a folder of the member.
fn newest(server: &Server, folder: &str, extension: &str) -> PathBuf {
    let entries = std::fs::read_dir(server.member.data_dir().join("member").join(folder)).unwrap();
    let files = entries.map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|found| found == extension)).max().unwrap()
}

fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    std::fs::File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

#[test]
fn the_scrub_reports_damage_that_no_request_has_met_and_stops_nothing() {
    let server = Server::start(&["--scrub-interval=200ms"]);
    for n in 0..200 {
        server.answer(server.kv().put(put(&format!("key{n:03}"), vec![0; 500])));
    }
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    let scrubs = || server.member.log().matches("finished scrub").count();
    let before = scrubs();
    wait_until("the new db has been scrubbed", || (scrubs() > before + 1).then_some(()));
    assert_eq!(server.metric("retcd_scrub_problems"), 0.0);

    let at =
        std::fs::read(server.member.db()).unwrap().windows(6).position(|bytes| bytes == b"key050").unwrap();
    overwrite(&server.member.db(), at as u64 / 4096 * 4096, &[0; 16]);
    server.member.wait_for_log("the scrub found damage");
    wait_until("the metric is set", || (server.metric("retcd_scrub_problems") == 1.0).then_some(()));
    let named = wait_until("the keys are named", || {
        let log = server.member.log();
        let is_whole = |line: &&str| line.ends_with('\n') && line.contains("holds revisions of these keys");
        log.split_inclusive('\n').find(is_whole).map(str::to_owned)
    });
    assert!(named.contains("key050") && !named.contains("key030") && !named.contains("key070"), "{named}");
    server.answer(server.kv().put(put("later", "v")));
    assert_eq!(server.answer(server.maintenance().alarm(AlarmRequest::default())).alarms, []);
}

#[test]
fn an_idle_member_outlives_damage_to_the_segment_in_use() {
    let server = Server::start(&["--scrub-interval=100ms", "--max-wals=0"]);
    for n in 0..20 {
        server.answer(server.kv().put(put(&format!("key{n:02}"), vec![b'v'; 500])));
    }
    let segment = newest(&server, "wal", "wal");
    overwrite(&segment, 4096, b"not what was here");
    server.member.wait_for_log("a snapshot has replaced the damaged part of the log");
    assert!(server.metric("retcd_scrub_damaged_log_files_total") >= 1.0);
    assert!(!segment.exists() && segment.with_extension("wal.damaged").exists());

    let server = server.kill_and_restart();
    assert_eq!(server.answer(server.kv().range(range("key", "kez"))).count, 20);
}

#[test]
fn an_idle_member_outlives_damage_to_its_snap_file() {
    let mut server = Server::start(&["--scrub-interval=100ms"]);
    server.answer(server.kv().put(put("key", "value")));
    // A clean stop takes a snapshot.
    server.member.stop();
    let server = Server::on(server.member, &["--scrub-interval=100ms"]);
    overwrite(&newest(&server, "snap", "snap"), 100, b"garbage");
    server.member.wait_for_log("a snapshot has replaced the damaged part of the log");

    let server = server.kill_and_restart();
    assert_eq!(server.answer(server.kv().range(range("key", ""))).count, 1);
}

#[test]
fn writes_snapshots_and_purges_beside_the_scrub_raise_no_alarm() {
    let server = Server::start(&["--scrub-interval=10ms", "--snapshot-count=5", "--max-snapshots=1"]);
    wait_until("ten scrubs have finished", || {
        for _ in 0..10 {
            server.answer(server.kv().put(put("key", "value")));
        }
        (server.member.log().matches("finished scrub").count() >= 10).then_some(())
    });
    assert_eq!(server.metric("retcd_scrub_damaged_log_files_total"), 0.0);
}

#[test]
fn a_db_above_half_its_quota_is_scrubbed_while_it_grows() {
    let server = Server::start(&["--scrub-interval=100ms", "--quota-backend-bytes=50000000"]);
    // The scrub reads each leaf's first page, so many small values keep it busy for longer than a few large.
    for n in 0..900 {
        server.answer(server.kv().put(put(&format!("key{n:03}"), vec![0; 30_000])));
    }
    let size = || server.metric("etcd_mvcc_db_total_size_in_bytes");
    wait_until("the db is above half its quota", || (size() > 27e6).then_some(()));
    let count = |line| server.member.log().matches(line).count();
    let finished = count("finished scrub");
    let given_up = count("gave up a scrub");
    let size_before = size();

    // The first may have begun earlier, so the second is the one that counts.
    wait_until("two more scrubs have ended", || {
        server.answer(server.kv().put(put("growing", vec![0; 2500])));
        let ended = count("finished scrub") + count("gave up a scrub");
        (ended >= finished + given_up + 2).then_some(())
    });
    assert!(size() > size_before && count("finished scrub") > finished);
}
