//! What one certificate says. The `openssl` crate has no safe way to most extensions, so those are read here.

use std::fmt;
use std::net::IpAddr;

use der::asn1::{AnyRef, ObjectIdentifier as Oid};
use der::{Decode, Reader, SliceReader, Tag, TagNumber, Tagged};
use openssl::asn1::Asn1Time;
use openssl::nid::Nid;
use openssl::pkey::{Id, PKeyRef, Public};
use openssl::x509::{X509, X509NameRef};

use crate::{Error, require};

const KEY_USAGE: Oid = Oid::new_unwrap("2.5.29.15");
const BASIC_CONSTRAINTS: Oid = Oid::new_unwrap("2.5.29.19");
const EXTENDED_KEY_USAGE: Oid = Oid::new_unwrap("2.5.29.37");
const ANY_USAGE: Oid = Oid::new_unwrap("2.5.29.37.0");
/// Name constraints and policy constraints.
const CONSTRAINTS: [Oid; 2] = [Oid::new_unwrap("2.5.29.30"), Oid::new_unwrap("2.5.29.36")];
/// Alternative names, CRL addresses, policies, policy mappings and the bar on `anyPolicy`.
const MAY_BE_CRITICAL: [Oid; 5] = [
    Oid::new_unwrap("2.5.29.17"),
    Oid::new_unwrap("2.5.29.31"),
    Oid::new_unwrap("2.5.29.32"),
    Oid::new_unwrap("2.5.29.33"),
    Oid::new_unwrap("2.5.29.54"),
];
const EXTENSIONS: Tag = Tag::ContextSpecific { constructed: true, number: TagNumber::N3 };
const KEY_CERT_SIGN: u8 = 0x04;
const RSA_BITS: std::ops::RangeInclusive<u32> = 1024..=8192;
const CURVES: [Nid; 4] = [Nid::SECP224R1, Nid::X9_62_PRIME256V1, Nid::SECP384R1, Nid::SECP521R1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Server,
    Client,
}

#[derive(Clone)]
pub struct Certificate {
    pub x509: X509,
    pub extensions: Extensions,
}

#[derive(Clone, Default)]
pub struct Extensions {
    pub is_ca: bool,
    /// How many intermediate authorities may stand below this one.
    pub path_len_max: Option<u32>,
    pub forbids_signing_certificates: bool,
    pub has_constraints: bool,
    usages: Vec<Oid>,
    unknown_critical: Option<Oid>,
}

impl Certificate {
    pub fn new(x509: X509) -> Result<Certificate, Error> {
        let malformed =
            |cause| Error(format!("a certificate has a malformed extension ({cause}); reissue it"));
        Ok(Certificate { extensions: Extensions::of(&x509.to_der()?).map_err(malformed)?, x509 })
    }

    /// Of several, the last counts.
    pub fn common_name(&self) -> Option<String> {
        let entry = self.x509.subject_name().entries_by_nid(Nid::COMMONNAME).last()?;
        entry.data().to_string().ok().filter(|name| !name.is_empty())
    }

    pub fn dns_names(&self) -> Vec<String> {
        self.x509
            .subject_alt_names()
            .iter()
            .flatten()
            .filter_map(|name| Some(name.dnsname()?.to_owned()))
            .collect()
    }

    pub fn addresses(&self) -> Vec<IpAddr> {
        let address = |bytes: &[u8]| match <[u8; 4]>::try_from(bytes) {
            Ok(v4) => Some(IpAddr::from(v4)),
            Err(_) => Some(IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical()),
        };
        self.x509.subject_alt_names().iter().flatten().filter_map(|name| address(name.ipaddress()?)).collect()
    }

    /// Its alternative names, for a message.
    pub fn names(&self) -> String {
        let names = self.dns_names().into_iter().chain(self.addresses().into_iter().map(|ip| ip.to_string()));
        format!("{:?}", names.collect::<Vec<_>>())
    }

