//! Reading the configuration from flags and environment variables.

use std::time::Duration;

use retcd_config::{AutoCompaction, ClusterState, Gate, MemberConfig, ProgramAction, TlsVersion};
use retcd_formats::EtcdVersion;

use crate::{assert_refused, assert_warnings, parse, served};

#[test]
fn no_arguments_give_etcds_defaults() {
    let (config, warnings) = served("");
    assert_eq!((&config, warnings.len(), config.given_flags().count()), (&MemberConfig::default(), 0, 0));
    assert_eq!(config.data_dir.to_str(), Some("default.etcd"));
    assert_eq!(format!("{:?}", config.initial_cluster), r#"[("default", ["http://localhost:2380"])]"#);
    assert_eq!((config.election_timeout.as_millis(), config.auth_token_ttl.as_secs()), (1000, 300));
    assert_eq!(config.auto_compaction(), None);
}

#[test]
fn flags_follow_gos_syntax() {
    let (config, _) =
        served("-name a --name=b -pre-vote=false --force-new-cluster --max-wals 0x10 --wal-dir -x --");
    assert_eq!((config.name.as_str(), config.pre_vote, config.force_new_cluster), ("b", false, true));
    assert_eq!((config.max_wals, config.wal_dir.clone()), (16, Some("-x".into())));
    assert!(config.given("pre-vote") && !config.given("data-dir"));
    assert!(matches!(parse("--name a -h --nonsense").unwrap().command, ProgramAction::Help));
    assert!(matches!(parse("--version --election-timeout=1").unwrap().command, ProgramAction::Version));
}

#[test]
fn zero_asks_for_the_default_and_a_negative_quota_for_none() {
    let (config, _) =
        served("--quota-backend-bytes=0 --backend-batch-interval=0 --snapshot-count=0 --max-wals=0");
    assert_eq!((config.quota_backend_bytes, config.snapshot_count, config.max_wals), (2 << 30, 10_000, 0));
    assert_eq!(config.backend_batch_interval, Duration::from_millis(100));
    assert_eq!(served("--quota-backend-bytes=-1").0.quota_backend_bytes, u64::MAX);
}

#[test]
fn an_unreadable_command_line_exits_2() {
    for (line, cause) in [
        ("--data-dri x", "not defined: -data-dri; did you mean --data-dir?"),
        ("--name", "needs an argument"),
        ("--pre-vote=yes", "true or false"),
        ("--heartbeat-interval=100ms", "whole number"),
        ("--corrupt-check-time=10", "unit"),
        ("--listen-peer-urls=localhost:2380", "scheme"),
        ("--initial-cluster-state=old", "new or existing"),
        ("--feature-gates=LeaseCheckpoints=true", "did you mean LeaseCheckpoint?"),
        ("--feature-gates=LeaseCheckpoint", "LeaseCheckpoint=true"),
        ("--etcd-version=3.3", "from 3.4 to 3.7"),
    ] {
        assert_refused(line, 2, cause);
    }
}

#[test]
fn a_bad_configuration_exits_1() {
    for (line, cause) in [
        ("--pre-vote false", "write --pre-vote=false"),
        ("ETCD_NAME=a --name=a", "ETCD_NAME is shadowed"),
        ("ETCD_MAX_WALS=many", "for ETCD_MAX_WALS"),
        ("--election-timeout=499", "5 times"),
        ("--election-timeout=50001", "too long"),
        ("--heartbeat-interval=0", "at least 1 ms"),
        ("--listen-peer-urls=http://etcd.example:2380", "expected IP"),
        ("--listen-client-urls=http://127.0.0.1:1", "--advertise-client-urls is required"),
        ("--listen-client-http-urls=http://localhost:2379", "in both"),
        ("--advertise-client-urls=http://:2379", "with a host"),
        ("--listen-peer-urls=https://127.0.0.1:1", "--peer-cert-file"),
        ("--initial-cluster=a=http://a:1 --discovery-srv=example", "multiple discovery"),
        ("--discovery-token=t", "both --discovery-token"),
        ("--discovery-fallback=wait", "use exit"),
        ("--feature-gates=LeaseCheckpointPersist=true", "requires"),
        ("--auto-compaction-mode=daily", "periodic or revision"),
        ("--auto-compaction-retention=1d", "retention"),
        ("--tls-min-version=TLS1.1", "TLS1.2 or TLS1.3"),
        ("--tls-min-version=TLS1.3 --tls-max-version=TLS1.2", "newer"),
        ("--tls-min-version=TLS1.3 --cipher-suites=TLS_AES_128_GCM_SHA256", "only TLS1.3"),
        ("--cipher-suites=TLS_AES_128_GCM", "did you mean TLS_AES_128_GCM_SHA256?"),
        ("--log-level=loud", "debug, info"),
        ("--log-outputs=default,stdout", "beside others"),
        ("--enable-log-rotation", "exactly one file"),
        ("--auth-token=oauth", "simple or jwt"),
        ("--proxy on", "v2 API"),
    ] {
        assert_refused(line, 1, cause);
    }
}

#[test]
fn variables_stand_for_flags() {
    let (config, warnings) = served(
        "ETCD_INITIAL_CLUSTER_STATE=existing ETCD_NAME= ETCD_DATADIR=hush ETCD_VERSION=3.5.1 HOME=/ --name=a",
    );
    assert_eq!((config.initial_cluster_state, config.name.as_str()), (ClusterState::Existing, "a"));
    assert_warnings(&warnings, &["ETCD_DATADIR; did you mean ETCD_DATA_DIR?", "ETCD_VERSION is ignored"]);
    assert_eq!(served("RETCD_ETCD_VERSION=3.5").0.etcd_version, Some(EtcdVersion::V3_5));
    assert!(matches!(parse("RETCD_PREFLIGHT=1").unwrap().command, ProgramAction::Preflight(_)));
}

#[test]
fn the_first_cluster_follows_from_the_name() {
    let cluster = |line| format!("{:?}", served(line).0.initial_cluster);
    assert_eq!(
        cluster("--name=a --initial-advertise-peer-urls=http://z:1,http://b:1"),
        r#"[("a", ["http://b:1", "http://z:1"])]"#
    );
    assert_eq!(
        cluster("--initial-cluster=b=http://b:2,a=http://a:1,b=http://b:1,"),
        r#"[("a", ["http://a:1"]), ("b", ["http://b:1", "http://b:2"])]"#
    );
    assert_eq!(cluster("--name=a --discovery-srv=example"), "[]");
    assert_eq!(cluster("--name=a --discovery=https://example/token"), "[]");
}

#[test]
fn retention_counts_hours_time_or_revisions() {
    let retention = |line| served(line).0.auto_compaction().unwrap();
    assert_eq!(
        retention("--auto-compaction-retention=2"),
        AutoCompaction::Periodic(Duration::from_secs(7200))
    );
    assert_eq!(
        retention("--auto-compaction-retention=5m"),
        AutoCompaction::Periodic(Duration::from_secs(300))
    );
    assert_eq!(
        retention("--auto-compaction-retention=9 --auto-compaction-mode=revision"),
        AutoCompaction::Revision(9)
    );
}

#[test]
fn a_named_gate_outranks_its_stage() {
    let (config, _) =
        served("--feature-gates=CompactHashCheck=false --feature-gates=AllAlpha=true,AllBeta=false");
    let on = Gate::ALL.map(|gate| config.gate(gate));
    assert_eq!(on, [false, false, true, true, true, true, true, true, false]);
}

#[test]
fn old_names_work_with_a_warning_each() {
    let (config, warnings) = served(
        "--experimental-initial-corrupt-check=true --experimental-watch-progress-notify-interval=5s \
         --compaction-batch-limit=7 --experimental-compaction-batch-limit=8 --debug --enable-v2=false -vv",
    );
    assert!(config.gate(Gate::InitialCorruptCheck) && config.given("watch-progress-notify-interval"));
    assert_eq!((config.watch_progress_notify_interval.as_secs(), config.compaction_batch_limit), (5, 7));
    assert_eq!(config.log_level, "debug");
    let expected =
        ["InitialCorruptCheck=true", "--watch-progress", "--compaction", "--log-level", "v2", "--vv"];
    assert_warnings(&warnings, &expected);
}

#[test]
fn old_settings_that_some_etcd_starts_on_only_draw_a_warning() {
    for (line, warning) in [
        ("--enable-v2", "any client that uses it will fail"),
        ("ETCD_ENABLE_V2=true", "any client that uses it will fail"),
        ("ETCD_PROXY=on", "never a v2 proxy"),
        ("ETCD_DEBUG=yes", "as in etcd 3.7, it is ignored"),
        ("ETCD_EXPERIMENTAL_COMPACT_HASH_CHECK_TIME=0s", "these old names are ignored"),
        ("--discovery-fallback=proxy", "exits"),
        ("--next-cluster-version-compatible", "can be removed"),
        ("--initial-cluster=http://a:1", "is not NAME=URL; only a member that has its data"),
        ("--auto-compaction-mode= --auto-compaction-retention=1", "--auto-compaction-mode is empty"),
    ] {
        assert_warnings(&served(line).1, &[warning]);
    }
}

#[test]
fn an_empty_list_of_urls_changes_nothing() {
    let (config, _) = served(
        "--listen-peer-urls= --listen-client-urls=http://[::1]:1 --listen-client-urls= --advertise-client-urls=",
    );
    let urls =
        format!("{:?}", [config.listen_peer_urls, config.listen_client_urls, config.advertise_client_urls]);
    assert_eq!(urls, r#"[["http://localhost:2380"], ["http://[::1]:1"], ["http://localhost:2379"]]"#);
}

#[test]
fn what_has_no_effect_or_is_corrected_says_so_once() {
    let (config, warnings) = served(
        "--backend-bbolt-freelist-type=map --backend-bbolt-freelist-type=array --bcrypt-cost=3 \
         --feature-gates=TxnModeWriteWithSharedBuffer=false --raft-read-timeout=1s",
    );
    assert_eq!((config.bcrypt_cost, config.raft_read_timeout.as_secs()), (10, 5));
    assert_warnings(&warnings, &["raft-read-timeout", "bcrypt-cost", "freelist", "TxnModeWrite"]);
}

#[test]
fn each_side_has_its_own_tls_settings() {
    let (config, _) = served(
        "--cert-file=c --client-crl-file=r --peer-cert-file=p --peer-cert-allowed-cn=a,b --tls-max-version=TLS1.2 \
         --cipher-suites=TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
    );
    let client = config.client_tls();
    let peer = config.peer_tls();
    assert_eq!((client.cert_file, client.crl_file), (Some("c".into()), Some("r".into())));
    assert_eq!(
        (peer.cert_file, peer.crl_file, peer.max_version),
        (Some("p".into()), None, TlsVersion::Tls12)
    );
    assert_eq!((client.allowed_cns.len(), peer.allowed_cns.len()), (0, 2));
    assert_eq!(peer.cipher_suites, ["TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256"]);
}

#[test]
fn debug_output_hides_secrets() {
    let shown = format!("{:?}", served("--name=visible --discovery-user=u:hush --discovery-password=hush").0);
    assert!(shown.contains("visible") && !shown.contains("hush"));
}
