//! What others will think of this member's own certificates.

use std::path::{Path, PathBuf};

use openssl::asn1::Asn1Time;

use crate::certificate::Usage;
use crate::chain::Anchors;
use crate::files::{FromFiles, Identity, Revocations};
use crate::settings::TlsSettings;
use crate::verify::{Allowed, check_host};
use crate::{Audience, Error};

pub struct Audit {
    pub file: PathBuf,
    /// `server` or `client`.
    pub role: &'static str,
    /// Until it expires, or an authority that is sent along with it does.
    pub days_left: i32,
    /// Why nobody will accept it.
    pub fault: Option<Error>,
    /// Why some may not. Others can have their own authorities, and other names for this member.
    pub doubts: Vec<Error>,
}

/// Of each certificate that this side shows. `hosts` are the names that it advertises.
pub fn audit(settings: &TlsSettings, audience: Audience, hosts: &[&str]) -> Result<Vec<Audit>, Error> {
    let mut shown = vec![(Usage::Server, (settings.cert_file.clone(), settings.key_file.clone()))];
    if audience == Audience::Peers && settings.demands_certificates() {
        shown.push((Usage::Client, settings.dialing_files()));
    }
    let given = shown.into_iter().filter_map(|(usage, (cert, key))| Some((usage, cert?, key?)));
    given.map(|(usage, cert, key)| audit_one([&cert, &key], usage, settings, audience, hosts)).collect()
}

fn audit_one(
    files: [&Path; 2],
    usage: Usage,
    settings: &TlsSettings,
    audience: Audience,
    hosts: &[&str],
) -> Result<Audit, Error> {
    let Identity { leaf, intermediates, .. } = Identity::load(files)?;
    let (now, mut days_left) = (Asn1Time::days_from_now(0)?, i32::MAX);
    for link in intermediates.iter().chain([&leaf]) {
        days_left = days_left.min(now.diff(link.x509.not_after())?.days);
    }
    let role = if usage == Usage::Server { "server" } else { "client" };
    let mut audit = Audit {
        file: files[0].to_owned(),
        role,
        days_left,
        fault: leaf.check(usage).err(),
        doubts: Vec::new(),
    };
    if settings.auto_tls {
        audit.doubts.extend(audit.fault.take().filter(|_| audience == Audience::Clients));
        return Ok(audit);
    }
    if usage == Usage::Server {
        audit.doubts.extend(hosts.iter().filter_map(|host| check_host(&leaf, host).err()));
    }
    // Members are nearly always set up alike, so its own rules stand for theirs.
    if audience == Audience::Peers && audit.fault.is_none() {
        if let Some(file) = &settings.trusted_ca_file {
            audit.doubts.extend(Anchors::load([file])?.verify(&leaf, &intermediates, usage).err());
        }
        if let Some(file) = &settings.crl_file {
            audit.fault = Revocations::load([file])?.check(&leaf).err();
        }
        audit.doubts.extend(Allowed::of(settings).check(&leaf).err());
    }
    Ok(audit)
}
