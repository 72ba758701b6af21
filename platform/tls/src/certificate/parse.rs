//! Parses DER into a [`Certificate`]. An extension that affects verification must be well formed, and any
//! other may hold anything.

use std::collections::HashSet;
use std::net::IpAddr;

use x509_parser::asn1_rs::{Any, Oid, Tag};
use x509_parser::objects::{oid_registry, oid2abbrev, oid2sn};
use x509_parser::oid_registry as oids;
use x509_parser::prelude::{
    AlgorithmIdentifier, FromDer, GeneralName, ParsedExtension, X509Certificate, X509Extension, X509Name,
    X509Version,
};
use x509_parser::signature_algorithm::RsaSsaPssParams;

use super::{Certificate, IssuerConstraints, KeyPurpose, Name};
use crate::alternative_names::AlternativeNames;
use crate::constraints::{NameConstraints, Policies, is_uri};
use crate::encoding::{elements, sequence};
use crate::keys::{Hash, PublicKey, Scheme};
use crate::{Error, require};

/// The extensions that affect verification. A certificate is refused if one of these is malformed.
const CHECKED_EXTENSIONS: [Oid<'static>; 8] = [
    oids::OID_X509_EXT_BASIC_CONSTRAINTS,
    oids::OID_X509_EXT_KEY_USAGE,
    oids::OID_X509_EXT_EXTENDED_KEY_USAGE,
    oids::OID_X509_EXT_SUBJECT_ALT_NAME,
    oids::OID_X509_EXT_CERTIFICATE_POLICIES,
    oids::OID_X509_EXT_POLICY_CONSTRAINTS,
    oids::OID_X509_EXT_POLICY_MAPPINGS,
    oids::OID_X509_EXT_INHIBIT_ANY_POLICY,
];
const SCHEMES: [(Oid<'static>, Scheme); 7] = [
    (oids::OID_PKCS1_SHA256WITHRSA, Scheme::Rsa(Hash::Sha256)),
    (oids::OID_PKCS1_SHA384WITHRSA, Scheme::Rsa(Hash::Sha384)),
    (oids::OID_PKCS1_SHA512WITHRSA, Scheme::Rsa(Hash::Sha512)),
    (oids::OID_SIG_ECDSA_WITH_SHA256, Scheme::Ecdsa(Hash::Sha256)),
    (oids::OID_SIG_ECDSA_WITH_SHA384, Scheme::Ecdsa(Hash::Sha384)),
    (oids::OID_SIG_ECDSA_WITH_SHA512, Scheme::Ecdsa(Hash::Sha512)),
    (oids::OID_SIG_ED25519, Scheme::Ed25519),
];
const HASHES: [(Oid<'static>, Hash); 3] = [
    (oids::OID_NIST_HASH_SHA256, Hash::Sha256),
    (oids::OID_NIST_HASH_SHA384, Hash::Sha384),
    (oids::OID_NIST_HASH_SHA512, Hash::Sha512),
];

impl Certificate {
    pub fn parse(der: &[u8]) -> Result<Certificate, Error> {
        read(der).map_err(|cause| Error(format!("a certificate is malformed ({cause}); reissue it")))
    }

    /// Records what an extension says. Returns `None` if it is malformed.
    fn add(&mut self, extension: &X509Extension<'_>) -> Option<()> {
        let mut is_understood = true;
        // `x509-parser` silently ends some lists at an element that it cannot read. This notices that.
        let is_whole = |read: usize| (sequence(extension.value)?.len() == read).then_some(());
        match extension.parsed_extension() {
            ParsedExtension::BasicConstraints(basic) => {
                self.as_issuer.is_ca = basic.ca;
                self.as_issuer.path_len_max = basic.path_len_constraint;
            }
            ParsedExtension::KeyUsage(usage) => {
                self.as_issuer.forbids_signing_certificates = usage.flags != 0 && !usage.key_cert_sign();
            }
            ParsedExtension::ExtendedKeyUsage(listed) => {
                let mut usages = Vec::new();
                if listed.server_auth {
                    usages.push(KeyPurpose::Server);
                }
                if listed.client_auth {
                    usages.push(KeyPurpose::Client);
                }
                let is_empty = extension.value == [0x30, 0];
                self.usages = if listed.any || is_empty { None } else { Some(usages) };
            }
            ParsedExtension::SubjectAlternativeName(names) => {
                is_whole(names.general_names.len())?;
                for name in &names.general_names {
                    self.names.add(name)?;
                }
                is_understood = !self.names.is_empty();
            }
            _ if extension.oid == oids::OID_X509_EXT_NAME_CONSTRAINTS => {
                let constraints = NameConstraints::parse(extension.value)?;
                is_understood = constraints.is_understood();
                self.as_issuer.name_constraints = Some(constraints);
            }
            ParsedExtension::CertificatePolicies(policies) => {
                self.policies.asserted = policies.iter().map(|policy| policy.policy_id.to_owned()).collect();
                // This also refuses a policy that is listed twice.
                let distinct: HashSet<_> = self.policies.asserted.iter().collect();
                is_whole(distinct.len())?;
            }
            ParsedExtension::PolicyMappings(all) => {
                is_whole(all.mappings.len())?;
                let pairs =
                    all.mappings.iter().map(|it| [&it.issuer_domain_policy, &it.subject_domain_policy]);
                self.policies.mappings = pairs.map(|pair| pair.map(Oid::to_owned).into()).collect();
            }
            ParsedExtension::PolicyConstraints(skips) => {
                is_whole(skips.require_explicit_policy.iter().chain(&skips.inhibit_policy_mapping).count())?;
                self.policies.required_after = skips.require_explicit_policy;
                self.policies.no_mapping_after = skips.inhibit_policy_mapping;
            }
            ParsedExtension::InhibitAnyPolicy(skips) => self.policies.no_any_after = Some(skips.skip_certs),
            _ if CHECKED_EXTENSIONS.contains(&extension.oid) => return None,
            _ => is_understood = extension.oid == oids::OID_X509_EXT_CRL_DISTRIBUTION_POINTS,
        }
        if extension.critical && !is_understood {
            self.unknown_critical = Some(extension.oid.to_string());
        }
        Some(())
    }
}

impl AlternativeNames {
    fn is_empty(&self) -> bool {
        self.hosts.is_empty()
            && self.addresses.is_empty()
            && self.mailboxes.is_empty()
            && self.uris.is_empty()
    }

    /// Records one name. Returns `None` if it is malformed.
    fn add(&mut self, name: &GeneralName<'_>) -> Option<()> {
        match *name {
            GeneralName::DNSName(text) | GeneralName::RFC822Name(text) | GeneralName::URI(text)
                if !text.is_ascii() =>
            {
                return None;
            }
            GeneralName::URI(uri) if !is_uri(uri) => return None,
            GeneralName::DNSName(host) => self.hosts.push(host.into()),
            GeneralName::RFC822Name(mailbox) => self.mailboxes.push(mailbox.into()),
            GeneralName::URI(uri) => self.uris.push(uri.into()),
            GeneralName::IPAddress(bytes) => self.addresses.push(match <[u8; 4]>::try_from(bytes) {
                Ok(v4) => v4.into(),
                Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
            }),
            // A mailbox, a host name or a URI that is not text.
            GeneralName::Invalid(Tag(1 | 2 | 6), _) => return None,
            _ => {}
        }
        Some(())
    }
}

fn read(der: &[u8]) -> Result<Certificate, Error> {
    let (rest, x509) = X509Certificate::from_der(der).map_err(|cause| Error(cause.to_string()))?;
    require!(rest.is_empty(), "bytes follow its end");
    require!(x509.version.0 <= X509Version::V3.0, "its version is above 3");
    let is_padded = matches!(x509.raw_serial(), [] | [0, 0..=0x7f, ..] | [0xff, 0x80..=0xff, ..]);
    require!(!is_padded, "its serial number is not in its shortest form");
    require!(x509.signature_algorithm == x509.signature, "it names two signature algorithms");
    let (Some(subject), Some(issuer)) = (name(&x509.subject), name(&x509.issuer)) else {
        return Err(Error("its subject or its issuer cannot be read".into()));
    };
    let mut certificate = Certificate {
        der: der.to_vec(),
        is_version_3: x509.version == X509Version::V3,
        serial: x509.serial.clone(),
        subject,
        issuer,
        validity: x509.validity.clone(),
        names: AlternativeNames::default(),
        as_issuer: IssuerConstraints::default(),
        policies: Policies::default(),
        signed: x509.tbs_certificate.as_ref().to_vec(),
        signature: x509.signature_value.data.to_vec(),
        scheme: scheme(&x509.signature).ok_or_else(|| {
            let id = &x509.signature.algorithm;
            oid2sn(id, oid_registry()).map_or_else(|_| id.to_string(), str::to_owned)
        }),
        key: PublicKey::from_info(&x509.subject_pki),
        usages: None,
        unknown_critical: None,
        has_negative_serial: x509.raw_serial().first().is_some_and(|byte| *byte >= 0x80),
    };
    let mut seen = HashSet::new();
    if certificate.is_version_3 {
        for extension in x509.extensions() {
            let is_first = seen.insert(&extension.oid);
            require!(is_first, "it has the extension {} twice", extension.oid);
            let added = certificate.add(extension);
            require!(added.is_some(), "its extension {} cannot be read", extension.oid);
        }
    }
    Ok(certificate)
}

/// The scheme that an identifier names, or `None` if it is not accepted. PSS must use the same hash for its
/// mask, and a salt as long as that hash.
fn scheme(named: &AlgorithmIdentifier<'_>) -> Option<Scheme> {
    if named.algorithm != oids::OID_PKCS1_RSASSAPSS {
        return SCHEMES.into_iter().find_map(|(id, scheme)| (id == named.algorithm).then_some(scheme));
    }
    let parameters = RsaSsaPssParams::try_from(named.parameters.as_ref()?).ok()?;
    let (id, hash) = HASHES.into_iter().find(|(id, _)| id == parameters.hash_algorithm_oid())?;
    let is_usual = parameters.mask_gen_algorithm().ok()?.hash == id
        && parameters.salt_length() == hash.pick([32, 48, 64]);
    is_usual.then_some(Scheme::RsaPss(hash))
}

fn name(name: &X509Name<'_>) -> Option<Name> {
    let mut parts = Vec::new();
    let mut common = None;
    for group in sequence(name.as_raw())? {
        for entry in elements(group.data)? {
            let [id, value] = &elements(entry.data)?[..] else { return None };
            let id = id.as_oid().ok()?;
            let value = text(value);
            if id == oids::OID_X509_COMMON_NAME {
                common = Some(value.clone()?).filter(|name| !name.is_empty());
            }
            parts.push(format!(
                "{}={}",
                oid2abbrev(&id, oid_registry()).unwrap_or("?"),
                value.unwrap_or_default()
            ));
        }
    }
    Some(Name { der: name.as_raw().to_vec(), text: parts.join(","), common })
}

/// Decodes an ASN.1 string. Old tools write a name with an underscore as T61String, and one with an accent as
/// BMPString.
fn text(value: &Any<'_>) -> Option<String> {
    match value.tag() {
        Tag::T61String => Some(value.data.iter().copied().map(char::from).collect()),
        Tag::BmpString => {
            let (pairs, []) = value.data.as_chunks() else { return None };
            String::from_utf16(&Vec::from_iter(pairs.iter().copied().map(u16::from_be_bytes))).ok()
        }
        Tag::Utf8String | Tag::PrintableString | Tag::Ia5String | Tag::NumericString => {
            String::from_utf8(value.data.to_vec()).ok()
        }
        _ => None,
    }
}
