//! The log lines of a start: the settings in force, and what was recovered from the data dir. Most have
//! etcd's own wording.

use retcd_config::{ClusterState, Gate, MemberConfig, TlsSettings, TokenKind, Url};
use retcd_formats::{EtcdVersion, Revision};
use tracing::{info, warn};

use super::urls::texts;
use super::{Recovered, data_dir};
use crate::limits;

pub fn log_settings(config: &MemberConfig) {
    // A data dir that cannot be read is reported when it is opened.
    let is_initialized = retcd_core::is_initialised(&data_dir(config)).unwrap_or(true);
    let root = config.data_dir.display();
    if is_initialized {
        info!("data-dir" = %root, "dir-type" = "member", "server has already been initialized");
    } else {
        info!("data-dir" = %root, "dir-type" = "empty", "Initialize and start etcd server");
    }
    if config.name == "default" {
        warn!(
            name = config.name,
            "it isn't recommended to use default name, please set a value for --name. Note that etcd might run into \
             issue when multiple members have the same default name"
        );
    }
    let mut founders = Vec::new();
    for (name, urls) in &config.initial_cluster {
        founders.extend(urls.iter().map(|url| format!("{name}={url}")));
    }
    let gates = Gate::ALL.into_iter().filter(|gate| config.gate(*gate));
    info!(
        "retcd-version" = env!("CARGO_PKG_VERSION"),
        "etcd-version" = config.etcd_version.unwrap_or(EtcdVersion::NEWEST).announced(),
        threads = limits::threads(config),
        "member-initialized" = is_initialized,
        name = config.name,
        "data-dir" = %root,
        "wal-dir" = config.wal_dir.as_ref().map(|dir| dir.display().to_string()).unwrap_or_default(),
        "member-dir" = %config.data_dir.join("member").display(),
        "force-new-cluster" = config.force_new_cluster,
        "heartbeat-interval" = ?config.heartbeat_interval,
        "election-timeout" = ?config.election_timeout,
        "initial-election-tick-advance" = config.initial_election_tick_advance,
        "snapshot-count" = config.snapshot_count,
        "max-wals" = config.max_wals,
        "max-snapshots" = config.max_snapshots,
        "snapshot-catchup-entries" = config.snapshot_catchup_entries,
        "initial-advertise-peer-urls" = ?texts(&config.initial_advertise_peer_urls),
        "listen-peer-urls" = ?texts(&config.listen_peer_urls),
        "advertise-client-urls" = ?texts(&config.advertise_client_urls),
        "listen-client-urls" = ?texts(&config.listen_client_urls),
        "listen-metrics-urls" = ?texts(&config.listen_metrics_urls),
        cors = ?config.cors,
        "host-whitelist" = ?config.host_whitelist,
        // The initial cluster is used only at the first start.
        "initial-cluster" = if is_initialized { String::new() } else { founders.join(",") },
        "initial-cluster-state" = if config.initial_cluster_state == ClusterState::New { "new" } else { "existing" },
        "initial-cluster-token" = if is_initialized { "" } else { &config.initial_cluster_token },
        "quota-backend-bytes" = config.quota_backend_bytes,
        "max-request-bytes" = config.max_request_bytes,
        "max-concurrent-streams" = config.max_concurrent_streams,
        "pre-vote" = config.pre_vote,
        "initial-corrupt-check" = config.gate(Gate::InitialCorruptCheck),
        "corrupt-check-time-interval" = ?config.corrupt_check_time,
        "compact-check-time-interval" = ?config.compact_hash_check_time,
        "auto-compaction-mode" = config.auto_compaction_mode,
        "auto-compaction-retention" = config.auto_compaction_retention,
        "downgrade-check-interval" = ?config.downgrade_check_time,
        "max-learners" = config.max_learners,
        "feature-gates" = ?Vec::from_iter(gates.map(Gate::name)),
        "non-default-settings" = ?config.non_default_settings(),
        "starting an etcd server"
    );
    log_listeners(config);
    log_quota(config);
    if matches!(config.token_kind(), Ok(TokenKind::Simple)) {
        warn!("simple token is not cryptographically signed");
    }
}

