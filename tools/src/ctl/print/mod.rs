//! etcdctl's output formats. A command says how its answer looks in each format that it has:
//!
//! ```text
//! printer.show().line("OK").header_fields(answer.header).message("etcdserverpb.PutResponse", &answer).end()
//! ```

mod kv;

use std::fmt::Display;
use std::io::{self, Write};

use prost::Message;
use retcd_client::pb::ResponseHeader;
use serde::Serialize;

use crate::quote::Quoted;
use crate::value::{Record, Style};
use crate::{Exit, Failure, Result, layout};

const FORMATS: [(&str, OutputFormat); 5] = [
    ("simple", OutputFormat::Simple),
    ("json", OutputFormat::Json),
    ("fields", OutputFormat::Fields),
    ("protobuf", OutputFormat::Protobuf),
    ("table", OutputFormat::Table),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutputFormat {
    Simple,
    Json,
    Fields,
    Protobuf,
    Table,
}

#[derive(Clone, Copy)]
pub(super) struct Printer {
    pub format: OutputFormat,
    pub hex: bool,
    pub values_only: bool,
}

/// The output of one response, while it is being built. A command offers a layout for each format that it
/// supports. Only the first one offered for the chosen format is run, and `end` prints it.
#[must_use]
pub(super) struct PendingOutput {
    out: OutputBuffer,
    offered: Vec<OutputFormat>,
}

/// The buffer that a layout writes to.
pub(super) struct OutputBuffer {
    printer: Printer,
    bytes: Vec<u8>,
}

impl Printer {
    pub fn new(format: &str, hex: bool) -> Result<Printer> {
        let (_, format) = *FORMATS.iter().find(|(name, _)| *name == format).ok_or_else(|| {
            let names = FORMATS.map(|(name, _)| name).join(", ");
            Exit::Unsupported
                .because(format_args!("unsupported output format {format:?}; use one of {names}"))
        })?;
        Ok(Printer { format, hex, values_only: false })
    }

    pub fn show(self) -> PendingOutput {
        PendingOutput { out: OutputBuffer { printer: self, bytes: Vec::new() }, offered: Vec::new() }
    }
}

impl PendingOutput {
    pub fn simple(self, write: impl FnOnce(&mut OutputBuffer)) -> PendingOutput {
        self.offer(OutputFormat::Simple, write)
    }

    pub fn line(self, line: impl Display) -> PendingOutput {
        self.simple(|out| out.line(line))
    }

    pub fn fields(self, write: impl FnOnce(&mut OutputBuffer)) -> PendingOutput {
        self.offer(OutputFormat::Fields, write)
    }

    pub fn header_fields(self, header: Option<ResponseHeader>) -> PendingOutput {
        self.fields(|out| out.header(header))
    }

    pub fn json<T: Serialize>(self, value: impl FnOnce() -> T) -> PendingOutput {
        self.offer(OutputFormat::Json, |out| out.line(retcd_formats::go_json::to_string(&value())))
    }

    pub fn protobuf(self, message: &impl Message) -> PendingOutput {
        self.offer(OutputFormat::Protobuf, |out| out.bytes.extend(message.encode_to_vec()))
    }

    /// Offers the message as both JSON and protobuf. `name` is the full name of its type.
    pub fn message(self, name: &'static str, message: &impl Message) -> PendingOutput {
        self.json(|| record(name, message)).protobuf(message)
    }

    /// Offers the rows as a table, and in the simple format as lines with commas.
    pub fn rows(self, headings: &[&str], rows: &[Vec<String>]) -> PendingOutput {
        self.simple(|out| out.lines(rows.iter().map(|row| row.join(", "))))
            .offer(OutputFormat::Table, |out| out.bytes.extend(layout::table(headings, rows).bytes()))
    }

    /// Prints the output, or fails if no layout was offered for the chosen format.
    pub fn end(self) -> Result {
        let names = |is_wanted: &dyn Fn(&OutputFormat) -> bool| {
            Vec::from_iter(FORMATS.iter().filter(|(_, format)| is_wanted(format)).map(|(name, _)| *name))
                .join(", ")
        };
        if self.offered.contains(&self.out.printer.format) {
            return write(&self.out.bytes);
        }
        Err(Exit::Unsupported.because(format_args!(
            "{} not supported as output format; the command was carried out, and can print: {}",
            names(&|format| *format == self.out.printer.format),
            names(&|format| self.offered.contains(format))
        )))
    }

    fn offer(mut self, format: OutputFormat, write: impl FnOnce(&mut OutputBuffer)) -> PendingOutput {
        if format == self.out.printer.format && !self.offered.contains(&format) {
            write(&mut self.out);
        }
        self.offered.push(format);
        self
    }
}

impl OutputBuffer {
    pub fn line(&mut self, line: impl Display) {
        self.raw_line(&[line.to_string().as_bytes()]);
    }

    pub fn lines(&mut self, lines: impl IntoIterator<Item = impl Display>) {
        for line in lines {
            self.line(line);
        }
    }

    pub fn raw_line(&mut self, parts: &[&[u8]]) {
        for part in parts {
            self.bytes.extend_from_slice(part);
        }
        self.bytes.push(b'\n');
    }

    pub fn field(&mut self, name: impl Display, value: impl Display) {
        self.line(format_args!("\"{name}\" : {value}"));
    }

    pub fn text_field(&mut self, name: impl Display, text: impl AsRef<[u8]>) {
        self.field(name, Quoted(text.as_ref()));
    }

    pub fn id_field(&mut self, name: &str, id: u64) {
        self.field(name, if self.printer.hex { format!("{id:x}") } else { id.to_string() });
    }

    pub fn lease_field(&mut self, name: impl Display, id: i64) {
        self.field(name, if self.printer.hex { lease(id) } else { id.to_string() });
    }

    pub fn header(&mut self, header: Option<ResponseHeader>) {
        let ResponseHeader { cluster_id, member_id, revision, raft_term } = header.unwrap_or_default();
        self.id_field("ClusterID", cluster_id);
        self.id_field("MemberID", member_id);
        if revision > 0 {
            self.field("Revision", revision);
        }
        self.field("RaftTerm", raft_term);
    }
}

/// Prints a line that etcdctl prints alike in every format.
pub(super) fn line(line: impl Display) -> Result {
    write(format!("{line}\n").as_bytes())
}

pub(super) fn write(bytes: &[u8]) -> Result {
    let mut out = io::stdout().lock();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(Failure::of_output)
}

/// A lease id in hex, padded to sixteen places, of which a minus sign takes one.
pub(super) fn lease(id: i64) -> String {
    if id < 0 { format!("-{:015x}", id.unsigned_abs()) } else { format!("{id:016x}") }
}

pub(super) fn record(name: &'static str, message: &impl Message) -> Record {
    Record::of(name, message, Style::Go)
}

pub(super) fn header_record(header: Option<ResponseHeader>) -> Record {
    record("etcdserverpb.ResponseHeader", &header.unwrap_or_default())
}
