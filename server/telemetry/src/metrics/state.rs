//! Metrics of a member's current state. They are set just before they are rendered.

super::define_metrics! {
    BUILD: IntGaugeVec "retcd_build_info" ["version"] "Always 1: this is retcd, of this version.";
    SERVER_VERSION: IntGaugeVec "etcd_server_version" ["server_version"] "Always 1: the etcd version announced.";
    CLUSTER_VERSION: IntGaugeVec "etcd_cluster_version" ["cluster_version"] "Always 1: the cluster's version.";
    SERVER_ID: IntGaugeVec "etcd_server_id" ["server_id"] "Always 1: this member's id.";
    FEATURES: IntGaugeVec "etcd_server_feature_enabled" ["name", "stage"] "Whether a feature gate is on.";
    KNOWN_PEERS: IntGaugeVec "etcd_network_known_peers" ["Local", "Remote"] "Always 1: the cluster's members.";

    HAS_LEADER: IntGauge "etcd_server_has_leader" "Whether this member knows a leader.";
    IS_LEADER: IntGauge "etcd_server_is_leader" "Whether this member leads.";
    IS_LEARNER: IntGauge "etcd_server_is_learner" "Whether this member is a learner.";
    COMMITTED: IntGauge "etcd_server_proposals_committed_total" "The last log index known to be committed.";
    APPLIED: IntGauge "etcd_server_proposals_applied_total" "The last log index applied.";
    INSTALLING: IntGauge "etcd_server_snapshot_apply_in_progress_total" "Whether a snapshot is being installed.";
    FOLLOWER_LAG: IntGaugeVec "retcd_follower_lag_entries" ["member", "name"]
        "Committed entries that a member is not known to have. Only the leader has series.";
    ALARMS: IntGaugeVec "etcd_debugging_server_alarms" ["server_id", "alarm_type"] "Always 1: each raised alarm.";
    IS_ALARM_RAISED: IntGaugeVec "retcd_alarm_raised" ["alarm_type"] "Whether any member has an alarm of this type.";

    QUOTA_BYTES: IntGauge "etcd_server_quota_backend_bytes" "The db size that raises NOSPACE.";
    DB_BYTES: IntGauge "etcd_mvcc_db_total_size_in_bytes" "The size of the db.";
    DB_BYTES_IN_USE: IntGauge "etcd_mvcc_db_total_size_in_use_in_bytes" "The size of the db without its free pages.";
    KEYS: IntGauge "etcd_debugging_mvcc_keys_total" "Keys at the current revision.";
    REVISION: IntGauge "etcd_debugging_mvcc_current_revision" "The current revision.";
    COMPACT_REVISION: IntGauge "etcd_debugging_mvcc_compact_revision" "The revision of the last compaction.";
    AUTH_REVISION: IntGauge "etcd_debugging_auth_revision" "The revision of users and roles.";
    PUTS: IntCounter "etcd_mvcc_put_total" "Keys written.";
    PUT_BYTES: IntGauge "etcd_debugging_mvcc_total_put_size_in_bytes" "Bytes of keys and values written.";
    DELETES: IntCounter "etcd_mvcc_delete_total" "Keys deleted.";
    TXNS: IntCounter "etcd_mvcc_txn_total" "Transactions applied.";
    LEASES_GRANTED: IntCounter "etcd_debugging_lease_granted_total" "Leases granted.";
    LEASES_REVOKED: IntCounter "etcd_debugging_lease_revoked_total" "Leases revoked or expired.";

    IS_FENCED: IntGaugeVec "retcd_fenced" ["cause"] "Whether this member serves no clients, for this cause.";
    FENCES: IntCounter "retcd_fences_total" "Times that this member has been fenced.";
    HEALS: IntCounter "retcd_heals_total" "Times that this member has replaced its db with a peer's.";
    HEAL_FAILURES: IntCounter "retcd_heal_failures_total" "Attempts to heal that have failed.";
    IS_HEALING: IntGauge "retcd_heal_in_progress" "Whether a peer's db is being fetched, checked or swapped in.";
    IS_HEALING_BLOCKED: IntGauge "retcd_heal_blocked" "Whether this member needs healing, and its last attempt failed.";
    DAMAGED_PAGES: IntGauge "retcd_damaged_pages" "Pages of the db that are known to be damaged.";
    ARE_CHECKSUMS_CONFIRMED: IntGauge "retcd_checksums_confirmed"
        "Whether the page checksums vouch for the whole db. Rebuilt ones do once a peer's hash has agreed.";
    KEPT_DBS: IntGauge "retcd_kept_dbs" "Damaged or diverged dbs that are kept in the data dir as evidence.";
    DIVERGED_PEERS: IntGauge "retcd_diverged_peers"
        "Peers that differed from this member when it last had reason to compare itself with them.";

    WATCH_STREAMS: IntGauge "etcd_debugging_mvcc_watch_stream_total" "Open watch streams.";
    WATCHERS: IntGauge "etcd_debugging_mvcc_watcher_total" "Watches.";
    WATCHERS_BEHIND: IntGauge "etcd_debugging_mvcc_slow_watcher_total" "Watches that are catching up.";
    WATCH_REPLIES_PENDING: IntGauge "etcd_debugging_mvcc_pending_events_total" "Watch replies not yet sent.";
    WATCH_EVENTS: IntCounter "etcd_debugging_mvcc_events_total" "Events sent to watches.";

    BUDGET_BYTES: IntGaugeVec "retcd_memory_budget_bytes" ["share"] "Each share of the memory budget.";
    BUDGET_BYTES_IN_USE: IntGaugeVec "retcd_memory_budget_in_use_bytes" ["share"] "How much of it is drawn.";
    CONNECTIONS: IntGaugeVec "retcd_connections" ["port"] "Open connections to the client, peer or metrics ports.";
    CONNECTIONS_MAX: IntGaugeVec "retcd_connections_limit" ["port"] "The most connections that those ports take.";
    CONNECTIONS_REFUSED: IntCounterVec "retcd_connections_refused_total" ["port"]
        "Connections that were refused or closed because of that limit.";
    TLS_EXPIRY: IntGaugeVec "retcd_tls_expiry_timestamp_seconds" ["kind", "path"]
        "Unix time at which the first certificate in force from a file expires, or its first CRL is due for an update.";
    TLS_IS_STALE: IntGaugeVec "retcd_tls_file_stale" ["kind", "path"]
        "Whether the file has changed and cannot be used, so that what it held before is in force.";
    TLS_REVOKED: IntGaugeVec "retcd_tls_revoked_certificates" ["path"] "Serial numbers in force from a CRL file.";
    FILES_MAX: IntGauge "os_fd_limit" "The limit on open files.";
    FILES_OPEN: IntGauge "os_fd_used" "Open files.";
}
