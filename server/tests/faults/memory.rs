//! A member keeps to its memory budget. Most tests set the smallest one, which has 8 MiB for reads, and 4 MiB
//! each for watches and proposals.

use futures_util::future::join_all;
use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::request_op::Request::RequestRange;
use retcd_formats::etcdserverpb::*;
use retcd_interop::Client;
use retcd_testkit::wait_until;
use tonic::Code;

use crate::ranges::filled;
use crate::server::{Server, Watch, assert_refused, put, range, revisions, txn, watch};

const SMALLEST: &[&str] =
    &["--memory-budget-bytes=16777216", "--heartbeat-interval=10", "--election-timeout=100"];

fn bytes_in_use(server: &Server, share: &str) -> f64 {
    server.metric(&format!("retcd_memory_budget_in_use_bytes{{share=\"{share}\"}}"))
}

fn wait_until_released(server: &Server) {
    let is_released =
        || ["reads", "watches", "proposals"].iter().all(|share| bytes_in_use(server, share) == 0.0);
    wait_until("all memory permits are released", || is_released().then_some(()));
}

fn newest_first(limit: i64) -> RangeRequest {
    RangeRequest { sort_order: 2, limit, ..range("/", "0") }
}

/// A client reads only while it waits for something, so this one stops once its answer has begun.
fn stop_reading(server: &Server, request: RangeRequest) -> Client {
    let client = Client::of(&server.member);
    let before = bytes_in_use(server, "reads");
    let mut kv = client.kv();
    client.wait(async { drop(tokio::spawn(async move { kv.range(request).await })) });
    wait_until("its answer has begun", || {
        client.wait(tokio::task::yield_now());
        (bytes_in_use(server, "reads") > before).then_some(())
    });
    client
}

#[test]
fn twenty_ranges_that_are_each_larger_than_the_budget_are_all_answered() {
    let server = filled(&["--memory-budget-bytes=16777216", "--election-timeout=20000"]);
    let keys_only = RangeRequest { keys_only: true, ..range("/", "0") };
    let expected = server.answer(server.kv().range(keys_only)).kvs;
    let list = async |_| {
        let kvs = server.kv().range(range("/", "0")).await.unwrap().into_inner().kvs;
        assert!(kvs.iter().map(|kv| &kv.key).eq(expected.iter().map(|kv| &kv.key)));
    };
    server.wait(join_all((0..20).map(list)));
    wait_until_released(&server);
}

#[test]
fn a_read_that_must_be_whole_waits_for_room_or_is_refused_and_writes_go_on() {
    let server = filled(SMALLEST);
    for too_large in [
        server.wait(server.kv().range(newest_first(0))).map(drop),
        server.wait(server.kv().txn(txn([RequestRange(range("/", "0"))]))).map(drop),
    ] {
        let refusal = too_large.unwrap_err();
        assert!(
            refusal.code() == Code::ResourceExhausted && refusal.message().contains("--memory-budget-bytes")
        );
    }
    let stalled = stop_reading(&server, newest_first(3000));
    assert_refused(server.wait(server.kv().range(newest_first(3000))), Refusal::TooManyRequests);
    server.answer(server.kv().put(put("a", vec![0; 1 << 20])));
    assert_eq!(server.answer(server.kv().range(newest_first(10))).kvs.len(), 10);

    drop(stalled);
    let kvs = server.answer(server.kv().range(newest_first(3000))).kvs;
    assert_eq!((&kvs[0].key[..], &kvs[2999].key[..]), (&b"/pods/09999"[..], &b"/pods/07000"[..]));
    wait_until_released(&server);
}

#[test]
fn a_client_that_stops_reading_a_range_pins_no_pages() {
    let server = filled(&["--backend-batch-limit=1"]);
    let _stalled = stop_reading(&server, range("/", "0"));
    server.answer(server.maintenance().defragment(DefragmentRequest {}));
    // One page that is still in use would keep the whole of the replaced file.
    let maps = || std::fs::read_to_string(format!("/proc/{}/maps", server.member.pid())).unwrap();
    wait_until("the old db is let go", || (!maps().contains("db (deleted)")).then_some(()));
    assert!(bytes_in_use(&server, "reads") > 0.0);
}

