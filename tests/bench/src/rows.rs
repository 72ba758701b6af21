//! Lists the rows of the report, each of which is measured on both servers. A new row needs only an entry in
//! [`all`].

use std::io;

use crate::client::Interest;
use crate::healing;
use crate::keys::EMPTY_REVISION;
use crate::report::Sample;
use crate::servers::{Setup, Stock};
use crate::trial::{CROWD, Clients, LONE, Trial};
use crate::workloads::{Creates, Gets, Pages, Puts};

pub const EMPTY: Setup = Setup { members: 1, stock: None, has_both_cores: false, memory_budget_bytes: None };
pub const MILLION: Stock = stock(1_000_000);

const CREATORS: Clients = Clients { connections: 100, in_flight: 5 };
const LISTERS: Clients = Clients { connections: 4, in_flight: 1 };
const CLUSTER: Setup = Setup { members: 3, ..EMPTY };
const KEYS_WRITTEN: u64 = 100_000;
const KEYS_READ: u64 = 10_000;

type Measure = fn(&Trial) -> io::Result<Vec<Sample>>;

pub struct Row {
    pub name: String,
    pub setup: Setup,
    pub measure: Measure,
}

pub fn all() -> Vec<Row> {
    let with_history = Setup { stock: Some(Stock { keys: KEYS_WRITTEN, rewrites: KEYS_WRITTEN }), ..EMPTY };
    let [hundred_thousand, million] =
        [stock(100_000), MILLION].map(|stock| Setup { stock: Some(stock), ..EMPTY });
    let long_history = Setup { stock: Some(Stock { keys: 200_000, rewrites: 0 }), ..EMPTY };
    let small_budget = Setup { memory_budget_bytes: Some(128 << 20), ..EMPTY };
    let of_one_size: [(&str, Setup, Measure); _] = [
        ("put", EMPTY, |trial| puts(trial, CROWD)),
        ("create", EMPTY, |trial| trial.closed_loop(CREATORS, Creates::default())),
        ("get", EMPTY, |trial| gets(trial, false)),
        ("serializable-get", EMPTY, |trial| gets(trial, true)),
        ("lone-put", EMPTY, |trial| puts(trial, LONE)),
        ("cluster-put", CLUSTER, |trial| puts(trial, CROWD)),
        ("cluster-get", CLUSTER, |trial| gets(trial, false)),
        ("watch-prefix", EMPTY, |trial| {
            trial.events(1_000, Interest::Prefix { after_revision: EMPTY_REVISION })
        }),
        ("watch-keys", EMPTY, |trial| trial.events(100_000, Interest::OneKey)),
        ("paused-watches", EMPTY, |trial| trial.recovery_from_pause()),
        ("old-watches", long_history, |trial| trial.old_watchers(1)),
        ("old-ranges", long_history, |trial| trial.old_watchers(40)),
        ("stalled-watches", small_budget, |trial| trial.heap_for_stalled_streams()),
        ("large-delete", Setup { members: 3, ..small_budget }, |trial| {
            trial.heap_for_delete_with_previous_values()
        }),
        ("large-txn", small_budget, |trial| trial.heap_for_txn_with_ranges()),
        ("refused-txn", small_budget, |trial| trial.memory_for_refused_txn()),
        ("idle-watches", EMPTY, |trial| trial.idle_watches(100_000, 100)),
        ("idle-connections", EMPTY, |trial| trial.idle_watches(2_000, 2_000)),
        ("open-loop", with_history, |trial| trial.open_loop()),
        ("fairness", hundred_thousand, |trial| trial.fairness()),
        ("range-1m", million, |trial| trial.heap_for_ranges(1)),
        ("live-defrag", million, |trial| trial.worst_put_in_defragmentation()),
        ("20-ranges-100k", hundred_thousand, |trial| trial.heap_for_ranges(20)),
        ("20-ranges-1m", million, |trial| trial.heap_for_ranges(20)),
        (healing::ROW, CLUSTER, |trial| trial.time_to_a_sound_db()),
        ("go-put", EMPTY, |trial| trial.go_client("put")),
        ("go-get", EMPTY, |trial| trial.go_client("get")),
        ("pods-create", EMPTY, |trial| trial.create_pods()),
        ("pods-list", EMPTY, |trial| trial.list_pods()),
    ];
    let mut rows =
        Vec::from(of_one_size.map(|(name, setup, measure)| Row { name: name.into(), setup, measure }));
    for (size, stock) in [("100k", stock(100_000)), ("1m", MILLION), ("10m", stock(10_000_000))] {
        let setup = Setup { stock: Some(stock), ..EMPTY };
        // The puts come last, since the rows before them count on the stock as it was prepared.
        let of_each_size: [(&str, Setup, Measure); _] = [
            ("start", Setup { has_both_cores: true, ..setup }, |trial| trial.start()),
            ("page", setup, |trial| pages(trial, None)),
            ("old-page", setup, |trial| pages(trial, Some(trial.stock().revision_before_rewrites()))),
            ("get", setup, |trial| {
                trial.closed_loop(CROWD, Gets { keys: trial.stock().keys, serializable: false })
            }),
            ("put", setup, |trial| trial.closed_loop(CROWD, Puts::of(trial.stock().keys))),
        ];
        rows.extend(of_each_size.map(|(name, setup, measure)| Row {
            name: format!("{name}-{size}"),
            setup,
            measure,
        }));
    }
    rows
}

impl Row {
    /// Whether the row runs by default. Rows that take long, need Kubernetes, or cost etcd many gigabytes
    /// run only when they are named.
    pub fn is_usual(&self) -> bool {
        let is_demanding =
            self.name.starts_with("pods") || self.name == "20-ranges-1m" || self.name == healing::ROW;
        self.setup.stock.is_none_or(|stock| stock <= MILLION) && !is_demanding
    }

    pub fn rewrites_db(&self) -> bool {
        self.name == "live-defrag"
    }

    /// Rows with the same prepared data share their servers, because etcd takes long to start on many keys.
    pub fn shares_servers_with(&self, next: &Row) -> bool {
        self.setup.stock.is_some() && self.setup == next.setup
    }
}

/// The rewrites stand for what a cluster writes while a long list is being paged through.
const fn stock(keys: u64) -> Stock {
    Stock { keys, rewrites: 1_000 }
}

fn puts(trial: &Trial, clients: Clients) -> io::Result<Vec<Sample>> {
    trial.closed_loop(clients, Puts::of(trial.site.scaled(KEYS_WRITTEN)))
}

fn gets(trial: &Trial, serializable: bool) -> io::Result<Vec<Sample>> {
    let keys = trial.site.scaled(KEYS_READ);
    trial.connect(CROWD.connections, Puts::of(keys))?.run_calls(CROWD.in_flight, keys)?;
    trial.closed_loop(CROWD, Gets { keys, serializable })
}

fn pages(trial: &Trial, revision: Option<i64>) -> io::Result<Vec<Sample>> {
    trial.closed_loop(LISTERS, Pages { keys: trial.stock().keys, revision })
}
