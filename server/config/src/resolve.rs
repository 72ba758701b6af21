//! Fills in the settings that follow from others, such as the data dir and the initial cluster. It also
//! corrects, with a warning, the values that etcd corrects instead of refusing.

use std::net::IpAddr;
use std::time::Duration;

use crate::{AutoCompaction, Error, MemberConfig, Url, parse_duration};

pub const MEMORY_BUDGET_BYTES_MIN: u64 = 16 << 20;
/// The longest time that Go can count, about 292 years.
const RETENTION_HOURS_MAX: i64 = 2_562_047;
const THREADS_MAX: u64 = 1024;
const RAFT_TIMEOUT_MIN: Duration = Duration::from_secs(5);
const PROGRESS_INTERVAL_MIN: Duration = Duration::from_millis(100);

impl Default for MemberConfig {
    /// What `etcd` runs with when given nothing.
    fn default() -> MemberConfig {
        let mut config = MemberConfig::unresolved();
        config.resolve(&mut Vec::new(), || None);
        config
    }
}

impl MemberConfig {
    /// `None` if history is kept until a client compacts it.
    pub fn auto_compaction(&self) -> Option<AutoCompaction> {
        self.retention().ok().flatten()
    }

    /// Fails if `--initial-cluster` could not be parsed. As in etcd, that matters only at a first start.
    pub fn check_initial_cluster(&self) -> Result<(), Error> {
        match &self.initial_cluster_error {
            Some(cause) => Err(Error::Invalid(cause.clone())),
            None => Ok(()),
        }
    }

    pub(crate) fn retention(&self) -> Result<Option<AutoCompaction>, String> {
        let text = &self.auto_compaction_retention;
        let number = text.parse::<i64>().ok().filter(|number| *number >= 0);
        let retention = match (self.auto_compaction_mode.as_str(), number) {
            // Only etcd 3.4 and 3.5 start without a mode, and they then keep all history.
            ("", Some(_)) => return Ok(None),
            ("periodic", Some(hours)) => {
                let hours = hours.min(RETENTION_HOURS_MAX) as u64;
                Ok(AutoCompaction::Periodic(Duration::from_secs(hours * 3600)))
            }
            ("periodic" | "", None) => parse_duration(text).map(AutoCompaction::Periodic),
            ("revision", Some(revisions)) => Ok(AutoCompaction::Revision(revisions)),
            ("revision", None) => {
                parse_duration(text).map(|time| AutoCompaction::Revision(time.as_nanos() as i64))
            }
            (mode, _) => {
                return Err(format!("unknown auto-compaction-mode {mode:?}; use periodic or revision"));
            }
        };
        match retention {
            Ok(AutoCompaction::Periodic(Duration::ZERO) | AutoCompaction::Revision(0)) => Ok(None),
            Ok(retention) => Ok(Some(retention)),
            Err(cause) => Err(format!("--auto-compaction-retention {text:?} is not a count, so {cause}")),
        }
    }

    pub(crate) fn resolve(&mut self, warnings: &mut Vec<String>, own_address: fn() -> Option<IpAddr>) {
        if self.data_dir.as_os_str().is_empty() {
            self.data_dir = format!("{}.etcd", self.name).into();
        }
        self.resolve_cluster(own_address);
        if self.etcd_defaults {
            self.restore_etcd_defaults();
        }
        self.correct(warnings);
        self.advise(warnings);
    }

    /// Turns off retcd's own background work and limits, except those that were set explicitly.
    fn restore_etcd_defaults(&mut self) {
        self.auto_defrag &= self.given("auto-defrag");
        self.compare_hashes &= self.given("compare-hashes");
        self.hand_over_on_stall &= self.given("hand-over-on-stall");
        self.self_heal &= self.given("self-heal");
        if !self.given("scrub-interval") {
            self.scrub_interval = Duration::ZERO;
        }
        for (flag, limit, unlimited) in [
            ("memory-budget-bytes", &mut self.memory_budget_bytes, u64::MAX),
            ("max-concurrent-streams", &mut self.max_concurrent_streams, u32::MAX.into()),
            ("max-connections", &mut self.max_connections, 0),
            ("max-watches", &mut self.max_watches, 0),
        ] {
            if !self.given.contains(flag) {
                *limit = unlimited;
            }
        }
    }

