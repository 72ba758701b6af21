//! Path building: searches for a valid chain from a certificate up to a trusted one, by Go's rules.
//!
//! The `webpki` crate would refuse set-ups that work with etcd: a certificate of version 1, an
//! authority that is its own leaf, `anyExtendedKeyUsage`, and critical policies.

use std::path::PathBuf;

use crate::certificate::{Certificate, KeyPurpose};
use crate::{Error, constraints, require};

/// How many signatures one search may check. This bounds the work that an untrusted set of certificates can
/// cause.
const SIGNATURES_MAX: usize = 100;

/// The trusted certificates. Each is trusted in its own right, whoever signed it.
pub struct Anchors {
    pub file: PathBuf,
    pub certificates: Vec<Certificate>,
}

/// A depth-first search for a path to an anchor.
struct PathSearch<'a> {
    anchors: &'a Anchors,
    intermediates: &'a [Certificate],
    usage: KeyPurpose,
    /// The certificates on the current path, from the leaf upwards.
    path: Vec<&'a Certificate>,
    signatures_left: usize,
}

impl Anchors {
    /// Succeeds if `leaf` is fit for `usage`, and is an anchor itself or has a valid path to one.
    pub fn verify(
        &self,
        leaf: &Certificate,
        intermediates: &[Certificate],
        usage: KeyPurpose,
    ) -> Result<(), Error> {
        leaf.check(usage)?;
        if self.certificates.iter().any(|anchor| anchor == leaf) {
            return Ok(());
        }
        PathSearch { anchors: self, intermediates, usage, path: Vec::new(), signatures_left: SIGNATURES_MAX }
            .find_issuer(leaf)
    }
}

impl<'a> PathSearch<'a> {
    /// Tries each possible issuer of `child`, anchors first, until one completes a valid path. If none does,
    /// the error is the last that an issuer gave, or else that the authority is unknown.
    fn find_issuer(&mut self, child: &'a Certificate) -> Result<(), Error> {
        let scheme = child.signature_scheme()?;
        let mut verdict = Err(Error(format!(
            "{child} is signed by an unknown authority, {:?}; add that to {}, or reissue the certificate from one there",
            child.issuer.text,
            self.anchors.file.display()
        )));
        self.path.push(child);
        let anchors = self.anchors.certificates.iter().map(|anchor| (anchor, true));
        for (parent, is_anchor) in anchors.chain(self.intermediates.iter().map(|other| (other, false))) {
            let is_candidate = parent.subject.der == child.issuer.der && !self.path.contains(&parent);
            if verdict.is_ok() || !is_candidate || self.signatures_left == 0 {
                continue;
            }
            self.signatures_left -= 1;
            match parent.key() {
                Ok(key) if key.verify(scheme, &child.signed, &child.signature) => {
                    verdict = self.continue_through(parent, child, is_anchor);
                }
                Ok(_) => {}
                Err(unusable) => verdict = Err(unusable),
            }
        }
        self.path.pop();
        verdict
    }

    /// Completes the path through `parent`, whose signature on `child` has been verified.
    fn continue_through(
        &mut self,
        parent: &'a Certificate,
        child: &Certificate,
        is_anchor: bool,
    ) -> Result<(), Error> {
        self.check_link(parent, child, is_anchor)?;
        if is_anchor { check_constraints(&self.path, parent) } else { self.find_issuer(parent) }
    }

    /// Checks that `parent` is valid, and is allowed to have issued `child` at this height of the path.
    fn check_link(&self, parent: &Certificate, child: &Certificate, is_anchor: bool) -> Result<(), Error> {
        parent.check(self.usage)?;
        let predates_extensions = is_anchor && !parent.is_version_3;
        require!(
            (parent.as_issuer.is_ca || predates_extensions) && !parent.as_issuer.forbids_signing_certificates,
            "{parent} signed {child} but is no authority; reissue it with CA:TRUE and the key usage keyCertSign"
        );
        require!(
            parent.as_issuer.path_len_max.is_none_or(|most| self.path.len() - 1 <= most as usize),
            "{parent} has more authorities below it than its pathlen allows; reissue it with a larger one"
        );
        Ok(())
    }
}

/// Checks the name and policy constraints of a whole chain. `path` goes from the leaf up to the certificate
/// that `anchor` signed.
fn check_constraints(path: &[&Certificate], anchor: &Certificate) -> Result<(), Error> {
    for (height, authority) in path.iter().chain([&anchor]).enumerate() {
        let Some(constraints) = &authority.as_issuer.name_constraints else { continue };
        for below in &path[..height] {
            if let Some(name) = constraints.first_breach(&below.names) {
                return Err(Error(format!(
                    "{below} has the name {name:?}, which breaks a name constraint of {authority}; reissue it without"
                )));
            }
        }
    }
    let downwards = path.iter().rev().map(|link| (&link.policies, link.subject.der == link.issuer.der));
    require!(
        constraints::policies_hold(downwards),
        "{} breaks a policy constraint of its authorities; reissue it with one of their certificatePolicies",
        path[0]
    );
    Ok(())
}
