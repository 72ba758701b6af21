//! The scrub reads the db in the background, and reports damage without stopping the member.

use std::os::unix::fs::FileExt;

use retcd_formats::etcdserverpb::{AlarmRequest, DefragmentRequest};
use retcd_testkit::wait_until;

use crate::server::{Server, put};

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
    let db = std::fs::File::options().write(true).open(server.member.db()).unwrap();
    db.write_all_at(&[0; 16], at as u64 / 4096 * 4096).unwrap();
    server.member.wait_for_log("the scrub found damage");
    wait_until("the metric is set", || (server.metric("retcd_scrub_problems") == 1.0).then_some(()));
    server.answer(server.kv().put(put("later", "v")));
    assert_eq!(server.answer(server.maintenance().alarm(AlarmRequest::default())).alarms, []);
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
        server.answer(server.kv().put(put("growing", vec![0; 5000])));
        let ended = count("finished scrub") + count("gave up a scrub");
        (ended >= finished + given_up + 2).then_some(())
    });
    assert!(size() > size_before && count("finished scrub") > finished);
}
