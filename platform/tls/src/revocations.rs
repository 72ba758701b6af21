//! Certificate revocation lists (CRLs). A certificate is revoked if any list holds its serial number.

use std::collections::HashSet;
use std::path::PathBuf;

use x509_parser::asn1_rs::{Any, FromDer, Tag, ToDer};
use x509_parser::num_bigint::BigUint;
use x509_parser::time::ASN1Time;

use crate::certificate::Certificate;
use crate::encoding::elements;
use crate::files::{FileContents, FromFiles};
use crate::{Error, require};

const LABEL: &str = "X509 CRL";

/// All the lists in one file. As in etcd, a list is trusted because it is in that file: neither its signature
/// nor its dates are verified.
pub struct RevocationLists {
    file: PathBuf,
    lists: RevokedSerials,
}

/// What one or more lists say together.
#[derive(Default)]
struct RevokedSerials {
    serials: HashSet<BigUint>,
    /// The earliest time by which an issuer has promised a newer list.
    next_update_unix_secs: Option<i64>,
}

impl RevocationLists {
    pub fn check(&self, certificate: &Certificate) -> Result<(), Error> {
        require!(
            !self.lists.serials.contains(&certificate.serial),
            "{certificate} with serial {:X} is revoked in {}; issue a new one",
            certificate.serial,
            self.file.display()
        );
        Ok(())
    }

    pub fn serial_count(&self) -> usize {
        self.lists.serials.len()
    }

    pub fn next_update_unix_secs(&self) -> Option<i64> {
        self.lists.next_update_unix_secs
    }
}

impl FromFiles<1> for RevocationLists {
    /// A file that can be read only in part is refused, since the rest may be what revokes a certificate.
    fn parse([file]: &[FileContents; 1]) -> Result<RevocationLists, Error> {
        let mut lists = RevokedSerials::default();
        let is_der = lists.add_all(&file.bytes).is_some();
        if !is_der {
            lists = lists_in_pem(file)?;
        }
        Ok(RevocationLists { file: file.path.clone(), lists })
    }
}

/// Reads a file of PEM blocks. It fails unless every list that begins in the file can be read.
fn lists_in_pem(file: &FileContents) -> Result<RevokedSerials, Error> {
    let path = file.path.display();
    let text = String::from_utf8_lossy(&file.bytes);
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
    let mut lists = RevokedSerials::default();
    for (block, number) in blocks.iter().zip(1..) {
        let malformed = || file.damaged(format_args!("revocation list {number} is malformed"));
        lists.add_all(block).ok_or_else(malformed)?;
    }
    Ok(lists)
}

impl RevokedSerials {
    /// Reads one or more lists in DER, one after the other.
    fn add_all(&mut self, mut der: &[u8]) -> Option<()> {
        loop {
            let (rest, list) = Any::from_der(der).ok()?;
            self.add(&list)?;
            der = rest.trim_ascii_start();
            if der.is_empty() {
                return Some(());
            }
        }
    }

    /// RFC 5280, section 5.1: a version may lead, then come the algorithm, the issuer, one or two times, the
    /// entries if there are any, and extensions.
    fn add(&mut self, list: &Any<'_>) -> Option<()> {
        let [body, _algorithm, _signature] = &elements(list.data)?[..] else { return None };
        let fields = elements(body.data)?;
        let mut fields = fields.iter().peekable();
        let is_time = |field: &&Any<'_>| matches!(field.tag(), Tag::UtcTime | Tag::GeneralizedTime);
        let is_sequence = |field: &&Any<'_>| field.tag() == Tag::Sequence;

        let _version = fields.next_if(|field| field.tag() == Tag::Integer);
        let _algorithm = fields.next_if(is_sequence)?;
        let _issuer = fields.next_if(is_sequence)?;
        let _this_update = fields.next_if(is_time)?;
        let next_update = fields.next_if(is_time);
        let entries = fields.next_if(is_sequence);
        let _extensions = fields.next_if(|field| field.tag() == Tag(0));
        if fields.next().is_some() {
            return None;
        }

        for entry in elements(entries.map_or(&[], |entries| entries.data))? {
            let fields = elements(entry.data)?;
            let serial = fields.first().filter(|serial| serial.tag() == Tag::Integer)?;
            self.serials.insert(BigUint::from_bytes_be(serial.data));
        }
        let next_update = next_update.and_then(unix_secs);
        self.next_update_unix_secs = self.next_update_unix_secs.into_iter().chain(next_update).min();
        Some(())
    }
}

fn unix_secs(time: &Any<'_>) -> Option<i64> {
    let der = time.to_der_vec().ok()?;
    ASN1Time::from_der(&der).ok().map(|(_, time)| time.timestamp())
}
