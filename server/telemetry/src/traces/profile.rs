//! A CPU profile in pprof's format, with its symbols, so that reading it needs no copy of the program.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::{Duration, SystemTime};

use flate2::write::GzEncoder;
use pprof::{ProfilerGuardBuilder, Report, Symbol};
use prost::encoding::{bytes, string, uint64};
use tokio::task::spawn_blocking;

const SAMPLES_PER_SECOND: u64 = 100;
const SAMPLE_NANOS: u64 = 1_000_000_000 / SAMPLES_PER_SECOND;
/// A stack cannot be walked safely from a signal that has interrupted these.
const UNSAMPLED_LIBRARIES: [&str; 2] = ["libgcc", "vdso"];

/// The numbers of the fields of pprof's `Profile`.
mod field {
    pub const SAMPLE_TYPE: u32 = 1;
    pub const SAMPLE: u32 = 2;
    pub const MAPPING: u32 = 3;
    pub const LOCATION: u32 = 4;
    pub const FUNCTION: u32 = 5;
    pub const STRING_TABLE: u32 = 6;
    pub const TIME_NANOS: u32 = 9;
    pub const DURATION_NANOS: u32 = 10;
    pub const PERIOD_TYPE: u32 = 11;
    pub const PERIOD: u32 = 12;
}

#[derive(Default)]
struct ProfileEncoder {
    encoded: Vec<u8>,
    strings: HashMap<String, u64>,
    /// By the function's name and file, and the line.
    locations: HashMap<[u64; 3], u64>,
}

/// Samples every thread for `duration`. Only one can run at a time; dropping the future ends it.
pub async fn cpu_profile(duration: Duration) -> io::Result<Vec<u8>> {
    let sampler =
        ProfilerGuardBuilder::default().frequency(SAMPLES_PER_SECOND as i32).blocklist(&UNSAMPLED_LIBRARIES);
    let sampler = spawn_blocking(|| sampler.build()).await?.map_err(io::Error::other)?;
    tokio::time::sleep(duration).await;
    spawn_blocking(move || {
        let raw = sampler.report().build_unresolved().map_err(io::Error::other)?;
        // Finding the names takes a while, and is no part of the profile.
        drop(sampler);
        let data = raw.data.into_iter().map(|(frames, count)| (frames.into(), count)).collect();
        let mut compressed = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        compressed.write_all(&ProfileEncoder::of(&Report { data, timing: raw.timing }))?;
        compressed.finish()
    })
    .await?
}

impl ProfileEncoder {
    fn of(report: &Report) -> Vec<u8> {
        let mut profile = ProfileEncoder::default();
        let [_, samples, count, cpu, nanoseconds, thread, program] =
            ["", "samples", "count", "cpu", "nanoseconds", "thread", "retcd"]
                .map(|text| profile.string(text));
        profile.add(field::SAMPLE_TYPE, numbers(&[(1, samples), (2, count)]));
        for field in [field::SAMPLE_TYPE, field::PERIOD_TYPE] {
            profile.add(field, numbers(&[(1, cpu), (2, nanoseconds)]));
        }
        // Its id and file, and that it comes with functions, file names, lines and inlined frames.
        profile.add(field::MAPPING, numbers(&[(1, 1), (5, program), (7, 1), (8, 1), (9, 1), (10, 1)]));
        for (stack, hits) in &report.data {
            let mut sample = Vec::new();
            let locations: Vec<_> =
                stack.frames.iter().flatten().map(|symbol| profile.location(symbol)).collect();
            uint64::encode_packed(1, &locations, &mut sample);
            uint64::encode_packed(2, &[*hits as u64, *hits as u64 * SAMPLE_NANOS], &mut sample);
            bytes::encode(3, &numbers(&[(1, thread), (2, profile.string(&stack.thread_name))]), &mut sample);
            profile.add(field::SAMPLE, sample);
        }
        let start = report.timing.start_time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        profile.encoded.extend(numbers(&[
            (field::TIME_NANOS, start.as_nanos() as u64),
            (field::DURATION_NANOS, report.timing.duration.as_nanos() as u64),
            (field::PERIOD, SAMPLE_NANOS),
        ]));
        profile.encoded
    }

    fn location(&mut self, symbol: &Symbol) -> u64 {
        let place @ [name, file, line] =
            [self.string(&symbol.name()), self.string(&symbol.filename()), symbol.lineno().into()];
        let next = self.locations.len() as u64 + 1;
        let id = *self.locations.entry(place).or_insert(next);
        if id == next {
            self.add(field::FUNCTION, numbers(&[(1, id), (2, name), (4, file)]));
            let mut location = numbers(&[(1, id), (2, 1)]);
            bytes::encode(4, &numbers(&[(1, id), (2, line)]), &mut location);
            self.add(field::LOCATION, location);
        }
        id
    }

    fn string(&mut self, text: &str) -> u64 {
        let next = self.strings.len() as u64;
        *self.strings.entry(text.to_owned()).or_insert_with_key(|text| {
            string::encode(field::STRING_TABLE, text, &mut self.encoded);
            next
        })
    }

    fn add(&mut self, field: u32, message: Vec<u8>) {
        bytes::encode(field, &message, &mut self.encoded);
    }
}

/// A message of integer fields.
fn numbers(fields: &[(u32, u64)]) -> Vec<u8> {
    let mut message = Vec::new();
    fields.iter().for_each(|(field, value)| uint64::encode(*field, value, &mut message));
    message
}
