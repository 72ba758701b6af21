//! A parsed X.509 certificate, and the checks that need no other certificate: its dates, key, usage and
//! names.

mod parse;

use std::fmt;
use std::net::IpAddr;

use x509_parser::certificate::Validity;
use x509_parser::num_bigint::BigUint;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use x509_parser::time::ASN1Time;

use crate::alternative_names::AlternativeNames;
use crate::constraints::{NameConstraints, Policies};
use crate::encoding::pem_blocks;
use crate::keys::{KeyKind, PublicKey, Scheme};
use crate::{Error, require};

#[derive(Clone)]
pub struct Certificate {
    pub der: Vec<u8>,
    pub is_version_3: bool,
    pub serial: BigUint,
    pub subject: Name,
    pub issuer: Name,
    pub validity: Validity,
    pub names: AlternativeNames,
    pub as_issuer: IssuerConstraints,
    pub policies: Policies,
    /// The part of `der` that `signature` is over.
    pub signed: Vec<u8>,
    pub signature: Vec<u8>,
    /// The issuer's signature scheme, or else the name of an algorithm that is not accepted.
    scheme: Result<Scheme, String>,
    /// `None` if the key is of an unsupported kind or size.
    key: Option<PublicKey>,
    /// The extended key usages that it allows, or `None` if it sets no limit.
    usages: Option<Vec<KeyPurpose>>,
    /// The id of a critical extension that is not understood, if there is one.
    unknown_critical: Option<String>,
    has_negative_serial: bool,
}

/// The side of a connection that a certificate is used for: `serverAuth` or `clientAuth`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyPurpose {
    Server,
    Client,
}

/// A distinguished name, of a subject or an issuer.
#[derive(Clone)]
pub struct Name {
    pub der: Vec<u8>,
    pub text: String,
    /// The common name (CN). If there are several, the last counts.
    pub common: Option<String>,
}

/// What a certificate may do as an authority.
#[derive(Clone, Default)]
pub struct IssuerConstraints {
    pub is_ca: bool,
    /// How many intermediate authorities may stand below this one.
    pub path_len_max: Option<u32>,
    pub forbids_signing_certificates: bool,
    pub name_constraints: Option<NameConstraints>,
}

impl Certificate {
    /// Whether its alternative names cover `host`. The CN never counts, and a wildcard stands for one whole
    /// label.
    pub fn is_valid_for(&self, host: &str) -> bool {
        if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
            return self.names.addresses.contains(&address.to_canonical());
        }
        let host = host.strip_suffix('.').unwrap_or(host);
        let parent = host.split_once('.').filter(|(label, _)| !label.is_empty()).map(|(_, parent)| parent);
        self.names.hosts.iter().any(|name| {
            let is_covered =
                name.strip_prefix("*.").zip(parent).is_some_and(|(a, b)| a.eq_ignore_ascii_case(b));
            is_covered || (!host.is_empty() && name.eq_ignore_ascii_case(host))
        })
    }

    /// Checks what must hold for each certificate of a chain, taken by itself.
    pub fn check(&self, usage: KeyPurpose) -> Result<(), Error> {
        self.check_dates()?;
        // This is not refused in parsing, because some systems' CA bundles hold such a root.
        require!(!self.has_negative_serial, "{self} has a negative serial number; reissue it");
        if let Some(id) = &self.unknown_critical {
            return Err(Error(format!("{self} has the unknown critical extension {id}; reissue it without")));
        }
        self.key()?;
        require!(
            self.usages.as_ref().is_none_or(|usages| usages.contains(&usage)),
            "{self} has an incompatible key usage; reissue it with {} in its extendedKeyUsage",
            if usage == KeyPurpose::Server { "serverAuth" } else { "clientAuth" }
        );
        Ok(())
    }

    pub fn check_dates(&self) -> Result<(), Error> {
        let now = ASN1Time::now().timestamp();
        let Validity { not_before, not_after } = &self.validity;
        require!(
            not_before.timestamp() <= now,
            "{self} is not valid before {not_before}; check the clocks, or wait"
        );
        require!(now <= not_after.timestamp(), "{self} has expired, on {not_after}; renew it");
        Ok(())
    }

    pub fn key(&self) -> Result<&PublicKey, Error> {
        self.key.as_ref().ok_or_else(|| {
            Error(format!(
                "{self} has a key of an unsupported kind or size; reissue it with RSA of 2048 to 8192 bits, \
                 ECDSA on P-256, P-384 or P-521, or Ed25519"
            ))
        })
    }

    /// How its issuer signed it.
    pub fn signature_scheme(&self) -> Result<Scheme, Error> {
        self.scheme.clone().map_err(|name| {
            Error(format!(
                "{self} is signed with {name}, in a way that is insecure or unknown; reissue it with \
                 SHA-256, and if with PSS, a salt of 32 bytes"
            ))
        })
    }
}

impl PartialEq for Certificate {
    fn eq(&self, other: &Certificate) -> bool {
        self.der == other.der
    }
}

impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the certificate {:?}", self.subject.text)
    }
}

/// Lists only the names that a host can have: DNS names and addresses.
impl fmt::Display for AlternativeNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.hosts).entries(self.addresses.iter().map(IpAddr::to_string)).finish()
    }
}

impl PublicKey {
    /// Reads the first block that is a public key, in X.509 or PKCS#1 form, or a certificate.
    pub fn from_pem(text: &[u8]) -> Option<PublicKey> {
        pem_blocks(text).into_iter().flatten().find_map(|block| {
            let der = block.contents();
            let alone =
                SubjectPublicKeyInfo::from_der(der).ok().and_then(|(_, it)| PublicKey::from_info(&it));
            alone
                .or_else(|| PublicKey::new(KeyKind::Rsa, der))
                .or_else(|| Certificate::parse(der).ok()?.key().ok().cloned())
        })
    }
}
