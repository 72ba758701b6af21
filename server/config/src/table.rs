//! The table of all settings. Each row gives a field of [`MemberConfig`], its kind of value, its default and
//! its help text. A flag's name is that of its field, with dashes for underscores.

use std::any::Any;
use std::collections::BTreeSet;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use retcd_formats::EtcdVersion;

use crate::kind::*;
use crate::{ClusterState, Gate, Gates, Url};

/// The section of the settings that etcd does not have.
const OWN: &str = "Only in retcd";

/// One row of the table.
pub(crate) struct Setting {
    field: &'static str,
    pub section: &'static str,
    pub placeholder: &'static str,
    pub default: &'static str,
    pub help: &'static str,
    pub assign: fn(&mut MemberConfig, &str, Syntax) -> Result<(), String>,
    pub value: fn(&MemberConfig) -> &dyn fmt::Debug,
    field_mut: fn(&mut MemberConfig) -> &mut dyn Any,
}

impl Setting {
    pub fn name(&self) -> String {
        self.field.replace('_', "-")
    }

    /// The setting's field in `config`, if that is a list of strings.
    pub fn list_in<'a>(&self, config: &'a mut MemberConfig) -> Option<&'a mut Vec<String>> {
        (self.field_mut)(config).downcast_mut()
    }

    pub fn is_own(&self) -> bool {
        self.section == OWN
    }
}

