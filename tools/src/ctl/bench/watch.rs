//! `bench watch`. Each value begins with the time at which it was sent.

use std::time::{Duration, Instant};

use clap::Args;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use retcd_client::{self as client, Error, Keys, Put};

use super::{Data, send, up_to};
use crate::Result;
use crate::ctl::load::{Load, Measurement};

/// After the last put, an event that takes longer counts as lost.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Args)]
pub(super) struct Watch {
    #[command(flatten)]
    data: Data,
    /// The number of watchers, each of all the keys
    #[arg(long, default_value_t = 10, value_name = "N", value_parser = up_to(100_000))]
    watchers: usize,
}

impl Watch {
    pub async fn measure(self, load: &Load) -> Result<Measurement> {
        let Watch { data, watchers } = self;
        let watch = client::Watch::new(Keys::prefix(&data.key_prefix));
        let opening =
            load.connections.iter().cycle().take(watchers).map(|client| client.watch(watch.clone()));
        let mut answers = futures_util::stream::select_all(try_join_all(opening).await?);

        let (began, padding, mut measured) = (Instant::now(), data.value(), Measurement::new());
        let mut putting = std::pin::pin!(load.run(move |client, number| {
            let sent = (began.elapsed().as_micros() as u64).to_be_bytes();
            send(
                client,
                Put::new(
                    data.key(data.pick(number)),
                    [&sent, padding.get(sent.len()..).unwrap_or_default()].concat(),
                ),
            )
        }));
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
                        measured.record(Ok(began.elapsed().saturating_sub(Duration::from_micros(u64::from_be_bytes(*sent)))));
                    }
                }
                () = tokio::time::sleep(PATIENCE), if expected.is_some() => {
                    measured.record(Err(Error::TimedOut));
                    break;
                }
            }
        }
        Ok(Measurement { elapsed: began.elapsed(), ..measured })
    }
}
