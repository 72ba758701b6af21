//! `/metrics`. Whatever can be read off the member's state is read when it is asked for.

use http::Response;
use parking_lot::Mutex;
use retcd_config::{Config, Gate};
use retcd_metrics::{IntCounter, state as metrics};
use retcd_net::{Body, respond};

use crate::node::Node;

pub struct Scraper {
    node: Node,
    /// Two scrapes at once would each add what a counter lacks.
    one_at_a_time: Mutex<()>,
}

impl Scraper {
    pub fn new(node: &Node, config: &Config) -> Scraper {
        metrics::BUILD.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        metrics::SERVER_ID.with_label_values(&[node.id().to_string()]).set(1);
        metrics::QUOTA_BYTES.set(config.quota_backend_bytes as i64);
        for gate in Gate::ALL {
            metrics::FEATURES
                .with_label_values(&[gate.name(), gate.stage().name()])
                .set(config.gate(gate).into());
        }
        Scraper { node: node.clone(), one_at_a_time: Mutex::new(()) }
    }

    pub fn scrape(&self) -> Response<Body> {
        let _turn = self.one_at_a_time.lock();
        self.read_cluster();
        self.read_store();
        for share in self.node.budget.shares() {
            metrics::BUDGET_BYTES.with_label_values(&[share.name]).set(share.bytes() as i64);
            metrics::BUDGET_BYTES_IN_USE.with_label_values(&[share.name]).set(share.bytes_in_use() as i64);
        }
        metrics::FILES_MAX.set(crate::resources::open_files_max() as i64);
        metrics::FILES_OPEN.set(std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as i64);
        respond::ok(retcd_metrics::CONTENT_TYPE, retcd_metrics::render())
    }

    fn read_cluster(&self) {
        let (node, state) = (&self.node, self.node.state());
        metrics::HAS_LEADER.set(node.board.leader().is_some().into());
        metrics::IS_LEADER.set(node.board.is_leader().into());
        metrics::IS_LEARNER.set(node.is_learner().into());
        metrics::COMMITTED.set(node.board.commit() as i64);
        metrics::APPLIED.set(state.applied as i64);
        metrics::AUTH_REVISION.set(state.auth.revision() as i64);

        [&metrics::SERVER_VERSION, &metrics::CLUSTER_VERSION, &metrics::KNOWN_PEERS]
            .iter()
            .for_each(|old| old.reset());
        metrics::SERVER_VERSION.with_label_values(&[node.announced_version().announced()]).set(1);
        if let Some(version) = state.cluster.version() {
            metrics::CLUSTER_VERSION.with_label_values(&[version.to_string()]).set(1);
        }
        for member in state.cluster.roster.members.keys() {
            metrics::KNOWN_PEERS.with_label_values(&[node.id().to_string(), member.to_string()]).set(1);
        }
    }

    fn read_store(&self) {
        let (state, watches) = (self.node.state(), self.node.board.watches.stats());
        let (view, tally) = (&state.view, state.tally);
        metrics::DB_BYTES.set(view.committed().tables.size_bytes() as i64);
        metrics::DB_BYTES_IN_USE.set(view.committed().tables.in_use_bytes() as i64);
        metrics::KEYS.set(view.key_count());
        metrics::REVISION.set(view.revision());
        metrics::COMPACT_REVISION.set(view.compacted());
        metrics::PUT_BYTES.set(tally.put_bytes as i64);
        raise(&metrics::PUTS, tally.puts);
        raise(&metrics::DELETES, tally.deletes);
        raise(&metrics::TXNS, tally.txns);
        raise(&metrics::LEASES_GRANTED, tally.grants);
        raise(&metrics::LEASES_REVOKED, tally.revocations);

        metrics::WATCH_STREAMS.set(watches.streams as i64);
        metrics::WATCHERS.set(watches.watchers as i64);
        metrics::WATCHERS_BEHIND.set(watches.watchers_behind as i64);
        metrics::WATCH_REPLIES_PENDING.set(watches.replies_pending as i64);
        metrics::BUDGET_BYTES.with_label_values(&["watches"]).set(self.node.budget.watch_bytes as i64);
        metrics::BUDGET_BYTES_IN_USE.with_label_values(&["watches"]).set(watches.memory_bytes as i64);
        raise(&metrics::WATCH_EVENTS, watches.events_sent);
    }
}

fn raise(counter: &IntCounter, total: u64) {
    counter.inc_by(total.saturating_sub(counter.get()));
}
