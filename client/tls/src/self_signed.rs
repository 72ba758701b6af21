//! The certificates of `--auto-tls` and `--peer-auto-tls`, in the files and the form that etcd gives them.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use openssl::asn1::Asn1Time;
use openssl::bn::{BigNum, MsbOption};
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::PKey;
use openssl::x509::extension::{BasicConstraints, ExtendedKeyUsage, KeyUsage, SubjectAlternativeName};
use openssl::x509::{X509, X509Name};

use crate::settings::TlsSettings;
use crate::{Audience, Error};

/// A certificate cannot say a year past 9999.
const YEARS_MAX: u64 = 5000;

pub struct SelfSigned {
    dir: PathBuf,
    cert_file: PathBuf,
    key_file: PathBuf,
}

impl SelfSigned {
    pub fn in_dir(dir: &Path) -> SelfSigned {
        SelfSigned { dir: dir.to_owned(), cert_file: dir.join("cert.pem"), key_file: dir.join("key.pem") }
    }

    /// Files that cannot be looked at count as present, so that they are reported and not replaced.
    pub fn exists(&self) -> bool {
        [&self.cert_file, &self.key_file].iter().all(|file| file.try_exists().unwrap_or(true))
    }

    /// As in etcd, nothing is verified then, and of the settings only versions and suites remain.
    pub fn replacing(&self, settings: TlsSettings) -> TlsSettings {
        let exists = self.exists();
        TlsSettings {
            cert_file: exists.then(|| self.cert_file.clone()),
            key_file: exists.then(|| self.key_file.clone()),
            client_cert_file: None,
            client_key_file: None,
            trusted_ca_file: None,
            client_cert_auth: false,
            crl_file: None,
            allowed_cns: Vec::new(),
            allowed_hostnames: Vec::new(),
            ..settings
        }
    }

    pub fn create(&self, hosts: &[&str], years: u64, audience: Audience) -> Result<(), Error> {
        let (certificate, key) = generate(hosts, 365 * years.min(YEARS_MAX) as u32, audience)?;
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
            // At no moment are there two files that do not match.
            fs::remove_file(&self.cert_file)
                .or_else(|cause| if self.cert_file.exists() { Err(cause) } else { Ok(()) })?;
            self.write(&self.key_file, &key, 0o600)?;
            self.write(&self.cert_file, &certificate, 0o644)
        };
        write().map_err(|cause| {
            Error(format!(
                "cannot write a certificate to {}: {cause}; check the owner and the free space",
                self.dir.display()
            ))
        })?;
        tracing::info!(path = %self.cert_file.display(), "created a self-signed certificate");
        Ok(())
    }

    fn write(&self, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
        let unfinished = path.with_extension("tmp");
        let mut file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(mode).open(&unfinished)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(unfinished, path)?;
        File::open(&self.dir)?.sync_all()
    }
}

/// The certificate and the key, in PEM.
fn generate(hosts: &[&str], days: u32, audience: Audience) -> Result<(Vec<u8>, Vec<u8>), ErrorStack> {
    let key = PKey::from_ec_key(EcKey::generate(&*EcGroup::from_curve_name(Nid::SECP521R1)?)?)?;
    let (mut name, mut serial) = (X509Name::builder()?, BigNum::new()?);
    name.append_entry_by_nid(Nid::ORGANIZATIONNAME, "etcd")?;
    serial.rand(127, MsbOption::ONE, false)?;
    let (name, mut certificate) = (name.build(), X509::builder()?);
    certificate.set_version(2)?;
    certificate.set_serial_number(&*serial.to_asn1_integer()?)?;
    certificate.set_subject_name(&name)?;
    certificate.set_issuer_name(&name)?;
    certificate.set_not_before(&*Asn1Time::days_from_now(0)?)?;
    certificate.set_not_after(&*Asn1Time::days_from_now(days)?)?;
    certificate.set_pubkey(&key)?;

    let (mut usages, mut names) = (ExtendedKeyUsage::new(), SubjectAlternativeName::new());
    usages.server_auth();
    if audience == Audience::Peers {
        usages.client_auth();
    }
    for host in hosts {
        match host.parse::<IpAddr>() {
            Ok(_) => names.ip(host),
            Err(_) => names.dns(if host.is_empty() { "localhost" } else { host }),
        };
    }
    certificate.append_extension(
        KeyUsage::new().critical().digital_signature().key_encipherment().crl_sign().build()?,
    )?;
    certificate.append_extension(usages.build()?)?;
    certificate.append_extension(BasicConstraints::new().critical().ca().build()?)?;
    certificate.append_extension(names.build(&certificate.x509v3_context(None, None))?)?;
    certificate.sign(&key, MessageDigest::sha512())?;
    Ok((certificate.build().to_pem()?, key.ec_key()?.private_key_to_pem()?))
}
