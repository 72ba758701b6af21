//! JSON Web Tokens are issued and checked as in etcd.

use std::fs;
use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use retcd_testkit::Member;
use retcd_testkit::tls::{Credential, Spec};
use serde_json::{Value, json};

use super::{PASSWORD, answer, call, enable_auth, log_in, start, started};

const SECRET: &[u8] = b"a secret, with its newline\n";

fn with_secret(flags: &[&str]) -> Member {
    let mut member = Member::new();
    fs::write(member.scratch().join("secret"), SECRET).unwrap();
    start(&mut member, &[&["--auth-token=jwt,sign-method=HS256,priv-key=secret,ttl=1h"], flags].concat());
    enable_auth(&member);
    member
}

fn forge(algorithm: &str, secret: &[u8], claims: &Value) -> String {
    let signed = [&json!({"alg": algorithm}), claims].map(|part| BASE64.encode(part.to_string())).join(".");
    let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), signed.as_bytes());
    format!("{signed}.{}", BASE64.encode(signature))
}

fn claims_of(token: &str) -> Value {
    serde_json::from_slice(&BASE64.decode(token.split('.').nth(1).unwrap()).unwrap()).unwrap()
}

fn unix_secs() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// The error message for a put with this token, which is empty if the put succeeds.
fn put_error(member: &Member, token: &str) -> String {
    call(member, token, "kv/put", json!({"key": "YQ=="})).1["message"].as_str().unwrap_or_default().to_owned()
}

#[test]
fn a_jwt_outlives_a_restart_but_not_a_change_to_accounts() {
    let mut member = with_secret(&[]);
    let before = unix_secs();
    let token = log_in(&member);
    let after = unix_secs();
    let claims = claims_of(&token);
    assert_eq!((&claims["username"], &claims["revision"]), (&json!("root"), &json!(3)));
    assert!((before..=after).contains(&(claims["exp"].as_u64().unwrap() - 3600)));
    member.kill();
    start(&mut member, &["--auth-token=jwt,sign-method=HS256,priv-key=secret"]);
    assert_eq!(put_error(&member, &token), "");
    answer(&member, &token, "auth/role/add", json!({"name": "new"}));
    assert_eq!(put_error(&member, &token), "etcdserver: revision of auth store is old");
}

#[test]
fn a_jwt_made_elsewhere_needs_the_right_signature_and_claims() {
    let member = with_secret(&[]);
    let now = unix_secs();
    let sound = json!({"username": "root", "revision": 3.0});
    assert_eq!(put_error(&member, &forge("HS256", SECRET, &sound)), "");
    let flawed = [
        json!({"username": "root"}),
        json!({"revision": 3}),
        json!({"username": 1, "revision": 3}),
        json!({"username": "root", "revision": "3"}),
        json!({"username": "root", "revision": 3, "exp": now - 1}),
        json!({"username": "root", "revision": 3, "exp": "never"}),
        json!({"username": "root", "revision": 3, "nbf": now + 999}),
        json!([]),
    ];
    let unsigned = forge("none", SECRET, &sound).rsplit_once('.').unwrap().0.to_owned() + ".";
    let forgeries = [
        forge("HS256", b"a guess", &sound),
        forge("HS384", SECRET, &sound),
        unsigned,
        "a.b".into(),
        "..".into(),
    ];
    for token in flawed.iter().map(|claims| forge("HS256", SECRET, claims)).chain(forgeries) {
        assert_eq!(put_error(&member, &token), "etcdserver: invalid auth token", "{token}");
    }
}

#[test]
fn a_jwt_of_a_later_auth_revision_reads_nothing() {
    let member = with_secret(&[]);
    let range = json!({"key": "YQ=="});
    let reads = [
        ("kv/range", range.clone()),
        ("kv/range", json!({"key": "YQ==", "serializable": true})),
        ("kv/range", json!({"key": "YQ==", "sort_target": "VALUE", "sort_order": "DESCEND"})),
        ("kv/txn", json!({"success": [{"request_range": range}]})),
    ];
    let [current, later] =
        [3, 4].map(|it| forge("HS256", SECRET, &json!({"username": "root", "revision": it})));
    for (path, request) in reads {
        answer(&member, &current, path, request.clone());
        let (_, refusal) = call(&member, &later, path, request);
        assert_eq!(refusal["message"], "etcdserver: revision of auth store is old", "{path}");
    }
    assert_eq!(put_error(&member, &later), "");
}

#[test]
fn no_working_token_is_given_for_a_password_that_changes_meanwhile() {
    let member = with_secret(&["--bcrypt-cost=10"]);
    let root = log_in(&member);
    let (status, login) = std::thread::scope(|scope| {
        let login = scope
            .spawn(|| call(&member, "", "auth/authenticate", json!({"name": "root", "password": PASSWORD})));
        // The sleep aims the change at the time when the password is being checked, which no event marks. The
        // assertion must hold in every other order too.
        std::thread::sleep(Duration::from_millis(20));
        answer(
            &member,
            &root,
            "auth/user/changepw",
            json!({"name": "root", "hashedPassword": "bm8gaGFzaA=="}),
        );
        login.join().unwrap()
    });
    assert!(status != 200 || !put_error(&member, login["token"].as_str().unwrap()).is_empty());
}

#[test]
fn with_only_a_public_key_tokens_are_accepted_and_none_are_issued() {
    let own = Credential::self_signed(&Spec::leaf("signer"));
    let mut member = Member::new();
    start(&mut member, &[&format!("--auth-token=jwt,sign-method=ES256,priv-key={}", own.key_file.display())]);
    enable_auth(&member);
    let token = log_in(&member);
    member.stop();
    // etcd's health check fails without a token of its own.
    member.spawn(
        &crate::server(),
        &[&format!("--auth-token=jwt,sign-method=ES256,pub-key={}", own.cert_file.display())],
    );
    member.wait_for_log("ready to serve client requests");
    assert_eq!(put_error(&member, &token), "");
    let as_secret = forge("HS256", &fs::read(&own.cert_file).unwrap(), &claims_of(&token));
    assert_eq!(put_error(&member, &as_secret), "etcdserver: invalid auth token");
    let refused = call(&member, "", "auth/authenticate", json!({"name": "root", "password": PASSWORD}));
    assert_eq!(
        refused,
        (500, json!({"code": 2, "message": "auth: token signing attempted with verify-only key"}))
    );
}

#[test]
fn with_no_kind_of_token_nobody_logs_in() {
    let member = started(&["--auth-token="]);
    enable_auth(&member);
    let (_, refused) = call(&member, "", "auth/authenticate", json!({"name": "root", "password": PASSWORD}));
    assert_eq!(refused["message"], "etcdserver: authentication failed, invalid user ID or password");
    assert_eq!(put_error(&member, "any.1"), "etcdserver: invalid auth token");
}
