//! Certificates, sound and flawed, are accepted or refused as Go's TLS library would.

use std::fs;
use std::io::{Read, Write};

use retcd_testkit::tls::{self, Credential, Key, KeyKind, Offer, Signing, Spec, der, oid, sequence};
use retcd_testkit::{Member, http};

use super::{admits, flag, start};

fn leaf() -> Spec {
    Spec::leaf("caller")
}

fn authority(name: &str) -> Credential {
    Credential::self_signed(&Spec::authority(name))
}

fn equipped(flags: &[&str]) -> (Credential, Member) {
    let ca = authority("ca");
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, flags);
    (ca, member)
}

#[test]
fn each_client_certificate_gets_gos_verdict() {
    let ca = authority("ca");
    let mut trusted = Vec::new();
    let mut trust = |spec: Spec| {
        trusted.push(Credential::self_signed(&spec));
        trusted[trusted.len() - 1].clone()
    };
    let middle = |spec: Spec| ca.issue(&Spec { common_name: "middle".into(), ..spec });
    let any_ca = || Spec::authority("some");
    let policies = super::constraints::policies(&["1.2.3.4"]);
    let rsa = trust(Spec { key: KeyKind::Rsa(2048), ..Spec::authority("rsa") });
    let small_rsa = trust(Spec { key: KeyKind::Rsa(1024), ..Spec::authority("small rsa") });
    let shallow = trust(Spec { path_len_max: Some(0), ..Spec::authority("shallow") });
    let only = |bit: u8| vec![("2.5.29.15", der(3, &[bit.trailing_zeros() as u8, bit]))];
    let trusted_middle = authority("untrusted").issue(&Spec::authority("trusted middle"));

    let welcome = [
        ("plain", ca.issue(&leaf())),
        ("kubeadm's", rsa.issue(&Spec { key: KeyKind::Rsa(2048), names: vec![], ..leaf() })),
        ("RSA with SHA-512", rsa.issue(&Spec { signing: Signing::Sha512, ..leaf() })),
        ("RSA with PSS", rsa.issue(&Spec { signing: Signing::Pss, ..leaf() })),
        ("version 1", ca.issue(&Spec { is_version_1: true, ..leaf() })),
        ("under a version 1 root", trust(Spec { is_version_1: true, ..any_ca() }).issue(&leaf())),
        ("a CA, trusted directly", trust(Spec { is_ca: true, ..leaf() })),
        ("no CA, trusted directly", trust(leaf())),
        (
            "P-521",
            trust(Spec { key: KeyKind::P521, ..any_ca() }).issue(&Spec { key: KeyKind::P521, ..leaf() }),
        ),
        (
            "P-384 with SHA-512",
            trust(Spec { key: KeyKind::P384, ..any_ca() })
                .issue(&Spec { signing: Signing::Sha512, ..leaf() }),
        ),
        (
            "Ed25519",
            trust(Spec { key: KeyKind::Ed25519, ..any_ca() })
                .issue(&Spec { key: KeyKind::Ed25519, ..leaf() }),
        ),
        ("RSA-1024", small_rsa.issue(&Spec { key: KeyKind::Rsa(1024), ..leaf() })),
        ("RSA-1024 with SHA-384", small_rsa.issue(&Spec { signing: Signing::Sha384, ..leaf() })),
        ("valid since before 1970", ca.issue(&Spec { days: -700_000..1, ..leaf() })),
        (
            "a malformed unknown extension",
            ca.issue(&Spec { optional: vec![("1.2.3.4", vec![0xff])], ..leaf() }),
        ),
        ("any usage", ca.issue(&Spec { usages: vec!["anyExtendedKeyUsage"], ..leaf() })),
        ("no usage", ca.issue(&Spec { usages: vec![], ..leaf() })),
        ("key usage only for encryption", ca.issue(&Spec { critical: only(0x20), ..leaf() })),
        ("critical policies", ca.issue(&Spec { critical: vec![policies], ..leaf() })),
        ("named like its authority", ca.issue(&Spec::leaf("ca"))),
        ("under a second authority of one name", trust(Spec::authority("ca")).issue(&leaf())),
        ("under a root signed with SHA-1", trust(Spec { signing: Signing::Sha1, ..any_ca() }).issue(&leaf())),
        ("under an intermediate", middle(any_ca()).issue(&leaf())),
        ("under a trusted intermediate", trusted_middle.issue(&leaf())),
        ("within pathlen", shallow.issue(&leaf())),
    ];
    let only_names =
        |names: &[Vec<u8>]| Spec { names: vec![], critical: vec![("2.5.29.17", sequence(names))], ..leaf() };
    let twice = super::constraints::policies(&["1.2.3.4", "1.2.3.4"]);
    let unwelcome = [
        ("version 4", ca.issue(&Spec { version: 4, ..leaf() })),
        ("version 4, for servers only", ca.issue(&Spec { version: 4, usages: vec!["serverAuth"], ..leaf() })),
        ("a negative serial", ca.issue(&Spec { serial: Some(vec![0x80, 1]), ..leaf() })),
        ("a padded serial", ca.issue(&Spec { serial: Some(vec![0, 0, 1]), ..leaf() })),
        ("under a negative serial", middle(Spec { serial: Some(vec![0xfe]), ..any_ca() }).issue(&leaf())),
        ("a host name that is not ASCII", ca.issue(&Spec { names: vec!["m\u{fc}ller.test"], ..leaf() })),
        ("a URI with a malformed host", ca.issue(&Spec { names: vec!["https://a..test/"], ..leaf() })),
        ("critical names of no known kind", ca.issue(&only_names(&[der(0x88, &[42, 3])]))),
        ("one policy twice", ca.issue(&Spec { optional: vec![twice], ..leaf() })),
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
        ("signed with SHA-1", ca.issue(&Spec { signing: Signing::Sha1, ..leaf() })),
        ("under RSA-512", trust(Spec { key: KeyKind::Rsa(512), ..any_ca() }).issue(&leaf())),
        (
            "an unknown critical extension",
            ca.issue(&Spec { critical: vec![("1.2.3.4", der(5, &[]))], ..leaf() }),
        ),
        ("only for signing code", ca.issue(&Spec { usages: vec!["1.3.6.1.5.5.7.3.3"], ..leaf() })),
        (
            "a malformed usage",
            ca.issue(&Spec { usages: vec![], optional: vec![("2.5.29.37", vec![0xff])], ..leaf() }),
        ),
        ("an extension twice", ca.issue(&Spec { critical: [only(0x80), only(0x80)].concat(), ..leaf() })),
        (
            "under a version 1 CA with extensions",
            middle(Spec { is_version_1: true, critical: only(0x04), ..any_ca() }).issue(&leaf()),
        ),
        (
            "a name that is not text",
            ca.issue(&Spec {
                names: vec![],
                optional: vec![("2.5.29.17", der(0x30, &der(0x82, b"h\xf4te")))],
                ..leaf()
            }),
        ),
        ("beyond pathlen", shallow.issue(&any_ca()).issue(&leaf())),
    ];

    let mut member = Member::new();
    ca.equip(&mut member);
    let bundle = member.scratch().join("bundle.pem");
    let roots = [&ca, &trusted_middle].into_iter().chain(&trusted);
    fs::write(&bundle, String::from_iter(roots.map(Credential::pem))).unwrap();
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
    let ca = authority("ca");
    let mut member = Member::new();
    tls::use_https(&mut member, None);
    let cert_file = member.scratch().join("cert.pem");
    let key_file = member.scratch().join("key.pem");
    let install = |own: &Credential, key: String| {
        fs::copy(&own.cert_file, &cert_file).unwrap();
        fs::write(&key_file, key).unwrap();
    };
    install(&ca, ca.key.usual_pem());
    start(&mut member, &[&flag("cert-file", &cert_file), &flag("key-file", &key_file), "--peer-auto-tls"]);
    for own in [
        ca.issue(&Spec { key: KeyKind::Rsa(1024), is_version_1: true, ..leaf() }),
        ca.issue(&Spec { key: KeyKind::P521, signing: Signing::Sha1, ..leaf() }),
        ca.issue(&Spec::authority("middle")).issue(&Spec { key: KeyKind::Ed25519, ..leaf() }),
    ] {
        for key in [own.key.usual_pem(), own.key.pkcs8_pem()] {
            install(&own, key);
            assert_eq!(tls::connect(member.client_address(), None).unwrap().shown(), own.shown);
        }
    }
}

