//! Shows that the client's calls work through namespaces, in pieces, with an auth token that must be renewed,
//! over TLS and over a Unix socket.

use std::time::Duration;

use futures_util::TryStreamExt;
use retcd_client::pb::permission::Type;
use retcd_client::pb::response_op::Response;
use retcd_client::{Client, Compare, Delete, Error, Get, Keys, Put, Refusal, Tls, Txn, Watch};
use retcd_formats::etcdserverpb::RangeRequest;
use retcd_testkit::Member;
use retcd_testkit::tls::{Credential, Spec};

use super::{builder, lone_member, start};

#[tokio::test]
async fn a_namespace_holds_every_kind_of_call() {
    let (_member, root) = lone_member().await;
    let inner = root.namespace("a").namespace("/");
    let lease = root.lease_grant(600).await.unwrap().id;
    for outside in ["a", "a0"] {
        root.send(Put::new(outside, "outside").lease(lease)).await.unwrap();
    }
    let mut watcher = inner.watch(Watch::new(Keys::all()).prev_kv()).await.unwrap();
    inner.put("k", "1").await.unwrap();
    let nested =
        Txn::new().when(Compare::value("k").equals("1")).then(Put::new("k", "2").lease(lease).prev_kv());
    let answer = inner.send(Txn::new().then(nested)).await.unwrap();
    let Some(Response::ResponseTxn(nested)) = &answer.responses[0].response else { panic!("{answer:?}") };
    let Some(Response::ResponsePut(put)) = &nested.responses[0].response else { panic!("{answer:?}") };
    assert_eq!(put.prev_kv.as_ref().unwrap().key, "k");
    assert_eq!(root.get("a/k").await.unwrap().kvs[0].value, "2");
    assert_eq!(inner.lease_time_to_live(lease, true).await.unwrap().keys, ["k"]);
    assert_eq!(watcher.message().await.unwrap().events[0].kv.as_ref().unwrap().key, "k");
    assert_eq!(inner.put("", "x").await.unwrap_err().refusal(), Some(Refusal::EmptyKey));
    assert_eq!(inner.send(Delete::new(Keys::all()).prev_kv()).await.unwrap().prev_kvs[0].key, "k");
    assert_eq!(root.get(Keys::all()).await.unwrap().count, 2);
}

#[tokio::test]
async fn pieces_add_up_to_the_range_and_limits_hold() {
    let (_member, client) = lone_member().await;
    for n in 0..40 {
        client.put(format!("k{n:02}"), vec![n; 100_000]).await.unwrap();
    }
    let pieces: Vec<_> =
        client.get_in_pieces(Get::new(Keys::all())).await.unwrap().try_collect().await.unwrap();
    assert!(pieces.len() > 1);
    let joined: Vec<_> = pieces.into_iter().flat_map(|piece| piece.kvs).collect();
    assert!(joined == client.get(Keys::all()).await.unwrap().kvs);

    assert!(matches!(client.put("big", vec![0; 3 << 20]).await, Err(Error::Invalid(_))));
    let refused = client.put("big", vec![0; 1_600_000]).await.unwrap_err();
    assert_eq!((refused.refusal(), refused.is_indefinite()), (Some(Refusal::RequestTooLarge), false));
}

#[tokio::test]
async fn a_watch_reports_progress_and_compaction_and_blocks_nobody() {
    let (_member, client) = lone_member().await;
    let _unread = client.watch(Watch::new("big")).await.unwrap();
    for _ in 0..8 {
        client.put("big", vec![0; 1 << 20]).await.unwrap();
    }
    let mut quiet = client.watch(Watch::new("quiet")).await.unwrap();
    quiet.request_progress();
    assert_eq!(quiet.message().await.unwrap().header.unwrap().revision, 9);

    client.compact(5).await.unwrap();
    let mut late = client.watch(Watch::new("big").start_revision(2)).await.unwrap();
    let Err(Error::WatchCanceled(last)) = late.message().await else { panic!("history is gone") };
    assert_eq!(last.compact_revision, 5);
}

