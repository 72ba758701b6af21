//! Clients ask for more connections, streams and memory than a member allows. The member runs under a limit
//! on its memory, and must go on serving other clients.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, Ordering};

use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::*;
use retcd_interop::Client;
use retcd_testkit::http::{self, Response};
use retcd_testkit::{Member, Port, http_get, wait_until};

use crate::server::{Watch, put, watch};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const GO_AWAY: u8 = 7;
const REFUSED_STREAM: [u8; 4] = [0, 0, 0, 7];

/// Starts a member with at most 1 GiB of memory, and connects a client. `limits` are further arguments of
/// `ulimit`.
fn confined(limits: &str, flags: &[&str]) -> (Member, Client) {
    let mut member = Member::new();
    let script = member.scratch().join("confined");
    let text = format!(
        "#!/bin/bash\ntrap '' XFSZ\nulimit -d 1048576 {limits} && exec '{}' \"$@\"",
        env!("CARGO_BIN_EXE_retcd")
    );
    // Another process writes the script, so that no child of this one inherits it open for writing.
    let mut write = std::process::Command::new("sh");
    assert!(write.args(["-c", "printf %s \"$0\" >\"$1\"", &text]).arg(&script).status().unwrap().success());
    std::fs::set_permissions(&script, PermissionsExt::from_mode(0o700)).unwrap();
    member.start(&script, flags);
    let client = Client::of(&member);
    assert_serves(&client);
    (member, client)
}

#[track_caller]
fn assert_serves(client: &Client) {
    client.answer(client.kv().put(put("small", "v")));
}

fn connect(member: &Member) -> TcpStream {
    http::connect(member.client_address()).unwrap()
}

/// Opens a connection and makes a call on it, so that the member does not close it to make room for another.
fn caller(member: &Member) -> TcpStream {
    let mut connection = connect(member);
    let call =
        "POST /v3/kv/range HTTP/1.1\r\nHost: localhost\r\nContent-Length: 14\r\n\r\n{\"key\":\"YQ==\"}";
    connection.write_all(call.as_bytes()).unwrap();
    let mut status = [0; 12];
    connection.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
    connection
}

/// The payload of the next frame of this kind.
fn frame_of(kind: u8, connection: &mut TcpStream) -> Vec<u8> {
    loop {
        let mut head = [0; 9];
        connection.read_exact(&mut head).unwrap();
        let mut payload = vec![0; u16::from_be_bytes([head[1], head[2]]).into()];
        connection.read_exact(&mut payload).unwrap();
        if head[3] == kind {
            return payload;
        }
    }
}

#[test]
fn clients_cannot_take_the_descriptors_that_files_and_probes_need() {
    let metrics = Port::reserve();
    let (member, client) = confined("-n 400", &[&format!("--listen-metrics-urls={}", metrics.url())]);
    let crowd = Vec::from_iter((0..299).map(|_| caller(&member)));
    let explanation = wait_until("a newcomer is told why", || {
        http_get(member.client_address(), "/version").ok().filter(|(status, _)| *status == 503)
    });
    assert!(explanation.1.contains("too many connections: all 300 are in use"), "{explanation:?}");

    // These writes fill more than a WAL segment, so the member must open a new file.
    for _ in 0..70 {
        client.answer(client.kv().put(put("large", vec![0; 1 << 20])));
    }
    client.answer(client.maintenance().defragment(DefragmentRequest {}));
    assert_eq!(http_get(metrics.address(), "/readyz").unwrap().0, 200);
    drop(crowd);
    wait_until("newcomers are served", || member.is_healthy().then_some(()));
}

#[test]
fn a_grpc_client_past_the_limit_on_connections_is_sent_away() {
    let (member, client) = confined("", &["--max-connections=3"]);
    let _crowd = Vec::from_iter((0..2).map(|_| caller(&member)));
    let mut newcomer = connect(&member);
    newcomer.write_all(HTTP2_PREFACE).unwrap();
    assert_eq!(frame_of(GO_AWAY, &mut newcomer)[4..], REFUSED_STREAM);
    member.wait_for_log("raise --max-connections");
    assert_serves(&client);
}

/// What a caller may send, and then fall silent, without having said who it is.
const UNIDENTIFIED: [&[u8]; 5] = [
    b"",
    b"GET /li",
    b"GET /version HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"POST /leases HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n",
    HTTP2_PREFACE,
];

fn idle_crowd(address: SocketAddr, size: usize, sent: &[u8]) -> Vec<TcpStream> {
    let join = |_| {
        let mut connection = http::connect(address).unwrap();
        connection.write_all(sent).unwrap();
        connection
    };
    (0..size).map(join).collect()
}

