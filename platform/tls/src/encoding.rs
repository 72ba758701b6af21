//! Splits PEM files into their blocks, and DER values into their elements.

use pem::{Pem, PemError};
use x509_parser::asn1_rs::{Any, Class, FromDer, Tag};

const BEGIN: &str = "-----BEGIN ";

/// Each block of a PEM file, or what is wrong with it.
///
/// As in Go, a block begins at the start of a line, so one that is commented out is passed over, and so
/// are its header lines and blank lines. A file that is indented throughout is read as if it were not.
pub fn pem_blocks(file: &[u8]) -> Vec<Result<Pem, PemError>> {
    let text = String::from_utf8_lossy(file).replace('\u{feff}', "");
    let lines = text.split(['\n', '\r']);
    let is_indented = !lines.clone().any(|line| line.starts_with(BEGIN));
    let mut blocks = Vec::<Vec<&str>>::new();
    for line in lines.filter(|line| !line.trim().is_empty() && !line.contains(':')) {
        let line = if is_indented { line.trim_start() } else { line };
        if line.starts_with(BEGIN) {
            blocks.push(Vec::new());
        }
        if let Some(block) = blocks.last_mut() {
            block.push(line);
        }
    }
    blocks.iter().map(|lines| pem::parse(lines.join("\n"))).collect()
}

/// Splits the contents of a sequence or a set into its elements. Returns `None` if any is malformed.
///
/// `x509-parser` silently ends some lists at the first element that it cannot read. What it drops might be
/// the name that counts, or an exclusion, so those lists are taken apart with this function.
pub fn elements(mut contents: &[u8]) -> Option<Vec<Any<'_>>> {
    let mut all = Vec::new();
    while !contents.is_empty() {
        let (rest, element) = Any::from_der(contents).ok()?;
        all.push(element);
        contents = rest;
    }
    Some(all)
}

/// Like [`elements`], for a whole sequence with its header.
pub fn sequence(der: &[u8]) -> Option<Vec<Any<'_>>> {
    match &elements(der)?[..] {
        [only] => fields(only),
        _ => None,
    }
}

/// Like [`elements`], for a parsed element, which must be a sequence.
pub fn fields<'a>(element: &Any<'a>) -> Option<Vec<Any<'a>>> {
    let kind = (element.class(), element.tag(), element.header.is_constructed());
    if kind == (Class::Universal, Tag::Sequence, true) { elements(element.data) } else { None }
}
