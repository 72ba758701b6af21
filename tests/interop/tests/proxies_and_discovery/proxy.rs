//! Shows that the gRPC proxy shares watches, lease renewals and cached reads without losing events or mixing
//! up users, and that the TCP gateway routes around dead members.

use std::time::Duration;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use retcd_client::pb::watch_request::RequestUnion;
use retcd_client::pb::*;
use retcd_client::{Client, Get, Keys, Put, Refusal, Txn, Watch, Watcher};
use retcd_rpc::lease_client::LeaseClient;
use retcd_rpc::watch_client::WatchClient;
use retcd_testkit::tls::{Credential, Spec};
use retcd_testkit::{Dns, Member, http_get, peer, program, wait_until};
use tokio::runtime::Runtime;

use crate::{Front, endpoints};

const FLAGS: [&str; 3] = ["--heartbeat-interval=50", "--election-timeout=500", "--bcrypt-cost=4"];
const WATCHES: &str = "etcd_debugging_mvcc_watcher_total";

fn cluster(size: usize, server: &std::path::Path) -> Vec<Member> {
    let mut members = Member::cluster(size);
    for member in &mut members {
        member.spawn(server, &FLAGS);
    }
    for member in &mut members {
        member.wait_ready();
    }
    members
}

fn proxy(members: &[Member], flags: &str) -> Front {
    Front::start(&format!(
        "grpc-proxy start --listen-addr ADDRESS --endpoints {} {flags}",
        endpoints(members)
    ))
}

fn run(test: impl Future<Output = retcd_client::Result<()>>) {
    Runtime::new()
        .unwrap()
        .block_on(async { tokio::time::timeout(Duration::from_secs(120), test).await })
        .unwrap()
        .unwrap();
}

/// The sum of the series that begin with `name`.
fn metric(text: &str, name: &str) -> f64 {
    text.lines()
        .filter(|line| line.starts_with(name))
        .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
        .sum()
}

fn watches_at(member: &Member) -> f64 {
    metric(&http_get(member.client_address(), "/metrics").unwrap().1, WATCHES)
}

async fn revisions(watcher: &mut Watcher, through: i64) -> retcd_client::Result<Vec<i64>> {
    let mut seen = Vec::new();
    while seen.last().is_none_or(|last| *last < through) {
        seen.extend(
            watcher.message().await?.events.iter().map(|event| event.kv.as_ref().unwrap().mod_revision),
        );
    }
    Ok(seen)
}

fn a_thousand_watchers_share_one_watch_and_outlive_its_member(server: &std::path::Path) {
    let mut members = cluster(3, server);
    let proxy = proxy(&members, "");
    run(async {
        let client = Client::connect([proxy.port.url()]).await?;
        let mut watchers = try_join_all((0..1000).map(|_| client.watch(Watch::new("key")))).await?;
        let counts = Vec::from_iter(members.iter().map(watches_at));
        assert_eq!(counts.iter().sum::<f64>(), 1.0);
        assert_eq!(
            metric(&proxy.ask("GET /proxy/metrics", "").1, "etcd_grpc_proxy_watchers_coalescing_total"),
            999.0
        );

        let mut victim = members.remove(counts.iter().position(|count| *count == 1.0).unwrap());
        let direct = Client::connect(members.iter().map(Member::client_url)).await?;
        let mut last = 0;
        for number in 0..20 {
            if number == 10 {
                victim.kill();
            }
            last = loop {
                if let Ok(put) = direct.with_timeout(Duration::from_secs(1)).put("key", "value").await {
                    break put.header.unwrap().revision;
                }
            };
        }
        for seen in try_join_all(watchers.iter_mut().map(|watcher| revisions(watcher, last))).await? {
            assert_eq!(seen[..last as usize - 1], Vec::from_iter(2..=last));
        }
        assert_eq!(members.iter().map(watches_at).sum::<f64>(), 1.0);
        drop(watchers);
        wait_until("the watch ends with its last watcher", || {
            (members.iter().map(watches_at).sum::<f64>() == 0.0).then_some(())
        });
        Ok(())
    });
}

#[test]
fn watches_are_shared_before_retcd() {
    a_thousand_watchers_share_one_watch_and_outlive_its_member(&program("retcd"));
}

