use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_disk::{OsDisk, parent_dir};
use retcd_formats::logpb::V2Request;
use retcd_formats::raftpb::Entry;
use retcd_formats::{FormatError, Payload};
use retcd_wal::{Content, Frame, Scan, SegmentReader};

use super::{Output, file_record, is_v2_secret};
use crate::Result;
use crate::value::{Record, Style, Value};

/// Records come in file order, so an entry that a later leader replaced is shown too.
pub(super) fn dump(segments: &[PathBuf], is_whole_log: bool, output: &mut Output) -> Result {
    segments.iter().try_for_each(|path| dump_segment(path, output))?;
    if !is_whole_log || output.damage.is_some() {
        return Ok(());
    }
    // Some damage shows only across segments, or after the zeros at which one seems to end.
    match Scan::read(Arc::new(OsDisk), parent_dir(&segments[0])) {
        Ok(scan) if scan.torn_tail().is_some() => {
            output.damage("the last segment has a torn write after its last record; a start repairs that")
        }
        Ok(_) => Ok(()),
        Err(cause) => output.damage(cause),
    }
}

fn dump_segment(path: &Path, output: &mut Output) -> Result {
    let frames = SegmentReader::open(&OsDisk, path)?;
    output.line("file", file_record(path))?;
    for frame in frames {
        match frame.map(|frame| (frame.offset, describe(&frame))) {
            Ok((offset, Ok((kind, record)))) => {
                output.line(kind, Record::default().with("offset", offset).and(record))
            }
            Ok((offset, Err(cause))) => {
                output.damage(format_args!("{}: at byte {offset}: {cause}", path.display()))
            }
            Err(cause) => output.damage(cause),
        }?;
    }
    Ok(())
}

fn describe(frame: &Frame) -> Result<(&'static str, Record), FormatError> {
    let message = |name| Record::decode(name, frame.record.data(), Style::Inspection);
    Ok(match frame.decode()? {
        Content::Crc(crc) => ("crc", Record::default().with("value", crc)),
        Content::Metadata(_) => ("metadata", message("walpb.Metadata")?),
        Content::HardState(_) => ("hard_state", message("raftpb.HardState")?),
        Content::Snapshot(_) => ("snapshot", message("walpb.Snapshot")?),
        Content::Entry(entry) => ("entry", describe_entry(&entry)?),
    })
}

fn describe_entry(entry: &Entry) -> Result<Record, FormatError> {
    let place = Record::default().with("term", entry.term()).with("index", entry.index());
    Ok(match Payload::decode(entry)? {
        Payload::Empty => place,
        Payload::Request(request) => {
            place.and(Record::of("logpb.LoggedRequest", &request, Style::Inspection))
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
