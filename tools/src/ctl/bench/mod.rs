//! The `bench` command, which runs the workloads of etcd's benchmark program and reports throughput and
//! latency.

mod report;
mod watch;

use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use clap::builder::RangedU64ValueParser;
use clap::{Args, Subcommand, ValueEnum};
use futures_util::future::try_join_all;
use retcd_client::recipes::Isolation;
use retcd_client::{self as client, Client, Get, Keys, Put, Txn};

use super::load::{Load, Measurement, random_bytes};
use super::print::OutputFormat;
use super::{Context, kv};
use crate::{Exit, Result};

const LEASE_TTL_SECS: i64 = 100;

/// Measures a cluster's throughput and latency. The keys that it writes stay
#[derive(Args)]
pub(super) struct Bench {
    #[command(subcommand)]
    workload: BenchWorkload,
    /// The number of calls under way at once
    #[arg(long, global = true, default_value_t = 1, value_name = "N", value_parser = up_to(100_000))]
    clients: usize,
    /// The number of connections to each endpoint, which the clients share
    #[arg(long, global = true, default_value_t = 1, value_name = "N", value_parser = up_to(10_000))]
    conns: usize,
    /// The number of calls
    #[arg(long, global = true, default_value = "10000", value_name = "N")]
    total: NonZeroU64,
    /// The most calls a second; 0 is no limit
    #[arg(long, global = true, default_value_t = 0, value_name = "N")]
    rate: u64,
}

#[derive(Subcommand)]
enum BenchWorkload {
    /// Puts
    Put(DataFlags),
    /// Reads, with the arguments of `get`
    Range(kv::Get),
    /// Transactions of puts
    TxnPut {
        #[command(flatten)]
        data: DataFlags,
        /// The puts in each
        #[arg(long, default_value_t = 1, value_name = "N", value_parser = up_to(100_000))]
        txn_ops: usize,
    },
    /// Transactions that either read a range or put a key
    TxnMixed {
        #[command(flatten)]
        data: DataFlags,
        /// The reads for each write
        #[arg(long, default_value_t = 1.0, value_name = "RATIO")]
        rw_ratio: f64,
        /// The most keys in a read
        #[arg(long, default_value_t = 1000, value_name = "N")]
        limit: i64,
    },
    /// Software transactions that read some keys and rewrite a share of them
    Stm {
        #[command(flatten)]
        data: DataFlags,
        /// The keys that each reads
        #[arg(long, default_value = "1", value_name = "N")]
        keys_per_txn: NonZeroUsize,
        /// The share of them that it writes
        #[arg(long, default_value_t = 50, value_name = "PERCENT", value_parser = clap::value_parser!(u8).range(..=100))]
        txn_wr_percent: u8,
        #[arg(long, default_value = "r")]
        isolation: IsolationArg,
    },
    /// Renewals, of one lease for each client
    LeaseKeepalive,
    /// The time from sending a put until each watcher has its event
    #[command(alias = "watch-latency")]
    Watch(watch::WatchWorkload),
}

#[derive(Clone, Copy, ValueEnum)]
enum IsolationArg {
    /// Read committed
    C,
    /// Repeatable read
    R,
    /// Serializable
    S,
    /// Serializable snapshot
    Ss,
}

#[derive(Args, Clone)]
struct DataFlags {
    /// What every key begins with
    #[arg(long, default_value = "/retcdctl-bench/", value_name = "PREFIX")]
    key_prefix: String,
    /// The least length of a key after the prefix
    #[arg(long, default_value_t = 8, value_name = "BYTES", value_parser = up_to(u16::MAX.into()))]
    key_size: usize,
    #[arg(long, default_value_t = 8, value_name = "BYTES", value_parser = RangedU64ValueParser::<usize>::new().range(..=1 << 30))]
    val_size: usize,
    /// The number of different keys
    #[arg(long, default_value = "1", value_name = "N")]
    key_space_size: NonZeroU64,
    /// Take the keys in order, not at random
    #[arg(long)]
    sequential_keys: bool,
}

impl Bench {
    pub async fn run(self, context: &Context) -> Result {
        if !matches!(context.printer.format, OutputFormat::Simple | OutputFormat::Json) {
            return Err(Exit::Unsupported.because("bench prints only simple or json"));
        }
        let load = Load {
            connections: Load::connect(context, self.conns).await?,
            workers: self.clients,
            total: self.total.get(),
            rate: Some(self.rate).filter(|rate| *rate > 0),
            time_max: Duration::MAX,
        };
        let measured = self.workload.measure(&load).await?;
        report::show(context.printer, &measured)?;
        if measured.errors.is_empty() { Ok(()) } else { Err(Exit::Error.because("some calls failed")) }
    }
}

