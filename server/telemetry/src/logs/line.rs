//! Formats a `tracing` event as one line, in the JSON or the console format of etcd's log. Long fields are
//! truncated, and a field that holds a member's id is followed by one with its name.

use std::fmt::{self, Write};

use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::{Event, Metadata};

use super::member_names;

/// A longer field is truncated, because some fields quote untrusted input.
const TEXT_BYTES_MAX: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LogLevel {
    Debug,
    Info,
    Warn,
    Error,
    Panic,
    Fatal,
}

#[derive(Clone, Copy)]
pub enum LogFormat {
    Json,
    Console,
}

/// The level, message and fields of one event, before they are formatted as a line.
pub struct LogRecord<'a> {
    level: LogLevel,
    /// The source file and line number of the logging statement.
    pub caller: (&'a str, u32),
    message: String,
    /// The fields as JSON members, each with a leading comma.
    fields: String,
}

#[derive(Clone)]
pub struct LogLine {
    pub level: LogLevel,
    /// The text, including its final newline.
    pub text: String,
}

impl LogLevel {
    const ALL: [LogLevel; 6] =
        [LogLevel::Debug, LogLevel::Info, LogLevel::Warn, LogLevel::Error, LogLevel::Panic, LogLevel::Fatal];

    pub fn named(name: &str) -> LogLevel {
        LogLevel::ALL.into_iter().find(|level| level.name() == name).unwrap_or(LogLevel::Info)
    }

    pub fn of(metadata: &Metadata<'_>) -> LogLevel {
        if metadata.target() == super::FATAL {
            return LogLevel::Fatal;
        }
        match *metadata.level() {
            tracing::Level::ERROR => LogLevel::Error,
            tracing::Level::WARN => LogLevel::Warn,
            tracing::Level::INFO => LogLevel::Info,
            _ => LogLevel::Debug,
        }
    }

    fn name(self) -> &'static str {
        ["debug", "info", "warn", "error", "panic", "fatal"][self as usize]
    }
}

impl LogRecord<'_> {
    #[track_caller]
    pub fn new(level: LogLevel, message: String) -> Self {
        let place = std::panic::Location::caller();
        LogRecord { level, caller: (place.file(), place.line()), message, fields: String::new() }
    }

    pub fn of(event: &Event<'_>) -> Self {
        let metadata = event.metadata();
        let caller = (metadata.file().unwrap_or_default(), metadata.line().unwrap_or_default());
        let mut entry = LogRecord { caller, ..LogRecord::new(LogLevel::of(metadata), String::new()) };
        event.record(&mut entry);
        entry
    }

    pub fn line(&self, format: LogFormat) -> LogLine {
        let LogRecord { level, caller: (file, line), message, fields } = self;
        let name = level.name();
        let now = jiff::Timestamp::now();
        let caller = format!("{}:{line}", short_path(file));
        let text = match (format, fields.strip_prefix(',')) {
            (LogFormat::Json, _) => {
                let caller = Value::from(caller.as_str());
                let message = Value::from(message.as_str());
                format!(
                    "{{\"level\":\"{name}\",\"ts\":\"{now:.6}\",\"caller\":{caller},\"msg\":{message}{fields}}}\n"
                )
            }
            (LogFormat::Console, fields) => {
                let fields = fields.map_or(String::new(), |fields| format!("\t{{{fields}}}"));
                format!("{now:.6}\t{name}\t{caller}\t{}{fields}\n", message.replace(char::is_control, " "))
            }
        };
        LogLine { level: *level, text }
    }

    pub fn add(&mut self, name: &str, value: impl Into<Value>) {
        match (name, value.into()) {
            ("message", Value::String(message)) => self.message = message,
            (name, value) => {
                // Writing to a `String` cannot fail.
                _ = write!(self.fields, ",{}:{value}", Value::from(name));
            }
        }
    }
}

/// Shortens a source path to the file and its nearest folder other than `src`.
fn short_path(file: &str) -> String {
    let mut parts = file.rsplit('/').filter(|part| *part != "src");
    let name = parts.next().unwrap_or_default();
    parts.next().map_or(name.to_owned(), |folder| format!("{folder}/{name}"))
}

impl Visit for LogRecord<'_> {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}");
        // tracing has no lists, but a list of plain strings prints as JSON.
        if field.name() != "message"
            && text.starts_with('[')
            && text.len() <= TEXT_BYTES_MAX
            && let Ok(list) = serde_json::from_str::<Vec<String>>(&text)
        {
            self.add(field.name(), list);
            return;
        }
        self.record_str(field, &text);
        if let Some(name) = member_names::name_of(&text) {
            self.add(&format!("{}-name", field.name().trim_end_matches("-id")), name);
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        if value.len() <= TEXT_BYTES_MAX {
            self.add(field.name(), value);
        } else {
            self.add(field.name(), format!("{}...", &value[..value.floor_char_boundary(TEXT_BYTES_MAX)]));
        }
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field.name(), value);
    }
}