#[test]
fn connections_that_have_not_identified_themselves_give_way_on_every_port() {
    let metrics = Port::reserve();
    let flags = [&format!("--listen-metrics-urls={}", metrics.url()), "--raft-read-timeout=10m"];
    let (member, client) = confined("-n 256", &flags);
    let (mut watch, _) = Watch::open(&client, watch("small", "", 0));
    // These ports allow 4, 32 and 192 connections.
    for (address, size, path) in [
        (metrics.address(), 20, "/livez"),
        (member.peer_address(), 60, "/members"),
        (member.client_address(), 220, "/health"),
    ] {
        for sent in UNIDENTIFIED {
            let _crowd = idle_crowd(address, size, sent);
            assert_eq!(http_get(address, path).unwrap().0, 200, "{path} after {}", sent.escape_ascii());
        }
    }
    let _crowd = idle_crowd(member.client_address(), 220, HTTP2_PREFACE);
    assert_serves(&Client::of(&member));
    assert_eq!(watch.next().events.len(), 1);
}

#[test]
fn connections_that_poll_without_a_pause_give_way_too() {
    let metrics = Port::reserve();
    let (_member, _) = confined("-n 256", &[&format!("--listen-metrics-urls={}", metrics.url())]);
    let is_done = AtomicBool::new(false);
    let poll = |mut connection: TcpStream| {
        let mut answer = [0; 1024];
        while !is_done.load(Ordering::Relaxed) {
            let asked = connection.write_all(b"GET /livez HTTP/1.1\r\nHost: a\r\n\r\n");
            if asked.is_err() || connection.read(&mut answer).unwrap_or(0) == 0 {
                break;
            }
        }
    };
    std::thread::scope(|scope| {
        // The port allows 4 connections.
        for connection in idle_crowd(metrics.address(), 4, b"") {
            scope.spawn(|| poll(connection));
        }
        let probe = http_get(metrics.address(), "/livez");
        is_done.store(true, Ordering::Relaxed);
        assert_eq!(probe.unwrap().0, 200);
    });
}

#[test]
fn an_idle_websocket_gives_way() {
    let (member, _client) = confined("", &["--max-connections=3"]);
    let url = format!("ws://{}/v3/kv/put", member.client_address());
    let _crowd = Vec::from_iter((0..5).map(|_| tungstenite::client(&url, connect(&member)).unwrap()));
    assert_serves(&Client::of(&member));
}

