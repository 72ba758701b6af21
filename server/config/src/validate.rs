//! Refuses combinations of settings that no member can run with.
//!
//! Whether `--initial-cluster` matches this member is not checked here, because it matters only at the first
//! start.

use std::net::IpAddr;
use std::time::Duration;

use crate::{Error, Gate, MemberConfig};

const ELECTION_TIMEOUT_MAX: Duration = Duration::from_secs(50);

/// Returns the message as the error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(format!($($message)*));
        }
    };
}
pub(crate) use require;

impl MemberConfig {
    /// Checks the settings. [`crate::parse`] has done this already, so call it only after changing fields.
    pub fn validate(&self) -> Result<(), Error> {
        self.check_urls().map_err(Error::Invalid)?;
        self.check_bootstrap().map_err(Error::Invalid)?;
        self.check_limits().map_err(Error::Invalid)?;
        self.check_tls().map_err(Error::Invalid)?;
        self.check_logs().map_err(Error::Invalid)
    }

    fn check_urls(&self) -> Result<(), String> {
        for (flag, urls) in [
            ("listen-peer-urls", &self.listen_peer_urls),
            ("listen-client-urls", &self.listen_client_urls),
            ("listen-client-http-urls", &self.listen_client_http_urls),
            ("listen-metrics-urls", &self.listen_metrics_urls),
        ] {
            for url in urls {
                require!(
                    url.is_unix() || url.host() == "localhost" || url.host().parse::<IpAddr>().is_ok(),
                    "expected IP in URL for binding ({url}); give --{flag} an address, localhost or 0.0.0.0"
                );
            }
        }
        require!(!self.listen_client_urls.is_empty(), "--listen-client-urls needs at least one URL");
        require!(!self.listen_peer_urls.is_empty(), "--listen-peer-urls needs at least one URL");
        require!(
            !self.advertise_client_urls.is_empty(),
            "--advertise-client-urls is required when --listen-client-urls is set explicitly"
        );
        for (flag, urls) in [
            ("initial-advertise-peer-urls", &self.initial_advertise_peer_urls),
            ("advertise-client-urls", &self.advertise_client_urls),
        ] {
            let has_hosts =
                !urls.is_empty() && urls.iter().all(|url| url.is_unix() || !url.host().is_empty());
            require!(has_hosts, "--{flag} needs URLs with a host that others can reach, not {urls:?}");
        }
        for url in &self.listen_client_http_urls {
            require!(
                url.port() == 0 || !self.listen_client_urls.contains(url),
                "{url} is in both --listen-client-urls and --listen-client-http-urls; keep it in one"
            );
        }
        Ok(())
    }

    fn check_bootstrap(&self) -> Result<(), String> {
        let has_initial_cluster = !self.initial_cluster.is_empty() || self.initial_cluster_error.is_some();
        require!(
            self.discovery_methods() + usize::from(has_initial_cluster) <= 1,
            "multiple discovery or bootstrap flags are set; keep one of --initial-cluster, \
             --discovery-endpoints, --discovery-srv and --discovery"
        );
        require!(
            self.discovery_token.is_empty() == self.discovery_endpoints.is_empty(),
            "both --discovery-token and --discovery-endpoints must be set"
        );
        require!(
            matches!(self.discovery_fallback.as_str(), "exit" | "proxy"),
            "unknown --discovery-fallback {:?}; use exit",
            self.discovery_fallback
        );
        require!(
            !self.rejoin || !self.force_new_cluster,
            "--rejoin never founds a cluster, and --force-new-cluster does; remove one of them"
        );
        Ok(())
    }

    fn check_limits(&self) -> Result<(), String> {
        let heartbeat = self.heartbeat_interval.as_millis();
        let election = self.election_timeout.as_millis();
        require!(heartbeat > 0, "--heartbeat-interval must be at least 1 ms");
        require!(
            election >= 5 * heartbeat,
            "--election-timeout ({election} ms) must be at least 5 times --heartbeat-interval ({heartbeat} ms)"
        );
        require!(
            self.election_timeout <= ELECTION_TIMEOUT_MAX,
            "--election-timeout ({election} ms) is too long; the most is 50000 ms"
        );
        self.retention()?;
        require!(!self.compact_hash_check_time.is_zero(), "--compact-hash-check-time must be more than 0");
        require!(
            u32::try_from(self.max_concurrent_streams).is_ok(),
            "--max-concurrent-streams can be at most {}",
            u32::MAX
        );
        require!(
            !self.enable_distributed_tracing || self.distributed_tracing_sampling_rate <= 1_000_000,
            "--distributed-tracing-sampling-rate counts calls in a million, so it can be at most 1000000"
        );
        require!(
            self.gate(Gate::LeaseCheckpoint) || !self.gate(Gate::LeaseCheckpointPersist),
            "enabling feature gate LeaseCheckpointPersist requires enabling feature gate LeaseCheckpoint"
        );
        self.token_kind().map(drop)
    }

    fn check_logs(&self) -> Result<(), String> {
        for (flag, value, choices) in [
            ("logger", &self.logger, &["zap"][..]),
            ("log-level", &self.log_level, &["debug", "info", "warn", "error", "panic", "fatal"]),
            ("log-format", &self.log_format, &["json", "console"]),
        ] {
            require!(
                choices.contains(&value.as_str()),
                "unknown --{flag} {value:?}; use {}",
                choices.join(", ")
            );
        }
        require!(
            self.log_outputs.len() == 1 || !self.log_outputs.iter().any(|output| output == "default"),
            "--log-outputs cannot list default beside others; name stderr or systemd/journal in its place"
        );
        if self.enable_log_rotation {
            // etcd accepts the flag with several streams or with the journal, although there is nothing to
            // rotate.
            let is_one_stream = matches!(&self.log_outputs[..], [only] if only != "systemd/journal");
            let file_count = self.log_file_count();
            require!(
                file_count == 1 || (file_count == 0 && !is_one_stream),
                "--enable-log-rotation needs exactly one file in --log-outputs"
            );
        }
        self.log_rotation().map(drop)
    }
}
