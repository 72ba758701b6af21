//! The leader's periodic hash check counts only the peers whose hashes it could compare with its own.

use std::io::{Read, Write};

use retcd_interop::cluster::{Cluster, RETCD};
use retcd_testkit::wait_until;

#[test]
fn a_peer_that_cannot_be_compared_is_not_counted_as_checked() {
    let mut cluster = Cluster::of(&[RETCD; 3], &["--corrupt-check-time=200ms"]);
    cluster.make_leader(0);
    cluster[2].kill();
    cluster.write(0, 1);
    cluster[0].wait_for_log("cannot compare hashes with a peer");
    cluster[0].wait_for_log("\"number-of-peers-checked\":1");
}

#[test]
fn a_peer_at_another_compaction_is_neither_passed_nor_blamed() {
    let mut cluster = Cluster::of(&[RETCD; 3], &["--corrupt-check-time=200ms"]);
    cluster.make_leader(0);
    cluster.write(0, 1);
    cluster[2].kill();
    let stand_in = std::net::TcpListener::bind(cluster[2].peer_address()).unwrap();
    stand_in.set_nonblocking(true).unwrap();
    let body = r#"{"header":{"revision":2},"hash":1,"compact_revision":1}"#;
    let answer =
        format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    let since = wait_until("a check has met the other compaction", || {
        for mut caller in stand_in.incoming().map_while(Result::ok) {
            caller.set_read_timeout(Some(std::time::Duration::from_secs(1))).unwrap();
            let mut head = [0; 4096];
            if caller.read(&mut head).is_ok() && head.starts_with(b"GET /members/hashkv") {
                _ = caller.write_all(answer.as_bytes());
                _ = caller.read_to_end(&mut Vec::new());
            }
        }
        let since = cluster[0].log().split_once("it is compacted at 1, not")?.1.to_owned();
        since.contains("number-of-peers-checked").then_some(since)
    });
    assert!(!since.contains("\"number-of-peers-checked\":2") && !since.contains("hash mismatch"), "{since}");
}
