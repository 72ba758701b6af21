//! Takes a CPU profile and encodes it in pprof's protobuf format. The profile includes its symbols, so
//! reading it needs no copy of the program.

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

/// Encodes pprof's `Profile` message. Each string and each location is written once, and is referred to by
/// number.
#[derive(Default)]
struct ProfileEncoder {
    encoded: Vec<u8>,
    strings: HashMap<String, u64>,
    /// The id of each location, by the string indexes of its function's name and file, and its line.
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
        // Sampling stops here, because resolving the symbols takes a while and must not be part of the
        // profile.
        drop(sampler);
        let data = raw.data.into_iter().map(|(frames, count)| (frames.into(), count)).collect();
        let mut compressed = GzEncoder::new(Vec::new(), flate2::Compression::fast());
        compressed.write_all(&ProfileEncoder::encode(&Report { data, timing: raw.timing }))?;
        compressed.finish()
    })
    .await?
}

impl ProfileEncoder {
    fn encode(report: &Report) -> Vec<u8> {
        let mut profile = ProfileEncoder::default();
        // The format requires the first string to be empty.
        profile.string("");
        let samples = profile.string("samples");
        let count = profile.string("count");
        let cpu = profile.string("cpu");
        let nanoseconds = profile.string("nanoseconds");
        let thread = profile.string("thread");
        let program = profile.string("retcd");
        profile.add(field::SAMPLE_TYPE, numbers(&[(1, samples), (2, count)]));
        for field in [field::SAMPLE_TYPE, field::PERIOD_TYPE] {
            profile.add(field, numbers(&[(1, cpu), (2, nanoseconds)]));
        }
        // The only mapping: its id, its file, and flags which say that functions, file names, lines and
        // inlined frames are included.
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

    /// Returns the id of a symbol's location, and writes the location and its function if they are new.
    fn location(&mut self, symbol: &Symbol) -> u64 {
        let name = self.string(&symbol.name());
        let file = self.string(&symbol.filename());
        let line = u64::from(symbol.lineno());
        let next = self.locations.len() as u64 + 1;
        let id = *self.locations.entry([name, file, line]).or_insert(next);
        if id == next {
            self.add(field::FUNCTION, numbers(&[(1, id), (2, name), (4, file)]));
            let mut location = numbers(&[(1, id), (2, 1)]);
            bytes::encode(4, &numbers(&[(1, id), (2, line)]), &mut location);
            self.add(field::LOCATION, location);
        }
        id
    }

    /// Returns the index of a text in the string table, and appends the text if it is new.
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

/// Encodes a message of integer fields, each given as its field number and its value.
fn numbers(fields: &[(u32, u64)]) -> Vec<u8> {
    let mut message = Vec::new();
    for (field, value) in fields {
        uint64::encode(*field, value, &mut message);
    }
    message
}
