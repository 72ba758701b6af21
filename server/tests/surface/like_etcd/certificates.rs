use std::fs;

use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::ssl::{SslContextBuilder, SslVersion};
use retcd_testkit::Member;
use retcd_testkit::tls::{self, Credential, KeyKind, Spec, der};

use super::{admits, flag, start};

fn leaf() -> Spec {
    Spec::leaf("caller")
}

fn authority(name: &str) -> Credential {
    Credential::self_signed(&Spec::authority(name))
}

fn equipped(flags: &[&str]) -> (Credential, Member) {
    let (ca, mut member) = (authority("ca"), Member::new());
    ca.equip(&mut member);
    start(&mut member, flags);
    (ca, member)
}

#[test]
fn each_client_certificate_gets_gos_verdict() {
    let (ca, mut trusted) = (authority("ca"), Vec::new());
    let mut trust = |spec: Spec| {
        trusted.push(Credential::self_signed(&spec));
        trusted[trusted.len() - 1].clone()
    };
    let on = |curve| KeyKind::Ec(curve);
    let middle = |spec: Spec| ca.issue(&Spec { common_name: "middle".into(), ..spec });
    let any_ca = || Spec::authority("some");
    let policies = ("2.5.29.32", der(0x30, &der(0x30, &der(6, &[0x2a, 3, 4]))));
    let only_inside = ("2.5.29.30", der(0x30, &der(0xa0, &der(0x30, &der(0x82, b"inside.test")))));
    let constrained = trust(Spec { critical: vec![only_inside], ..Spec::authority("constrained") });
    let shallow = trust(Spec { path_len_max: Some(0), ..Spec::authority("shallow") });
    let only = |bit: u8| vec![("2.5.29.15", der(3, &[bit.trailing_zeros() as u8, bit]))];
    let trusted_middle = authority("untrusted").issue(&Spec::authority("trusted middle"));

    let welcome = [
        ("plain", ca.issue(&leaf())),
        (
            "kubeadm's",
            trust(Spec { key: KeyKind::Rsa(2048), ..Spec::authority("rsa") }).issue(&Spec {
                key: KeyKind::Rsa(2048),
                names: vec![],
                ..leaf()
            }),
        ),
        ("version 1", ca.issue(&Spec { is_version_1: true, ..leaf() })),
        ("under a version 1 root", trust(Spec { is_version_1: true, ..any_ca() }).issue(&leaf())),
        ("a CA, trusted directly", trust(Spec { is_ca: true, ..leaf() })),
        ("no CA, trusted directly", trust(leaf())),
        (
            "P-521",
            trust(Spec { key: on(Nid::SECP521R1), ..any_ca() })
                .issue(&Spec { key: on(Nid::SECP521R1), ..leaf() }),
        ),
        (
            "P-384 with SHA-512",
            trust(Spec { key: on(Nid::SECP384R1), ..any_ca() })
                .issue(&Spec { digest: MessageDigest::sha512(), ..leaf() }),
        ),
        (
            "Ed25519",
            trust(Spec { key: KeyKind::Ed25519, ..any_ca() })
                .issue(&Spec { key: KeyKind::Ed25519, ..leaf() }),
        ),
        (
            "RSA-1024",
            trust(Spec { key: KeyKind::Rsa(1024), ..any_ca() })
                .issue(&Spec { key: KeyKind::Rsa(1024), ..leaf() }),
        ),
        ("any usage", ca.issue(&Spec { usages: vec!["anyExtendedKeyUsage"], ..leaf() })),
        ("no usage", ca.issue(&Spec { usages: vec![], ..leaf() })),
        ("key usage only for encryption", ca.issue(&Spec { critical: only(0x20), ..leaf() })),
        ("critical policies", ca.issue(&Spec { critical: vec![policies], ..leaf() })),
        ("named like its authority", ca.issue(&Spec::leaf("ca"))),
        ("under a second authority of one name", trust(Spec::authority("ca")).issue(&leaf())),
        (
            "under a root signed with SHA-1",
            trust(Spec { digest: MessageDigest::sha1(), ..any_ca() }).issue(&leaf()),
        ),
        ("under an intermediate", middle(any_ca()).issue(&leaf())),
        ("under a trusted intermediate", trusted_middle.issue(&leaf())),
        ("within name constraints", constrained.issue(&Spec { names: vec!["a.inside.test"], ..leaf() })),
        ("within pathlen", shallow.issue(&leaf())),
    ];
    let unwelcome = [
        ("expired", ca.issue(&Spec { days: -9..-1, ..leaf() })),
        ("not yet valid", ca.issue(&Spec { days: 1..9, ..leaf() })),
        ("expired, and trusted directly", trust(Spec { days: -9..-1, ..leaf() })),
        ("under an expired root", trust(Spec { days: -9..-1, ..any_ca() }).issue(&leaf())),
        ("under an expired intermediate", middle(Spec { days: -9..-1, ..any_ca() }).issue(&leaf())),
        ("self-signed", Credential::self_signed(&leaf())),
        ("under a stranger", authority("stranger").issue(&leaf())),
        ("under an impostor", authority("ca").issue(&leaf())),
        ("under an impostor's intermediate", authority("ca").issue(&any_ca()).issue(&leaf())),
        ("under a leaf", middle(leaf()).issue(&leaf())),
        ("under a version 1 leaf", middle(Spec { is_version_1: true, ..leaf() }).issue(&leaf())),
        ("under a trusted leaf", trust(Spec::leaf("lone")).issue(&leaf())),
        ("under a CA that may not sign", middle(Spec { critical: only(0x80), ..any_ca() }).issue(&leaf())),
        ("only for servers", ca.issue(&Spec { usages: vec!["serverAuth"], ..leaf() })),
        (
            "under a CA only for servers",
            middle(Spec { usages: vec!["serverAuth"], ..any_ca() }).issue(&leaf()),
        ),
        ("signed with SHA-1", ca.issue(&Spec { digest: MessageDigest::sha1(), ..leaf() })),
        ("under RSA-512", trust(Spec { key: KeyKind::Rsa(512), ..any_ca() }).issue(&leaf())),
        (
            "an unknown critical extension",
            ca.issue(&Spec { critical: vec![("1.2.3.4", der(5, &[]))], ..leaf() }),
        ),
        ("outside name constraints", constrained.issue(&Spec { names: vec!["outside.test"], ..leaf() })),
        ("beyond pathlen", shallow.issue(&any_ca()).issue(&leaf())),
    ];

    let mut member = Member::new();
    ca.equip(&mut member);
    let bundle = member.scratch().join("bundle.pem");
    let roots = [&ca, &trusted_middle].into_iter().chain(&trusted);
    fs::write(&bundle, roots.flat_map(|root| root.certificate.to_pem().unwrap()).collect::<Vec<_>>())
        .unwrap();
    start(&mut member, &[&flag("trusted-ca-file", &bundle), "--client-cert-auth=false"]);
    let misjudged = |cases: &[(&'static str, Credential)], expected| -> Vec<_> {
        cases
            .iter()
            .filter(|(_, caller)| admits(member.client_address(), Some(caller)) != expected)
            .map(|(name, _)| *name)
            .collect()
    };
    assert_eq!((misjudged(&welcome, true), misjudged(&unwelcome, false)), (vec![], vec![]));
    assert!(!admits(member.client_address(), None), "a CA by itself makes certificates mandatory");
}

#[test]
fn the_server_shows_odd_certificates_with_keys_in_any_form() {
    let (ca, mut member) = (authority("ca"), Member::new());
    tls::use_https(&mut member, None);
    let (cert_file, key_file) = (member.scratch().join("cert.pem"), member.scratch().join("key.pem"));
    let install = |own: &Credential, key: Vec<u8>| {
        fs::copy(&own.cert_file, &cert_file).unwrap();
        fs::write(&key_file, key).unwrap();
    };
    install(&ca, fs::read(&ca.key_file).unwrap());
    start(&mut member, &[&flag("cert-file", &cert_file), &flag("key-file", &key_file), "--peer-auto-tls"]);
    for own in [
        ca.issue(&Spec { key: KeyKind::Rsa(1024), is_version_1: true, ..leaf() }),
        ca.issue(&Spec { key: KeyKind::Ec(Nid::SECP521R1), digest: MessageDigest::sha1(), ..leaf() }),
        ca.issue(&Spec::authority("middle")).issue(&Spec { key: KeyKind::Ed25519, ..leaf() }),
    ] {
        for key in [fs::read(&own.key_file).unwrap(), own.key.private_key_to_pem_pkcs8().unwrap()] {
            install(&own, key);
            let connection = tls::connect(member.client_address(), None, |_| {}).unwrap();
            let shown =
                connection.ssl().peer_cert_chain().unwrap().iter().flat_map(|link| link.to_pem().unwrap());
            assert_eq!(shown.collect::<Vec<_>>(), fs::read(&own.cert_file).unwrap());
        }
    }
}

#[test]
fn a_revocation_holds_on_every_port_from_the_next_connection() {
    let (ca, mut member, http) = (authority("ca"), Member::new(), retcd_testkit::Port::reserve());
    ca.equip(&mut member);
    let (list, middle) = (member.scratch().join("crl"), ca.issue(&Spec::authority("middle")));
    let (kept, lost, orphan) = (ca.issue(&leaf()), ca.issue(&leaf()), middle.issue(&leaf()));
    fs::write(&list, ca.revocation_list(&[], false)).unwrap();
    let split = format!("--listen-client-http-urls=https://{}", http.address());
    start(&mut member, &[&flag("client-crl-file", &list), &flag("peer-crl-file", &list), &split]);
    let verdicts = |caller| {
        [
            admits(http.address(), Some(caller)),
            admits(member.peer_address(), Some(caller)),
            greets_in_http2(&member, caller),
        ]
    };
    assert_eq!([&kept, &lost, &orphan].map(verdicts), [[true; 3]; 3]);
    fs::write(&list, ca.revocation_list(&[&lost, &middle], false)).unwrap();
    assert_eq!([&kept, &lost, &orphan].map(verdicts), [[true; 3], [false; 3], [false; 3]]);
}

fn greets_in_http2(member: &Member, caller: &Credential) -> bool {
    use std::io::{Read, Write};
    let connection = tls::connect(member.client_address(), Some(caller), |offer| {
        offer.set_alpn_protos(b"\x02h2").unwrap()
    });
    let greeted = connection.and_then(|mut connection| {
        connection.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0")?;
        connection.read_exact(&mut [0; 9])
    });
    greeted.is_ok()
}

#[test]
fn allowed_names_narrow_who_is_let_in() {
    let (ca, member) = equipped(&[
        "--client-cert-allowed-hostname=localhost,app.apps.test",
        "--peer-cert-allowed-cn=default,m1",
    ]);
    let client = |names| {
        admits(member.client_address(), Some(&ca.issue(&Spec { names, ..Spec::leaf("app.apps.test") })))
    };
    assert!(client(vec!["other.test", "APP.apps.test"]) && client(vec!["*.apps.test"]));
    assert!(!client(vec![]) && !client(vec!["*.test"]) && !client(vec!["a*.apps.test"]));
    let peer = |name| admits(member.peer_address(), Some(&ca.issue(&Spec::leaf(name))));
    assert!(peer("m1") && !peer("M1") && !peer("m1\0x") && !peer(""));
}

#[test]
fn a_peers_certificate_must_name_where_it_calls_from() {
    for skips in [false, true] {
        let (ca, member) = equipped(&[&format!("--peer-skip-client-san-verification={skips}")]);
        let peer = |names| admits(member.peer_address(), Some(&ca.issue(&Spec { names, ..leaf() })));
        assert!(peer(vec![]) && peer(vec!["127.0.0.1"]) && peer(vec!["127.0.0.2", "localhost"]));
        assert_eq!([peer(vec!["127.0.0.2"]), peer(vec!["*.elsewhere.invalid"])], [skips; 2]);
        assert!(!admits(member.peer_address(), None));
    }
}

#[test]
fn versions_suites_and_protocols_are_as_configured() {
    let agree = |(ca, member): &(Credential, Member), adjust: &dyn Fn(&mut SslContextBuilder)| {
        let connection = tls::connect(member.client_address(), Some(&ca.issue(&leaf())), adjust).ok()?;
        let ssl = connection.ssl();
        Some((
            ssl.version_str(),
            ssl.current_cipher()?.name(),
            ssl.selected_alpn_protocol().map(<[u8]>::to_vec),
        ))
    };
    let up_to =
        |version| move |offer: &mut SslContextBuilder| offer.set_max_proto_version(Some(version)).unwrap();
    let usual = equipped(&[]);
    assert_eq!(agree(&usual, &|_| {}).unwrap().0, "TLSv1.3");
    assert_eq!(agree(&usual, &up_to(SslVersion::TLS1_2)).unwrap().0, "TLSv1.2");
    assert_eq!(agree(&usual, &up_to(SslVersion::TLS1_1)), None);
    assert_eq!(
        agree(&usual, &|offer| offer.set_alpn_protos(b"\x08http/1.1\x02h2").unwrap()).unwrap().2.unwrap(),
        b"h2"
    );
    assert!(agree(&usual, &|offer| offer.set_alpn_protos(b"\x08http/1.1").unwrap()).is_some());

    assert_eq!(agree(&equipped(&["--tls-min-version=TLS1.3"]), &up_to(SslVersion::TLS1_2)), None);
    let suites = "--cipher-suites=TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305,TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_AES_128_GCM_SHA256";
    let narrow = equipped(&["--tls-max-version=TLS1.2", suites]);
    assert_eq!(agree(&narrow, &|_| {}), Some(("TLSv1.2", "ECDHE-ECDSA-CHACHA20-POLY1305", None)));
    assert_eq!(agree(&narrow, &|offer| offer.set_cipher_list("AESGCM").unwrap()), None);
}