pub fn log_recovered(recovered: &Recovered, config: &MemberConfig, is_restart: bool) {
    let shared = &recovered.stages.shared;
    let state = shared.state();
    let own = shared.identity;
    let members = &state.cluster.membership.members;
    for member in recovered.expected_members.iter().chain(members.values()) {
        retcd_telemetry::logs::name_member(member.id, &member.attributes.name);
    }
    retcd_telemetry::logs::name_member(own.member, &config.name);

    let reader = &state.view.committed_db().reader;
    info!(path = %data_dir(config).snaps().db_path().display(), "opened backend db");
    info!(index = state.applied.0, "restore consistentIndex");
    if is_restart {
        info!(
            "backend-size-bytes" = reader.size_bytes(),
            "backend-size-in-use-bytes" = reader.in_use_bytes(),
            "recovered v3 backend"
        );
    }
    if state.view.compacted() > Revision::ZERO {
        info!("restored-compact-revision" = state.view.compacted().0, "restored last compact revision");
    }
    info!("current-rev" = state.view.revision().0, "kvstore restored");
    if is_restart {
        info!("cluster-id" = %own.cluster, "local-member-id" = %own.member, "commit-index" = shared.commit().0, "restarting local member");
    } else {
        info!("cluster-id" = %own.cluster, "local-member-id" = %own.member, "starting local member");
    }
    for member in members.values() {
        if !is_restart {
            crate::runtime::log_added_member(own, member);
            continue;
        }
        info!(
            "cluster-id" = %own.cluster,
            "local-member-id" = %own.member,
            "recovered-remote-peer-id" = %member.id,
            "recovered-remote-peer-urls" = ?member.peer_urls,
            "recovered-remote-peer-is-learner" = member.is_learner,
            "recovered/added member from store"
        );
    }
    for member in recovered.expected_members.iter().filter(|member| member.id != own.member) {
        info!("remote-peer-id" = %member.id, "remote-peer-urls" = ?member.peer_urls, "added new remote peer");
    }
    let version = state.cluster.version();
    if let Some(version) = version {
        info!("cluster-version" = %version, "set cluster version from store");
    }
    info!("bootstrap successfully");
    info!(
        "local-member-id" = %own.member,
        "local-server-version" = shared.announced_version(config.etcd_version).announced(),
        "cluster-id" = %own.cluster,
        "cluster-version" = version.map_or("to_be_decided".to_owned(), |version| version.to_string()),
        "starting etcd server"
    );
}

fn log_listeners(config: &MemberConfig) {
    info!("listen-peer-urls" = ?texts(&config.listen_peer_urls), "configuring peer listeners");
    if config.listen_peer_urls.iter().any(Url::is_tls) {
        info!("tls-info" = describe_tls(&config.peer_tls()), "cipher-suites" = ?config.cipher_suites, "starting with peer TLS");
    }
    info!("listen-client-urls" = ?texts(&config.listen_client_urls), "configuring client listeners");
    if config.client_side_urls().any(Url::is_tls) {
        info!("tls-info" = describe_tls(&config.client_tls()), "cipher-suites" = ?config.cipher_suites, "starting with client TLS");
    }
}

fn log_quota(config: &MemberConfig) {
    let bytes = config.quota_backend_bytes;
    if bytes == u64::MAX {
        info!("disabled backend quota");
    } else if bytes == MemberConfig::default().quota_backend_bytes {
        info!("quota-size-bytes" = bytes, "enabled backend quota with default value");
    } else {
        info!("quota-size-bytes" = bytes, "enabled backend quota");
    }
}

fn describe_tls(tls: &TlsSettings) -> String {
    let files = [
        &tls.cert_file,
        &tls.key_file,
        &tls.client_cert_file,
        &tls.client_key_file,
        &tls.trusted_ca_file,
        &tls.crl_file,
    ];
    let [cert, key, client_cert, client_key, ca, crl] =
        files.map(|file| file.as_ref().map(|path| path.display().to_string()).unwrap_or_default());
    format!(
        "cert = {cert}, key = {key}, client-cert={client_cert}, client-key={client_key}, trusted-ca = {ca}, \
         client-cert-auth = {}, crl-file = {crl}",
        tls.client_cert_auth
    )
}
