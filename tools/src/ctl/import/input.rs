//! Reads and validates the JSON lines that `retcdutl export` wrote. Input from a pipe is first copied to a
//! temporary file, so that it can be read twice.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

use crate::ctl::terminal::read_line;
use crate::{Exit, Failure, Result};

/// A file that can be read twice: once to check it, and once to write it.
pub(super) struct ExportFile {
    file: File,
    name: String,
    entry_bytes_max: usize,
}

/// One key to import.
pub(super) struct ExportedKey {
    pub line: u64,
    pub key: Vec<u8>,
    pub value: Vec<u8>,
    /// The lease's id, or 0 for a key without one.
    pub lease: i64,
    pub lease_ttl_secs: Option<i64>,
}

/// The fields of a line that an import uses. Revisions and versions cannot be set, so they are not read.
#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct ExportLine {
    key: String,
    value: String,
    lease: Option<String>,
    lease_ttl: Option<i64>,
}

impl ExportFile {
    pub fn open(path: &Path, entry_bytes_max: usize) -> Result<ExportFile> {
        let is_stdin = path == "-";
        let name = if is_stdin { "standard input".into() } else { path.display().to_string() };
        let spool = |source: &mut dyn Read| {
            let mut copy = tempfile::tempfile()?;
            io::copy(source, &mut copy).map(|_| copy)
        };
        let open = || match File::open(path)? {
            file if file.metadata()?.is_file() => Ok(file),
            mut pipe => spool(&mut pipe),
        };
        let file = if is_stdin { spool(&mut io::stdin()) } else { open() };
        Ok(ExportFile { file: file.map_err(|cause| unreadable(&name, cause))?, name, entry_bytes_max })
    }

    /// Validates every line, and returns the number of keys.
    pub fn check(&mut self) -> Result<u64> {
        let counted = self.entries()?.try_fold(0, |count, entry| entry.map(|_| count + 1));
        counted
            .map_err(|failure| failure.exit.because(format_args!("{}. Nothing was written", failure.message)))
    }

    /// Reads the keys from the start of the file, skipping blank lines.
    pub fn entries(&mut self) -> Result<impl Iterator<Item = Result<ExportedKey>>> {
        let ExportFile { file, name, entry_bytes_max } = self;
        file.rewind().map_err(|cause| unreadable(name, cause))?;
        let mut reader = BufReader::new(file);
        let line_bytes_max = entry_bytes_max.saturating_mul(2).max(1 << 20);
        let lines = std::iter::repeat_with(move || read_line(&mut reader, line_bytes_max));
        let lines = (1..).zip(lines).take_while(|(_, line)| !line.as_ref().is_ok_and(Vec::is_empty));
        let lines = lines.filter(|(_, line)| !line.as_ref().is_ok_and(|text| text.trim_ascii().is_empty()));
        Ok(lines.map(move |(number, line)| {
            let entry = line
                .map_err(|cause| cause.to_string())
                .and_then(|text| parse(number, &text, *entry_bytes_max));
            entry.map_err(|cause| Exit::InvalidInput.because(format_args!("{name}, line {number}: {cause}")))
        }))
    }
}

fn parse(line: u64, text: &[u8], bytes_max: usize) -> Result<ExportedKey, String> {
    let fields: ExportLine = serde_json::from_slice(text).map_err(|cause| {
        let cause = cause.to_string();
        format!(
            "{}; expected a whole line of `retcdutl export`",
            cause.split(" at line ").next().unwrap_or_default()
        )
    })?;
    let decode =
        |name, text: &str| BASE64_STANDARD.decode(text).map_err(|_| format!("the {name} is not base64"));
    let key = decode("key", &fields.key)?;
    let value = decode("value", &fields.value)?;
    let lease = match fields.lease {
        Some(id) => u64::from_str_radix(&id, 16).map_err(|_| "the lease is not in hex")?,
        None => 0,
    };
    if key.is_empty() {
        return Err("the key is empty".into());
    }
    if key.len() + value.len() > bytes_max {
        return Err(format!("the key and value have over {bytes_max} bytes; raise --max-request-bytes"));
    }
    Ok(ExportedKey { line, key, value, lease: lease as i64, lease_ttl_secs: fields.lease_ttl })
}

fn unreadable(name: &str, cause: impl Display) -> Failure {
    Exit::Io.because(format_args!("cannot read {name}: {cause}"))
}
