//! Reading the configuration from a file.

use std::time::Duration;

use retcd_config::{Gate, MemberConfig, ProgramAction};
use retcd_formats::EtcdVersion;
use tempfile::NamedTempFile;

use crate::{assert_refused, assert_warnings, parse, served};

fn file(text: &str) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(file.path(), text).unwrap();
    file
}

fn flag(file: &NamedTempFile) -> String {
    format!("--config-file={}", file.path().display())
}

fn loaded(text: &str) -> (MemberConfig, Vec<String>) {
    served(&flag(&file(text)))
}

#[test]
fn every_spelling_of_a_value_means_the_same() {
    let spellings: &[&[&str]] = &[
        &[
            "max-wals: 7",
            "max-wals: '7'",
            "\u{feff}max-wals: 7\r\n",
            "---\nMax-Wals: 7 # few",
            r#"{"max-wals": 7}"#,
        ],
        &["quota-backend-bytes: 8589934592", "quota-backend-bytes: 8.589934592e+09"],
        &["corrupt-check-time: 600000000000", "corrupt-check-time: 10m", "corrupt-check-time: '600s'"],
        &["heartbeat-interval: 50", "heartbeat-interval: 50ms"],
        &["pre-vote: false", "pre-vote: 'false'", "pre-vote: no", "pre-vote: Off"],
        &["auto-compaction-retention: '1'", "auto-compaction-retention: 1"],
        &[
            "log-outputs: [stderr, a.log]",
            "log-outputs: stderr,a.log",
            "log-outputs:\r\n- stderr\r\n- a.log\r\n",
        ],
        &[
            "advertise-client-urls: http://a:1, http://b:1",
            "advertise-client-urls: ['http://b:1', 'http://a:1']",
        ],
        &[
            "initial-cluster: a=http://a:1,b=http://b:1",
            "initial-cluster: >\n  a=http://a:1,\n  b=http://b:1\n",
        ],
        &["initial-cluster: [a=http://a:1, a=http://b:1]", "initial-cluster:\n  a: [http://a:1, http://b:1]"],
        &["feature-gates: LeaseCheckpoint=true", "feature-gates: {LeaseCheckpoint: true}"],
        &["peer-crl-file: a", "PeerTLSInfo:\n  CRLFile:\ta"],
        &[
            "name: b",
            "name: a\nname: b",
            "name: !own b",
            "name: |-\n  b",
            "<<: [{name: b}, {name: a}]",
            "name: a\n<<: {name: b}",
        ],
    ];
    let anonymous = |text| {
        let mut config = loaded(text).0;
        config.config_file = None;
        config
    };
    for texts in spellings {
        let meaning = anonymous(texts[0]);
        assert_eq!(meaning.given_flags().count(), 2, "{}", texts[0]);
        for text in &texts[1..] {
            assert_eq!(anonymous(text), meaning, "{text}");
        }
    }
    for name in ["010", "1.10", "0x10", "True", "1e3"] {
        assert_eq!(loaded(&format!("name: {name}")).0.name, name);
    }
    for empty in ["", "# nothing yet\n", "---\n", "{}"] {
        assert_eq!(loaded(empty).0.given_flags().count(), 1, "{empty}");
    }
}

#[test]
fn nested_keys_reach_their_flags() {
    let (config, warnings) = loaded(
        "client-transport-security: &tls\n  cert-file: a.crt\n  key-file: a.key\n  allowed-cn: [x]\n\
         peer-transport-security:\n  <<: *tls\n  key-file: b.key\n\
         socket-options: {reuse-port: true}\n\
         discovery-config: {token: t, client: {endpoints: ['d:1'], dial-timeout: 1000, auth: {username: u}}}",
    );
    let client = config.client_tls();
    let peer = config.peer_tls();
    assert_eq!((client.key_file, client.allowed_cns), (Some("a.key".into()), vec!["x".into()]));
    assert_eq!((peer.cert_file, peer.key_file), (Some("a.crt".into()), Some("b.key".into())));
    assert_eq!(
        (config.discovery_dial_timeout, config.discovery_user.as_str()),
        (Duration::from_micros(1), "u")
    );
    assert!(config.socket_reuse_port && config.initial_cluster.is_empty());
    let unprotected = ["keep nobody out", "is plain"];
    assert_warnings(&warnings, &[unprotected, unprotected].concat());
}

#[test]
fn a_file_from_an_older_etcd_loads() {
    let (config, warnings) = loaded(
        "wal-dir:\ncors: ''\nclient-transport-security:\n  cert-file:\nproxy: 'off'\ndiscovery-fallback: proxy\n\
         listen-client-urls: http://127.0.0.1:1\nexperimental-initial-corrupt-check: true",
    );
    assert_eq!(
        config.given_flags().collect::<Vec<_>>(),
        ["config-file", "discovery-fallback", "feature-gates", "listen-client-urls"]
    );
    assert!(config.gate(Gate::InitialCorruptCheck));
    assert_warnings(&warnings, &["old name", "proxy in", "discovery-fallback"]);
}

