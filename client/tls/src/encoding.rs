//! PEM blocks, and the elements of DER.

use x509_parser::asn1_rs::{Any, Class, FromDer, Tag};
use x509_parser::error::PEMError;
use x509_parser::pem::Pem;

/// As in Go, a block begins at the start of a line, so one that is commented out is passed over.
pub fn pem_blocks(text: &[u8]) -> impl Iterator<Item = Result<Pem, PEMError>> {
    Pem::iter_from_buffer(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text))
}

/// All that a sequence or a set holds, or `None`.
///
/// `x509-parser` ends some lists without a word at the first element that it cannot read. What it
/// drops might be the name that counts, or an exclusion, so those lists are taken apart with this.
pub fn elements(mut contents: &[u8]) -> Option<Vec<Any<'_>>> {
    let mut all = Vec::new();
    while !contents.is_empty() {
        let (rest, element) = Any::from_der(contents).ok()?;
        all.push(element);
        contents = rest;
    }
    Some(all)
}

/// The same, from the sequence with its header.
pub fn sequence(der: &[u8]) -> Option<Vec<Any<'_>>> {
    match &elements(der)?[..] {
        [only] => fields(only),
        _ => None,
    }
}

/// The same, from an element that must be a sequence.
pub fn fields<'a>(element: &Any<'a>) -> Option<Vec<Any<'a>>> {
    let kind = (element.class(), element.tag(), element.header.is_constructed());
    if kind == (Class::Universal, Tag::Sequence, true) { elements(element.data) } else { None }
}