#[test]
fn what_is_commented_out_in_a_file_does_not_count() {
    let [ca, first_line, each_line] = ["ca", "first", "each"].map(authority);
    let mut member = Member::new();
    let own = ca.equip(&mut member);
    let commented = |pem: String| String::from_iter(pem.lines().map(|line| format!("# {line}\n")));
    let bundle =
        [format!("#{}", first_line.pem()), commented(each_line.pem()), ca.pem().replace('\n', "\r\n\n")];
    fs::write(member.scratch().join("trusted-ca.pem"), bundle.concat()).unwrap();
    fs::write(member.scratch().join("key.pem"), commented(ca.key.usual_pem()) + &own.key.usual_pem())
        .unwrap();
    start(&mut member, &[]);
    let is_trusted = |ca: Credential| admits(member.client_address(), Some(&ca.issue(&leaf())));
    assert_eq!([ca, first_line, each_line].map(is_trusted), [true, false, false]);
}

#[test]
fn a_revocation_holds_on_every_port_from_the_next_connection() {
    let ca = authority("ca");
    let mut member = Member::new();
    let http = retcd_testkit::Port::reserve();
    ca.equip(&mut member);
    let list = member.scratch().join("crl");
    let middle = ca.issue(&Spec::authority("middle"));
    let kept = ca.issue(&leaf());
    let lost = ca.issue(&leaf());
    let orphan = middle.issue(&leaf());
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
    let offer = Offer { applications: &["h2"], ..Offer::default() };
    let connection = offer.connect(member.client_address(), Some(caller));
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
        "--peer-cert-allowed-cn=default,m1,zo\u{eb}_1",
    ]);
    let client = |names| {
        admits(member.client_address(), Some(&ca.issue(&Spec { names, ..Spec::leaf("app.apps.test") })))
    };
    assert!(client(vec!["other.test", "APP.apps.test"]) && client(vec!["*.apps.test"]));
    assert!(!client(vec![]) && !client(vec!["*.test"]) && !client(vec!["a*.apps.test"]));
    let peer = |name| admits(member.peer_address(), Some(&ca.issue(&Spec::leaf(name))));
    assert!(peer("m1") && !peer("M1") && !peer("m1\0x") && !peer(""));
    let last = |name: &str| sequence(&[oid("2.5.4.3"), der(12, name.as_bytes())]);
    let ending = |rest_of_subject| {
        admits(member.peer_address(), Some(&ca.issue(&Spec { rest_of_subject, ..Spec::leaf("m1") })))
    };
    assert!(ending(der(0x31, &last("default"))) && !ending(der(0x31, &last("other"))));
    assert!(!ending([der(0x31, &[]), der(0x31, &last("other"))].concat()), "an empty part hides nothing");
    for common_name_tag in [20, 30] {
        let in_old_form = ca.issue(&Spec { common_name_tag, ..Spec::leaf("zo\u{eb}_1") });
        assert!(admits(member.peer_address(), Some(&in_old_form)), "{common_name_tag}");
    }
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
fn a_certificate_is_no_use_without_its_key() {
    let (ca, member) = equipped(&[]);
    for key in [KeyKind::Rsa(1024), KeyKind::Rsa(2048), KeyKind::P256, KeyKind::P521, KeyKind::Ed25519] {
        let owner = ca.issue(&Spec { key, ..leaf() });
        let mut thief = owner.clone();
        thief.key = Key::generate(key);
        for is_only_tls12 in [true, false] {
            let is_served = |caller| {
                let connection = Offer { is_only_tls12, ..Offer::default() }
                    .connect(member.client_address(), Some(caller));
                connection.and_then(|it| http::send(Box::new(it), "GET /version", &[], "")).is_ok()
            };
            assert_eq!([&owner, &thief].map(is_served), [true, false], "{key:?}");
        }
    }
}