    /// Derives the advertised URLs and the initial cluster where they still have their defaults.
    fn resolve_cluster(&mut self, own_address: fn() -> Option<IpAddr>) {
        let default = MemberConfig::unresolved();
        let from_file = self.config_file.is_some();
        // etcd 3.5 does not ask this of a member that uses v2 discovery, since it might become a proxy.
        let must_advertise = !from_file && self.given("listen-client-urls") && self.discovery.is_empty();
        if must_advertise && !self.given("advertise-client-urls") {
            self.advertise_client_urls.clear();
        }
        for (advertised, default, listened) in [
            (
                &mut self.initial_advertise_peer_urls,
                &default.initial_advertise_peer_urls,
                &self.listen_peer_urls,
            ),
            (&mut self.advertise_client_urls, &default.advertise_client_urls, &self.listen_client_urls),
        ] {
            if let Some(listened) = listened.first()
                && listened.host() == "0.0.0.0"
                && advertised == default
                && let Some(address) = own_address()
                && let Some(url) = on_address(address, listened.port())
            {
                *advertised = vec![url];
            }
        }
        if self.initial_cluster_error.is_some() {
            self.initial_cluster.clear();
        } else if self.initial_cluster == default.initial_cluster {
            if self.discovery_methods() > 0 && (from_file || !self.given("initial-cluster")) {
                self.initial_cluster.clear();
            } else if self.name != default.name {
                self.initial_cluster = vec![(self.name.clone(), self.initial_advertise_peer_urls.clone())];
            }
        }
    }

    /// Whether a first start would have to discover the other members.
    pub fn needs_discovery(&self) -> bool {
        self.discovery_methods() > 0
    }

    pub(crate) fn discovery_methods(&self) -> usize {
        let unset =
            [self.discovery.is_empty(), self.discovery_srv.is_empty(), self.discovery_endpoints.is_empty()];
        unset.into_iter().filter(|unset| !unset).count()
    }

    /// Replaces values that are out of range or outdated.
    fn correct(&mut self, warnings: &mut Vec<String>) {
        for (flag, time, least) in [
            ("raft-read-timeout", &mut self.raft_read_timeout, RAFT_TIMEOUT_MIN),
            ("raft-write-timeout", &mut self.raft_write_timeout, RAFT_TIMEOUT_MIN),
            (
                "watch-progress-notify-interval",
                &mut self.watch_progress_notify_interval,
                PROGRESS_INTERVAL_MIN,
            ),
        ] {
            if *time < least {
                warnings.push(format!("--{flag} is raised to its minimum, {least:?}"));
                *time = least;
            }
        }
        if (1..MEMORY_BUDGET_BYTES_MIN).contains(&self.memory_budget_bytes) {
            warnings
                .push(format!("--memory-budget-bytes is raised to its minimum, {MEMORY_BUDGET_BYTES_MIN}"));
            self.memory_budget_bytes = MEMORY_BUDGET_BYTES_MIN;
        }
        if self.threads > THREADS_MAX {
            warnings.push(format!("--threads is lowered to its maximum, {THREADS_MAX}"));
            self.threads = THREADS_MAX;
        }
        if !(4..=31).contains(&self.bcrypt_cost) {
            warnings.push(format!("--bcrypt-cost {} is not between 4 and 31; using 10", self.bcrypt_cost));
            self.bcrypt_cost = 10;
        }
        if !matches!(self.metrics.as_str(), "basic" | "extensive") {
            warnings
                .push(format!("--metrics {:?} is neither basic nor extensive; using basic", self.metrics));
            self.metrics = "basic".into();
        }
        if self.logger == "capnslog" {
            warnings.push("--logger=capnslog ended with etcd 3.4; using zap".into());
            self.logger = "zap".into();
        }
        self.log_level.make_ascii_lowercase();
        match self.log_level.as_str() {
            "warning" => self.log_level = "warn".into(),
            "dpanic" => self.log_level = "panic".into(),
            _ => {}
        }
    }
}

fn on_address(address: IpAddr, port: u16) -> Option<Url> {
    format!("http://{}", std::net::SocketAddr::new(address, port)).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_listener_advertises_the_machines_address() {
        let mut config = MemberConfig::unresolved();
        config.name = "a".into();
        config.listen_peer_urls = vec!["http://0.0.0.0:7001".parse().unwrap()];
        config.resolve(&mut Vec::new(), || Some([192, 0, 2, 7].into()));
        assert_eq!(config.initial_cluster, [("a".into(), vec!["http://192.0.2.7:7001".parse().unwrap()])]);
        assert_eq!(config.advertise_client_urls[0].as_str(), "http://localhost:2379");
    }
}
