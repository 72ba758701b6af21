//! The TLS behaviour in which retcd does more than etcd, or explains a failure better.

use std::fs;
use std::io::{Read, Write};

use retcd_formats::Refusal;
use retcd_testkit::tls::{self, Credential, KeyKind, Spec, pem};
use retcd_testkit::{Member, http, http_get};
use serde_json::json;

use crate::like_etcd::{admits, answer, enable_auth, flag, start};
use crate::{assert_says, refusal, server};

fn authority() -> Credential {
    Credential::self_signed(&Spec::authority("ca"))
}

#[test]
fn files_that_are_indented_throughout_or_have_old_line_ends_are_read() {
    let ca = authority();
    let mut member = Member::new();
    ca.equip(&mut member);
    for (name, line_end) in [("cert.pem", "\n    "), ("key.pem", "\r"), ("trusted-ca.pem", "\r\n\t")] {
        let path = member.scratch().join(name);
        let text = format!("\u{feff}\n{}", fs::read_to_string(&path).unwrap());
        fs::write(&path, text.replace('\n', line_end)).unwrap();
    }
    start(&mut member, &[]);
    assert!(admits(member.client_address(), Some(&ca.issue(&Spec::leaf("a")))));
}

#[test]
fn every_file_reloads_and_a_half_written_one_changes_nothing() {
    let old_ca = authority();
    let new_ca = authority();
    let mut member = Member::new();
    let old_own = old_ca.equip(&mut member);
    let [cert_file, key_file, ca_file, crl_file] =
        ["cert.pem", "key.pem", "trusted-ca.pem", "crl"].map(|name| member.scratch().join(name));
    let [old_caller, lost, new_caller, new_own] =
        [&old_ca, &old_ca, &new_ca, &new_ca].map(|ca| ca.issue(&Spec::leaf("a")));
    fs::write(&crl_file, old_ca.revocation_list(&[&lost], true)).unwrap();
    start(&mut member, &[&flag("client-crl-file", &crl_file)]);
    let verdicts =
        || [&old_caller, &lost, &new_caller].map(|caller| admits(member.client_address(), Some(caller)));
    let shown = || tls::connect(member.client_address(), Some(&old_caller)).unwrap().shown();
    assert_eq!(verdicts(), [true, false, false]);

    let bundle = [&new_ca, &old_ca].map(|ca| fs::read(&ca.cert_file).unwrap()).concat();
    fs::write(&ca_file, &bundle[..bundle.len() - 100]).unwrap();
    fs::write(&crl_file, "").unwrap();
    fs::copy(&new_own.cert_file, &cert_file).unwrap();
    assert_eq!((verdicts(), shown()), ([true, false, false], old_own.shown));
    member.wait_for_log("holds no revocation list");
    assert_says(&member.log(), &["trusted-ca.pem is cut short", "key.pem does not match"]);

    fs::copy(&new_own.key_file, &key_file).unwrap();
    fs::write(&ca_file, bundle).unwrap();
    assert_eq!((verdicts(), shown()), ([true, false, true], new_own.shown));
    fs::write(&crl_file, pem("X509 CRL", &old_ca.revocation_list(&[&old_caller], false))).unwrap();
    assert_eq!(verdicts(), [false, true, true]);
    assert_eq!(member.log().matches("cannot reload").count(), 3, "each fault is reported once");
}

#[test]
fn an_unusable_file_is_named_before_the_data_dir_is_made() {
    let ca = authority();
    let mut member = Member::new();
    let own = ca.equip(&mut member);
    let weak = ca.issue(&Spec { key: KeyKind::Rsa(512), ..Spec::leaf("weak") });
    let locked = member.scratch().join("locked.pem");
    let locking =
        "KEY-----\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00112233445566778899AABBCCDDEEFF\n\n";
    fs::write(&locked, pem("EC PRIVATE KEY", &[0x5a; 128]).replacen("KEY-----\n", locking, 1)).unwrap();
    for (name, path, cause) in [
        ("cert-file", "absent.pem".as_ref(), "No such file"),
        ("cert-file", own.key_file.as_path(), "holds no certificate"),
        ("cert-file", &weak.cert_file, "reissue it with RSA of 2048"),
        ("key-file", &ca.key_file, "does not match"),
        ("peer-key-file", &locked, "passphrase"),
        ("peer-trusted-ca-file", &own.key_file, "holds no certificate"),
        ("client-crl-file", &own.cert_file, "holds no revocation list"),
    ] {
        assert_says(&refusal(&mut member, &[&flag(name, path)]), &[path.to_str().unwrap(), cause]);
        assert!(!member.data_dir().exists());
    }
}