macro_rules! settings {
    ($([$section:expr] $($field:ident: $type:ty = $kind:expr, $default:literal, $help:literal;)*)*) => {
        /// A member's settings, one field for each flag, with every default filled in.
        #[derive(Clone, PartialEq)]
        pub struct MemberConfig {
            $($(#[doc = $help] pub $field: $type,)*)*
            pub(crate) given: BTreeSet<String>,
            /// Has a key in the file, but no flag.
            pub(crate) client_allowed_cns: Vec<String>,
            /// Why `--initial-cluster` could not be read. That matters only at a first start.
            pub(crate) initial_cluster_error: Option<String>,
        }

        impl MemberConfig {
            fn zeroed() -> MemberConfig {
                MemberConfig { $($($field: Default::default(),)*)* given: BTreeSet::new(), client_allowed_cns: Vec::new(), initial_cluster_error: None }
            }
        }

        pub(crate) static SETTINGS: &[Setting] = &[$($(Setting {
            field: stringify!($field),
            section: $section,
            placeholder: $kind.placeholder,
            default: $default,
            help: $help,
            assign: |config, text, syntax| store(&mut config.$field, &$kind, text, $default, syntax),
            value: |config| &config.$field,
            field_mut: |config| &mut config.$field,
        },)*)*];
    };
}

settings! {
    ["General"]
    version: bool = SWITCH, "false", "Print the version and exit.";
    config_file: Option<PathBuf> = PATH, "", "A YAML file of settings. It makes etcd's other flags and variables void.";
    feature_gates: Gates = GATES, "", "Turn feature gates on or off.";

    ["Member"]
    name: String = TEXT.or_default(), "default", "This member's name in --initial-cluster and in member lists.";
    data_dir: PathBuf = DIR, "", "Where the member keeps its files. Without it, NAME.etcd in the working directory.";
    wal_dir: Option<PathBuf> = PATH, "", "Keep the write-ahead log here, not in the data dir.";
    snapshot_count: u64 = COUNT.or_default(), "10000", "Log entries between Raft snapshots.";
    snapshot_catchup_entries: u64 = COUNT.or_default(), "5000", "The fewest entries kept behind a snapshot, for slow followers.";
    max_snapshots: u64 = COUNT, "5", "How many .snap files to keep; 0 keeps all.";
    max_wals: u64 = COUNT, "5", "How many log segments to keep; 0 keeps all.";
    heartbeat_interval: Duration = MILLIS, "100", "Milliseconds between a leader's heartbeats.";
    election_timeout: Duration = MILLIS, "1000", "Milliseconds without a leader before a member campaigns: at least 5 heartbeats, at most 50000.";
    initial_election_tick_advance: bool = SWITCH, "true", "Shorten the first election timeout after a start.";
    pre_vote: bool = SWITCH, "true", "Poll the voters before raising the term, so that a returning member does not unseat the leader.";

    ["Listening"]
    listen_peer_urls: Vec<Url> = URLS, "http://localhost:2380", "Where to accept other members. The host is an IP address or localhost.";
    listen_client_urls: Vec<Url> = URLS, "http://localhost:2379", "Where to accept clients. Needs --advertise-client-urls.";
    listen_client_http_urls: Vec<Url> = URLS, "", "Serve HTTP here, and only gRPC on --listen-client-urls.";
    listen_metrics_urls: Vec<Url> = URLS, "", "More places that serve only metrics and health checks.";
    socket_reuse_port: bool = SWITCH, "false", "Set SO_REUSEPORT on listeners.";
    socket_reuse_address: bool = SWITCH, "false", "No effect: as in etcd, SO_REUSEADDR is always set.";
    enable_grpc_gateway: bool = SWITCH, "true", "Serve the API as JSON under /v3/.";
    raft_read_timeout: Duration = TIME, "5s", "Drop a peer connection that is silent for this long. At least 5s.";
    raft_write_timeout: Duration = TIME, "5s", "Drop a peer connection that takes no bytes for this long. At least 5s.";

    ["Requests"]
    max_txn_ops: u64 = COUNT, "128", "The most operations in one transaction.";
    max_request_bytes: u64 = COUNT, "1572864", "The largest request.";
    max_concurrent_streams: u64 = COUNT.or_default(), "100000", "The most calls in flight on one connection. etcd has no limit by default.";
    grpc_keepalive_min_time: Duration = TIME, "5s", "No effect: retcd never drops a client for pinging.";
    grpc_keepalive_interval: Duration = TIME, "2h", "Ping a client that has been silent for this long; 0 never pings.";
    grpc_keepalive_timeout: Duration = TIME, "20s", "Drop a client that leaves a ping unanswered for this long.";
    watch_progress_notify_interval: Duration = TIME.or_default(), "10m", "How often an idle watch that asked for it is told the revision. At least 100ms.";

    ["Storage"]
    quota_backend_bytes: u64 = QUOTA.or_default(), "2147483648", "The db size that raises the NOSPACE alarm. A negative number lifts the limit.";
    backend_bbolt_freelist_type: String = TEXT, "map", "No effect: retcd has one kind of freelist.";
    backend_batch_interval: Duration = TIME.or_default(), "100ms", "The longest that applied writes wait to enter the db. The log already holds them.";
    backend_batch_limit: u64 = SIGNED_COUNT.or_default(), "10000", "How many applied writes make the db commit early.";
    memory_mlock: bool = SWITCH, "false", "Lock the process and the db's pages in memory. It needs CAP_IPC_LOCK, or no limit on locked memory.";
    bootstrap_defrag_threshold_megabytes: u64 = COUNT, "0", "Defragment at start if that frees this many MiB; 0 never does.";

    ["Compaction and checks"]
    auto_compaction_mode: String = TEXT, "periodic", "What the retention counts: periodic (time) or revision.";
    auto_compaction_retention: String = TEXT.or_default(), "0", "The history to keep: hours, a time such as 30m, or revisions. 0 keeps all.";
    compaction_batch_limit: u64 = SIGNED_COUNT.or_default(), "1000", "Revisions examined in one step of a compaction.";
    compaction_sleep_interval: Duration = TIME.or_default(), "10ms", "The pause between those steps.";
    corrupt_check_time: Duration = TIME, "0s", "How often the leader compares the members' hashes; 0 never does.";
    compact_hash_check_time: Duration = TIME, "1m", "How often the hashes of compactions are compared.";
    downgrade_check_time: Duration = TIME, "5s", "How often the leader checks whether a downgrade has finished.";

    ["Cluster"]
    initial_advertise_peer_urls: Vec<Url> = URLS, "http://localhost:2380", "Where other members reach this one. Read at the first start.";
    advertise_client_urls: Vec<Url> = URLS, "http://localhost:2379", "Where clients reach this member.";
    initial_cluster: Vec<(String, Vec<Url>)> = MEMBERS, "default=http://localhost:2380", "The members at the first start. With --name alone, just this one.";
    initial_cluster_state: ClusterState = STATE, "new", "At the first start, found a cluster (new) or join one (existing).";
    initial_cluster_token: String = TEXT, "etcd-cluster", "Mixed into a new cluster's ids, to tell it from others.";
    strict_reconfig_check: bool = SWITCH, "true", "Refuse a change of members that would lose the quorum.";
    max_learners: u64 = COUNT, "1", "The most learners at a time.";
    v2_deprecation: String = TEXT, "write-only", "No effect: retcd has no v2 API.";

    ["Discovery (only at a first start)"]
    discovery_srv: String = TEXT, "", "Find the first members in this domain's SRV records.";
    discovery_srv_name: String = TEXT, "", "A suffix for the SRV service name.";
    discovery_fallback: String = TEXT.or_default(), "exit", "What to do if the cluster is full. With proxy, the default of etcd 3.5, the member exits too.";
    discovery_token: String = TEXT, "", "The new cluster's name at the discovery service.";
    discovery_endpoints: Vec<String> = LIST, "", "The etcd cluster that acts as discovery service.";
    discovery_dial_timeout: Duration = TIME, "2s", "The time allowed for connecting to that service.";
    discovery_request_timeout: Duration = TIME, "5s", "The time allowed for one request to it, or to a v2 service. A service that is not reached in three times this fails the start.";
    discovery_keepalive_time: Duration = TIME, "2s", "The time between pings to it.";
    discovery_keepalive_timeout: Duration = TIME, "6s", "The time allowed for answering a ping.";
    discovery_insecure_transport: bool = SWITCH, "true", "Allow a connection to it without TLS.";
    discovery_insecure_skip_tls_verify: bool = SWITCH, "false", "Accept any certificate from it.";
    discovery_cert: Option<PathBuf> = PATH, "", "The certificate to show it.";
    discovery_key: Option<PathBuf> = PATH, "", "That certificate's key.";
    discovery_cacert: Option<PathBuf> = PATH, "", "The authorities that may sign its certificate.";
    discovery_user: String = TEXT, "", "The user to log in as, or USER:PASSWORD.";
    discovery_password: String = TEXT, "", "That user's password.";
    discovery: String = TEXT, "", "The URL of a v2 discovery service, as up to etcd 3.6.";
    discovery_proxy: String = TEXT, "", "An HTTP proxy for reaching that URL.";

    ["Client TLS"]
    cert_file: Option<PathBuf> = PATH, "", "The certificate shown to clients.";
    key_file: Option<PathBuf> = PATH, "", "That certificate's key.";
    trusted_ca_file: Option<PathBuf> = PATH, "", "The authorities that may sign client certificates. By itself it makes them mandatory.";
    client_cert_auth: bool = SWITCH, "false", "Require a client certificate, and take its CN as the user.";
    client_crl_file: Option<PathBuf> = PATH, "", "The list of revoked client certificates.";
    client_cert_allowed_hostname: Vec<String> = LIST, "", "Admit only client certificates valid for one of these names.";
    client_cert_file: Option<PathBuf> = PATH, "", "No effect: the gateway does not connect to the client port.";
    client_key_file: Option<PathBuf> = PATH, "", "No effect, like --client-cert-file.";
    auto_tls: bool = SWITCH, "false", "Make a self-signed certificate for clients, under DATA-DIR/fixtures.";

    ["Peer TLS"]
    peer_cert_file: Option<PathBuf> = PATH, "", "The certificate shown to other members.";
    peer_key_file: Option<PathBuf> = PATH, "", "That certificate's key.";
    peer_trusted_ca_file: Option<PathBuf> = PATH, "", "The authorities that may sign members' certificates.";
    peer_client_cert_auth: bool = SWITCH, "false", "Require a certificate from a member that connects.";
    peer_crl_file: Option<PathBuf> = PATH, "", "The list of revoked member certificates.";
    peer_cert_allowed_cn: Vec<String> = LIST, "", "Admit only members whose certificate has one of these CNs.";
    peer_cert_allowed_hostname: Vec<String> = LIST, "", "Admit only members whose certificate is valid for one of these names.";
    peer_client_cert_file: Option<PathBuf> = PATH, "", "The certificate for connecting to members, if not --peer-cert-file.";
    peer_client_key_file: Option<PathBuf> = PATH, "", "That certificate's key.";
    peer_auto_tls: bool = SWITCH, "false", "Make a self-signed certificate for members, under DATA-DIR/fixtures.";
    peer_skip_client_san_verification: bool = SWITCH, "false", "Do not match a connecting member's address against its certificate.";

    ["TLS and HTTP"]
    cipher_suites: Vec<String> = LIST, "", "The TLS 1.2 suites to allow, by their IANA names.";
    tls_min_version: String = TEXT.or_default(), "TLS1.2", "The oldest protocol: TLS1.2 or TLS1.3.";
    tls_max_version: String = TEXT, "", "The newest protocol: TLS1.2 or TLS1.3.";
    self_signed_cert_validity: u64 = COUNT.or_default(), "1", "The years that a self-signed certificate lasts.";
    cors: Vec<String> = LIST, "*", "The origins whose web pages may call the HTTP API.";
    host_whitelist: Vec<String> = LIST, "*", "The Host headers accepted over plain HTTP.";

    ["Auth"]
    auth_token: String = TEXT, "simple", "The kind of token: simple, or jwt,sign-method=M,pub-key=PATH,priv-key=PATH,ttl=TIME. Empty allows no login by password.";
    bcrypt_cost: u64 = COUNT, "10", "The work factor of password hashes, from 4 to 31.";
    auth_token_ttl: Duration = SECONDS.or_default(), "300", "The seconds that an unused simple token lasts.";

    ["Logs"]
    logger: String = TEXT.or_default(), "zap", "The style of log lines. Only zap remains.";
    log_outputs: Vec<String> = LIST.or_default(), "default", "Where to log: default (which is stderr), stderr, stdout, systemd/journal or files.";
    log_level: String = TEXT.or_default(), "info", "The least to log: debug, info, warn, error, panic or fatal.";
    log_format: String = TEXT.or_default(), "json", "json or console.";
    enable_log_rotation: bool = SWITCH, "false", "Rotate the one file in --log-outputs.";
    log_rotation_config_json: String = TEXT.or_default(), r#"{"maxsize": 100, "maxage": 0, "maxbackups": 0, "localtime": false, "compress": false}"#, "When to rotate (MiB), and what to keep (days, files; 0 keeps all).";
    warning_apply_duration: Duration = TIME, "100ms", "Log a request that takes longer to apply.";
    warning_unary_request_duration: Duration = TIME.or_default(), "300ms", "Log a call that takes longer to answer.";

    ["Observing"]
    enable_pprof: bool = SWITCH, "false", "Serve a CPU profile under /debug/pprof/.";
    metrics: String = TEXT.or_default(), "basic", "basic, or extensive to add histograms of gRPC calls.";
    enable_distributed_tracing: bool = SWITCH, "false", "Send OpenTelemetry traces.";
    distributed_tracing_address: String = TEXT.or_default(), "localhost:4317", "The collector of those traces.";
    distributed_tracing_service_name: String = TEXT.or_default(), "etcd", "The service name in traces.";
    distributed_tracing_instance_id: String = TEXT, "", "This member's name in traces.";
    distributed_tracing_sampling_rate: u64 = SIGNED_COUNT, "0", "How many calls in a million to trace.";

    ["Unsafe"]
    force_new_cluster: bool = SWITCH, "false", "Remove every other member. If any was a voter, also raise the revision and mark it compacted.";
    unsafe_no_fsync: bool = SWITCH, "false", "Never wait for the disk. A crash of the machine can then lose acknowledged writes, or damage the files. For tests only.";

    [OWN]
    etcd_version: Option<EtcdVersion> = VERSION, "", "The etcd version to act as. Without it, the cluster's, or the newest for a new cluster.";
    new_cluster_version: Option<EtcdVersion> = VERSION, "", "The etcd version of a cluster that is founded here, in place of the newest. Unlike --etcd-version, it never upgrades one.";
    etcd_defaults: bool = SWITCH, "false", "Do nothing that etcd would not: turn off each of the settings below that is not given, and the gap between snapshots.";
    auto_defrag: bool = SWITCH, "true", "Defragment in the background when most of a large db stays free, or free pages near the quota.";
    auto_defrag_delay: Duration = TIME, "10m", "How long most of the db must stay free for that.";
    compare_hashes: bool = SWITCH, "true", "Compare the members' hashes of each compaction even without the CompactHashCheck gate, raising no alarm. Also compare this member's data with its peers' whenever a difference cannot be ruled out.";
    hand_over_on_stall: bool = SWITCH, "true", "Pass the lead on when the log's disk has not answered for an election timeout.";
    scrub_interval: Duration = TIME, "24h", "How often to check the db's pages and structure, the write-ahead log and the newest .snap file, slowly and past the page cache; 0 never does.";
    self_heal: bool = SWITCH, "true", "Replace a damaged db, or one that a majority contradicts, with a copy of a healthy member's.";
    rejoin: bool = SWITCH, "false", "If the data dir is empty, or damaged beyond healing, replace this member in its cluster: remove its old id, set its files aside, join as a learner, and get promoted. It never founds a cluster.";
    root_login_file: Option<PathBuf> = PATH, "", "A file with one line, NAME:PASSWORD, of a user with the root role. With auth on, --rejoin needs it, and so does healing from an etcd member.";
    memory_budget_bytes: u64 = QUOTA, "0", "Memory for large reads and answers, queued watch events, and proposals. 0 is a quarter of the cgroup's limit or of the machine's memory; a negative number lifts the limit.";
    max_connections: u64 = COUNT, "100000", "The most client connections. With 0, only the limit on open files counts.";
    max_watches: u64 = COUNT, "5000000", "The most watches, where each 256 bytes of their keys count as one more. 0 is no limit.";
    threads: u64 = COUNT, "0", "Threads for clients, and for loading the db. 0 is the number of cores that the cgroup and the CPU mask allow.";
    preflight: bool = SWITCH, "false", "Report whether retcd could start with these settings, change nothing, and exit.";
}

fn store<T: Default + PartialEq>(
    field: &mut T,
    kind: &ValueKind<T>,
    text: &str,
    default: &str,
    syntax: Syntax,
) -> Result<(), String> {
    let value = (kind.parse)(text, syntax)?;
    let is_empty = value == T::default();
    match kind.if_empty {
        IfEmpty::RestoresDefault if is_empty => *field = (kind.parse)(default, Syntax::Go)?,
        IfEmpty::ChangesNothing if is_empty => {}
        _ => *field = value,
    }
    Ok(())
}

impl MemberConfig {
    /// The table's defaults, before any setting follows from another.
    pub(crate) fn unresolved() -> MemberConfig {
        let mut config = MemberConfig::zeroed();
        for setting in SETTINGS {
            (setting.assign)(&mut config, setting.default, Syntax::Go).expect("defaults are well formed");
        }
        config
    }

    /// Whether a flag, variable or key set this, under this name or an older one.
    pub fn given(&self, flag: &str) -> bool {
        debug_assert!(SETTINGS.iter().any(|setting| setting.name() == flag), "no flag is named {flag}");
        self.given.contains(flag)
    }

    /// Whether the feature gate is on.
    pub fn gate(&self, gate: Gate) -> bool {
        self.feature_gates.is_on(gate)
    }

    pub fn given_flags(&self) -> impl Iterator<Item = &str> {
        self.given.iter().map(String::as_str)
    }
}

/// Whether the flag's value must never be shown. A discovery URL is a token, and may hold a password too.
pub fn is_secret(flag: &str) -> bool {
    matches!(flag, "discovery" | "discovery-proxy" | "discovery-user" | "discovery-password")
}

impl fmt::Debug for MemberConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("MemberConfig");
        for setting in SETTINGS {
            if is_secret(&setting.name()) {
                fields.field(setting.field, &format_args!("<hidden>"));
            } else {
                fields.field(setting.field, (setting.value)(self));
            }
        }
        fields.finish()
    }
}
