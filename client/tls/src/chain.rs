//! Whether a certificate leads to a trusted one.
//!
//! OpenSSL's own search would refuse set-ups that work with etcd: it tries only the first of two
//! authorities with one name, takes a certificate named like its authority for self-signed, and has
//! other ideas of key usage. It is asked only about name and policy constraints, on the path found here.

use std::path::PathBuf;

use openssl::nid::Nid;
use openssl::pkey::Id;
use openssl::stack::Stack;
use openssl::x509::store::X509StoreBuilder;
use openssl::x509::verify::{X509CheckFlags, X509VerifyFlags, X509VerifyParam};
use openssl::x509::{X509NameRef, X509StoreContext};

use crate::certificate::{Certificate, Usage, name_text};
use crate::{Error, require};

/// Bounds the work that a stranger's tangle of certificates can cause.
const SIGNATURES_MAX: usize = 100;
const VERSION_3: i32 = 2;

/// The trusted certificates. Each is trusted in its own right, whoever signed it.
pub struct Anchors {
    pub file: PathBuf,
    pub certificates: Vec<Certificate>,
}

struct Search<'a> {
    anchors: &'a Anchors,
    intermediates: &'a [Certificate],
    usage: Usage,
    /// From the leaf upwards.
    path: Vec<&'a Certificate>,
    signatures_left: usize,
}

impl Anchors {
    pub fn verify(
        &self,
        leaf: &Certificate,
        intermediates: &[Certificate],
        usage: Usage,
    ) -> Result<(), Error> {
        leaf.check(usage)?;
        if self.certificates.iter().any(|anchor| anchor.x509 == leaf.x509) {
            return Ok(());
        }
        Search { anchors: self, intermediates, usage, path: Vec::new(), signatures_left: SIGNATURES_MAX }
            .above(leaf)
    }
}

impl<'a> Search<'a> {
    fn above(&mut self, child: &'a Certificate) -> Result<(), Error> {
        let mut verdict = Err(Error(format!(
            "{child} is signed by an unknown authority, {:?}; add that to {}, or reissue the certificate from one there",
            name_text(child.x509.issuer_name()),
            self.anchors.file.display()
        )));
        self.path.push(child);
        let anchors = self.anchors.certificates.iter().map(|anchor| (anchor, true));
        for (parent, is_anchor) in anchors.chain(self.intermediates.iter().map(|other| (other, false))) {
            if verdict.is_err() && self.has_signed(parent, child) {
                verdict = self.check_link(parent, child, is_anchor).and_then(|()| match is_anchor {
                    true => self.check_constraints(parent),
                    false => self.above(parent),
                });
            }
        }
        self.path.pop();
        verdict
    }

    fn has_signed(&mut self, parent: &Certificate, child: &Certificate) -> bool {
        let is_candidate = is_same(parent.x509.subject_name(), child.x509.issuer_name())
            && !self.path.iter().any(|below| below.x509 == parent.x509);
        if !is_candidate || self.signatures_left == 0 {
            return false;
        }
        self.signatures_left -= 1;
        parent.x509.public_key().and_then(|key| child.x509.verify(&key)).unwrap_or(false)
    }

    fn check_link(&self, parent: &Certificate, child: &Certificate, is_anchor: bool) -> Result<(), Error> {
        check_digest(child)?;
        parent.check(self.usage)?;
        let predates_extensions = is_anchor && parent.x509.version() < VERSION_3;
        require!(
            (parent.extensions.is_ca || predates_extensions)
                && !parent.extensions.forbids_signing_certificates,
            "{parent} signed {child} but is no authority; reissue it with CA:TRUE and the key usage keyCertSign"
        );
        require!(
            parent.extensions.path_len_max.is_none_or(|most| self.path.len() - 1 <= most as usize),
            "{parent} has more authorities below it than its pathlen allows; reissue it with a larger one"
        );
        Ok(())
    }

    fn check_constraints(&self, anchor: &Certificate) -> Result<(), Error> {
        if !self.path.iter().chain([&anchor]).any(|link| link.extensions.has_constraints) {
            return Ok(());
        }
        let mut rules = X509VerifyParam::new()?;
        rules.set_flags(X509VerifyFlags::PARTIAL_CHAIN | X509VerifyFlags::POLICY_CHECK)?;
        rules.set_hostflags(X509CheckFlags::NEVER_CHECK_SUBJECT);
        let (mut store, mut between) = (X509StoreBuilder::new()?, Stack::new()?);
        store.set_param(&rules)?;
        store.add_cert(anchor.x509.clone())?;
        self.path[1..].iter().try_for_each(|link| between.push(link.x509.clone()))?;
        let leaf = self.path[0];
        let (holds, cause) =
            X509StoreContext::new()?.init(&store.build(), &leaf.x509, &between, |context| {
                Ok((context.verify_cert()?, context.error()))
            })?;
        require!(holds, "{leaf} breaks a constraint of its authority ({cause}); reissue it within that");
        Ok(())
    }
}

fn check_digest(certificate: &Certificate) -> Result<(), Error> {
    let algorithm = certificate.x509.signature_algorithm().object();
    let digest = algorithm.nid().signature_algorithms().map(|parts| parts.digest);
    let names_no_digest = [Id::RSA_PSS, Id::ED25519].contains(&Id::from_raw(algorithm.nid().as_raw()));
    require!(
        matches!(digest, Some(Nid::SHA256 | Nid::SHA384 | Nid::SHA512)) || names_no_digest,
        "{certificate} is signed with the insecure algorithm {algorithm}; reissue it with SHA-256"
    );
    Ok(())
}

fn is_same(a: &X509NameRef, b: &X509NameRef) -> bool {
    matches!((a.to_der(), b.to_der()), (Ok(a), Ok(b)) if a == b)
}
