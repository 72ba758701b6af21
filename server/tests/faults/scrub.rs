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