#[test]
fn versions_suites_and_protocols_are_as_configured() {
    let agree = |(ca, member): &(Credential, Member), offer: Offer| {
        offer.connect(member.client_address(), Some(&ca.issue(&leaf()))).ok()
    };
    let only_tls12 = || Offer { is_only_tls12: true, ..Offer::default() };
    let usual = equipped(&[]);
    assert!(agree(&usual, Offer::default()).unwrap().suite().starts_with("TLS13_"));
    assert!(agree(&usual, only_tls12()).unwrap().suite().starts_with("TLS_ECDHE_ECDSA_"));
    assert_eq!(record_after_a_hello_of_tls11(&usual.1), ALERT);
    let speaking = |applications| agree(&usual, Offer { applications, ..Offer::default() }).unwrap();
    assert_eq!(speaking(&["http/1.1", "h2"]).application(), Some("h2"));
    assert_ne!(speaking(&["http/1.1"]).application(), Some("h2"));

    assert!(agree(&equipped(&["--tls-min-version=TLS1.3"]), only_tls12()).is_none());
    let suites = "--cipher-suites=TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305,TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,TLS_AES_128_GCM_SHA256";
    let narrow = equipped(&["--tls-max-version=TLS1.2", suites]);
    assert_eq!(
        agree(&narrow, Offer::default()).unwrap().suite(),
        "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256"
    );
    assert!(agree(&narrow, Offer { suites: "GCM", ..Offer::default() }).is_none());
}

const ALERT: u8 = 21;

/// The hello has one suite, ECDHE_ECDSA_WITH_AES_128_CBC_SHA, and one curve, P-256.
fn record_after_a_hello_of_tls11(member: &Member) -> u8 {
    let hello =
        [&[3, 2][..], &[7; 32], &[0, 0, 2, 0xc0, 9, 1, 0], &[0, 8, 0, 10, 0, 4, 0, 2, 0, 23]].concat();
    let len = hello.len() as u8;
    let mut connection = http::connect(member.client_address()).unwrap();
    let mut kind = [0];
    connection.write_all(&[&[22, 3, 1, 0, len + 4, 1, 0, 0, len], &hello[..]].concat()).unwrap();
    connection.read_exact(&mut kind).unwrap();
    kind[0]
}
