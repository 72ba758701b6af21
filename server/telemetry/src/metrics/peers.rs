//! Metrics of the traffic between members. A label that names a member holds its id in hex.

super::define_metrics! {
    BYTES_SENT: IntCounterVec "etcd_network_peer_sent_bytes_total" ["To"] "Bytes sent to a peer.";
    BYTES_RECEIVED: IntCounterVec "etcd_network_peer_received_bytes_total" ["From"] "Bytes received from a peer.";
    SEND_FAILURES: IntCounterVec "etcd_network_peer_sent_failures_total" ["To"] "Messages that were not sent.";
    RECEIVE_FAILURES: IntCounterVec "etcd_network_peer_received_failures_total" ["From"]
        "Messages that could not be read.";
    ROUND_TRIP_SECONDS: HistogramVec "etcd_network_peer_round_trip_time_seconds" ["To"] (0.0001, 16)
        "Time for a probe to come back.";
    ACTIVE: IntGaugeVec "etcd_network_active_peers" ["Local", "Remote"] "Whether a peer is connected.";
    DISCONNECTIONS: IntCounterVec "etcd_network_disconnected_peers_total" ["Local", "Remote"]
        "Times that a peer was lost.";
    SNAPSHOTS_SENDING: IntGaugeVec "etcd_network_snapshot_send_inflights_total" ["To"] "Snapshots being sent.";
    SNAPSHOTS_RECEIVING: IntGaugeVec "etcd_network_snapshot_receive_inflights_total" ["From"]
        "Snapshots being received.";
    DB_SAVE_SECONDS: Histogram "etcd_snap_db_save_total_duration_seconds" (0.1, 10)
        "Time to receive, check and save the db of a snapshot.";
    DB_SYNC_SECONDS: Histogram "etcd_snap_db_fsync_duration_seconds" (0.001, 14) "Time for the last sync of that db.";
    SNAPSHOTS_SENT: IntCounterVec "etcd_network_snapshot_send_success" ["To"] "Snapshots delivered.";
    SNAPSHOT_SEND_FAILURES: IntCounterVec "etcd_network_snapshot_send_failures" ["To"] "Snapshots not delivered.";
    SNAPSHOT_SEND_SECONDS: HistogramVec "etcd_network_snapshot_send_total_duration_seconds" ["To"] (0.1, 10)
        "Time to deliver a snapshot.";
    SNAPSHOTS_RECEIVED: IntCounterVec "etcd_network_snapshot_receive_success" ["From"] "Snapshots received.";
    SNAPSHOT_RECEIVE_FAILURES: IntCounterVec "etcd_network_snapshot_receive_failures" ["From"]
        "Snapshots that broke off or were refused.";
    SNAPSHOT_RECEIVE_SECONDS: HistogramVec "etcd_network_snapshot_receive_total_duration_seconds" ["From"] (0.1, 10)
        "Time to receive a snapshot.";
}