#[test]
fn with_auth_on_only_a_login_keeps_a_connections_place() {
    let (member, client) = confined("", &["--max-connections=3", "--bcrypt-cost=4"]);
    for (path, body) in [
        ("user/add", r#"{"name":"root","password":"pw"}"#),
        ("user/grant", r#"{"user":"root","role":"root"}"#),
        ("enable", "{}"),
    ] {
        assert_eq!(member.send(&format!("POST /v3/auth/{path}"), &[], body).status, 200);
    }
    let root = client.as_user("root", "pw").unwrap();
    let (mut watch, _) = Watch::open(&root, watch("small", "", 0));
    let crowd = Vec::from_iter((0..6).map(|_| Client::of(&member)));
    for nobody in &crowd {
        let refusal = nobody.wait(nobody.kv().put(put("k", "v"))).unwrap_err();
        assert!(refusal.message().contains("user name is empty"), "{refusal}");
    }
    assert_serves(&Client::of(&member).as_user("root", "pw").unwrap());
    assert_eq!(watch.next().events.len(), 1);
}

#[test]
fn a_call_past_the_limit_on_streams_is_refused() {
    let (member, client) = confined("", &["--max-concurrent-streams=4"]);
    let mut connection = connect(&member);
    connection.write_all(HTTP2_PREFACE).unwrap();
    let fields = b"\x83\x86\x04\x19/etcdserverpb.Watch/Watch\x0f\x10\x10application/grpc";
    for stream in [1, 3, 5, 7, 9] {
        connection
            .write_all(&[&[0, 0, fields.len() as u8, HEADERS, 4, 0, 0, 0, stream][..], fields].concat())
            .unwrap();
    }
    assert_eq!(frame_of(RESET, &mut connection), REFUSED_STREAM);
    assert_serves(&client);
}

#[test]
fn a_watch_past_the_limit_is_cancelled_and_long_keys_count() {
    let (_member, client) = confined("", &["--max-watches=10"]);
    let (mut stream, _) = Watch::open(&client, watch("small", "", 0));
    let mut create = |key: &str| {
        stream.send(RequestUnion::CreateRequest(watch(key, "", 0)));
        stream.next()
    };
    let long = create(&"k".repeat(10_000));
    assert!(!long.canceled && create("other").cancel_reason.contains("raise --max-watches"));
    assert_serves(&client);
    assert_eq!(stream.next().events.len(), 1);

    stream.send(RequestUnion::CancelRequest(WatchCancelRequest { watch_id: long.watch_id }));
    assert!(stream.next().canceled);
    assert!(!Watch::open(&client, watch("other", "", 0)).1.canceled);
}

#[test]
fn requests_that_never_end_hold_a_bounded_amount() {
    let (member, client) = confined("", &[]);
    let head = "POST /v3/kv/put HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4000000\r\n\r\n{";
    let body = vec![b' '; 3 << 20];
    let begin = |_| {
        let mut connection = connect(&member);
        connection.write_all(head.as_bytes()).and_then(|()| connection.write_all(&body)).unwrap();
        connection.set_nonblocking(true).unwrap();
        connection
    };
    let mut crowd = Vec::from_iter((0..100).map(begin));
    let refused = wait_until("one is refused", || {
        crowd.iter().position(|connection| connection.peek(&mut [0]).is_ok())
    });
    crowd[refused].set_nonblocking(false).unwrap();
    let refusal = Response::read(Box::new(crowd.swap_remove(refused))).unwrap();
    assert!(refusal.status == 429 && refusal.text().contains("too many large requests"));
    assert_serves(&client);
    drop(crowd);
    wait_until("large requests pass again", || {
        client.wait(client.kv().put(put("large", vec![0; 1 << 20]))).ok()
    });
}

#[test]
fn websocket_messages_that_never_end_hold_a_bounded_amount() {
    let (member, client) = confined("", &[]);
    let url = format!("ws://{}/v3/kv/put", member.client_address());
    // A text frame of 4,000,000 bytes, masked with zeros.
    let head = [&[0x81, 0xff][..], &4_000_000u64.to_be_bytes(), &[0; 4]].concat();
    let body = vec![b' '; 3 << 20];
    let begin = |_| {
        let mut connection = tungstenite::client(&url, connect(&member)).unwrap().0.into_inner();
        // Those past the limit are closed while they send.
        _ = connection.write_all(&head).and_then(|()| connection.write_all(&body));
        connection.set_nonblocking(true).unwrap();
        connection
    };
    let crowd = Vec::from_iter((0..100).map(begin));
    let is_open = |connection: &&TcpStream| {
        connection.peek(&mut [0]).is_err_and(|cause| cause.kind() == ErrorKind::WouldBlock)
    };
    wait_until("no more are open than fit 256 MiB", || {
        (crowd.iter().filter(is_open).count() <= 85).then_some(())
    });
    assert!(crowd.iter().filter(is_open).count() > 50);
    assert_serves(&client);
    drop(crowd);
    wait_until("large requests pass again", || {
        client.wait(client.kv().put(put("large", vec![0; 1 << 20]))).ok()
    });
}

#[test]
fn too_many_headers_are_refused() {
    let (member, client) = confined("", &[]);
    assert_eq!(member.send("GET /version", &["Filler: 1"; 200], "").status, 431);
    assert_serves(&client);
}

#[test]
fn a_db_that_cannot_grow_stops_the_member_with_nothing_lost() {
    let (mut member, client) = confined("-f 70000", &[]);
    let write = |n: &i32| client.wait(client.kv().put(put(&format!("large{n}"), vec![0; 1 << 20]))).is_ok();
    let written = (0..400).take_while(write).count();
    assert_eq!(member.wait_exit().code(), Some(1));
    assert!(member.log().contains("File too large") && !member.log().contains("panicked"));
    member.start(env!("CARGO_BIN_EXE_retcd").as_ref(), &[]);
    assert!(Client::of(&member).revision() >= 2 + written as i64);
}

#[test]
fn answers_that_nobody_takes_hold_a_bounded_amount() {
    let (member, client) = confined("", &[]);
    client.answer(client.kv().put(put("k", vec![0; 1 << 20])));
    let mut connection = connect(&member);
    connection.write_all(HTTP2_PREFACE).unwrap();
    let fields = b"\x83\x86\x04\x16/etcdserverpb.KV/Range\x0f\x10\x10application/grpc";
    for stream in (1..4000u32).step_by(2).map(u32::to_be_bytes) {
        let head = [0, 0, fields.len() as u8, HEADERS, 4];
        let data = [0, 0, 8, 0, 1];
        connection
            .write_all(&[&head[..], &stream, fields, &data, &stream, b"\0\0\0\0\x03\x0a\x01k"].concat())
            .unwrap();
    }
    // It grants no window, so of 2,000 answers few are made, and the other calls are refused.
    let refused =
        r#"grpc_code="Unknown",grpc_method="Range",grpc_service="etcdserverpb.KV",grpc_type="unary"} 1936"#;
    wait_until("they are refused", || {
        http_get(member.client_address(), "/metrics").ok().filter(|(_, text)| text.contains(refused))
    });
    assert_eq!(
        client.answer(client.kv().range(RangeRequest { key: "k".into(), ..Default::default() })).count,
        1
    );
}
