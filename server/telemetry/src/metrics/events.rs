//! Metrics of events inside a member, such as elections, applied entries and writes to disk. Each is updated
//! where the event happens.

super::define_metrics! {
    LEADER_CHANGES: IntCounter "etcd_server_leader_changes_seen_total" "New leaders seen.";
    PROPOSALS_PENDING: IntGauge "etcd_server_proposals_pending" "Proposals that wait to be applied.";
    PROPOSALS_FAILED: IntCounter "etcd_server_proposals_failed_total" "Proposals turned away or timed out.";
    READ_INDEXES_SLOW: IntCounter "etcd_server_slow_read_indexes_total" "Read rounds that had to be sent again.";
    READ_INDEXES_FAILED: IntCounter "etcd_server_read_indexes_failed_total" "Read rounds that timed out.";
    HEARTBEATS_LATE: IntCounter "etcd_server_heartbeat_send_failures_total"
        "Times that a leader's heartbeat was late by a whole interval.";
    SLOW_APPLIES: IntCounter "etcd_server_slow_apply_total" "Batches that took too long to apply.";
    APPLY_SECONDS: HistogramVec "etcd_server_apply_duration_seconds" ["version", "op", "success"] (0.0001, 20)
        "For each request, the time to apply the batch that it was in.";
    PROMOTIONS: IntCounter "etcd_server_learner_promote_successes" "Learners promoted by this leader.";
    PROMOTION_FAILURES: IntCounterVec "etcd_server_learner_promote_failures" ["Reason"] "Promotions refused.";

    WAL_SYNC_SECONDS: Histogram "etcd_disk_wal_fsync_duration_seconds" (0.001, 14)
        "Time to write and sync one batch of the log.";
    WAL_BYTES: IntGauge "etcd_disk_wal_write_bytes_total" "Bytes of entries written to the log.";
    COMMIT_SECONDS: Histogram "etcd_disk_backend_commit_duration_seconds" (0.001, 14) "Time to commit the db.";
    DEFRAGMENT_SECONDS: Histogram "etcd_disk_backend_defrag_duration_seconds" (0.1, 13) "Time to defragment.";
    DEFRAGMENTING: IntGauge "etcd_disk_defrag_inflight" "Defragmentations under way.";
    BACKUP_SECONDS: Histogram "etcd_disk_backend_snapshot_duration_seconds" (0.01, 17) "Time to send a backup.";
    SNAPSHOT_SECONDS: Histogram "etcd_debugging_snap_save_total_duration_seconds" (0.001, 14)
        "Time to save a Raft snapshot.";
    SNAPSHOT_SYNC_SECONDS: Histogram "etcd_snap_fsync_duration_seconds" (0.001, 14)
        "Time to make a Raft snapshot durable, with the commit of the db that it needs.";
    HASH_SECONDS: Histogram "etcd_mvcc_hash_duration_seconds" (0.01, 15) "Time to hash the db.";
    HASH_KV_SECONDS: Histogram "etcd_mvcc_hash_rev_duration_seconds" (0.01, 15) "Time to hash the history.";
    COMPACTED_ROWS: IntCounter "etcd_debugging_mvcc_db_compaction_keys_total" "Rows removed by compaction.";
    LAST_COMPACTION: IntGauge "etcd_debugging_mvcc_db_compaction_last" "Unix time at which a compaction last ended.";

    AUTO_DEFRAGMENTATIONS: IntCounter "retcd_auto_defrag_total" "Defragmentations that nobody asked for.";
    HASH_MISMATCHES: IntGauge "retcd_hash_mismatch_members"
        "Members whose history differed from the others' when this member last compared them.";
    CONTESTED_ENTRIES: IntCounter "retcd_contested_entries_total"
        "Applied entries whose outcome depends on the patch release or the restarts of an etcd member.";
    SCRUB_PROBLEMS: IntGauge "retcd_scrub_problems" "Pieces of damage that the last scrub found in the db.";
    SCRUB_LOG_PROBLEMS: IntGauge "retcd_scrub_log_problems"
        "Damaged WAL segments and .snap files that the last scrub found.";
    SCRUB_DAMAGED_LOG_FILES: IntCounter "retcd_scrub_damaged_log_files_total"
        "Times that a scrub found a WAL segment or a .snap file damaged.";
    LAST_SCRUB: IntGauge "retcd_scrub_last_timestamp_seconds" "Unix time at which a scrub last ended.";
    BUDGET_REFUSALS: IntCounterVec "retcd_memory_budget_refusals_total" ["share"]
        "Requests turned away for want of memory.";

    LEASE_TTL_SECONDS: Histogram "etcd_debugging_lease_ttl_total" (1.0, 24)
        "The time to live of each lease that this member was asked for.";
    LEASES_RENEWED: IntCounter "etcd_debugging_lease_renewed_total" "Leases renewed by this leader.";
    LEASES_EXPIRED: IntCounter "etcd_debugging_server_lease_expired_total" "Leases expired by this leader.";
}
