//! Shows that members bootstrap a cluster through v3, v2 and DNS discovery, with etcd or retcd on either
//! side, and that a failed discovery is explained.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use retcd_formats::etcdserverpb::{MemberListRequest, PutRequest};
use retcd_interop::Client;
use retcd_testkit::tls::{Credential, Spec};
use retcd_testkit::{Dns, Member, Port, peer, program, wait_until};

use crate::{Front, endpoints};

const SERVICE: &str = "discovery-service --listen-url http://ADDRESS";

fn spawn(member: &mut Member, server: &Path, flags: &str) {
    let flags =
        ["--initial-cluster=", "--discovery-request-timeout=1s"].into_iter().chain(flags.split_whitespace());
    let is_known = |flag: &&str| *server != peer("3.5", "etcd") || !flag.contains("timeout");
    member.spawn(server, &Vec::from_iter(flags.filter(is_known)));
}

#[track_caller]
fn assert_refused(member: &mut Member, flags: &str, cause: &str) {
    spawn(member, &program("retcd"), flags);
    assert_eq!(member.wait_exit().code(), Some(1));
    assert!(member.log().contains(cause) && !member.data_dir().exists(), "not {cause:?}");
}

fn bootstrap(members: &mut [Member], servers: [PathBuf; 3], flags: &str) {
    for (member, server) in members.iter_mut().zip(&servers) {
        spawn(member, server, flags);
    }
    for member in members.iter_mut() {
        member.wait_ready();
    }
    for member in members {
        let client = Client::of(member);
        wait_until("it lists all three by name", || {
            let listed = client.answer(client.cluster().member_list(MemberListRequest::default())).members;
            let mut names = Vec::from_iter(listed.iter().map(|member| &*member.name));
            names.sort_unstable();
            (names == ["m0", "m1", "m2"]).then_some(())
        });
    }
}

/// `flags` name a token for three members.
fn meets_and_refuses(flags: &str, without_size: &str, unreachable: &str) {
    let mut members = Member::cluster(4);
    spawn(&mut members[0], &program("retcd"), flags);
    members[0].wait_for_log("waiting for peers");
    assert_refused(&mut members[3], &format!("{flags} --name=m0"), "found duplicate name");
    // Neither that nor a restart while waiting uses up a place.
    members[0].stop();
    bootstrap(&mut members[..3], [(); 3].map(|()| program("retcd")), flags);
    assert_refused(&mut members[3], flags, "the cluster is full");
    assert_refused(&mut members[3], without_size, "size key not found");
    assert_refused(&mut members[3], unreachable, "cannot reach the discovery service");

    members[0].stop();
    spawn(&mut members[0], &program("retcd"), unreachable);
    members[0].wait_ready();
}

fn v3_token(service: &Member) -> String {
    let client = Client::of(service);
    let token = fastrand::u64(..);
    let key = format!("/_etcd/registry/{token}/_config/size").into();
    client.answer(client.kv().put(PutRequest { key, value: "3".into(), ..Default::default() }));
    format!("--discovery-endpoints={} --discovery-token={token}", service.client_url())
}

fn v2_token(service: &Front) -> String {
    let (status, url) = service.ask("GET /new", "");
    assert_eq!(status, 200, "{url}");
    format!("--discovery={url}")
}

#[test]
fn by_v3_on_etcd() {
    let mut service = Member::new();
    let closed = Port::reserve();
    service.start(&peer("3.7", "etcd"), &[]);
    let flags = |url| format!("--discovery-endpoints={url} --discovery-token=unknown");
    meets_and_refuses(&v3_token(&service), &flags(service.client_url()), &flags(closed.url()));
}

#[test]
fn by_v2_on_our_service() {
    let service = Front::start(SERVICE);
    let closed = Port::reserve();
    let flags = |port: &Port| format!("--discovery={}/unknown", port.url());
    meets_and_refuses(&v2_token(&service), &flags(&service.port), &flags(&closed));
}

#[test]
fn by_v2_on_etcds_keys_api() {
    let mut service = Member::new();
    service.start(&peer("3.5", "etcd"), &["--enable-v2"]);
    let form = ["Content-Type: application/x-www-form-urlencoded"];
    assert_eq!(service.send("PUT /v2/keys/_etcd/registry/t/_config/size", &form, "value=3").status, 201);
    let flags = format!("--discovery={}/v2/keys/_etcd/registry/t", service.client_url());
    bootstrap(&mut Member::cluster(3), [program("retcd"), peer("3.5", "etcd"), program("retcd")], &flags);
}

#[test]
fn etcd_3_5_bootstraps_through_our_v2_service_on_a_given_cluster() {
    let mut store = [Member::new()];
    store[0].start(&peer("3.7", "etcd"), &[]);
    let service = Front::start(&format!("{SERVICE} --endpoints {}", endpoints(&store)));
    let etcd = peer("3.5", "etcd");
    let mut members = Member::cluster(4);
    let flags = v2_token(&service);
    bootstrap(&mut members[..3], [(); 3].map(|()| etcd.clone()), &flags);
    spawn(&mut members[3], &etcd, &format!("{flags} --discovery-fallback=exit"));
    assert!(!members[3].wait_exit().success() && members[3].log().contains("cluster is full"));
}

