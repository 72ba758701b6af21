//! `/metrics`. The series that mirror the member's state are set at each scrape, so keeping them current
//! costs requests nothing.

use http::Response;
use parking_lot::Mutex;
use retcd_config::{Gate, MemberConfig};
use retcd_core::{DataDir, FenceCause};
use retcd_formats::MemberId;
use retcd_formats::etcdserverpb::AlarmType;
use retcd_net::{Body, respond};
use retcd_telemetry::metrics::{IntCounter, state as metrics};
use retcd_tls::FileStatus;

use crate::healing::report;
use crate::listeners::{ConnectionLimits, MemberTls};
use crate::runtime::MemberHandle;

pub struct Scraper {
    handle: MemberHandle,
    connection_limits: ConnectionLimits,
    tls: MemberTls,
    dir: DataDir,
    /// Serialises scrapes, because two at once would both add the same difference to a counter.
    one_at_a_time: Mutex<()>,
}

impl Scraper {
    pub fn new(
        handle: &MemberHandle,
        config: &MemberConfig,
        connection_limits: ConnectionLimits,
        tls: MemberTls,
    ) -> Scraper {
        metrics::BUILD.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        metrics::SERVER_ID.with_label_values(&[handle.id().to_string()]).set(1);
        metrics::QUOTA_BYTES.set(config.quota_backend_bytes as i64);
        for gate in Gate::ALL {
            metrics::FEATURES
                .with_label_values(&[gate.name(), gate.stage().name()])
                .set(config.gate(gate).into());
        }
        let dir = crate::bootstrap::data_dir(config);
        Scraper { handle: handle.clone(), connection_limits, tls, dir, one_at_a_time: Mutex::new(()) }
    }

    pub async fn scrape(&self) -> Response<Body> {
        let tls_files = self.tls.files().await;
        let snaps = self.dir.snaps();
        let kept_dbs = tokio::task::spawn_blocking(move || snaps.kept_dbs()).await;
        let _guard = self.one_at_a_time.lock();
        self.read_cluster();
        self.read_alarms();
        self.read_followers();
        self.read_store();
        self.read_condition();
        if let Ok(Ok(kept_dbs)) = kept_dbs {
            metrics::KEPT_DBS.set(kept_dbs.len() as i64);
        }
        self.read_connections();
        read_tls(&tls_files);
        for pool in self.handle.budget.pools() {
            metrics::BUDGET_BYTES.with_label_values(&[pool.name]).set(pool.bytes() as i64);
            metrics::BUDGET_BYTES_IN_USE.with_label_values(&[pool.name]).set(pool.bytes_in_use() as i64);
        }
        metrics::FILES_MAX.set(crate::limits::open_files_max() as i64);
        metrics::FILES_OPEN.set(std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as i64);
        respond::ok(retcd_telemetry::metrics::CONTENT_TYPE, retcd_telemetry::metrics::render())
    }

    fn read_cluster(&self) {
        let handle = &self.handle;
        let state = handle.state();
        metrics::HAS_LEADER.set(handle.shared.leader().is_some().into());
        metrics::IS_LEADER.set(handle.shared.is_leader().into());
        metrics::IS_LEARNER.set(handle.is_learner().into());
        metrics::COMMITTED.set(handle.shared.commit().0 as i64);
        metrics::APPLIED.set(state.applied.0 as i64);
        metrics::INSTALLING.set(handle.shared.is_installing().into());
        metrics::AUTH_REVISION.set(state.auth.revision() as i64);

        // These carry their values in labels, so the series of earlier values must go.
        metrics::SERVER_VERSION.reset();
        metrics::CLUSTER_VERSION.reset();
        metrics::KNOWN_PEERS.reset();
        metrics::SERVER_VERSION.with_label_values(&[handle.announced_version().announced()]).set(1);
        if let Some(version) = state.cluster.version() {
            metrics::CLUSTER_VERSION.with_label_values(&[version.to_string()]).set(1);
        }
        for member in state.cluster.membership.members.keys() {
            metrics::KNOWN_PEERS.with_label_values(&[handle.id().to_string(), member.to_string()]).set(1);
        }
    }

    fn read_alarms(&self) {
        let alarms = &self.handle.state().alarms;
        metrics::ALARMS.reset();
        for kind in [AlarmType::Nospace, AlarmType::Corrupt] {
            metrics::IS_ALARM_RAISED.with_label_values(&[kind.as_str_name()]).set(alarms.has(kind).into());
            for alarm in alarms.list(kind.into()) {
                metrics::ALARMS
                    .with_label_values(&[&MemberId(alarm.member_id).to_string(), kind.as_str_name()])
                    .set(1);
            }
        }
    }