#[test]
fn watches_are_shared_before_etcd() {
    a_thousand_watchers_share_one_watch_and_outlive_its_member(&peer("3.7", "etcd"));
}

#[test]
fn a_watcher_that_is_behind_catches_up_alone_and_then_shares() {
    let members = cluster(1, &program("retcd"));
    let proxy = proxy(&members, "--namespace inner/");
    run(async {
        let [client, stalled] =
            [(); 2].map(|()| Client::builder([proxy.port.url()]).connect_lazily().unwrap());
        let mut prompt = client.watch(Watch::new(Keys::prefix("k"))).await?;
        let mut slow = stalled.watch(Watch::new(Keys::prefix("k")).prev_kv()).await?;
        // Far more than flow control and the feed's backlog hold.
        for revision in 2..=700 {
            client.put("key", vec![0; 20_000]).await?;
            assert_eq!(revisions(&mut prompt, revision).await?, [revision]);
        }
        client.put("other", "").await?;
        let mut late = client.watch(Watch::new(Keys::prefix("k")).start_revision(690)).await?;
        assert_eq!(revisions(&mut late, 700).await?, Vec::from_iter(690..=700));
        assert_eq!(revisions(&mut slow, 700).await?, Vec::from_iter(2..=700));
        wait_until("all three share one watch", || (watches_at(&members[0]) == 1.0).then_some(()));

        client.put("key", "last").await?;
        for (watcher, has_previous) in [(&mut prompt, false), (&mut slow, true), (&mut late, false)] {
            let event = &watcher.message().await?.events[0];
            assert_eq!(
                (&*event.kv.as_ref().unwrap().key, event.prev_kv.is_some()),
                (&b"key"[..], has_previous)
            );
        }
        client.put("other", "").await?;
        prompt.request_progress();
        assert_eq!(prompt.message().await?.header.unwrap().revision, 703);

        client.compact(100).await?;
        let mut lost = client.watch(Watch::new("unwatched").start_revision(5)).await?;
        assert_eq!(lost.message().await.unwrap_err().refusal(), Some(Refusal::Compacted));
        Ok(())
    });
}

#[test]
fn a_stream_that_requires_a_leader_ends_without_one() {
    let mut members = cluster(2, &program("retcd"));
    let proxy = proxy(&members, "");
    run(async {
        let create =
            RequestUnion::CreateRequest(WatchCreateRequest { key: "k".into(), ..Default::default() });
        let mut request = tonic::Request::new(stream::iter([WatchRequest { request_union: Some(create) }]));
        request.metadata_mut().insert("hasleader", "true".parse().unwrap());
        let client = Client::connect([proxy.port.url()]).await?;
        let mut answers = WatchClient::new(client.transport()).watch(request).await?.into_inner();
        assert!(answers.message().await?.unwrap().created);
        members[1].kill();
        assert_eq!(answers.message().await.unwrap_err().message(), "etcdserver: no leader");
        assert_eq!(proxy.ask("GET /health", "").0, 503);
        Ok(())
    });
}

