//! From DER to a [`Certificate`]. Extensions that bear on no verdict may hold anything.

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

use super::{AlternativeNames, Certificate, Name, Powers, Usage};
use crate::constraints::{NameConstraints, Policies};
use crate::keys::{Hash, PublicKey, Scheme};
use crate::{Error, require};

/// A certificate is refused if one of these is malformed.
const HEEDED: [Oid<'static>; 9] = [
    oids::OID_X509_EXT_BASIC_CONSTRAINTS,
    oids::OID_X509_EXT_KEY_USAGE,
    oids::OID_X509_EXT_EXTENDED_KEY_USAGE,
    oids::OID_X509_EXT_SUBJECT_ALT_NAME,
    oids::OID_X509_EXT_NAME_CONSTRAINTS,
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

    fn add(&mut self, extension: &X509Extension<'_>) -> Option<()> {
        let mut is_understood = true;
        match extension.parsed_extension() {
            ParsedExtension::BasicConstraints(basic) => {
                (self.powers.is_ca, self.powers.path_len_max) = (basic.ca, basic.path_len_constraint);
            }
            ParsedExtension::KeyUsage(usage) => {
                self.powers.forbids_signing_certificates = usage.flags != 0 && !usage.key_cert_sign();
            }
            ParsedExtension::ExtendedKeyUsage(listed) => {
                let ours = [(listed.server_auth, Usage::Server), (listed.client_auth, Usage::Client)];
                let ours = ours.into_iter().filter_map(|(is_listed, usage)| is_listed.then_some(usage));
                let is_empty = extension.value == [0x30, 0];
                self.usages = (!listed.any && !is_empty).then(|| ours.collect());
            }
            ParsedExtension::SubjectAlternativeName(names) => {
                names.general_names.iter().try_for_each(|name| self.names.add(name))?;
            }
            ParsedExtension::NameConstraints(subtrees) => {
                let constraints = NameConstraints::new(subtrees)?;
                is_understood = constraints.is_understood();
                self.powers.name_constraints = Some(constraints);
            }
            ParsedExtension::CertificatePolicies(policies) => {
                self.policies.asserted = policies.iter().map(|policy| policy.policy_id.to_owned()).collect();
            }
            ParsedExtension::PolicyMappings(all) => {
                let pairs =
                    all.mappings.iter().map(|it| [&it.issuer_domain_policy, &it.subject_domain_policy]);
                self.policies.mappings = pairs.map(|pair| pair.map(Oid::to_owned).into()).collect();
            }
            ParsedExtension::PolicyConstraints(skips) => {
                self.policies.required_after = skips.require_explicit_policy;
                self.policies.no_mapping_after = skips.inhibit_policy_mapping;
            }
            ParsedExtension::InhibitAnyPolicy(skips) => self.policies.no_any_after = Some(skips.skip_certs),
            _ if HEEDED.contains(&extension.oid) => return None,
            _ => is_understood = extension.oid == oids::OID_X509_EXT_CRL_DISTRIBUTION_POINTS,
        }
        if extension.critical && !is_understood {
            self.unknown_critical = Some(extension.oid.to_string());
        }
        Some(())
    }
}

impl AlternativeNames {
    fn add(&mut self, name: &GeneralName<'_>) -> Option<()> {
        match *name {
            GeneralName::DNSName(host) => self.hosts.push(host.into()),
            GeneralName::RFC822Name(mailbox) => self.mailboxes.push(mailbox.into()),
            GeneralName::URI(uri) => self.uris.push(uri.into()),
            GeneralName::IPAddress(bytes) => self.addresses.push(match <[u8; 4]>::try_from(bytes) {
                Ok(v4) => v4.into(),
                Err(_) => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
            }),
            _ => {}
        }
        Some(())
    }
}

fn read(der: &[u8]) -> Result<Certificate, Error> {
    let (rest, x509) = X509Certificate::from_der(der).map_err(|cause| Error(cause.to_string()))?;
    require!(rest.is_empty(), "bytes follow its end");
    require!(x509.signature_algorithm == x509.signature, "it names two signature algorithms");
    let common_name = x509.subject.iter_common_name().last().and_then(|entry| text(entry.attr_value()));
    let mut certificate = Certificate {
        der: der.to_vec(),
        is_version_3: x509.version == X509Version::V3,
        serial: x509.serial.clone(),
        subject: name(&x509.subject),
        issuer: name(&x509.issuer),
        common_name: common_name.filter(|name| !name.is_empty()),
        validity: x509.validity.clone(),
        names: AlternativeNames::default(),
        powers: Powers::default(),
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
    };
    let mut seen = HashSet::new();
    for extension in x509.extensions() {
        require!(seen.insert(&extension.oid), "it has the extension {} twice", extension.oid);
        require!(certificate.add(extension).is_some(), "its extension {} cannot be read", extension.oid);
    }
    Ok(certificate)
}

fn scheme(named: &AlgorithmIdentifier<'_>) -> Option<Scheme> {
    if named.algorithm != oids::OID_PKCS1_RSASSAPSS {
        return SCHEMES.into_iter().find_map(|(id, scheme)| (id == named.algorithm).then_some(scheme));
    }
    // With another mask or salt than this hash implies, the signature will not hold.
    let parameters = RsaSsaPssParams::try_from(named.parameters.as_ref()?).ok()?;
    let hash = parameters.hash_algorithm_oid();
    HASHES.into_iter().find_map(|(id, known)| (id == *hash).then_some(Scheme::RsaPss(known)))
}

fn name(name: &X509Name<'_>) -> Name {
    let parts = name.iter_attributes().map(|entry| {
        let key = oid2abbrev(entry.attr_type(), oid_registry()).unwrap_or("?");
        format!("{key}={}", text(entry.attr_value()).unwrap_or_default())
    });
    Name { der: name.as_raw().to_vec(), text: parts.collect::<Vec<_>>().join(",") }
}

/// Old tools write a name with an underscore as T61String, and one with an accent as BMPString.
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
