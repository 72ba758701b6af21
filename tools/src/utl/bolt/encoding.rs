//! The encodings in which the `bbolt` program prints keys and values, and reads a key from its command line.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use clap::ValueEnum;
use sha2::{Digest, Sha256};

use crate::quote::{Quoted, is_printable};
use crate::utl::output::Output;
use crate::value::{Record, Value};
use crate::{Exit, Result};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(in crate::utl) enum Encoding {
    /// As text if it is printable, and else in hex. JSON has base64
    Auto,
    /// Quoted and escaped
    AsciiEncoded,
    Hex,
    /// As it is. A terminal gets it escaped
    Bytes,
    /// Only its length and SHA-256
    Redacted,
}

#[derive(Clone, Copy, ValueEnum)]
pub(in crate::utl) enum KeyEncoding {
    AsciiEncoded,
    Hex,
}

impl Encoding {
    pub(super) fn print(self, json_name: &str, bytes: &[u8], out: &mut Output) -> Result {
        if out.is_json() {
            out.record(Record::default().with(json_name, self.json(bytes)))
        } else {
            self.print_after("", bytes, out)
        }
    }

    pub(super) fn print_after(self, label: &str, bytes: &[u8], out: &mut Output) -> Result {
        match self {
            Encoding::Bytes => out.bytes(&[label.as_bytes(), bytes].concat()),
            _ => out.line(format_args!("{label}{}", self.text(bytes))),
        }
    }

    pub(super) fn json(self, bytes: &[u8]) -> Value {
        if matches!(self, Encoding::Auto | Encoding::Bytes) { bytes.into() } else { self.text(bytes).into() }
    }

    fn text(self, bytes: &[u8]) -> String {
        match self {
            Encoding::Auto => printable(bytes).map_or_else(|| hex::encode(bytes), String::from),
            Encoding::AsciiEncoded | Encoding::Bytes => Quoted(bytes).to_string(),
            Encoding::Hex => hex::encode(bytes),
            Encoding::Redacted => {
                format!("<redacted len:{} sha256:{}>", bytes.len(), hex::encode(Sha256::digest(bytes)))
            }
        }
    }
}

impl KeyEncoding {
    pub(super) fn decode(self, key: &OsStr) -> Result<Vec<u8>> {
        match self {
            KeyEncoding::AsciiEncoded => Ok(key.as_bytes().to_vec()),
            KeyEncoding::Hex => hex::decode(key.as_bytes())
                .map_err(|cause| Exit::Error.because(format_args!("the key {key:?} is not in hex: {cause}"))),
        }
    }
}

/// A key as it is shown in a page.
pub(super) fn quoted_or_hex(key: &[u8]) -> String {
    if printable(key).is_some() { Quoted(key).to_string() } else { hex::encode(key) }
}

fn printable(bytes: &[u8]) -> Option<&str> {
    let prints = |c: char| if c.is_ascii() { !c.is_control() } else { is_printable(c) };
    str::from_utf8(bytes).ok().filter(|text| text.chars().all(prints))
}
