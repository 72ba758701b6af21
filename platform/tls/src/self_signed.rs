//! The certificates of `--auto-tls` and `--peer-auto-tls`, in the files and the form that etcd gives them.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{ECDSA_P521_SHA512_ASN1_SIGNING, EcdsaKeyPair};
use pem::{EncodeConfig, LineEnding, Pem};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};

use crate::settings::TlsSettings;
use crate::{Error, RemoteKind};

/// The longest lifetime. A certificate cannot express a year past 9999.
const YEARS_MAX: u64 = 5000;
const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);

pub struct SelfSigned {
    dir: PathBuf,
    cert_file: PathBuf,
    key_file: PathBuf,
}

impl SelfSigned {
    pub fn in_dir(dir: &Path) -> SelfSigned {
        SelfSigned { dir: dir.to_owned(), cert_file: dir.join("cert.pem"), key_file: dir.join("key.pem") }
    }

    /// Whether both files exist. Files that cannot be examined count as present, so that they are reported
    /// and not replaced.
    pub fn exists(&self) -> bool {
        [&self.cert_file, &self.key_file].iter().all(|file| file.try_exists().unwrap_or(true))
    }

    /// The settings with this certificate in place of any other. As in etcd, nothing is verified then, and so
    /// the CA, the CRL and the allowed names are dropped.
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

    pub fn create(&self, hosts: &[&str], years: u64, remote_kind: RemoteKind) -> Result<(), Error> {
        let [certificate, key] = generate(hosts, YEAR * years.min(YEARS_MAX) as u32, remote_kind)
            .map_err(|cause| {
                Error(format!("cannot make a certificate for {hosts:?}: {cause}; check the URLs"))
            })?
            .map(|block| pem::encode_config(&block, EncodeConfig::new().set_line_ending(LineEnding::LF)));
        let write = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
            // The old certificate is removed first, so that there are never two files that do not match.
            if let Err(cause) = fs::remove_file(&self.cert_file)
                && self.cert_file.exists()
            {
                return Err(cause);
            }
            self.write(&self.key_file, key.as_bytes(), 0o600)?;
            self.write(&self.cert_file, certificate.as_bytes(), 0o644)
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

/// Returns a new certificate and its key.
fn generate(
    hosts: &[&str],
    lifetime: Duration,
    remote_kind: RemoteKind,
) -> Result<[Pem; 2], Box<dyn std::error::Error>> {
    let names = hosts.iter().map(|host| if host.is_empty() { "localhost" } else { host }.to_owned());
    let mut fields = CertificateParams::new(Vec::from_iter(names))?;
    let now = SystemTime::now();
    fields.not_before = now.into();
    fields.not_after = (now + lifetime).into();
    fields.distinguished_name = DistinguishedName::new();
    fields.distinguished_name.push(DnType::OrganizationName, "etcd");
    fields.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    fields.key_usages =
        vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyEncipherment, KeyUsagePurpose::CrlSign];
    fields.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    if remote_kind == RemoteKind::Peers {
        fields.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth);
    }
    let key = EcdsaKeyPair::generate(&ECDSA_P521_SHA512_ASN1_SIGNING)?;
    let certificate = fields.self_signed(&KeyPair::try_from(key.to_pkcs8v1()?.as_ref())?)?;
    Ok([
        Pem::new("CERTIFICATE", certificate.der().as_ref()),
        Pem::new("EC PRIVATE KEY", key.private_key().as_der()?.as_ref()),
    ])
}