#[test]
fn a_refused_start_makes_no_self_signed_certificate() {
    let mut member = Member::new();
    tls::use_https(&mut member, None);
    refusal(&mut member, &["--auto-tls", "--peer-auto-tls", "--name=unlisted"]);
    assert!(!member.data_dir().exists());
}

#[test]
fn a_suite_that_is_not_offered_is_named_and_never_widens_the_offer() {
    let ca = authority();
    let mut member = Member::new();
    let own = ca.equip(&mut member);
    member.add_flags(&["--cipher-suites=TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA"]);
    assert_says(&refusal(&mut member, &["--tls-max-version=TLS1.2"]), &["leaves no suite for TLS 1.2"]);
    start(&mut member, &[]);
    member.wait_for_log("TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA has no effect");
    let only_tls12 = tls::Offer { is_only_tls12: true, ..Default::default() };
    assert!(only_tls12.connect(member.client_address(), Some(&own)).is_err());
    member.wait_for_log("there is no TLS version in common");
}

#[test]
fn refused_handshakes_are_logged_with_their_cause() {
    let ca = authority();
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, &[]);
    for (caller, cause) in [
        (Some(ca.issue(&Spec { days: -9..-1, ..Spec::leaf("late") })), "has expired, on"),
        (
            Some(ca.issue(&Spec { usages: vec!["serverAuth"], ..Spec::leaf("a") })),
            "reissue it with clientAuth",
        ),
        (Some(authority().issue(&Spec::leaf("a"))), "signed by an unknown authority"),
        (None, "did not return a certificate"),
    ] {
        assert!(!admits(member.client_address(), caller.as_ref()));
        member.wait_for_log(cause);
    }
    let (status, text) = http_get(member.client_address(), "/health").unwrap();
    assert_eq!((status, text.as_str()), (400, "Client sent an HTTP request to an HTTPS server.\n"));
}

#[test]
fn a_certificates_cn_is_the_user_only_with_client_cert_auth() {
    let ca = authority();
    let mut member = Member::new();
    ca.equip(&mut member);
    let refusal = |refusal: Refusal| Some(refusal.to_string());
    let status_of = |member: &Member, name| {
        let caller = ca.issue(&Spec::leaf(name));
        let tls = retcd_client::Tls::new()
            .ca_file(&ca.cert_file)
            .identity_files(&caller.cert_file, &caller.key_file);
        let get = async {
            retcd_client::Client::builder([member.client_url()]).tls(tls).connect().await?.get("a").await
        };
        tokio::runtime::Runtime::new().unwrap().block_on(get).err().map(|error| error.to_string())
    };
    start(&mut member, &[]);
    enable_auth(&member);
    assert_eq!(
        ["root", "stranger", "root\0x", ""].map(|name| status_of(&member, name)),
        [
            None,
            refusal(Refusal::PermissionDenied),
            refusal(Refusal::PermissionDenied),
            refusal(Refusal::PermissionDenied)
        ]
    );
    member.stop();
    start(&mut member, &["--client-cert-auth=false"]);
    assert_eq!(status_of(&member, "root"), refusal(Refusal::UserEmpty));
}

#[test]
fn a_cluster_runs_with_separate_certificates_for_dialing() {
    let ca = authority();
    let mut members = Member::cluster(3);
    let [serving, dialing] =
        ["serverAuth", "clientAuth"].map(|usage| ca.issue(&Spec { usages: vec![usage], ..Spec::leaf("m") }));
    let files = [
        flag("peer-cert-file", &serving.cert_file),
        flag("peer-key-file", &serving.key_file),
        flag("peer-client-cert-file", &dialing.cert_file),
        flag("peer-client-key-file", &dialing.key_file),
    ];
    for member in &mut members {
        ca.equip(member);
        member.spawn(&server(), &files.each_ref().map(String::as_str));
    }
    for member in members.iter_mut() {
        member.wait_ready();
    }
    answer(&members[0], "", "kv/put", json!({"key": "YQ==", "value": "AAAA".repeat(300_000)}));
    assert_eq!(answer(&members[2], "", "kv/range", json!({"key": "YQ=="}))["count"], "1");
}

