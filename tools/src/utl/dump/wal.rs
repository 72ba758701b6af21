//! The `dump wal` command, which prints the records of the write-ahead log in file order. It reports damage,
//! and goes on with the next frame that can be verified.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Args;
use prost::Message;
use retcd_disk::{OsDisk, parent_dir};
use retcd_formats::logpb::V2Request;
use retcd_formats::raftpb::Entry;
use retcd_formats::{FormatError, LogIndex, Payload};
use retcd_wal::{Frame, RecordContent, Scan, SegmentReader};

use super::decoder::ExternalDecoder;
use super::entry_filter::EntryFlags;
use super::{DumpOutput, file_record, is_v2_secret};
use crate::Result;
use crate::utl::input::InputPath;
use crate::value::{Record, Style, Value};

/// Every record of the write-ahead log, in file order
#[derive(Args)]
pub(in crate::utl) struct DumpWal {
    /// A data dir, a folder in one, or a segment
    pub(super) path: PathBuf,
    #[command(flatten)]
    entries: EntryFlags,
    /// Leave out the entries that a later leader replaced
    #[arg(long)]
    hide_replaced: bool,
    /// Print frames as they are stored. Nothing is masked then
    #[arg(long)]
    raw: bool,
    /// A program that is given each entry's data as a line of hex, and answers with a line STATUS|TEXT
    #[arg(long, value_name = "PROGRAM")]
    stream_decoder: Option<PathBuf>,
}

/// A segment's number among those dumped, and an offset in it.
type FramePosition = (usize, u64);

impl DumpWal {
    pub(super) fn run(&self, input: &InputPath, output: &mut DumpOutput) -> Result {
        input.warn_if_in_use();
        let segments = input.segments()?;
        let filter = self.entries.filter()?;
        let replaced = if self.hide_replaced { replaced_entries(&segments)? } else { BTreeSet::new() };
        let mut decoder = self.stream_decoder.as_deref().map(ExternalDecoder::start).transpose()?;
        for (number, path) in segments.iter().enumerate() {
            output.line("file", file_record(path))?;
            for_each_frame(path, |frame| match frame {
                Err(cause) => output.damage(cause),
                Ok(frame) if replaced.contains(&(number, frame.offset)) => Ok(()),
                Ok(frame) if filter.as_ref().is_some_and(|filter| !filter.passes(&frame)) => Ok(()),
                Ok(frame) => self.print_frame(path, &frame, decoder.as_mut(), output),
            })?;
        }
        if !self.path.is_dir() || output.damage.is_some() {
            return Ok(());
        }
        // Some damage shows only across segments.
        match Scan::read(Arc::new(OsDisk), parent_dir(&segments[0])) {
            Ok(scan) if scan.torn_tail().is_some() => {
                output.damage("the last segment has a torn write after its last record; `check` says whether a start can trim it")
            }
            Ok(_) => Ok(()),
            Err(cause) => output.damage(cause),
        }
    }

    fn print_frame(
        &self,
        path: &Path,
        frame: &Frame,
        decoder: Option<&mut ExternalDecoder>,
        output: &mut DumpOutput,
    ) -> Result {
        let described = if self.raw { Ok(undecoded(frame)) } else { describe(frame) };
        let (kind, mut record) = match described {
            Ok(described) => described,
            Err(cause) => {
                return output.damage(format_args!("{}: at byte {}: {cause}", path.display(), frame.offset));
            }
        };
        if let (Some(decoder), Ok(RecordContent::Entry(entry))) = (decoder, frame.decode()) {
            record = record.and(decoder.decode(entry.data())?);
        }
        output.line(kind, Record::default().with("offset", frame.offset).and(record))
    }
}

/// Visits each frame that can be verified, and each piece of damage between them.
fn for_each_frame(path: &Path, mut visit: impl FnMut(Result<Frame, String>) -> Result) -> Result {
    let mut frames = SegmentReader::open(&OsDisk, path)?;
    loop {
        let mut has_failed = false;
        for frame in &mut frames {
            has_failed = frame.is_err();
            visit(frame.map_err(|cause| cause.to_string()))?;
        }
        let end = frames.offset();
        if !frames.skip_damage()? {
            return Ok(());
        }
        if !has_failed {
            visit(Err(format!("{}: at byte {end}: zeros interrupt the records", path.display())))?;
        }
    }
}

/// The places of the entries that a later leader overwrote. An entry replaces every earlier one that has its
/// index or a higher one.
fn replaced_entries(segments: &[PathBuf]) -> Result<BTreeSet<FramePosition>> {
    let mut standing = Vec::<(LogIndex, FramePosition)>::new();
    let mut replaced = BTreeSet::new();
    for (number, path) in segments.iter().enumerate() {
        for_each_frame(path, |frame| {
            if let Ok((offset, Ok(RecordContent::Entry(entry)))) =
                frame.map(|frame| (frame.offset, frame.decode()))
            {
                let kept = standing.partition_point(|(index, _)| *index < entry.log_index());
                replaced.extend(standing.drain(kept..).map(|(_, place)| place));
                standing.push((entry.log_index(), (number, offset)));
            }
            Ok(())
        })?;
    }
    Ok(replaced)
}

fn undecoded(Frame { record, .. }: &Frame) -> (&'static str, Record) {
    (
        "frame",
        Record::default().with("type", record.r#type()).with("crc", record.crc()).with("data", record.data()),
    )
}

fn describe(frame: &Frame) -> Result<(&'static str, Record), FormatError> {
    let message = |name| Record::decode(name, frame.record.data(), Style::Inspection);
    Ok(match frame.decode()? {
        RecordContent::Crc(crc) => ("crc", Record::default().with("value", crc)),
        RecordContent::Metadata(_) => ("metadata", message("walpb.Metadata")?),
        RecordContent::HardState(_) => ("hard_state", message("raftpb.HardState")?),
        RecordContent::Snapshot(_) => ("snapshot", message("walpb.Snapshot")?),
        RecordContent::Entry(entry) => ("entry", describe_entry(&entry)?),
    })
}

fn describe_entry(entry: &Entry) -> Result<Record, FormatError> {
    let place = Record::default().with("term", entry.term()).with("index", entry.index());
    Ok(match Payload::decode(entry)? {
        Payload::Empty => place,
        Payload::Request(request) => {
            place.and(Record::decode("logpb.LoggedRequest", &request.encode_to_vec(), Style::Inspection)?)
        }
        Payload::V2(request) => place.with("v2", describe_v2(&request)),
        Payload::MemberChange { .. } => {
            place.with("member_change", Record::decode("raftpb.ConfChange", entry.data(), Style::Inspection)?)
        }
    })
}

fn describe_v2(request: &V2Request) -> Record {
    let text = |bytes| Value::Text(String::from_utf8_lossy(bytes).into_owned());
    let value = if is_v2_secret(request.path()) { Value::masked() } else { text(request.value()) };
    let record = Record::default().with("id", Value::id(request.id())).with("method", request.method());
    record.with("path", text(request.path())).with("value", value)
}