#[test]
fn proposals_beyond_their_share_are_refused_and_not_applied() {
    let server = Server::start(SMALLEST);
    let write = async |n| server.kv().put(put(&format!("k{n}"), vec![0; 1 << 20])).await;
    let (written, refused): (Vec<_>, Vec<_>) =
        server.wait(join_all((0..40).map(write))).into_iter().partition(Result::is_ok);
    assert!(!written.is_empty() && !refused.is_empty());
    for outcome in refused {
        assert_refused(outcome, Refusal::TooManyRequests);
    }
    let counted = server.answer(server.kv().range(RangeRequest { count_only: true, ..range("k", "l") }));
    assert_eq!(counted.count as usize, written.len());
    wait_until_released(&server);
}

#[test]
fn watchers_take_turns_to_catch_up_and_miss_nothing() {
    let server = filled(SMALLEST);
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| {
                let (mut watch, _) = Watch::open(&Client::of(&server.member), watch("/", "0", 2));
                let mut seen = Vec::new();
                while seen.len() < 10_000 {
                    seen.extend(revisions(&watch.next()));
                }
                assert!(seen.into_iter().eq((0..10_000).map(|n| 2 + n / 100)));
            });
        }
    });
    wait_until_released(&server);
}

#[test]
fn a_flood_of_logins_holds_up_no_other_call() {
    let server = Server::start(&["--bcrypt-cost=12", "--threads=1"]);
    let root = AuthUserAddRequest { name: "root".into(), password: "p".into(), ..Default::default() };
    server.answer(server.auth().user_add(root));
    server.answer(
        server.auth().user_grant_role(AuthUserGrantRoleRequest { user: "root".into(), role: "root".into() }),
    );
    let lease = server.answer(server.lease().lease_grant(LeaseGrantRequest { ttl: 600, id: 0 })).id;
    server.answer(server.auth().auth_enable(AuthEnableRequest {}));
    let root = server.as_user("root", "p").unwrap();
    let flooder = Client::of(&server.member);
    let log_in = |_| {
        let mut auth = flooder.auth();
        tokio::spawn(async move {
            auth.authenticate(AuthenticateRequest { name: "root".into(), password: "p".into() }).await
        })
    };
    let logins: Vec<_> = flooder.wait(async { (0..200).map(log_in).collect() });
    // Both counts include the login of `root` above.
    let labels = r#"grpc_method="Authenticate",grpc_service="etcdserverpb.Auth",grpc_type="unary""#;
    let started = || server.metric(&format!("grpc_server_started_total{{{labels}}}"));
    let succeeded = || server.metric(&format!("grpc_server_handled_total{{grpc_code=\"OK\",{labels}}}"));
    wait_until("all the logins have reached the member", || {
        // A client sends only while it waits for something.
        flooder.wait(tokio::task::yield_now());
        (started() >= 201.0).then_some(())
    });
    for _ in 0..20 {
        assert_eq!(root.renew(lease, crate::server::PATIENCE).unwrap(), 600);
    }
    assert!((1.0..=100.0).contains(&succeeded()), "the renewals came last");
    // This answer follows, on the same connection, those of all the logins that have ended in any way.
    flooder.answer(flooder.auth().auth_status(AuthStatusRequest {}));
    assert!(
        logins.iter().filter(|login| login.is_finished()).count() < 100,
        "most logins have already ended"
    );
}

#[test]
fn watchers_that_stop_reading_history_keep_no_other_from_it() {
    let server = filled(SMALLEST);
    let open = || Watch::open(&Client::of(&server.member), watch("/", "0", 2)).0;
    let _stalled = Vec::from_iter((0..20).map(|_| open()));
    let mut reader = open();
    while revisions(&reader.next()).last() != Some(&101) {}
}

#[test]
fn only_what_passes_a_filter_is_weighed() {
    let server = filled(SMALLEST);
    let newest = RangeRequest { min_mod_revision: 101, ..range("/", "0") };
    assert_eq!(server.answer(server.kv().range(newest)).kvs.len(), 100);
}

#[test]
fn the_gateway_draws_on_the_budget() {
    let server = filled(SMALLEST);
    let list = |limit| {
        server.member.send(
            "POST /v3/kv/range",
            &[],
            &format!(r#"{{"key":"Lw==","range_end":"MA==","limit":{limit}}}"#),
        )
    };
    assert!(list(0).text().contains("use gRPC, or raise --memory-budget-bytes"));
    assert_eq!(list(600).json()["kvs"].as_array().unwrap().len(), 600);
    wait_until_released(&server);
}