#[test]
fn a_member_dials_only_peers_whose_certificates_hold() {
    let ca = authority();
    let revoked = ca.issue(&Spec::leaf("m0"));
    let elsewhere = Spec { names: vec!["127.0.0.2"], ..Spec::leaf("m0") };
    for (shown, cause) in [
        (authority().issue(&Spec::leaf("m0")), "unknown authority"),
        (ca.issue(&elsewhere), "not 127.0.0.1"),
        (ca.issue(&Spec { usages: vec!["clientAuth"], ..Spec::leaf("m0") }), "serverAuth"),
        (ca.issue(&Spec::leaf("intruder")), "allowed CNs"),
        (revoked.clone(), "is revoked"),
    ] {
        let mut members = Member::cluster(2);
        for member in members.iter_mut() {
            ca.equip(member);
        }
        members[0].spawn(
            &server(),
            &[&flag("peer-cert-file", &shown.cert_file), &flag("peer-key-file", &shown.key_file)],
        );
        members[0].wait_for_log("serving peer traffic");
        let list = members[1].scratch().join("crl");
        fs::write(&list, ca.revocation_list(&[&revoked], false)).unwrap();
        let flags = [
            "--initial-cluster-state=existing",
            "--peer-cert-allowed-cn=m0,m1",
            &flag("peer-crl-file", &list),
        ];
        assert_says(&refusal(&mut members[1], &flags), &["cannot fetch cluster info", cause]);
    }
}

#[test]
fn stalled_handshakes_and_headers_are_cut_off() {
    let ca = authority();
    let mut member = Member::new();
    let own = ca.equip(&mut member);
    start(&mut member, &[]);
    let mut stalled: Vec<http::Connection> = Vec::new();
    for (address, sent) in [
        (member.client_address(), &[22, 3, 1, 2, 0][..]),
        (member.client_address(), &[]),
        (member.peer_address(), &[22]),
    ] {
        let mut connection = http::connect(address).unwrap();
        connection.write_all(sent).unwrap();
        stalled.push(Box::new(connection));
    }
    let mut in_headers = tls::connect(member.peer_address(), Some(&own)).unwrap();
    in_headers.write_all(b"GET /version HTTP/1.1\r\nHost:").unwrap();
    stalled.push(Box::new(in_headers));
    answer(&member, "", "kv/put", json!({"key": "YQ=="}));
    for mut connection in stalled {
        let ended = connection.read_to_end(&mut Vec::new());
        assert!(
            !ended.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock),
            "it was left open"
        );
    }
}

#[test]
fn peers_can_speak_tls_over_unix_sockets() {
    let mut members = Member::cluster(2);
    let urls = [0, 1].map(|n| format!("unixs://{}/peer", members[n].scratch().display()));
    let cluster = format!("--initial-cluster=m0={},m1={}", urls[0], urls[1]);
    for (member, url) in members.iter_mut().zip(&urls) {
        let own = ["listen-peer-urls", "initial-advertise-peer-urls"].map(|name| format!("--{name}={url}"));
        member.spawn(&server(), &[&own[0], &own[1], &cluster, "--peer-auto-tls"]);
    }
    for member in members.iter_mut() {
        member.wait_ready();
    }
    answer(&members[0], "", "kv/put", json!({"key": "YQ=="}));
    assert_eq!(answer(&members[1], "", "kv/range", json!({"key": "YQ=="}))["count"], "1");
}

#[test]
fn the_gateway_never_acts_under_the_members_own_name() {
    let ca = authority();
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, &[]);
    answer(&member, "", "auth/user/add", json!({"name": member.name(), "password": "unused"}));
    answer(&member, "", "auth/user/grant", json!({"user": member.name(), "role": "root"}));
    enable_auth(&member);
    let refused = member.send("POST /v3/auth/user/list", &[], "").json();
    assert_eq!(refused["message"], "etcdserver: user name is empty");
}
