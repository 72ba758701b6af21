//! The load generator behind `bench` and `check`. It makes many calls from concurrent workers, and records
//! their latencies and errors.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use hdrhistogram::Histogram;
use retcd_client::{self as client, Client};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::Context;
use crate::progress::Progress;
use crate::{Failure, Result};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
/// Each worker hands in its samples this many at a time.
const SAMPLES_HELD_MAX: usize = 256;

pub(super) struct Load {
    /// The connections, which the workers share.
    pub connections: Vec<Client>,
    /// The number of workers, each of which makes one call at a time.
    pub workers: usize,
    pub total: u64,
    /// The most calls a second, of all workers together.
    pub rate: Option<u64>,
    /// No call begins later than this after the start.
    pub time_max: Duration,
}

pub(super) struct Measurement {
    pub elapsed: Duration,
    /// The latencies of the calls that succeeded.
    pub latency_micros: Histogram<u64>,
    /// How often each error message occurred.
    pub errors: BTreeMap<String, u64>,
}

impl Load {
    pub async fn connect(context: &Context, count: usize) -> Result<Vec<Client>> {
        Ok(try_join_all((0..count).map(|_| context.connector.builder().connect())).await?)
    }

    /// Makes the calls and measures them. `call` is given a connection and the call's number.
    pub async fn run<F>(&self, call: impl Fn(Client, u64) -> F + Send + Sync + 'static) -> Measurement
    where
        F: Future<Output = client::Result<()>> + Send,
    {
        let began = Instant::now();
        let next = Arc::new(AtomicU64::new(0));
        let call = Arc::new(call);
        let (sender, mut samples) = tokio::sync::mpsc::channel(self.workers);
        let &Load { total, rate, time_max, .. } = self;
        let mut workers = JoinSet::new();
        for client in self.connections.iter().cycle().take(self.workers) {
            let client = client.clone();
            let next = Arc::clone(&next);
            let call = Arc::clone(&call);
            let sender = sender.clone();
            workers.spawn(async move {
                let mut held = Vec::new();
                loop {
                    let number = next.fetch_add(1, Ordering::Relaxed);
                    if number >= total || began.elapsed() >= time_max {
                        break;
                    }
                    if let Some(rate) = rate {
                        sleep_until(began + Duration::from_secs_f64(number as f64 / rate as f64)).await;
                    }
                    let sent = Instant::now();
                    let outcome = call(client.clone(), number).await;
                    held.push(outcome.map(|()| sent.elapsed()));
                    if held.len() == SAMPLES_HELD_MAX {
                        _ = sender.send(std::mem::take(&mut held)).await;
                    }
                }
                _ = sender.send(held).await;
            });
        }
        // The channel now closes when the last worker ends.
        drop(sender);
        let mut measurement = Measurement::new();
        let mut progress = Progress::new("Calling");
        loop {
            tokio::select! {
                batch = samples.recv() => match batch {
                    Some(batch) => {
                        for sample in batch {
                            measurement.record(sample);
                        }
                    }
                    None => return Measurement { elapsed: began.elapsed(), ..measurement },
                },
                () = sleep(PROGRESS_INTERVAL) => {}
            }
            let begun = next.load(Ordering::Relaxed).min(total);
            progress.show(begun, total, format_args!("{begun} calls"));
        }
    }
}

impl Measurement {
    pub fn new() -> Measurement {
        let latency_micros = Histogram::new(3).expect("three digits are supported");
        Measurement { elapsed: Duration::ZERO, latency_micros, errors: BTreeMap::new() }
    }

    pub fn record(&mut self, sample: client::Result<Duration>) {
        match sample {
            Ok(latency) => self.latency_micros.record(latency.as_micros() as u64).expect("it grows to fit"),
            Err(error) => *self.errors.entry(Failure::from(error).message).or_default() += 1,
        }
    }

    pub fn per_second(&self) -> f64 {
        self.latency_micros.len() as f64 / self.elapsed.as_secs_f64()
    }
}

pub(super) fn random_bytes(len: usize) -> Vec<u8> {
    std::iter::repeat_with(|| fastrand::alphanumeric() as u8).take(len).collect()
}