impl BenchWorkload {
    async fn measure(self, load: &Load) -> Result<Measurement> {
        Ok(match self {
            BenchWorkload::Put(data) => {
                let value = data.value();
                load.run(move |client, number| send(client, Put::new(data.key(data.pick(number)), &value)))
                    .await
            }
            BenchWorkload::Range(get) => {
                let (range, in_pieces) = get.for_bench()?;
                load.run(move |client, _| read(client, range.clone().into(), in_pieces)).await
            }
            BenchWorkload::TxnPut { data, txn_ops } => {
                let value = data.value();
                data.require_keys(txn_ops)?;
                load.run(move |client, number| {
                    let puts = data.run_of_keys(number, txn_ops).into_iter().map(|key| Put::new(key, &value));
                    send(client, puts.fold(Txn::new(), Txn::then))
                })
                .await
            }
            BenchWorkload::TxnMixed { data, rw_ratio, limit } => {
                let value = data.value();
                load.run(move |client, number| {
                    let is_write = fastrand::f64() * (1.0 + rw_ratio) < 1.0;
                    let txn = if is_write {
                        Txn::new().then(Put::new(data.key(data.pick(number)), &value))
                    } else {
                        Txn::new().then(Get::new(Keys::prefix(&data.key_prefix)).limit(limit))
                    };
                    send(client, txn)
                })
                .await
            }
            BenchWorkload::Stm { data, keys_per_txn, txn_wr_percent, isolation } => {
                let value = data.value();
                data.require_keys(keys_per_txn.get())?;
                load.run(move |client, number| {
                    let keys = data.run_of_keys(number, keys_per_txn.get());
                    rewrite(client, isolation, keys, value.clone(), txn_wr_percent)
                })
                .await
            }
            BenchWorkload::LeaseKeepalive => {
                let grants = (0..load.workers).map(|_| load.connections[0].lease_grant(LEASE_TTL_SECS));
                let ids: Arc<[i64]> = try_join_all(grants).await?.iter().map(|granted| granted.id).collect();
                load.run(move |client, number| {
                    let id = ids[number as usize % ids.len()];
                    async move { client.lease_renew(id).await.map(drop) }
                })
                .await
            }
            BenchWorkload::Watch(watch) => watch.measure(load).await?,
        })
    }
}

impl DataFlags {
    /// The index of the key that call `number` uses.
    fn pick(&self, number: u64) -> u64 {
        if self.sequential_keys { number } else { fastrand::u64(..self.key_space_size.get()) }
    }

    fn key(&self, index: u64) -> String {
        format!("{}{:0width$}", self.key_prefix, index % self.key_space_size, width = self.key_size)
    }

    /// The `count` consecutive keys that call `number` uses.
    fn run_of_keys(&self, number: u64, count: usize) -> Vec<String> {
        let first = self.pick(number.wrapping_mul(count as u64));
        (0..count as u64).map(|offset| self.key(first.wrapping_add(offset))).collect()
    }

    fn require_keys(&self, count: usize) -> Result {
        if self.key_space_size.get() < count as u64 {
            return Err(Exit::BadArguments.because(format_args!("--key-space-size must be at least {count}")));
        }
        Ok(())
    }

    fn value(&self) -> Bytes {
        random_bytes(self.val_size).into()
    }
}

fn up_to(max: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=max)
}

async fn send(client: Client, request: impl client::Request) -> client::Result<()> {
    client.send(request).await.map(drop)
}

async fn read(client: Client, get: Get, in_pieces: bool) -> client::Result<()> {
    if !in_pieces {
        return send(client, get).await;
    }
    let mut pieces = client.get_in_pieces(get).await?;
    while pieces.message().await?.is_some() {}
    Ok(())
}

/// Runs one software transaction, which reads all `keys` and writes about `percent` of them.
async fn rewrite(
    client: Client,
    level: IsolationArg,
    keys: Vec<String>,
    value: Bytes,
    percent: u8,
) -> client::Result<()> {
    let isolation = match level {
        IsolationArg::C => Isolation::ReadCommitted,
        IsolationArg::R => Isolation::RepeatableRead,
        IsolationArg::S => Isolation::Serializable,
        IsolationArg::Ss => Isolation::SerializableSnapshot,
    };
    let keys = &keys;
    let value = &value;
    client
        .stm(isolation, |mut stm| async move {
            for key in keys {
                stm.get(key).await?;
                if fastrand::u8(..100) < percent {
                    stm.put(key, value);
                }
            }
            Ok(())
        })
        .await
}
