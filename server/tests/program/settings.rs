//! Flags that are refused or have no effect, and the end of the process.

use retcd_testkit::Member;
use retcd_testkit::tls::{Credential, Spec};
use serde_json::json;

use crate::like_etcd::{answer, started};
use crate::{assert_says, refusal, server};

#[test]
fn a_flag_without_effect_says_so_once() {
    let flags = [
        "--grpc-keepalive-min-time=1s",
        "--enable-v2=true",
        "--discovery-fallback=proxy",
        "--socket-reuse-address=false",
        "--client-cert-file=absent",
        "--discovery-dial-timeout=1s",
        "--distributed-tracing-instance-id=a",
        "--log-rotation-config-json={}",
        "--compact-hash-check-time=1m",
        "--auto-defrag-delay=1m",
    ];
    let mut member =
        started(&[&flags[..], &["--feature-gates=PriorityRequest=true", "--etcd-defaults"]].concat());
    member.stop();
    for name in flags.map(|flag| flag.split('=').next().unwrap()).into_iter().chain(["PriorityRequest"]) {
        assert_eq!(member.log().matches(&format!("{name} has no effect")).count(), 1, "{name}");
    }
}

#[test]
fn an_unreadable_initial_cluster_fails_only_a_first_start() {
    let mut member = Member::new();
    let flag = "--initial-cluster=default=,other=http://";
    assert_says(&refusal(&mut member, &[flag]), &["retcd cannot go on", "for --initial-cluster: URL scheme"]);
    member.start(&server(), &[]);
    member.stop();
    member.start(&server(), &[flag]);
}

#[test]
fn an_empty_placeholder_for_the_peers_authority_does_not_stop_a_plain_member() {
    let mut member = Member::new();
    std::fs::write(member.scratch().join("empty.crt"), "").unwrap();
    member.start(&server(), &["--peer-trusted-ca-file=empty.crt"]);
    member.wait_for_log("only plain peer URLs can be reached");
}

#[test]
fn tls_flags_that_protect_nothing_draw_a_warning() {
    let mut member = started(&["--auto-tls", "--client-cert-auth", "--peer-cert-allowed-cn=a"]);
    member.stop();
    assert_says(
        &member.log(),
        &["anyone may connect", "keep nobody out without --peer-trusted-ca-file", "is plain"],
    );
}

#[test]
fn unusable_token_options_are_refused() {
    let [own, other] = ["a", "b"].map(|name| Credential::self_signed(&Spec::leaf(name)));
    let key = own.key_file.display();
    let stranger = other.cert_file.display();
    for (options, cause) in [
        (format!("priv-key={key}"), "needs a sign-method"),
        (format!("sign-method=none,priv-key={key}"), "unknown sign-method"),
        (format!("sign-method=RS256,priv-key={key}"), "needs an RSA key"),
        (format!("sign-method=ES384,priv-key={key}"), "on P-384"),
        (format!("sign-method=ES256,priv-key={key},pub-key={stranger}"), "do not match"),
        (format!("sign-method=ES256,priv-key={stranger}"), "holds no unencrypted private key"),
        (format!("sign-method=HS256,pub-key={stranger}"), "needs priv-key"),
        ("sign-method=HS256,priv-key=absent".into(), "cannot read absent"),
        ("sign-method=HS256,ttl=5".into(), "the ttl of --auth-token"),
        ("sign-method=HS256,ttl=5m,ttl=6m".into(), "twice"),
    ] {
        assert_says(&refusal(&mut Member::new(), &[&format!("--auth-token=jwt,{options}")]), &[cause]);
    }
}

#[test]
fn a_stop_tells_streams_and_waiters_and_removes_socket_files() {
    let mut member = Member::new();
    let urls = format!("--listen-client-urls={},unix:socket", member.client_url());
    member.start(&server(), &[&urls]);
    let mut watch =
        member.send("POST /v3/watch", &[], r#"{"create_request": {"key": "bA==", "range_end": "bQ=="}}"#);
    answer(&member, "", "lock/lock", json!({"name": "bA=="}));
    let connection = member.connect();
    let waiter = std::thread::spawn(|| {
        retcd_testkit::http::send(connection, "POST /v3/lock/lock", &[], r#"{"name": "bA=="}"#)
    });
    // The watch's start, then the holder's key and the waiter's.
    for _ in 0..3 {
        assert!(watch.json_line().unwrap()["result"].is_object());
    }
    member.stop();
    let last = std::iter::from_fn(|| watch.json_line()).last().unwrap();
    assert_eq!(last, json!({"error": {"code": 14, "message": "etcdserver: server stopped"}}));
    assert_eq!(waiter.join().unwrap().unwrap().status, 503);
    assert!(!member.scratch().join("socket").exists());
}

#[test]
fn a_stream_whose_first_request_is_malformed_is_refused() {
    let member = started(&[]);
    let response = member.send("POST /v3/watch", &[], r#"{"create_request": {"key": "not base64!"}}"#);
    assert_eq!(response.status, 400);
    assert_says(response.json()["message"].as_str().unwrap(), &["field key", "a string in base64"]);
}
