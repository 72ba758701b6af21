//! Certificate revocation lists.

use std::collections::HashSet;
use std::path::PathBuf;

use x509_parser::asn1_rs::{Any, FromDer, Tag};
use x509_parser::num_bigint::BigUint;

use crate::certificate::Certificate;
use crate::encoding::elements;
use crate::files::{Contents, FromFiles};
use crate::{Error, require};

const LABEL: &str = "X509 CRL";

/// All the lists in one file. As in etcd, a list is believed for being there: its signature and dates are
/// not looked at.
pub struct Revocations {
    file: PathBuf,
    serials: HashSet<BigUint>,
}

impl Revocations {
    pub fn check(&self, certificate: &Certificate) -> Result<(), Error> {
        require!(
            !self.serials.contains(&certificate.serial),
            "{certificate} with serial {:X} is revoked in {}; issue a new one",
            certificate.serial,
            self.file.display()
        );
        Ok(())
    }
}

impl FromFiles<1> for Revocations {
    /// A file that can be read only in part is refused, since the rest may be what revokes a certificate.
    fn parse([file]: &[Contents; 1]) -> Result<Revocations, Error> {
        let serials = match serials_in(&file.bytes) {
            Some(serials) => serials,
            None => serials_in_pem(file)?,
        };
        Ok(Revocations { file: file.path.clone(), serials })
    }
}

fn serials_in_pem(file: &Contents) -> Result<HashSet<BigUint>, Error> {
    let (path, text) = (file.path.display(), String::from_utf8_lossy(&file.bytes));
    let start = format!("-----BEGIN {LABEL}-----");
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    let begun: usize = lines.map(|line| line.matches(&start).count()).sum();
    require!(
        begun > 0,
        "{path} holds no revocation list in DER or PEM form, or a damaged one; write it again"
    );

    file.require_whole()?;
    let blocks = file.blocks(&[LABEL]);
    require!(
        blocks.len() == begun,
        "{path} has a revocation list that does not begin at the start of a line; put it on lines of its own"
    );
    let mut serials = HashSet::new();
    for (block, number) in blocks.iter().zip(1..) {
        let malformed = || file.damaged(format_args!("revocation list {number} is malformed"));
        serials.extend(serials_in(block).ok_or_else(malformed)?);
    }
    Ok(serials)
}

/// Reads one or more lists in DER, one after the other.
fn serials_in(mut der: &[u8]) -> Option<HashSet<BigUint>> {
    let mut serials = HashSet::new();
    loop {
        let (rest, list) = Any::from_der(der).ok()?;
        for entry in entries_of(&list)? {
            let fields = elements(entry.data)?;
            let serial = fields.first().filter(|serial| serial.tag() == Tag::Integer)?;
            serials.insert(BigUint::from_bytes_be(serial.data));
        }
        der = rest.trim_ascii_start();
        if der.is_empty() {
            return Some(serials);
        }
    }
}

/// RFC 5280, section 5.1: a version may lead, then come the algorithm, the issuer, one or two times, the
/// entries if there are any, and extensions.
fn entries_of<'a>(list: &Any<'a>) -> Option<Vec<Any<'a>>> {
    let [body, _algorithm, _signature] = &elements(list.data)?[..] else { return None };
    let fields = elements(body.data)?;
    let mut fields = fields.iter().peekable();
    let is_time = |field: &&Any<'_>| matches!(field.tag(), Tag::UtcTime | Tag::GeneralizedTime);
    let is_sequence = |field: &&Any<'_>| field.tag() == Tag::Sequence;

    let _version = fields.next_if(|field| field.tag() == Tag::Integer);
    let _algorithm = fields.next_if(is_sequence)?;
    let _issuer = fields.next_if(is_sequence)?;
    let _this_update = fields.next_if(is_time)?;
    let _next_update = fields.next_if(is_time);
    let entries = fields.next_if(is_sequence);
    let _extensions = fields.next_if(|field| field.tag() == Tag(0));
    if fields.next().is_some() {
        return None;
    }
    elements(entries.map_or(&[], |entries| entries.data))
}