#[test]
fn etcd_3_7_bootstraps_through_v3_discovery_on_retcd() {
    let mut service = Member::new();
    let etcd = peer("3.7", "etcd");
    service.start(&program("retcd"), &[]);
    bootstrap(&mut Member::cluster(3), [(); 3].map(|()| etcd.clone()), &v3_token(&service));
    bootstrap(&mut Member::cluster(3), [etcd.clone(), program("retcd"), etcd], &v3_token(&service));
}

#[test]
fn v3_discovery_logs_in_over_tls() {
    let mut service = Member::new();
    let authority = Credential::self_signed(&Spec::authority("ca"));
    authority.equip(&mut service);
    service.start(&program("retcd"), &["--bcrypt-cost=4"]);
    for (path, body) in [
        ("kv/put", r#"{"key": "L19ldGNkL3JlZ2lzdHJ5L3QvX2NvbmZpZy9zaXpl", "value": "MQ=="}"#),
        ("auth/user/add", r#"{"name": "root", "password": "secret"}"#),
        ("auth/user/grant", r#"{"user": "root", "role": "root"}"#),
        ("auth/enable", "{}"),
    ] {
        assert_eq!(service.send(&format!("POST /v3/{path}"), &[], body).status, 200);
    }
    let own = authority.issue(&Spec::leaf(""));
    let mut member = Member::new();
    let files = [&authority.cert_file, &own.cert_file, &own.key_file].map(|path| path.display());
    let flags = format!(
        "--discovery-endpoints={} --discovery-token=t --discovery-cacert={} --discovery-cert={} --discovery-key={}",
        service.client_address(),
        files[0],
        files[1],
        files[2]
    );
    assert_refused(&mut member, &format!("{flags} --discovery-user=root:wrong"), "authentication failed");
    spawn(
        &mut member,
        &program("retcd"),
        &format!("{flags} --discovery-user=root --discovery-password=secret"),
    );
    member.wait_ready();
}

#[test]
fn by_dns_under_names_and_addresses() {
    let mut members = Member::cluster(4);
    let dns = Dns::serve(
        members[..3]
            .iter()
            .map(|member| ("_etcd-server-blue._tcp.etcd.test", "localhost", member.peer_address().port())),
    );
    for member in members.iter_mut() {
        member.set_variable("RETCD_DNS_SERVERS", &dns.address().to_string());
    }
    let flags = "--discovery-srv=etcd.test --discovery-srv-name=blue";
    let port = members[0].peer_address().port();
    members[0].add_flags(&[&format!("--initial-advertise-peer-urls=http://localhost:{port}")]);
    bootstrap(&mut members[..3], [(); 3].map(|()| program("retcd")), flags);

    assert_refused(&mut members[3], flags, "cannot find local etcd member");
    assert_refused(
        &mut members[3],
        "--discovery-srv=etcd.test",
        "there is no SRV record _etcd-server-ssl._tcp.etcd.test",
    );
    let outside = Dns::serve([("_etcd-server-ssl._tcp.etcd.test", "localhost", port)]);
    members[3].set_variable("RETCD_DNS_SERVERS", &outside.address().to_string());
    assert_refused(&mut members[3], "--discovery-srv=etcd.test", "localhost is outside etcd.test");
    let closed = Port::reserve();
    members[3].set_variable("RETCD_DNS_SERVERS", &closed.address().to_string());
    assert_refused(&mut members[3], flags, "check the DNS server");
}

#[test]
fn v2_discovery_goes_through_a_proxy() {
    let service = Front::start(SERVICE);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("--discovery-proxy={}", proxy.local_addr().unwrap());
    let target = service.port.address();
    let (seen, first_lines) = mpsc::channel();
    std::thread::spawn(move || {
        for mut client in proxy.incoming().flatten() {
            let mut requests = BufReader::new(client.try_clone().unwrap());
            let mut first = String::new();
            requests.read_line(&mut first).unwrap();
            let mut server = TcpStream::connect(target).unwrap();
            let mut answers = server.try_clone().unwrap();
            server.write_all(first.as_bytes()).unwrap();
            seen.send(first).unwrap();
            std::thread::spawn(move || std::io::copy(&mut requests, &mut server));
            std::thread::spawn(move || std::io::copy(&mut answers, &mut client));
        }
    });
    let mut member = Member::new();
    let url = service.ask("GET /new?size=1", "").1;
    spawn(&mut member, &program("retcd"), &format!("--discovery={url} {flags}"));
    member.wait_ready();
    assert_eq!(first_lines.recv().unwrap(), format!("GET {url}/_config/size HTTP/1.1\r\n"));
}

#[test]
fn tokens_outlast_a_restart_and_then_expire() {
    let mut service = Front::start(SERVICE);
    let token = format!("GET /{}", v2_token(&service).rsplit('/').next().unwrap());
    service.restart();
    assert_eq!(service.ask(&token, "").0, 200);
    service.command.arg("--token-ttl=1s");
    service.restart();
    wait_until("the token is gone", || (service.ask(&token, "").0 == 404).then_some(()));
}
