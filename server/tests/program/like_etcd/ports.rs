//! The member listens on each kind of URL that etcd does, and starts and ends as a service manager expects.

use std::os::unix::net::{UnixDatagram, UnixStream};
use std::os::unix::process::ExitStatusExt;

use retcd_testkit::{Member, Port, http, http_get, tls};
use serde_json::json;

use super::{admits, answer, start, started};

#[test]
fn unix_sockets_serve_with_and_without_tls() {
    let mut member = Member::new();
    let urls = format!("--listen-client-urls={},unix://plain:1,unixs://secure:1", member.client_url());
    start(&mut member, &[&urls, "--auto-tls"]);
    let socket = |name| UnixStream::connect(member.scratch().join(name)).unwrap();
    let secure = tls::Offer::default().secure(socket("secure:1"), None);
    for connection in [Box::new(socket("plain:1")) as http::Connection, Box::new(secure.unwrap())] {
        assert_eq!(http::send(connection, "GET /health", &[], "").unwrap().json()["health"], "true");
    }
}

#[test]
fn one_address_can_be_listed_with_and_without_tls() {
    let mut member = Member::new();
    let urls = format!("--listen-client-urls=http://{0},https://{0}", member.client_address());
    start(&mut member, &[&urls, "--auto-tls"]);
    assert!(admits(member.client_address(), None));
}

#[test]
fn http_can_have_a_port_of_its_own() {
    let mut member = Member::new();
    let port = Port::reserve();
    let own = format!("--listen-client-http-urls={}", port.url());
    let metrics = Port::reserve();
    member.spawn(&crate::server(), &[&own, &format!("--listen-metrics-urls={}", metrics.url())]);
    retcd_testkit::wait_until("it is healthy", || {
        http_get(port.address(), "/health").ok().filter(|(status, _)| *status == 200)
    });
    let put = http::send(
        Box::new(http::connect(port.address()).unwrap()),
        "POST /v3/kv/put",
        &[],
        r#"{"key": "YQ=="}"#,
    );
    assert_eq!(put.unwrap().json()["header"]["revision"], "2");
    assert!(!member.is_healthy(), "the gRPC port serves no HTTP");
    assert_eq!(
        ["/metrics", "/version", "/v3/kv/range"].map(|path| http_get(metrics.address(), path).unwrap().0),
        [200, 404, 404]
    );
}

#[test]
fn only_listed_origins_and_hosts_are_served() {
    let allowed_origin = |member: &Member, target, origin: &str| {
        let response = member.send(target, &[&format!("Origin: {origin}")], "");
        assert_eq!(response.status, 200);
        response.header("access-control-allow-origin").map(str::to_owned)
    };
    assert_eq!(allowed_origin(&started(&[]), "GET /version", "http://any.test").unwrap(), "*");
    let flags = ["--cors=http://app.test:8080", "--host-whitelist=localhost,127.0.0.1"];
    let member = started(&flags);
    for target in ["OPTIONS /v3/kv/range", "POST /v3/lease/leases"] {
        assert_eq!(allowed_origin(&member, target, "http://app.test:8080").unwrap(), "http://app.test:8080");
        assert_eq!(allowed_origin(&member, target, "http://other.test"), None);
    }
    assert_eq!(member.send("POST /v3/lease/leases", &["Host: rebound.test:2379"], "").status, 421);

    let mut secure = Member::new();
    tls::use_https(&mut secure, None);
    start(&mut secure, &[flags[1], "--auto-tls", "--peer-auto-tls"]);
    assert_eq!(secure.send("GET /version", &["Host: rebound.test"], "").status, 200);
}

#[test]
fn systemd_hears_of_readiness_and_a_stop_looks_clean() {
    let mut member = Member::new();
    let path = member.scratch().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    member.set_variable("NOTIFY_SOCKET", path.to_str().unwrap());
    member.spawn(&crate::server(), &[]);
    let mut message = [0; 64];
    let len = manager.recv(&mut message).unwrap();
    assert_eq!(message[..len].trim_ascii(), b"READY=1");
    answer(&member, "", "kv/put", json!({"key": "YQ=="}));
    assert_eq!(member.stop().signal(), Some(15));
}

#[test]
fn a_bad_command_line_exits_with_2_and_a_bad_setting_with_1() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let in_use = format!("--listen-peer-urls=http://{}", taken.local_addr().unwrap());
    for (flag, code) in [
        ("--no-such-flag", 2),
        ("--max-wals=many", 2),
        ("--election-timeout=1", 1),
        (&in_use, 1),
        ("--version", 0),
    ] {
        let mut member = Member::new();
        member.spawn(&crate::server(), &[flag]);
        assert_eq!(member.wait_exit().code(), Some(code), "{flag}");
    }
}
