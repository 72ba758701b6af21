//! Metrics of the calls that clients make: their number, outcome and duration, and the results of health
//! checks.

super::define_metrics! {
    STARTED: IntCounterVec "grpc_server_started_total" ["grpc_type", "grpc_service", "grpc_method"]
        "Calls begun.";
    HANDLED: IntCounterVec "grpc_server_handled_total" ["grpc_type", "grpc_service", "grpc_method", "grpc_code"]
        "Calls ended, by status.";
    MESSAGES_RECEIVED: IntCounterVec "grpc_server_msg_received_total" ["grpc_type", "grpc_service", "grpc_method"]
        "Request messages read.";
    MESSAGES_SENT: IntCounterVec "grpc_server_msg_sent_total" ["grpc_type", "grpc_service", "grpc_method"]
        "Response messages written.";
    BYTES_RECEIVED: IntCounter "etcd_network_client_grpc_received_bytes_total" "Bytes of request messages.";
    BYTES_SENT: IntCounter "etcd_network_client_grpc_sent_bytes_total" "Bytes of response messages.";
    BY_CLIENT_VERSION: IntCounterVec "etcd_server_client_requests_total" ["type", "client_api_version"]
        "Calls, by the API version that the client names.";
    REQUEST_SECONDS: HistogramVec "etcd_server_request_duration_seconds" ["type", "success"] (0.001, 14)
        "Time to answer a request that reads or changes the store.";
    RANGE_SECONDS: HistogramVec "etcd_server_range_duration_seconds" ["success"] (0.0001, 20)
        "Time to read a range, without the wait for a quorum. A large one counts until its answer begins.";
    RANGES: IntCounter "etcd_mvcc_range_total" "Range requests served.";
    HEALTH_SUCCESSES: IntCounter "etcd_server_health_success" "Healthy answers to /health.";
    HEALTH_FAILURES: IntCounter "etcd_server_health_failures" "Unhealthy answers to /health.";
    HEALTH_CHECK: IntGaugeVec "etcd_server_healthcheck" ["type", "name"]
        "Whether a check of /livez or /readyz last passed.";
    HEALTH_CHECKS: IntCounterVec "etcd_server_healthchecks_total" ["type", "name", "status"]
        "Runs of the checks of /livez and /readyz.";
}

/// Time from the start of a call to its status. It has series only under `--metrics=extensive`.
pub static HANDLING_SECONDS: std::sync::LazyLock<prometheus::HistogramVec> = std::sync::LazyLock::new(|| {
    let options = prometheus::HistogramOpts::new("grpc_server_handling_seconds", "Time to end a call.");
    super::registered(prometheus::HistogramVec::new(options, &["grpc_type", "grpc_service", "grpc_method"]))
});
