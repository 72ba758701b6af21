//! Behaviour that is etcd's. The interop suite runs these same tests on real etcd.

mod certificates;
pub mod constraints;
mod gateway;
mod grpc;
mod network;
mod pem;
mod ports;
mod tokens;

use std::path::Path;

use retcd_testkit::Member;
use retcd_testkit::http;
use retcd_testkit::tls::{self, Credential};
use serde_json::{Value, json};

#[track_caller]
pub fn start(member: &mut Member, flags: &[&str]) {
    member.start(
        &crate::server(),
        &[&["--heartbeat-interval=20", "--election-timeout=200", "--bcrypt-cost=4"], flags].concat(),
    );
}

#[track_caller]
pub fn started(flags: &[&str]) -> Member {
    let mut member = Member::new();
    start(&mut member, flags);
    member
}

pub fn flag(name: &str, path: &Path) -> String {
    format!("--{name}={}", path.display())
}

/// The HTTP status and the answer of a call through the gateway. An empty token is not sent.
#[track_caller]
pub fn call(member: &Member, token: &str, path: &str, request: Value) -> (u16, Value) {
    let header = format!("Authorization: {token}");
    let headers: &[&str] = if token.is_empty() { &[] } else { &[&header] };
    let response = member.send(&format!("POST /v3/{path}"), headers, &request.to_string());
    (response.status, response.json())
}

#[track_caller]
pub fn answer(member: &Member, token: &str, path: &str, request: Value) -> Value {
    let (status, answer) = call(member, token, path, request);
    assert_eq!(status, 200, "{path}: {answer}");
    answer
}

pub const PASSWORD: &str = "open-sesame";

pub fn enable_auth(member: &Member) {
    answer(member, "", "auth/user/add", json!({"name": "root", "password": PASSWORD}));
    answer(member, "", "auth/user/grant", json!({"user": "root", "role": "root"}));
    answer(member, "", "auth/enable", json!({}));
}

pub fn log_in(member: &Member) -> String {
    let answer = answer(member, "", "auth/authenticate", json!({"name": "root", "password": PASSWORD}));
    answer["token"].as_str().unwrap().to_owned()
}

/// Whether a TLS port answers this caller at all.
pub fn admits(address: std::net::SocketAddr, caller: Option<&Credential>) -> bool {
    let connection = tls::connect(address, caller);
    connection.and_then(|connection| http::send(Box::new(connection), "GET /version", &[], "")).is_ok()
}
