//! Warnings about settings that are accepted, but have no effect or not the one that a user may expect.
//! Nothing in this module fails a start.

use crate::{AutoCompaction, Gate, MemberConfig};

const SUGGESTED_QUOTA_BYTES_MAX: u64 = 8 << 30;

impl MemberConfig {
    pub(crate) fn advise(&self, warnings: &mut Vec<String>) {
        for flag in self.given_flags() {
            if let Some(why) = self.why_ineffective(flag) {
                warnings.push(format!("--{flag} has no effect: {why}"));
            }
        }
        let ineffective_gates = [
            (Gate::TxnModeWriteWithSharedBuffer, "transactions never copy a read buffer"),
            (Gate::PriorityRequest, "the expiry of leases is always admitted"),
        ];
        for (gate, why) in ineffective_gates {
            if self.feature_gates.given(gate) {
                warnings.push(format!("the gate {} has no effect: {why}", gate.name()));
            }
        }

        if let Some(error) = &self.initial_cluster_error {
            warnings.push(format!("{error}; only a member that has its data can start with it"));
        }
        if self.unsafe_no_fsync {
            warnings.push(
                "--unsafe-no-fsync is on: a crash of the machine can lose acknowledged writes and damage the files".into(),
            );
        }
        let is_timed = self.auto_compaction_retention.ends_with(char::is_alphabetic);
        if is_timed && matches!(self.auto_compaction(), Some(AutoCompaction::Revision(_))) {
            warnings.push(
                "--auto-compaction-retention is a time but the mode is revision, so, as in etcd, one revision \
                 is kept for each nanosecond; use --auto-compaction-mode=periodic"
                    .into(),
            );
        }
        if (SUGGESTED_QUOTA_BYTES_MAX + 1..u64::MAX).contains(&self.quota_backend_bytes) {
            warnings.push("backend quota exceeds maximum value that etcd suggests, 8 GiB".into());
        }
        self.advise_on_tls(warnings);
        self.advise_on_tokens(warnings);
        // Only the warnings are wanted here. Validation reports any error.
        _ = self.read_rotation(warnings);
    }

    /// Why a flag that was given has no effect, or `None` if it has one.
    fn why_ineffective(&self, flag: &str) -> Option<&'static str> {
        Some(match flag {
            "backend-bbolt-freelist-type" => "retcd has one kind of freelist",
            "v2-deprecation" => "retcd has no v2 API",
            "grpc-keepalive-min-time" => "retcd never drops a client for pinging",
            "discovery-fallback" if self.discovery_fallback == "proxy" => {
                "a member that finds its cluster full exits"
            }
            "auto-compaction-retention"
                if self.auto_compaction_mode.is_empty() && self.auto_compaction().is_none() =>
            {
                "--auto-compaction-mode is empty"
            }
            "enable-log-rotation" if self.enable_log_rotation && self.log_file_count() == 0 => {
                "--log-outputs names no file"
            }
            "socket-reuse-address" if !self.socket_reuse_address => "as in etcd, SO_REUSEADDR is always set",
            "client-cert-file" | "client-key-file" => "the gateway does not connect to the client port",
            "log-rotation-config-json" if !self.enable_log_rotation => "--enable-log-rotation is off",
            "compact-hash-check-time" if !self.gate(Gate::CompactHashCheck) && !self.compare_hashes => {
                "--compare-hashes and the gate CompactHashCheck are off"
            }
            "auto-defrag-delay" if !self.auto_defrag => "--auto-defrag is off",
            "root-login-file" if !self.self_heal && !self.rejoin => "--self-heal and --rejoin are off",
            _ if flag.starts_with("distributed-tracing") && !self.enable_distributed_tracing => {
                "--enable-distributed-tracing is off"
            }
            "discovery-srv-name" if self.discovery_srv.is_empty() => "--discovery-srv is not set",
            "discovery-proxy" if self.discovery.is_empty() => "--discovery is not set",
            "discovery-srv" | "discovery-srv-name" | "discovery-proxy" | "discovery-fallback" => return None,
            "discovery-request-timeout" if !self.discovery.is_empty() => return None,
            _ if flag.starts_with("discovery-") && self.discovery_endpoints.is_empty() => {
                "--discovery-endpoints is not set"
            }
            _ => return None,
        })
    }
}
