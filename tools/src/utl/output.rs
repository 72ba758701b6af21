//! Writes retcdutl's results to standard output, in the format that was asked for. Remarks and warnings go to
//! standard error. The helpers here escape what a file holds, so that it cannot control a terminal.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, StdoutLock, Write};
use std::path::Path;

use crate::layout::table;
use crate::quote::Quoted;
use crate::value::{Record, Value};
use crate::{Exit, Failure, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReportFormat {
    Simple,
    Json,
    Table,
    Fields,
}

pub(super) struct Output {
    out: BufWriter<StdoutLock<'static>>,
    format: ReportFormat,
    is_terminal: bool,
}

/// One figure of an answer in etcdutl's style, which names it differently in each format.
pub(super) struct Figure {
    heading: &'static str,
    field_name: &'static str,
    json_name: &'static str,
    value: Value,
    /// The value as it is shown in the simple format and in a table.
    shown: String,
}

impl ReportFormat {
    pub fn parse(name: &str) -> Result<ReportFormat> {
        match name {
            "simple" => Ok(ReportFormat::Simple),
            "json" => Ok(ReportFormat::Json),
            "table" => Ok(ReportFormat::Table),
            "fields" => Ok(ReportFormat::Fields),
            _ => Err(Exit::Unsupported.because(format_args!(
                "{name} not supported as output format; use simple, json, table or fields"
            ))),
        }
    }
}

impl Figure {
    pub fn new([heading, field_name, json_name]: [&'static str; 3], value: impl Into<Value>) -> Figure {
        let value = value.into();
        Figure { heading, field_name, json_name, shown: bare(&value), value }
    }

    pub fn shown_as(self, shown: String) -> Figure {
        Figure { shown, ..self }
    }
}

impl Output {
    pub fn new(format: ReportFormat) -> Output {
        Output {
            out: BufWriter::with_capacity(1 << 16, io::stdout().lock()),
            format,
            is_terminal: io::stdout().is_terminal(),
        }
    }

    pub fn is_json(&self) -> bool {
        self.format == ReportFormat::Json
    }

    /// Refuses `table` and `fields`, which only the commands from etcdutl have.
    pub fn require_simple_or_json(&self) -> Result {
        match self.format {
            ReportFormat::Simple | ReportFormat::Json => Ok(()),
            _ => Err(Exit::Unsupported.because("this command has no such output format; use simple or json")),
        }
    }

    pub fn line(&mut self, line: impl Display) -> Result {
        writeln!(self.out, "{line}").map_err(Failure::of_output)
    }

    pub fn record(&mut self, record: Record) -> Result {
        if self.is_json() { self.line(without_controls(record.to_json())) } else { self.line(record) }
    }

    /// Prints the bytes unchanged, with a newline. They are quoted for a terminal, and base64 in JSON.
    pub fn bytes(&mut self, bytes: &[u8]) -> Result {
        if self.is_json() {
            self.record(Record::default().with("value", bytes))
        } else if self.is_terminal {
            self.line(Quoted(bytes))
        } else {
            self.out.write_all(bytes).map_err(Failure::of_output)?;
            self.line("")
        }
    }

    /// Prints a record with its kind in front, for output that has records of several kinds.
    pub fn record_of_kind(&mut self, kind: &str, record: Record) -> Result {
        if self.is_json() {
            self.record(Record::default().with("kind", kind).and(record))
        } else {
            self.line(format_args!("{kind} {record}"))
        }
    }

    /// Ends a command that wrote files. Like etcdutl, it leaves standard output empty unless asked for JSON.
    pub fn done(&mut self, remark: impl Display, record: Record) -> Result {
        crate::failure::warn(remark);
        if self.is_json() { self.record(record) } else { Ok(()) }
    }

    pub fn figures(&mut self, figures: &[Figure]) -> Result {
        match self.format {
            ReportFormat::Simple => {
                self.line(Vec::from_iter(figures.iter().map(|figure| &*figure.shown)).join(", "))
            }
            ReportFormat::Json => self.record(
                figures.iter().fold(Record::default(), |all, one| all.with(one.json_name, one.value.clone())),
            ),
            ReportFormat::Fields => {
                for figure in figures {
                    self.line(format_args!("\"{}\" : {}", figure.field_name, bare(&figure.value)))?;
                }
                Ok(())
            }
            ReportFormat::Table => {
                let (headings, row): (Vec<_>, _) =
                    figures.iter().map(|figure| (figure.heading, figure.shown.clone())).unzip();
                self.line(table(&headings, &[row]).trim_end())
            }
        }
    }

    pub fn flush(&mut self) -> Result {
        self.out.flush().map_err(Failure::of_output)
    }
}

/// The path, quoted so that a shell reads it as one word.
pub(super) fn shell_word(path: &Path) -> String {
    let text = path.to_string_lossy();
    shlex::try_quote(&text).map_or_else(|_| format!("{path:?}"), Cow::into_owned)
}

/// Escapes all control characters but newlines. This is for text that includes file names, which may hold
/// anything.
pub(super) fn escape_controls(text: impl Display) -> String {
    let escape =
        |c: char| if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.into() };
    text.to_string().chars().map(escape).collect()
}

pub(super) fn warning(message: impl Display) {
    crate::failure::warn(format_args!("Warning: {message}"));
}

/// Escapes the control characters that are left in JSON. JSON need not escape DEL and the C1 controls, but
/// some terminals obey them.
pub(super) fn without_controls(json: String) -> String {
    if !json.contains(char::is_control) {
        return json;
    }
    json.chars().map(|c| if c.is_control() { format!("\\u{:04x}", c as u32) } else { c.into() }).collect()
}

/// The value as text, without the quotes that a string would have in a record.
fn bare(value: &Value) -> String {
    match value {
        Value::Text(text) => text.escape_debug().to_string(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn json_holds_no_control_character() {
        assert_eq!(super::without_controls("\"é\u{9b}\x7f\"".into()), r#""é\u009b\u007f""#);
    }
}
