//! Requests at and beyond the limits on size, depth and quota are applied or refused as in etcd.

use std::io::{Read, Write};

use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::request_op::Request::{
    RequestDeleteRange, RequestPut, RequestRange, RequestTxn,
};
use retcd_formats::etcdserverpb::*;
use retcd_testkit::{http_get, wait_until};
use tonic::Code;
use tonic::codec::CompressionEncoding;

use crate::server::{Server, Watch, assert_refused, delete, put, range, txn, watch};

#[test]
fn requests_up_to_the_defaults_pass_and_larger_ones_get_etcds_errors() {
    let server = Server::start(&[]);
    let write = |bytes| server.wait(server.kv().put(put("k", vec![0; bytes])));
    write(1_572_000).unwrap();
    assert_refused(write(1_573_000), Refusal::RequestTooLarge);
    let unread = write(2_100_000).unwrap_err();
    assert_eq!(unread.code(), Code::ResourceExhausted);
    assert_eq!(unread.message(), "grpc: received message larger than max (2100008 vs. 2097152)");

    let puts =
        |count| server.wait(server.kv().txn(txn((0..count).map(|n| RequestPut(put(&format!("{n}"), "v"))))));
    puts(128).unwrap();
    assert_refused(puts(129), Refusal::TooManyOps);
}

#[test]
fn a_compressed_request_is_limited_by_its_real_size() {
    let server = Server::start(&[]);
    let write = |bytes| {
        server.wait(server.kv().send_compressed(CompressionEncoding::Gzip).put(put("k", vec![7; bytes])))
    };
    write(100_000).unwrap();
    assert_eq!(server.everything(0).unwrap().kvs[0].value, vec![7; 100_000]);
    assert_eq!(write(30_000_000).unwrap_err().code(), Code::ResourceExhausted);
}

#[test]
fn the_quota_stops_writes_until_space_is_freed_and_the_alarm_disarmed() {
    let server = Server::start(&["--quota-backend-bytes=1000000", "--backend-batch-limit=1"]);
    let hidden = txn([RequestTxn(txn([RequestPut(put("k", vec![0; 1_100_000]))]))]);
    assert_refused(server.wait(server.kv().txn(hidden)), Refusal::NoSpace);
    let server = server.kill_and_restart();
    assert_refused(server.wait(server.kv().put(put("k", "v"))), Refusal::NoSpace);
    assert_refused(
        server.wait(server.lease().lease_grant(LeaseGrantRequest { ttl: 5, id: 0 })),
        Refusal::NoSpace,
    );
    server.answer(server.kv().delete_range(delete("k", "")));
    let health = |path| http_get(server.member.client_address(), path).unwrap();
    assert_eq!(health("/health"), (503, "{\"health\":\"false\",\"reason\":\"ALARM NOSPACE\"}\n".to_owned()));
    assert_eq!(health("/readyz").0, 200);

    let AlarmMember { member_id, alarm } =
        server.answer(server.maintenance().alarm(AlarmRequest::default())).alarms[0];
    server.answer(server.maintenance().alarm(AlarmRequest { action: 2, member_id, alarm }));
    let fill = || -> Result<(), tonic::Status> {
        for _ in 0..100 {
            server.wait(server.kv().put(put("k", vec![0; 100_000])))?;
        }
        Ok(())
    };
    assert_refused(fill(), Refusal::NoSpace);
    server.compact(server.revision());
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    server.answer(server.maintenance().alarm(AlarmRequest { action: 2, member_id, alarm }));
    server.answer(server.kv().put(put("k", vec![0; 100_000])));
}

#[test]
fn a_defragmentation_that_gains_nothing_is_not_repeated_for_a_waiting_write() {
    let server = Server::start(&["--quota-backend-bytes=16777216"]);
    for _ in 0..14 {
        server.answer(server.kv().put(put("k", vec![0; 1 << 20])));
    }
    // The copy of these rows has so many free pages that it is past the quota itself.
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    assert_refused(server.wait(server.kv().put(put("k", vec![0; 1 << 20]))), Refusal::NoSpace);
    server.member.wait_for_log("defragmenting gained nothing");

    server.compact(server.revision());
    wait_until("a compaction has made it worth another try", || (db_bytes(&server) < 4 << 20).then_some(()));
}

#[test]
fn a_defragmentation_gives_back_what_a_compaction_is_still_removing() {
    let server = Server::start(&["--compaction-batch-limit=1", "--compaction-sleep-interval=20ms"]);
    for _ in 0..20 {
        server.answer(server.kv().put(put("k", vec![0; 100_000])));
    }
    server.answer(server.kv().compact(CompactionRequest { revision: server.revision(), physical: false }));
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    assert!(db_bytes(&server) < 500_000);
}

fn db_bytes(server: &Server) -> i64 {
    server.answer(server.maintenance().status(StatusRequest {})).db_size
}

#[test]
fn a_corrupt_alarm_stops_writes_and_readiness() {
    let server = Server::start(&[]);
    server.answer(server.maintenance().alarm(AlarmRequest { action: 1, member_id: 9, alarm: 2 }));
    assert_refused(server.wait(server.kv().delete_range(delete("k", ""))), Refusal::Corrupt);
    let get = |path| http_get(server.member.client_address(), path).unwrap();
    assert_eq!(
        get("/readyz/data_corruption"),
        (503, "[-]data_corruption failed: alarm activated: CORRUPT\n\n".to_owned())
    );
    assert_eq!((get("/readyz?exclude=data_corruption").0, get("/livez").0), (200, 200));
    assert_eq!(
        server.answer(server.maintenance().status(StatusRequest {})).errors,
        ["memberID:9 alarm:CORRUPT"]
    );
}

