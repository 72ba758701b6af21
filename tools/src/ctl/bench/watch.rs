//! The `bench watch` workload. Each value begins with the time at which it was sent, so a watcher can work
//! out the latency from the event alone.

use std::time::{Duration, Instant};

use clap::Args;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use retcd_client::{self as client, Error, Keys, Put};

use super::{DataFlags, send, up_to};
use crate::Result;
use crate::ctl::load::{Load, Measurement};

/// How long to wait for an event after the last put. An event that takes longer counts as lost.
const EVENT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Args)]
pub(super) struct WatchWorkload {
    #[command(flatten)]
    data: DataFlags,
    /// The number of watchers, each of all the keys
    #[arg(long, default_value_t = 10, value_name = "N", value_parser = up_to(100_000))]
    watchers: usize,
}

impl WatchWorkload {
    pub async fn measure(self, load: &Load) -> Result<Measurement> {
        let WatchWorkload { data, watchers } = self;
        let watch = client::Watch::new(Keys::prefix(&data.key_prefix));
        let opening =
            load.connections.iter().cycle().take(watchers).map(|client| client.watch(watch.clone()));
        let mut answers = futures_util::stream::select_all(try_join_all(opening).await?);

        let began = Instant::now();
        let padding = data.value();
        let mut measured = Measurement::new();
        let mut putting = std::pin::pin!(load.run(move |client, number| {
            let sent = (began.elapsed().as_micros() as u64).to_be_bytes();
            let key = data.key(data.pick(number));
            let value = [&sent, padding.get(sent.len()..).unwrap_or_default()].concat();
            send(client, Put::new(key, value))
        }));
        // The number of events to expect is known only when all puts have ended.
        let mut expected = None;
        while expected.is_none_or(|events| measured.latency_micros.len() < events) {
            tokio::select! {
                puts = &mut putting, if expected.is_none() => {
                    expected = Some(puts.latency_micros.len() * watchers as u64);
                    measured.errors = puts.errors;
                }
                Some(answer) = answers.next() => {
                    for pair in answer?.events.iter().flat_map(|event| &event.kv) {
                        let Some(sent) = pair.value.first_chunk() else { continue };
                        let sent = Duration::from_micros(u64::from_be_bytes(*sent));
                        measured.record(Ok(began.elapsed().saturating_sub(sent)));
                    }
                }
                () = tokio::time::sleep(EVENT_TIMEOUT), if expected.is_some() => {
                    measured.record(Err(Error::TimedOut));
                    break;
                }
            }
        }
        Ok(Measurement { elapsed: began.elapsed(), ..measured })
    }
}
