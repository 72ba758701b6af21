//! The gRPC proxy's own metrics, which it serves at `/proxy/metrics`.

super::define_metrics! {
    WATCHERS_COALESCED: IntGauge "etcd_grpc_proxy_watchers_coalescing_total" "Watches that share another's watch at the cluster.";
    EVENTS_COALESCED: IntCounter "etcd_grpc_proxy_events_coalescing_total" "Events that the cluster was spared sending.";
    CACHE_KEYS: IntGauge "etcd_grpc_proxy_cache_keys_total" "Answers in the cache.";
    CACHE_HITS: IntCounter "etcd_grpc_proxy_cache_hits_total" "Serializable reads answered from the cache.";
    CACHE_MISSES: IntCounter "etcd_grpc_proxy_cache_misses_total" "Serializable reads passed on to the cluster.";
}