#[tokio::test]
async fn the_token_is_renewed_for_calls_watches_and_the_raw_transport() {
    let (member, admin) = lone_member().await;
    let user = builder([&member]).user("app", "secret").connect().await.unwrap();
    admin.user_add("root", Some("root")).await.unwrap();
    admin.user_add("app", Some("secret")).await.unwrap();
    for (role, holder) in [("root", "root"), ("writer", "app")] {
        admin.role_add(role).await.unwrap();
        admin.user_grant_role(holder, role).await.unwrap();
    }
    admin.role_grant_permission("writer", Type::Readwrite, Keys::prefix("app/")).await.unwrap();
    admin.auth_enable().await.unwrap();

    user.put("app/a", "auth came on after the login").await.unwrap();
    assert_eq!(user.put("b", "").await.unwrap_err().refusal(), Some(Refusal::PermissionDenied));
    assert_eq!(user.watch(Watch::new("b")).await.unwrap_err().refusal(), Some(Refusal::PermissionDenied));
    let wrong = builder([&member]).user("app", "guess").connect().await;
    assert_eq!(wrong.unwrap_err().refusal(), Some(Refusal::AuthFailed));

    let root = builder([&member]).user("root", "root").connect().await.unwrap();
    let invalidate_token = async || root.user_change_password("app", "secret").await.unwrap();
    invalidate_token().await;
    assert_eq!(user.put("app/a", "2").await.unwrap().header.unwrap().revision, 3);
    invalidate_token().await;
    let mut watcher = user.watch(Watch::new("app/a").start_revision(3)).await.unwrap();
    assert_eq!(watcher.message().await.unwrap().events.len(), 1);

    invalidate_token().await;
    let mut raw = retcd_rpc::kv_client::KvClient::new(user.transport());
    let range = RangeRequest { key: "app/a".into(), ..Default::default() };
    assert_eq!(raw.range(range.clone()).await.unwrap_err().code(), tonic::Code::Unauthenticated);
    assert_eq!(raw.range(range).await.unwrap().into_inner().count, 1);
}

#[tokio::test]
async fn tls_needs_both_sides_to_be_trusted() {
    let authority = Credential::self_signed(&Spec::authority("ca"));
    let mut member = Member::new();
    let own = authority.equip(&mut member);
    start(&mut member, &[]);
    let trusting = Tls::new().ca_file(&authority.cert_file);
    let mutual = trusting.clone().identity_files(&own.cert_file, &own.key_file);
    let without_scheme = Client::builder([member.client_address().to_string()]).tls(mutual.clone());
    without_scheme.connect().await.unwrap().put("a", "1").await.unwrap();

    for (tls, cause) in [(trusting, "certificate"), (mutual.server_name("elsewhere"), "not elsewhere")] {
        let refused = builder([&member]).tls(tls).timeout(Duration::from_secs(2)).connect().await;
        assert!(matches!(&refused, Err(Error::Unreachable(text)) if text.contains(cause)), "{refused:?}");
    }
}

#[tokio::test]
async fn a_unix_socket_is_an_endpoint() {
    let mut member = Member::new();
    let both = format!("--listen-client-urls={},unix://local:1", member.client_url());
    start(&mut member, &[&both]);
    let client = Client::connect([format!("unix://{}/local:1", member.scratch().display())]).await.unwrap();
    client.sync_endpoints().await.unwrap();
    assert_eq!(client.endpoints(), [member.client_url()]);
    assert_eq!(client.get("a").await.unwrap().count, 0);
}

#[tokio::test]
async fn events_flow_beside_huge_ranges_on_one_tls_connection() {
    let authority = Credential::self_signed(&Spec::authority("ca"));
    let mut member = Member::new();
    let own = authority.equip(&mut member);
    start(&mut member, &[]);
    let tls = Tls::new().ca_file(&authority.cert_file).identity_files(&own.cert_file, &own.key_file);
    let client = builder([&member]).tls(tls).answer_bytes_max(64 << 20).connect().await.unwrap();
    for n in 0..20 {
        client.put(format!("big{n}"), vec![0u8; 1_000_000]).await.unwrap();
    }
    let mut watcher = client.watch(Watch::new("k")).await.unwrap();
    let read = || async { while client.get(Keys::prefix("big")).await.is_ok() {} };
    let events = async {
        for _ in 0..20 {
            client.put("k", "v").await.unwrap();
            let next = tokio::time::timeout(Duration::from_secs(10), watcher.message()).await;
            assert_eq!(next.unwrap().unwrap().events.len(), 1);
        }
    };
    tokio::select! {
        _ = futures_util::future::join(read(), read()) => panic!("the ranges failed"),
        () = events => {}
    }
}
