//! Answers, in etcdctl's output formats.

use std::io::{self, BufWriter, Write};

use prost::Message;
use retcd_formats::etcdserverpb::{
    DeleteRangeResponse, PutResponse, RangeResponse, ResponseHeader, WatchResponse,
};
use retcd_formats::mvccpb::{Event, KeyValue};

use crate::quote::Quoted;
use crate::value::{Record, Style, Value};
use crate::{Exit, Failure, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Simple,
    Json,
    Fields,
    Protobuf,
}

#[derive(Clone, Copy)]
pub(super) struct Printer {
    pub format: Format,
    pub hex: bool,
    pub values_only: bool,
}

type Out<'a> = &'a mut dyn Write;

impl Printer {
    pub fn new(format: &str, hex: bool) -> Result<Printer> {
        let format = match format {
            "simple" => Format::Simple,
            "json" => Format::Json,
            "fields" => Format::Fields,
            "protobuf" => Format::Protobuf,
            _ => {
                let message =
                    format!("unsupported output format {format:?}; use simple, json, fields or protobuf");
                return Err(Exit::Unsupported.because(message));
            }
        };
        Ok(Printer { format, hex, values_only: false })
    }

    pub fn put(self, answer: &PutResponse) -> Result {
        print(|out| match self.format {
            Format::Simple => {
                writeln!(out, "OK")?;
                self.pairs(out, &answer.prev_kv)
            }
            Format::Fields => {
                self.header_fields(out, answer.header)?;
                self.pair_fields(out, "Prev", &answer.prev_kv)
            }
            Format::Json | Format::Protobuf => self.message(out, "etcdserverpb.PutResponse", answer),
        })
    }

    pub fn get(self, answer: &RangeResponse) -> Result {
        print(|out| match self.format {
            Format::Simple => self.pairs(out, &answer.kvs),
            Format::Fields => {
                self.header_fields(out, answer.header)?;
                self.pair_fields(out, "", &answer.kvs)?;
                writeln!(out, "\"More\" : {}\n\"Count\" : {}", answer.more, answer.count)
            }
            Format::Json | Format::Protobuf => self.message(out, "etcdserverpb.RangeResponse", answer),
        })
    }

    pub fn del(self, answer: &DeleteRangeResponse) -> Result {
        print(|out| match self.format {
            Format::Simple => {
                writeln!(out, "{}", answer.deleted)?;
                self.pairs(out, &answer.prev_kvs)
            }
            Format::Fields => {
                self.header_fields(out, answer.header)?;
                writeln!(out, "\"Deleted\" : {}", answer.deleted)?;
                self.pair_fields(out, "Prev", &answer.prev_kvs)
            }
            Format::Json | Format::Protobuf => self.message(out, "etcdserverpb.DeleteRangeResponse", answer),
        })
    }

    pub fn watch(self, answer: &WatchResponse) -> Result {
        print(|out| {
            if answer.events.is_empty() && !answer.canceled {
                writeln!(out, "progress notify: {}", answer.header.unwrap_or_default().revision)?;
            }
            match self.format {
                Format::Simple => answer.events.iter().try_for_each(|event| {
                    writeln!(out, "{}", event.r#type().as_str_name())?;
                    self.pairs(out, event.prev_kv.iter().chain(&event.kv))
                }),
                Format::Fields => {
                    self.header_fields(out, answer.header)?;
                    answer.events.iter().try_for_each(|event| {
                        writeln!(out, "\"Type\" : {}", event.r#type().as_str_name())?;
                        self.pair_fields(out, "Prev", &event.prev_kv)?;
                        self.pair_fields(out, "", &event.kv)
                    })
                }
                Format::Json => writeln!(out, "{}", watch_record(answer).to_json()),
                Format::Protobuf => {
                    out.write_all(&WatchResponse { watch_id: 0, ..answer.clone() }.encode_to_vec())
                }
            }
        })
    }

    fn message(self, out: Out, name: &'static str, message: &impl Message) -> io::Result<()> {
        match self.format {
            Format::Protobuf => out.write_all(&message.encode_to_vec()),
            _ => writeln!(out, "{}", Record::of(name, message, Style::Go).to_json()),
        }
    }

    fn pairs<'a>(self, out: Out, pairs: impl IntoIterator<Item = &'a KeyValue>) -> io::Result<()> {
        let lines = pairs
            .into_iter()
            .flat_map(|pair| [&pair.key, &pair.value].into_iter().skip(self.values_only.into()));
        for line in lines {
            if self.hex {
                line.iter().try_for_each(|byte| write!(out, "\\x{byte:02x}"))?;
            } else {
                out.write_all(line)?;
            }
            writeln!(out)?;
        }
        Ok(())
    }

    fn header_fields(self, out: Out, header: Option<ResponseHeader>) -> io::Result<()> {
        let ResponseHeader { cluster_id, member_id, revision, raft_term } = header.unwrap_or_default();
        for (name, id) in [("ClusterID", cluster_id), ("MemberID", member_id)] {
            writeln!(out, "\"{name}\" : {}", if self.hex { Value::id(id) } else { id.into() })?;
        }
        if revision > 0 {
            writeln!(out, "\"Revision\" : {revision}")?;
        }
        writeln!(out, "\"RaftTerm\" : {raft_term}")
    }

    fn pair_fields<'a>(
        self,
        out: Out,
        prefix: &str,
        pairs: impl IntoIterator<Item = &'a KeyValue>,
    ) -> io::Result<()> {
        for pair in pairs {
            writeln!(out, "\"{prefix}Key\" : {}", Quoted(&pair.key))?;
            writeln!(out, "\"{prefix}CreateRevision\" : {}", pair.create_revision)?;
            writeln!(out, "\"{prefix}ModRevision\" : {}", pair.mod_revision)?;
            writeln!(out, "\"{prefix}Version\" : {}", pair.version)?;
            writeln!(out, "\"{prefix}Value\" : {}", Quoted(&pair.value))?;
            let lease = if self.hex { format!("{:016x}", pair.lease) } else { pair.lease.to_string() };
            writeln!(out, "\"{prefix}Lease\" : {lease}")?;
        }
        Ok(())
    }
}

fn print(write: impl FnOnce(Out) -> io::Result<()>) -> Result {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush()).map_err(Failure::of_output)
}

/// etcdctl shows the Go client's own struct here, not the message.
fn watch_record(answer: &WatchResponse) -> Record {
    let event = |event: &Event| Record::of("mvccpb.Event", event, Style::Go).into();
    let events = answer.events.iter().map(event).collect();
    Record::default()
        .with(
            "Header",
            Record::of("etcdserverpb.ResponseHeader", &answer.header.unwrap_or_default(), Style::Go),
        )
        .with("Events", if answer.events.is_empty() { Value::Null } else { Value::List(events) })
        .with("CompactRevision", answer.compact_revision)
        .with("Canceled", answer.canceled)
        .with("Created", answer.created)
        .with("CancelReason", answer.cancel_reason.as_str())
}