#[test]
fn renewals_share_one_stream() {
    let members = cluster(1, &peer("3.7", "etcd"));
    let proxy = proxy(&members, "");
    run(async {
        let client = Client::connect([proxy.port.url()]).await?;
        let ids = [client.lease_grant(60).await?.id, 404, client.lease_grant(70).await?.id];
        let renew = async |_| {
            let requests = stream::iter(ids).cycle().take(30).map(|id| LeaseKeepAliveRequest { id });
            let answers = LeaseClient::new(client.transport()).lease_keep_alive(requests).await?.into_inner();
            let answers: Vec<_> =
                answers.map(|answer| answer.map(|answer| (answer.id, answer.ttl)).unwrap()).collect().await;
            assert_eq!(answers, [(ids[0], 60), (404, 0), (ids[2], 70)].repeat(10));
            Ok::<(), tonic::Status>(())
        };
        try_join_all((0..50).map(renew)).await?;
        let metrics = proxy.ask("GET /metrics", "").1;
        assert_eq!(metric(&metrics, r#"grpc_server_started_total{grpc_method="LeaseKeepAlive""#), 1.0);
        assert!(metric(&metrics, r#"grpc_server_msg_received_total{grpc_method="LeaseKeepAlive""#) < 1500.0);
        Ok(())
    });
}

#[test]
fn the_cache_serves_serializable_reads_until_a_write_through_it() {
    let members = cluster(1, &program("retcd"));
    let proxy = proxy(&members, "");
    run(async {
        let client = Client::connect([proxy.port.url()]).await?;
        let direct = Client::connect([endpoints(&members)]).await?;
        let cached = async || {
            Ok::<_, retcd_client::Error>(client.send(Get::new(Keys::prefix("k")).serializable()).await?.count)
        };
        assert_eq!(cached().await?, 0);
        direct.put("k1", "").await?;
        assert_eq!((cached().await?, client.get(Keys::prefix("k")).await?.count, cached().await?), (0, 1, 1));
        let lease = client.lease_grant(60).await?.id;
        client.send(Txn::new().then(Txn::new().then(Put::new("k2", "").lease(lease)))).await?;
        assert_eq!(cached().await?, 2);
        client.lease_revoke(lease).await?;
        assert_eq!(cached().await?, 1);
        client.delete(Keys::all()).await?;
        assert_eq!(cached().await?, 0);
        assert_eq!(metric(&proxy.ask("GET /proxy/metrics", "").1, "etcd_grpc_proxy_cache_hits_total"), 2.0);
        Ok(())
    });
}

#[test]
fn users_share_neither_answers_nor_watches() {
    let members = cluster(1, &program("retcd"));
    let proxy = proxy(&members, "");
    run(async {
        let nobody = Client::connect([proxy.port.url()]).await?;
        for user in ["root", "guest"] {
            nobody.user_add(user, Some("secret")).await?;
        }
        nobody.user_grant_role("root", "root").await?;
        nobody.send(Get::new("key").serializable()).await?;
        nobody.auth_enable().await?;
        let [root, guest] = ["root", "guest"]
            .map(|user| Client::builder([proxy.port.url()]).user(user, "secret").connect_lazily().unwrap());
        root.send(Get::new("key").serializable()).await?;
        let _held = root.watch(Watch::new("key")).await?;
        for (client, refusal) in [(guest, Refusal::PermissionDenied), (nobody, Refusal::UserEmpty)] {
            assert_eq!(
                client.send(Get::new("key").serializable()).await.unwrap_err().refusal(),
                Some(refusal)
            );
            assert_eq!(client.watch(Watch::new("key")).await.unwrap_err().refusal(), Some(refusal));
        }
        assert_eq!(proxy.ask("GET /health", ""), (200, r#"{"health":"true","reason":""}"#.to_owned()));
        Ok(())
    });
}

/// Two clusters of one stand in for a member that is up to date and one that is behind.
#[test]
fn ordered_reads_never_go_back() {
    let members = [(); 2].map(|()| cluster(1, &program("retcd")).remove(0));
    let plain = proxy(&members, "");
    let ordered = proxy(&members, "--experimental-serializable-ordering");
    run(async {
        Client::connect([members[0].client_url()]).await?.put("key", "").await?;
        for (proxy, is_ordered) in [(plain, false), (ordered, true)] {
            let client = Client::connect([proxy.port.url()]).await?;
            let mut seen = Vec::new();
            for number in 0..50 {
                seen.push(
                    client.send(Get::new(number.to_string()).serializable()).await?.header.unwrap().revision,
                );
            }
            assert_eq!(seen.is_sorted(), is_ordered, "{seen:?}");
        }
        Ok(())
    });
}

#[test]
fn the_gateway_hides_dead_members() {
    let mut members = cluster(3, &program("retcd"));
    let gateway =
        Front::start(&format!("gateway start --listen-addr ADDRESS --endpoints {}", endpoints(&members)));
    let answering = |count| {
        let ask = |_| {
            serde_json::from_str::<serde_json::Value>(&gateway.ask("POST /v3/maintenance/status", "{}").1)
                .unwrap()
        };
        std::collections::BTreeSet::from_iter(
            (0..count).map(ask).map(|status| status["header"]["member_id"].to_string()),
        )
        .len()
    };
    // Two rounds, as the connection that saw it listen may take its turn between any two of these.
    assert_eq!(answering(6), 3);
    members[1].kill();
    assert_eq!(answering(6), 2);
}

#[test]
fn both_take_from_dns_only_members_that_are_the_domains() {
    let authority = Credential::self_signed(&Spec::authority("ca"));
    let mut members = [Member::new(), Member::new()];
    let names = [vec!["127.0.0.1", "localhost", "etcd.test"], vec!["127.0.0.1", "localhost"]];
    let credentials = names.map(|names| authority.issue(&Spec { names, ..Spec::leaf("") }));
    for (member, own) in members.iter_mut().zip(&credentials) {
        retcd_testkit::tls::use_https(member, None);
        let files = [("cert", &own.cert_file), ("key", &own.key_file)]
            .map(|(flag, path)| format!("--{flag}-file={}", path.display()));
        member.start(&program("retcd"), &[&files[0], &files[1], "--peer-auto-tls"]);
    }
    let dns = Dns::serve(
        members
            .iter()
            .map(|member| ("_etcd-client-ssl._tcp.etcd.test", "localhost", member.client_address().port())),
    );
    let servers = dns.address().to_string();
    let ca_file = authority.cert_file.display();
    let start = |line: String| {
        Front::start_with(
            &format!("{line} --listen-addr ADDRESS --discovery-srv etcd.test"),
            &[("RETCD_DNS_SERVERS", &servers)],
        )
    };
    let gateway = start(format!("gateway start --trusted-ca-file {ca_file}"));
    let proxy = start(format!("grpc-proxy start --cacert {ca_file}"));
    run(async {
        let tls = retcd_client::Tls::new().ca_file(&authority.cert_file);
        for number in 0..4 {
            Client::builder([gateway.port.address().to_string()])
                .tls(tls.clone())
                .connect()
                .await?
                .put(format!("g{number}"), "")
                .await?;
            Client::connect([proxy.port.url()]).await?.put(format!("p{number}"), "").await?;
        }
        let genuine = Client::builder([members[0].client_url()]).tls(tls).connect().await?;
        assert_eq!(genuine.get(Keys::all()).await?.count, 8);
        Ok(())
    });
}

#[test]
fn watches_and_renewals_outlive_their_token_and_new_watches_need_todays_rights() {
    let mut members = cluster(1, &program("retcd"));
    let proxy = proxy(&members, "");
    run(async {
        let url = proxy.port.url();
        let admin = Client::builder([&url]).user("root", "secret").connect().await?;
        for user in ["root", "guest"] {
            admin.user_add(user, Some("secret")).await?;
            admin.role_add(user).await?;
            admin.user_grant_role(user, user).await?;
        }
        admin.role_grant_permission("guest", permission::Type::Read, Keys::prefix("s")).await?;
        admin.auth_enable().await?;
        let guest = Client::builder([&url]).user("guest", "secret").connect().await?;
        let renewer = Client::builder([endpoints(&members)]).user("root", "secret").connect().await?;
        let mut watcher = guest.watch(Watch::new(Keys::prefix("s"))).await?;
        let lease = admin.lease_grant(600).await?.id;

        // A restart forgets all tokens.
        members[0].stop();
        members[0].start(&program("retcd"), &FLAGS);
        assert_eq!(renewer.lease_renew(lease).await?.ttl, 600);
        admin.lease_renew(lease).await?;
        admin.put("s", "").await?;
        assert_eq!(revisions(&mut watcher, 2).await?, [2]);

        admin.role_grant_permission("guest", permission::Type::Read, "s").await?;
        admin.role_revoke_permission("guest", Keys::prefix("s")).await?;
        let refused = guest.watch(Watch::new(Keys::prefix("s"))).await.unwrap_err();
        assert_eq!(refused.refusal(), Some(Refusal::PermissionDenied));
        Ok(())
    });
}

#[test]
fn an_idle_cluster_gives_progress() {
    let members = cluster(1, &program("retcd"));
    let proxy = proxy(&members, "");
    run(async {
        let client = Client::connect([proxy.port.url()]).await?;
        client.put("key", "").await?;
        let mut idle = client.watch(Watch::new("key")).await?;
        idle.request_progress();
        assert_eq!(idle.message().await?.header.unwrap().revision, 2);

        Ok(())
    });
}
