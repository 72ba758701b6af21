//! A minimal DER encoder. It checks nothing, so tests can build certificates that a library would refuse to
//! write.

use pem::{EncodeConfig, LineEnding, Pem};
use rsa::pkcs8::ObjectIdentifier;

/// Encodes one element with this tag.
pub fn der(tag: u8, contents: &[u8]) -> Vec<u8> {
    let len = match u16::try_from(contents.len()).unwrap().to_be_bytes() {
        [0, short @ ..0x80] => vec![short],
        [0, long] => vec![0x81, long],
        [high, low] => vec![0x82, high, low],
    };
    [&[tag], &len[..], contents].concat()
}

pub fn sequence(elements: &[Vec<u8>]) -> Vec<u8> {
    der(0x30, &elements.concat())
}

pub fn oid(dotted: &str) -> Vec<u8> {
    der(6, ObjectIdentifier::new(dotted).unwrap().as_bytes())
}

pub fn pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(label, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}