#[test]
fn each_version_is_announced_as_one_that_kubernetes_takes_progress_from() {
    for (flags, oldest_patch) in
        [(&["--etcd-version=3.4"], 31), (&["--etcd-version=3.5"], 13), (&["--etcd-version=3.7"], 0)]
    {
        let server = Server::start(flags);
        let version = server.answer(server.maintenance().status(StatusRequest {})).version;
        let (minor, patch) = version.rsplit_once('.').unwrap();
        assert!(flags[0].ends_with(minor) && patch.parse::<u32>().unwrap() >= oldest_patch, "{version}");
    }
}

fn nested(depth: usize, innermost: TxnRequest) -> TxnRequest {
    (0..depth).fold(innermost, |inner, _| txn([RequestTxn(inner)]))
}

#[test]
fn a_transaction_of_any_depth_is_applied_or_refused_and_the_member_starts_again() {
    let server = Server::start(&["--max-txn-ops=2000"]);
    for depth in [48, 49, 50, 127, 512, 559, 560, 561, 562, 700] {
        let before = server.revision();
        let request = nested(depth, txn([RequestPut(put("k", "v"))]));
        // The answer is too deep for this client to read, so the revision has to tell.
        let outcome =
            server.wait(server.kv().txn(request)).map(drop).map_err(|status| status.message().to_owned());
        let is_refused = outcome.is_err_and(|message| message.contains("too many operations"));
        assert_eq!((server.revision() == before, is_refused), (depth > 561, depth > 561), "{depth}");
    }
    assert_eq!(server.kill_and_restart().revision(), 9);
}

#[test]
fn a_very_wide_transaction_is_checked_for_clashes() {
    let server = Server::start(&[]);
    let group = |n: usize| {
        let operation = move |m| match format!("{n}-{m}") {
            key if m % 2 == 0 => RequestPut(put(&key, "")),
            key => RequestDeleteRange(delete(&key, "")),
        };
        RequestTxn(txn((0..40).map(operation)))
    };
    let mut wide = txn((0..40).map(|n| RequestTxn(txn((0..40).map(|m| group(n * 40 + m))))));
    assert!(server.answer(server.kv().txn(wide.clone())).succeeded);
    wide.success.extend(txn([RequestPut(put("1599-39", ""))]).success);
    assert_refused(server.wait(server.kv().txn(wide)), Refusal::DuplicateKey);
}

#[test]
fn nothing_is_logged_that_an_older_etcd_would_crash_on_or_apply_otherwise() {
    let server = Server::start(&["--etcd-version=3.5"]);
    let unknown = server.wait(server.maintenance().alarm(AlarmRequest { action: 1, member_id: 1, alarm: 7 }));
    assert_eq!(unknown.unwrap_err().code(), Code::InvalidArgument);
    let downgrade =
        server.wait(server.maintenance().downgrade(DowngradeRequest { action: 1, version: "3.4".into() }));
    assert_refused(downgrade, Refusal::InvalidDowngradeTarget);

    let server = Server::start(&["--etcd-version=3.4"]);
    server.answer(server.maintenance().alarm(AlarmRequest { action: 1, member_id: 1, alarm: 1 }));
    assert_refused(
        server.wait(server.kv().txn(nested(1, txn([RequestPut(put("k", "v"))])))),
        Refusal::NoSpace,
    );
}

#[test]
fn a_client_may_ping_as_often_as_it_likes() {
    const PING: u8 = 6;
    let server = Server::start(&[]);
    let mut connection = retcd_testkit::http::connect(server.member.client_address()).unwrap();
    connection.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    for count in 0..20u64 {
        connection.write_all(&[&[0, 0, 8, PING, 0, 0, 0, 0, 0][..], &count.to_be_bytes()].concat()).unwrap();
        let mut next_frame = || {
            let mut head = [0; 9];
            connection.read_exact(&mut head).unwrap();
            let mut payload = vec![0; head[2].into()];
            connection.read_exact(&mut payload).unwrap();
            (head[3], payload)
        };
        let (_, echo) = std::iter::repeat_with(&mut next_frame).find(|(kind, _)| *kind == PING).unwrap();
        assert_eq!(echo, count.to_be_bytes());
    }
}

#[test]
fn a_burst_of_cancelled_calls_costs_the_connection_nothing() {
    let server = Server::start(&[]);
    let (mut stream, _) = Watch::open(&server, watch("k", "", 0));
    server.wait(async {
        let read = |mut kv: retcd_rpc::kv_client::KvClient<retcd_interop::Connection>| {
            tokio::spawn(async move { kv.txn(txn([RequestRange(range("a", "z"))])).await })
        };
        for _ in 0..10 {
            let calls: Vec<_> = (0..200).map(|_| read(server.kv())).collect();
            tokio::task::yield_now().await;
            for call in calls.iter() {
                call.abort();
            }
        }
    });
    server.answer(server.kv().put(put("k", "v")));
    assert_eq!(stream.next().events.len(), 1);
}

#[test]
fn one_connection_carries_thousands_of_streams() {
    let server = Server::start(&[]);
    let mut streams: Vec<_> = (0..2000).map(|_| Watch::open(&server, watch("k", "", 0)).0).collect();
    server.answer(server.kv().put(put("k", "v")));
    for stream in streams.iter_mut() {
        assert_eq!(stream.next().events.len(), 1);
    }
}