    /// The CN never counts as a name, and a wildcard stands for one whole label.
    pub fn is_valid_for(&self, host: &str) -> bool {
        if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
            return self.addresses().contains(&address.to_canonical());
        }
        let host = host.strip_suffix('.').unwrap_or(host);
        let parent = host.split_once('.').filter(|(label, _)| !label.is_empty()).map(|(_, parent)| parent);
        self.dns_names().iter().any(|name| {
            let is_covered =
                name.strip_prefix("*.").zip(parent).is_some_and(|(a, b)| a.eq_ignore_ascii_case(b));
            is_covered || (!host.is_empty() && name.eq_ignore_ascii_case(host))
        })
    }

    /// What must hold for each certificate of a chain, taken by itself.
    pub fn check(&self, usage: Usage) -> Result<(), Error> {
        self.check_dates()?;
        if let Some(id) = self.extensions.unknown_critical {
            return Err(Error(format!("{self} has the unknown critical extension {id}; reissue it without")));
        }
        self.check_key()?;
        let (name, id) = match usage {
            Usage::Server => ("serverAuth", const { Oid::new_unwrap("1.3.6.1.5.5.7.3.1") }),
            Usage::Client => ("clientAuth", const { Oid::new_unwrap("1.3.6.1.5.5.7.3.2") }),
        };
        let usages = &self.extensions.usages;
        require!(
            usages.is_empty() || usages.contains(&id) || usages.contains(&ANY_USAGE),
            "{self} has an incompatible key usage; reissue it with {name} in its extendedKeyUsage"
        );
        Ok(())
    }

    pub fn check_dates(&self) -> Result<(), Error> {
        let (now, start, end) = (Asn1Time::days_from_now(0)?, self.x509.not_before(), self.x509.not_after());
        require!(
            start.compare(&now)?.is_le(),
            "{self} is not valid before {start}; check the clocks, or wait"
        );
        require!(end.compare(&now)?.is_ge(), "{self} has expired, on {end}; renew it");
        Ok(())
    }

    pub fn check_key(&self) -> Result<(), Error> {
        require!(
            self.x509.public_key().is_ok_and(|key| is_usable(&key)),
            "{self} has a key of an unsupported kind or size; reissue it with RSA of 2048 to 8192 bits, \
             ECDSA on P-256, P-384 or P-521, or Ed25519"
        );
        Ok(())
    }
}

fn is_usable(key: &PKeyRef<Public>) -> bool {
    match key.id() {
        Id::RSA => RSA_BITS.contains(&key.bits()),
        Id::EC => key
            .ec_key()
            .is_ok_and(|key| key.group().curve_name().is_some_and(|curve| CURVES.contains(&curve))),
        id => id == Id::ED25519,
    }
}

impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the certificate {:?}", name_text(self.x509.subject_name()))
    }
}

pub fn name_text(name: &X509NameRef) -> String {
    let parts = name.entries().map(|entry| {
        let key = entry.object().nid().short_name().unwrap_or("?");
        format!("{key}={}", entry.data().to_string().unwrap_or_default())
    });
    parts.collect::<Vec<_>>().join(",")
}

impl Extensions {
    fn of(certificate: &[u8]) -> der::Result<Extensions> {
        let mut found = Extensions::default();
        let signed: AnyRef<'_> = SliceReader::new(AnyRef::from_der(certificate)?.value())?.decode()?;
        let Some(list) = items(signed)?.into_iter().find(|field| field.tag() == EXTENSIONS) else {
            return Ok(found);
        };
        for extension in items(AnyRef::from_der(list.value())?)? {
            let [id, flag @ .., value] = &items(extension)?[..] else {
                return Err(Tag::Sequence.value_error());
            };
            let is_critical = flag.iter().any(|flag| flag.value() != [0]);
            found.add(id.decode_as()?, is_critical, value.value())?;
        }
        Ok(found)
    }

    fn add(&mut self, id: Oid, is_critical: bool, value: &[u8]) -> der::Result<()> {
        match id {
            BASIC_CONSTRAINTS => {
                for item in items(AnyRef::from_der(value)?)? {
                    match item.tag() {
                        Tag::Boolean => self.is_ca = item.decode_as()?,
                        _ => self.path_len_max = Some(item.decode_as()?),
                    }
                }
            }
            // The bits follow a byte that counts the padding.
            KEY_USAGE => {
                let bits = AnyRef::from_der(value)?.value().get(1).copied();
                self.forbids_signing_certificates = bits.is_some_and(|bits| bits & KEY_CERT_SIGN == 0);
            }
            EXTENDED_KEY_USAGE => {
                self.usages = items(AnyRef::from_der(value)?)?
                    .into_iter()
                    .map(AnyRef::decode_as)
                    .collect::<Result<_, _>>()?;
            }
            _ if CONSTRAINTS.contains(&id) => self.has_constraints = true,
            _ if is_critical && !MAY_BE_CRITICAL.contains(&id) => self.unknown_critical = Some(id),
            _ => {}
        }
        Ok(())
    }
}

fn items(sequence: AnyRef<'_>) -> der::Result<Vec<AnyRef<'_>>> {
    let mut reader = SliceReader::new(sequence.value())?;
    std::iter::from_fn(|| (!reader.is_finished()).then(|| reader.decode())).collect()
}
