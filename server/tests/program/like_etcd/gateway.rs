//! The JSON gateway has etcd's paths, encoding, errors and streams.

use std::io::Write;

use retcd_testkit::Member;
use retcd_testkit::http::{Connection, Response};
use retcd_testkit::tls::{self, Credential, Spec};
use serde_json::{Value, json};
use tungstenite::{ClientRequestBuilder, WebSocket};

use super::{answer, call, enable_auth, log_in, start, started};

const WATCH_A: &str = r#"{"create_request": {"key": "YQ=="}}"#;

fn put_a(member: &Member, token: &str) {
    answer(member, token, "kv/put", json!({"key": "YQ==", "value": "+/8="}));
}

#[test]
fn every_path_leads_to_its_call() {
    let member = started(&[]);
    // What each says to an empty request, which tells it from its neighbours where anything does.
    let paths = "kv/range 400 key, kv/put 400 key, kv/deleterange 400 key, kv/txn 200 succeeded,
        lease/grant 200 TTL, lease/revoke 404 lease, lease/keepalive 200 result, lease/timetolive 200 -1, lease/leases 200 leases,
        kv/lease/revoke 404 lease, kv/lease/timetolive 200 -1, kv/lease/leases 200 leases, cluster/member/add 400 URLs,
        cluster/member/remove 404 member, cluster/member/update 404 member, cluster/member/list 200 peerURLs,
        cluster/member/promote 404 member, maintenance/alarm 200 header, maintenance/status 200 dbSizeInUse,
        maintenance/defragment 200 {, maintenance/hash 200 hash, maintenance/hashkv 200 compact_revision,
        kv/compaction 200 header,
        maintenance/snapshot 200 blob, maintenance/transfer-leadership 400 transferee, maintenance/downgrade 400 format,
        auth/enable 400 root, auth/disable 200 header, auth/status 200 authRevision, auth/authenticate 400 enabled,
        auth/user/add 400 empty, auth/user/get 400 user, auth/user/list 200 header, auth/user/delete 400 user,
        auth/user/changepw 400 user, auth/user/grant 400 user, auth/user/revoke 400 user, auth/role/add 400 empty,
        auth/role/get 400 role, auth/role/list 200 header, auth/role/delete 400 role, auth/role/grant 400 permission,
        auth/role/revoke 400 role, lock/lock 200 key, lock/unlock 200 header, election/proclaim 500 leader,
        election/leader 200 kv, election/resign 500 leader";
    for row in paths.split(',') {
        let [path, status, word] = row.split_whitespace().collect::<Vec<_>>()[..] else { panic!("{row}") };
        let request = match path {
            "cluster/member/update" => r#"{"peerURLs": ["http://127.0.0.1:1"]}"#,
            "lock/unlock" => r#"{"key": "YQ=="}"#,
            _ => "{}",
        };
        let response = member.send(&format!("POST /v3/{path}"), &[], request);
        let actual = response.status.to_string();
        let text = response.text();
        assert!(actual == status && text.contains(word), "{path}: {actual} {text:.300}");
    }
    answer(&member, "", "election/campaign", json!({"name": "ZQ==", "value": "dg=="}));
    let mut leaders = member.send("POST /v3beta/election/observe", &[], r#"{"name": "ZQ=="}"#);
    assert_eq!(leaders.json_line().unwrap()["result"]["kv"]["value"], "dg==");
}

#[test]
fn input_is_read_leniently_and_output_has_declared_names() {
    let member = started(&[]);
    put_a(&member, "");
    let expected = json!([{"key": "YQ==", "create_revision": "2", "mod_revision": "2", "version": "1", "value": "+/8="}]);
    for request in [
        r#"{"key": "YQ==", "retry": {"deep": [1, {"a": null}]}}"#,
        r#"{"key": "YQ", "rangeEnd": "_w", "limit": 1e1, "revision": "2.0"}"#,
        r#"{"key": "YQ\r\n\r\n==", "range_end": null, "sort_order": "DESCEND", "sortTarget": 3}"#,
        r#" {"key": "YR==", "sort_order": "UNHEARD_OF"} and then some"#,
    ] {
        let response =
            member.send("POST /v3/kv/range", &["Content-Type: application/x-www-form-urlencoded"], request);
        assert_eq!(response.header("content-type"), Some("application/json"));
        assert_eq!(response.json()["kvs"], expected, "{request}");
    }
    let lease = answer(&member, "", "lease/grant", json!({"ID": i64::MAX, "TTL": "60"}));
    assert_eq!((&lease["ID"], &lease["TTL"]), (&json!(i64::MAX.to_string()), &json!("60")));
    assert_eq!(member.send("POST /v3/lease/leases", &[], "").json()["leases"][0]["ID"], lease["ID"]);
    let txn = json!({"compare": [{"key": "YQ==", "target": "CREATE", "createRevision": 0}], "failure": [{"requestRange": {"key": "YQ=="}}]});
    let failed = answer(&member, "", "kv/txn", txn);
    assert_eq!(
        (failed.get("succeeded"), &failed["responses"][0]["response_range"]["kvs"]),
        (None, &expected)
    );
}

#[test]
fn malformed_requests_get_400() {
    let member = started(&[]);
    let compare = |fields: &str| format!(r#"{{"compare": [{{"key": "YQ==", {fields}}}]}}"#);
    let fields = [
        r#""key": "YQ==""#,
        r#""value": 5"#,
        r#""value": "!""#,
        r#""value": "YQ=""#,
        r#""version": 1.5"#,
        r#""version": """#,
        r#""version": " 1""#,
        r#""version": 9223372036854775808"#,
        r#""version": 1, "lease": 2"#,
        r#""result": true"#,
        r#""a": b"#,
    ];
    let whole = ["{", "x", "null", "[]", r#"{"success": [null]}"#, r#"{"success": {}}"#].map(String::from);
    for request in fields.map(compare).into_iter().chain(whole) {
        let response = member.send("POST /v3/kv/txn", &[], &request);
        assert_eq!((response.status, response.json()["code"].as_i64()), (400, Some(3)), "{request}");
    }
}

#[test]
fn errors_have_a_code_a_message_and_a_status_to_match() {
    let member = started(&["--max-request-bytes=1000"]);
    let error = |target, headers: &[&str], body: &str| {
        let response = member.send(target, headers, body);
        (response.status, response.json())
    };
    assert_eq!(
        error("GET /v3/kv/range", &[], ""),
        (501, json!({"code": 12, "message": "Method Not Allowed"}))
    );
    assert_eq!(error("POST /v3/kv/nothing", &[], ""), (404, json!({"code": 5, "message": "Not Found"})));
    let future = json!({"code": 11, "message": "etcdserver: mvcc: required revision is a future revision"});
    assert_eq!(error("POST /v3/kv/range", &[], r#"{"key": "YQ==", "revision": 9}"#), (400, future));
    for (quads, status, code) in [(1_000, 400, 3), (200_000, 429, 8), (1_000_000, 429, 8)] {
        let (actual, answer) =
            call(&member, "", "kv/put", json!({"key": "YQ==", "value": "AAAA".repeat(quads)}));
        assert_eq!((actual, &answer["code"]), (status, &json!(code)), "{answer}");
    }
    answer(&member, "", "lock/lock", json!({"name": "bA=="}));
    assert_eq!(error("POST /v3/lock/lock", &["Grpc-Timeout: 50m"], r#"{"name": "bA=="}"#).0, 504);
    assert_eq!(
        error("POST /v3/kv/range", &["Grpc-Timeout: soon"], "").1["message"],
        "invalid grpc-timeout: soon"
    );
}

#[test]
fn a_large_range_arrives_whole() {
    let member = started(&[]);
    let value = "QUJD".repeat(200_000);
    for key in ["YQ==", "Yg==", "Yw=="] {
        answer(&member, "", "kv/put", json!({"key": key, "value": value}));
    }
    let all = answer(&member, "", "kv/range", json!({"key": "AA==", "range_end": "AA=="}));
    assert_eq!(all["kvs"].as_array().unwrap().iter().filter(|kv| kv["value"] == value).count(), 3);
}

#[test]
fn a_watch_outlives_its_request_body() {
    let member = started(&[]);
    let mut watch = member.send("POST /v3/watch", &[], &format!("{WATCH_A}{WATCH_A}"));
    let mut next = || watch.json_line().unwrap()["result"].take();
    assert_eq!((next()["created"].take(), next()["watch_id"].take()), (json!(true), json!("1")));
    put_a(&member, "");
    for _ in 0..2 {
        let event = next()["events"][0].take();
        assert_eq!((event.get("type"), &event["kv"]["value"]), (None, &json!("+/8=")));
    }
    answer(&member, "", "kv/deleterange", json!({"key": "YQ=="}));
    assert_eq!(next()["events"][0]["type"], "DELETE");
}

#[test]
fn keep_alive_answers_each_request_and_ends_with_them() {
    let member = started(&[]);
    answer(&member, "", "lease/grant", json!({"ID": 7, "TTL": 60}));
    let mut connection = member.connect();
    let chunks = ["{\"I", "D\": 7}\n{\"ID\"", ": 8} junk", ""]
        .map(|chunk| format!("{:x}\r\n{chunk}\r\n", chunk.len()));
    write!(
        connection,
        "POST /v3/lease/keepalive HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n{}",
        chunks.concat()
    )
    .unwrap();
    let mut renewals = Response::read(connection).unwrap();
    let ttls: Vec<_> =
        std::iter::from_fn(|| renewals.json_line()).map(|line| line["result"]["TTL"].clone()).collect();
    assert_eq!(ttls, [json!("60"), Value::Null]);
}

#[test]
fn a_token_comes_in_any_of_etcds_headers() {
    let member = started(&[]);
    enable_auth(&member);
    let token = log_in(&member);
    for header in ["Authorization: ", "Authorization: Bearer ", "Grpc-Metadata-Token: "] {
        assert_eq!(
            member.send("POST /v3/auth/user/list", &[&format!("{header}{token}")], "").json()["users"][0],
            "root"
        );
    }
    let refused = member.send("POST /v3/auth/user/list", &["Authorization: forged.1"], "");
    assert_eq!(
        (refused.status, refused.header("www-authenticate")),
        (401, Some("etcdserver: invalid auth token"))
    );
    let refused = member.send("POST /v3/maintenance/snapshot", &[], "");
    let expected = json!({"error": {"code": 3, "message": "etcdserver: user name is empty"}});
    assert_eq!((refused.status, refused.json()), (400, expected));
}

#[test]
fn a_websocket_carries_a_stream_both_ways() {
    let member = started(&[]);
    enable_auth(&member);
    let token = log_in(&member);
    let next = |socket: &mut WebSocket<Connection>| {
        serde_json::from_str::<Value>(socket.read().unwrap().to_text().unwrap()).unwrap()["result"].take()
    };
    let request = ClientRequestBuilder::new("ws://localhost/v3/watch".parse().unwrap());
    let as_protocol = request.clone().with_sub_protocol("Bearer").with_sub_protocol(&token);
    for request in [as_protocol, request.with_header("Cookie", format!("a=b; token={token}"))] {
        let Ok((mut socket, _)) = tungstenite::client(request, member.connect()) else {
            panic!("no WebSocket")
        };
        socket.send(WATCH_A.into()).unwrap();
        assert_eq!(next(&mut socket).get("canceled"), None);
        put_a(&member, &token);
        assert_eq!(next(&mut socket)["events"][0]["kv"]["key"], "YQ==");
        socket.send(r#"{"cancel_request": {}}"#.into()).unwrap();
        assert_eq!(next(&mut socket)["canceled"], true);
    }
}

#[test]
fn a_certificate_is_never_a_login_through_the_gateway() {
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, &[]);
    let root = ca.issue(&Spec::leaf("root"));
    let as_root = |member: &Member| {
        let connection = tls::connect(member.client_address(), Some(&root)).unwrap();
        retcd_testkit::http::send(Box::new(connection), "POST /v3/auth/user/list", &[], "").unwrap()
    };
    assert_eq!(as_root(&member).status, 200);
    enable_auth(&member);
    let refused = as_root(&member);
    assert!(refused.status == 400 && refused.text().starts_with("CommonName of client"));
    answer(&member, &log_in(&member), "auth/user/list", json!({}));
}

#[test]
fn the_gateway_can_be_turned_off() {
    let response = started(&["--enable-grpc-gateway=false"]).send("POST /v3/kv/range", &[], "{}");
    assert_eq!((response.status, response.text().as_str()), (404, "404 page not found\n"));
}

#[test]
fn a_compacted_watch_says_so_under_the_clusters_id_and_term() {
    let member = started(&[]);
    for _ in 0..2 {
        put_a(&member, "");
    }
    let header = answer(&member, "", "kv/compaction", json!({"revision": 3}))["header"].take();
    let mut watch =
        member.send("POST /v3/watch", &[], r#"{"create_request": {"key": "YQ==", "start_revision": 2}}"#);
    let [created, ended] = [(); 2].map(|()| watch.json_line().unwrap()["result"].take());
    assert_eq!((&ended["canceled"], &ended["compact_revision"]), (&json!(true), &json!("3")));
    for field in ["cluster_id", "raft_term"] {
        assert!(header[field].is_string());
        assert_eq!([&created["header"][field], &ended["header"][field]], [&header[field]; 2]);
    }
}

#[test]
fn a_success_never_holds_the_word_error() {
    let member = started(&[]);
    for (target, body) in [
        ("GET /version", ""),
        ("POST /v3/kv/put", r#"{"key": "YQ=="}"#),
        ("POST /v3/lease/grant", r#"{"TTL": 60}"#),
    ] {
        let response = member.send(target, &[], body);
        assert!(response.status == 200 && !response.text().contains("error"), "{target}");
    }
}

#[test]
fn a_web_page_cannot_pass_for_a_grpc_client() {
    let member = started(&["--host-whitelist=127.0.0.1,localhost"]);
    let headers = ["Host: elsewhere", "Content-Type: application/grpc"];
    assert_eq!(member.send("POST /etcdserverpb.KV/Range", &headers, "\0\0\0\0\x03\x0a\x01a").status, 421);
}