#[test]
fn doubtful_keys_draw_warnings() {
    let (_, warnings) =
        loaded("data_dir: x\npeer-transport-security: {certfile: x}\nkey-file: x\nzzz: {a: 1}");
    let expected = [
        "did you mean data-dir?",
        "did you mean peer-transport-security.cert-file?",
        "unknown key zzz",
        "is ignored, as in etcd; to use it, write it as client-transport-security.key-file",
    ];
    assert_warnings(&warnings, &expected);
}

#[test]
fn a_tls_key_at_the_top_counts_only_where_the_port_has_no_certificate_otherwise() {
    let start = "listen-client-urls: https://127.0.0.1:1\ntrusted-ca-file: ca\npeer-trusted-ca-file: ca\n";
    let (leftover, _) = loaded(&format!("{start}client-transport-security: {{cert-file: c, key-file: k}}"));
    assert_eq!((leftover.trusted_ca_file, leftover.peer_trusted_ca_file), (None, None));
    let (meant, _) = loaded(&format!("{start}cert-file: c\nkey-file: k"));
    assert_eq!((meant.trusted_ca_file, meant.peer_trusted_ca_file), (Some("ca".into()), None));
}

#[test]
fn the_items_of_a_list_stay_whole() {
    for (list, expected) in [("['Acme, Inc', ' b']", &["Acme, Inc", " b"][..]), ("['']", &[""]), ("[]", &[])]
    {
        let (config, _) = loaded(&format!(
            "client-transport-security: &a {{allowed-cn: {list}}}\npeer-transport-security: *a"
        ));
        assert_eq!([config.client_tls().allowed_cns, config.peer_tls().allowed_cns], [expected, expected]);
    }
}

#[test]
fn keys_that_the_newest_etcd_ignores_cannot_stop_a_start() {
    for text in [
        "discovery-fallback: false",
        "discovery-fallback: [a]",
        "discovery: http://a:1\ninitial-cluster: a=http://a:1",
    ] {
        assert_warnings(&loaded(text).1, &["ignored"]);
    }
}

#[test]
fn an_empty_text_is_a_value_and_a_missing_one_is_not() {
    assert_eq!(loaded("initial-cluster-token: ''").0.initial_cluster_token, "");
    assert_eq!(loaded("initial-cluster-token:").0.initial_cluster_token, "etcd-cluster");
}

#[test]
fn a_file_voids_etcds_flags_and_variables_but_not_ours() {
    let file = file("name: a\netcd-version: 3.4");
    let variable = format!("ETCD_CONFIG_FILE={}", file.path().display());
    let (config, warnings) =
        served(&format!("{variable} ETCD_NAME=b RETCD_ETCD_VERSION=3.6 --name=c --max-wals=1"));
    assert_eq!(
        (config.name.as_str(), config.max_wals, config.etcd_version),
        ("a", 5, Some(EtcdVersion::V3_6))
    );
    assert_warnings(&warnings, &["ignored: ETCD_NAME, --name, --max-wals"]);
    assert!(matches!(
        parse(&format!("{variable} --preflight")).unwrap().command,
        ProgramAction::Preflight(_)
    ));
}

#[test]
fn a_bad_file_names_the_cause() {
    let bomb: String = (1..30).map(|n| format!("k{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    for (text, cause) in [
        ("name: a\nmax-wals: 1: 2", "line 2"),
        ("socket-options:\n\treuse-port: true", "Line 2 is indented with a tab"),
        ("name:\u{a0}a\nmax-wals: 1", "Line 1 has a no-break space"),
        ("```yaml\nname: a\n```", "Line 1 is a Markdown fence"),
        ("data-dir: >\n  data\n", "data-dir ends in a line break"),
        ("ETCD_NAME=a", "key: value"),
        ("max-wals: lots", "for max-wals in"),
        ("name: [a, b]", "name cannot hold a list"),
        ("peer-transport-security: true", "indented"),
        ("name: &a [*a]", "limit exceeded"),
        (&format!("k0: &a0 x\n{bomb}"), "limit exceeded"),
        (&format!("a: &a {}\nb: [{}]", "x".repeat(100_000), "*a, ".repeat(1000)), "too large"),
        (&"- ".repeat(1000), "limit exceeded"),
        (&"#".repeat(2 << 20), "larger than"),
    ] {
        assert_refused(&flag(&file(text)), 1, cause);
    }
    assert_refused("--config-file=no-such.yaml", 1, "no-such.yaml: No such file");
}

#[test]
fn a_file_keeps_the_defaults_that_clients_count_on() {
    let (config, _) = loaded("max-wals: 7");
    assert!(config.enable_grpc_gateway);
    assert_eq!(config.watch_progress_notify_interval, Duration::from_secs(600));
}
