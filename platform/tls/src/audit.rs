//! Checks a member's own certificates as others will, so that the operator learns of a problem before a
//! connection fails.

use std::path::{Path, PathBuf};

use x509_parser::time::ASN1Time;

use crate::certificate::{Certificate, KeyPurpose};
use crate::chain::Anchors;
use crate::files::{FromFiles, TlsIdentity};
use crate::revocations::RevocationLists;
use crate::settings::TlsSettings;
use crate::status::first_expiry;
use crate::verify::{AllowedNames, check_host};
use crate::{Error, RemoteKind, Stream};

const DAY_SECS: i64 = 24 * 60 * 60;

/// The findings about one certificate.
pub struct Audit {
    pub file: PathBuf,
    /// `server` or `client`.
    pub role: &'static str,
    /// The days until it expires, or an intermediate that is sent along with it does.
    pub days_left: i32,
    /// Why nobody will accept it.
    pub fault: Option<Error>,
    /// Why some may not accept it. This is not certain, since others can have their own authorities, and
    /// other names for this member.
    pub doubts: Vec<Error>,
}

/// Audits each certificate that this side presents. `hosts` are the names that the member advertises.
pub fn audit(settings: &TlsSettings, remote_kind: RemoteKind, hosts: &[&str]) -> Result<Vec<Audit>, Error> {
    let mut shown = vec![(KeyPurpose::Server, (settings.cert_file.clone(), settings.key_file.clone()))];
    if remote_kind == RemoteKind::Peers && settings.demands_certificates() {
        shown.push((KeyPurpose::Client, settings.dialing_files()));
    }
    let mut audits = Vec::new();
    for (usage, files) in shown {
        if let (Some(cert), Some(key)) = files {
            audits.push(audit_one([&cert, &key], usage, settings, remote_kind, hosts)?);
        }
    }
    Ok(audits)
}

fn audit_one(
    files: [&Path; 2],
    usage: KeyPurpose,
    settings: &TlsSettings,
    remote_kind: RemoteKind,
    hosts: &[&str],
) -> Result<Audit, Error> {
    let TlsIdentity { leaf, intermediates, .. } = TlsIdentity::load(files)?;
    let days_left = days_until_one_expires(intermediates.iter().chain([&leaf]));
    let role = if usage == KeyPurpose::Server { "server" } else { "client" };
    let mut audit = Audit {
        file: files[0].to_owned(),
        role,
        days_left,
        fault: leaf.check(usage).err(),
        doubts: Vec::new(),
    };
    if settings.auto_tls {
        // Peers do not verify a self-signed certificate, but some clients may.
        let fault = audit.fault.take();
        if remote_kind == RemoteKind::Clients
            && let Some(fault) = fault
        {
            audit.doubts.push(fault);
        }
        return Ok(audit);
    }
    if usage == KeyPurpose::Server {
        audit.doubts.extend(hosts.iter().filter_map(|host| check_host(&leaf, host).err()));
        if let Some(file) = &settings.trusted_ca_file {
            let trusted = Anchors::load([file])?.certificates;
            let unusable = trusted.iter().filter_map(|anchor| anchor.key().err());
            audit.doubts.extend(unusable.map(|cause| Error(format!("in {}, {cause}", file.display()))));
        }
    }
    // Members are nearly always configured alike, so this member's rules stand in for those of its peers.
    if remote_kind == RemoteKind::Peers && audit.fault.is_none() {
        if let Some(file) = &settings.trusted_ca_file {
            let anchors = Anchors::load([file])?;
            if let Err(doubt) = anchors.verify(&leaf, &intermediates, usage) {
                audit.doubts.push(doubt);
            }
        }
        if let Some(file) = &settings.crl_file {
            audit.fault = RevocationLists::load([file])?.check(&leaf).err();
        }
        if let Err(doubt) = AllowedNames::of(settings).check(&leaf) {
            audit.doubts.push(doubt);
        }
    }
    Ok(audit)
}

/// The same as [`Audit::days_left`], for what a server has shown. It is negative once that has expired.
pub fn days_left<S>(to_server: &Stream<S>) -> Result<i32, Error> {
    let shown = to_server.get_ref().1.peer_certificates().into_iter().flatten();
    let shown = shown.map(|der| Certificate::parse(der)).collect::<Result<Vec<_>, _>>()?;
    Ok(days_until_one_expires(shown.iter()))
}

fn days_until_one_expires<'a>(chain: impl Iterator<Item = &'a Certificate>) -> i32 {
    let now = ASN1Time::now().timestamp();
    let days = first_expiry(chain).map(|expiry| (expiry - now).div_euclid(DAY_SECS));
    days.and_then(|days| days.try_into().ok()).unwrap_or(i32::MAX)
}