    fn read_followers(&self) {
        let members = &self.handle.state().cluster.membership.members;
        metrics::FOLLOWER_LAG.reset();
        for (id, lag) in self.handle.shared.follower_lags().iter() {
            let name = members.get(id).map(|member| member.attributes.name.to_string()).unwrap_or_default();
            metrics::FOLLOWER_LAG.with_label_values(&[id.to_string(), name]).set(*lag as i64);
        }
    }

    fn read_condition(&self) {
        let shared = &self.handle.shared;
        let status = shared.condition.status();
        let fence_cause = status.fence.as_ref().map(|fence| fence.cause);
        for (label, cause) in [("damage", FenceCause::Damage), ("divergence", FenceCause::Divergence)] {
            metrics::IS_FENCED.with_label_values(&[label]).set((fence_cause == Some(cause)).into());
        }
        raise_to(&metrics::FENCES, status.fences);
        raise_to(&metrics::HEALS, status.heals);
        raise_to(&metrics::HEAL_FAILURES, status.failed_attempts);
        metrics::IS_HEALING.set(status.is_healing.into());
        metrics::IS_HEALING_BLOCKED.set(status.obstacle.is_some().into());
        metrics::DIVERGED_PEERS.set(status.diverged_peers as i64);
        retcd_telemetry::metrics::events::SCRUB_PROBLEMS.set(status.scrub_problems() as i64);

        let state = self.handle.state();
        let checksums = state.view.committed_db().reader.checksums();
        let bad_pages = checksums.map_or(0, |checksums| checksums.known_damage().len());
        // A db that could not be opened has no list of its bad pages.
        let is_damaged = fence_cause == Some(FenceCause::Damage) || shared.damage().is_some();
        metrics::DAMAGED_PAGES.set(bad_pages.max(usize::from(is_damaged)) as i64);
        let is_confirmed = checksums.is_some_and(|checksums| checksums.is_confirmed());
        metrics::ARE_CHECKSUMS_CONFIRMED.set((is_confirmed && !report::lacks_db(shared)).into());
    }

    fn read_connections(&self) {
        let ConnectionLimits { clients, peers, metrics: monitoring } = &self.connection_limits;
        for (port, admission) in [("client", clients), ("peer", peers), ("metrics", monitoring)] {
            metrics::CONNECTIONS.with_label_values(&[port]).set(admission.connections() as i64);
            metrics::CONNECTIONS_MAX.with_label_values(&[port]).set(admission.connections_max() as i64);
            raise_to(&metrics::CONNECTIONS_REFUSED.with_label_values(&[port]), admission.refused());
        }
    }

    fn read_store(&self) {
        let state = self.handle.state();
        let watches = self.handle.shared.watches.stats();
        let view = &state.view;
        let counters = state.counters;
        metrics::DB_BYTES.set(view.committed_db().reader.size_bytes() as i64);
        metrics::DB_BYTES_IN_USE.set(view.committed_db().reader.in_use_bytes() as i64);
        metrics::KEYS.set(view.key_count());
        metrics::REVISION.set(view.revision().0);
        metrics::COMPACT_REVISION.set(view.compacted().0);
        metrics::PUT_BYTES.set(counters.put_bytes as i64);
        raise_to(&metrics::PUTS, counters.puts);
        raise_to(&metrics::DELETES, counters.deletes);
        raise_to(&metrics::TXNS, counters.txns);
        raise_to(&metrics::LEASES_GRANTED, counters.grants);
        raise_to(&metrics::LEASES_REVOKED, counters.revocations);

        metrics::WATCH_STREAMS.set(watches.streams as i64);
        metrics::WATCHERS.set(watches.watchers as i64);
        metrics::WATCHERS_BEHIND.set(watches.watchers_behind as i64);
        metrics::WATCH_REPLIES_PENDING.set(watches.replies_pending as i64);
        metrics::BUDGET_BYTES.with_label_values(&["watches"]).set(self.handle.budget.watch_bytes as i64);
        metrics::BUDGET_BYTES_IN_USE.with_label_values(&["watches"]).set(watches.memory_bytes as i64);
        raise_to(&metrics::WATCH_EVENTS, watches.events_sent);
    }
}

fn read_tls(files: &[FileStatus]) {
    metrics::TLS_EXPIRY.reset();
    for file in files {
        let path = file.path.to_string_lossy();
        metrics::TLS_IS_STALE.with_label_values(&[file.kind, &path]).set(file.is_stale.into());
        if let Some(expiry) = file.expiry_unix_secs {
            metrics::TLS_EXPIRY.with_label_values(&[file.kind, &path]).set(expiry);
        }
        if let Some(count) = file.revoked_count {
            metrics::TLS_REVOKED.with_label_values(&[&path]).set(count as i64);
        }
    }
}

/// Brings a counter up to a total that is kept elsewhere. A Prometheus counter cannot be set.
fn raise_to(counter: &IntCounter, total: u64) {
    counter.inc_by(total.saturating_sub(counter.get()));
}
