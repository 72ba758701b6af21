//! Describes a certificate that is to be made, and encodes its fields in DER.

use std::net::IpAddr;
use std::ops::Range;

use jiff::{SignedDuration, Timestamp};

use super::der::{der, oid, sequence};
use super::key::{KeyKind, Signing};

#[derive(Clone)]
pub struct Spec {
    /// The subject has no common name if this is empty.
    pub common_name: String,
    /// The kind of string that it is written as: UTF8String, T61String or BMPString.
    pub common_name_tag: u8,
    /// DER that follows it in the subject.
    pub rest_of_subject: Vec<u8>,
    pub key: KeyKind,
    pub signing: Signing,
    /// Version 1 has no extensions, so it drops all that follows `days`, unless `critical` has any.
    pub is_version_1: bool,
    /// The version that the certificate states, unless `is_version_1` is set.
    pub version: u8,
    /// The contents of its serial number in DER. `None` is a random one.
    pub serial: Option<Vec<u8>>,
    /// The period of validity, in days from now.
    pub days: Range<i64>,
    /// Added to both ends of `days`.
    pub delay_secs: i64,
    pub is_ca: bool,
    pub path_len_max: Option<u8>,
    /// Addresses, URIs, mailboxes and host names, told apart by their looks.
    pub names: Vec<&'static str>,
    pub usages: Vec<&'static str>,
    /// Further critical extensions: an OID and its DER.
    pub critical: Vec<(&'static str, Vec<u8>)>,
    /// Further extensions that are not critical.
    pub optional: Vec<(&'static str, Vec<u8>)>,
}

impl Spec {
    /// A certificate that is valid for a server or a client on this machine.
    pub fn leaf(common_name: &str) -> Spec {
        Spec {
            common_name: common_name.to_owned(),
            common_name_tag: 12,
            rest_of_subject: Vec::new(),
            key: KeyKind::P256,
            signing: Signing::Sha256,
            is_version_1: false,
            version: 3,
            serial: None,
            days: -1..365,
            delay_secs: 0,
            is_ca: false,
            path_len_max: None,
            names: vec!["127.0.0.1", "localhost"],
            usages: vec!["serverAuth", "clientAuth"],
            critical: Vec::new(),
            optional: Vec::new(),
        }
    }

    pub fn authority(common_name: &str) -> Spec {
        Spec { is_ca: true, names: Vec::new(), usages: Vec::new(), ..Spec::leaf(common_name) }
    }

    pub(super) fn subject(&self) -> Vec<u8> {
        let part = |id, tag, text: &[u8]| der(0x31, &sequence(&[oid(id), der(tag, text)]));
        let text: Vec<u8> = match self.common_name_tag {
            20 => self.common_name.chars().map(|letter| u8::try_from(letter).unwrap()).collect(),
            30 => self.common_name.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            _ => self.common_name.clone().into(),
        };
        let own = if text.is_empty() { Vec::new() } else { part("2.5.4.3", self.common_name_tag, &text) };
        sequence(&[part("2.5.4.10", 12, b"test"), own, self.rest_of_subject.clone()])
    }

    pub(super) fn validity(&self) -> Vec<u8> {
        sequence(&[self.days.start, self.days.end].map(|days| {
            let time = Timestamp::now() + SignedDuration::from_secs(24 * 3600 * days + self.delay_secs);
            der(0x18, time.strftime("%Y%m%d%H%M%SZ").to_string().as_bytes())
        }))
    }

    pub(super) fn extensions(&self) -> Vec<u8> {
        let yes = der(1, &[0xff]);
        let none = Vec::new();
        let powers = [self.is_ca.then(|| yes.clone()), self.path_len_max.map(|len| der(2, &[len]))];
        let critical = [("2.5.29.19", sequence(&powers.map(Option::unwrap_or_default)))];
        let lists = [
            ("2.5.29.17", Vec::from_iter(self.names.iter().map(|name| alternative_name(name)))),
            ("2.5.29.37", Vec::from_iter(self.usages.iter().map(|name| usage(name)))),
        ];
        let lists = lists.iter().filter(|(_, list)| !list.is_empty()).map(|(id, list)| (*id, sequence(list)));
        let critical = critical.into_iter().chain(self.critical.clone()).map(|entry| (&yes, entry));
        let all = critical.chain(lists.chain(self.optional.clone()).map(|entry| (&none, entry)));
        let all = all.map(|(flag, (id, value))| sequence(&[oid(id), flag.clone(), der(4, &value)]));
        der(0xa3, &sequence(&Vec::from_iter(all)))
    }
}

fn alternative_name(name: &str) -> Vec<u8> {
    match name.parse() {
        Ok(IpAddr::V4(address)) => der(0x87, &address.octets()),
        Ok(IpAddr::V6(address)) => der(0x87, &address.octets()),
        Err(_) if name.contains(':') => der(0x86, name.as_bytes()),
        Err(_) if name.contains('@') => der(0x81, name.as_bytes()),
        Err(_) => der(0x82, name.as_bytes()),
    }
}

fn usage(name: &str) -> Vec<u8> {
    oid(match name {
        "serverAuth" => "1.3.6.1.5.5.7.3.1",
        "clientAuth" => "1.3.6.1.5.5.7.3.2",
        "anyExtendedKeyUsage" => "2.5.29.37.0",
        dotted => dotted,
    })
}
