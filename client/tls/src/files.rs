//! Certificates, keys and revocation lists, as they are kept on disk.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use openssl::pkey::{PKey, Private};
use openssl::x509::{X509, X509Crl};

use crate::certificate::Certificate;
use crate::chain::Anchors;
use crate::{Error, require};

const FILE_BYTES_MAX: u64 = 64 << 20;

#[derive(PartialEq, Eq)]
pub struct Contents {
    path: PathBuf,
    bytes: Vec<u8>,
}

/// What is made from `N` files.
pub trait FromFiles<const N: usize>: Sized {
    fn parse(files: &[Contents; N]) -> Result<Self, Error>;

    fn load(paths: [&Path; N]) -> Result<Self, Error> {
        Self::parse(&read_all(paths)?)
    }
}

/// What this end shows of itself.
pub struct Identity {
    pub leaf: Certificate,
    pub intermediates: Vec<Certificate>,
    pub key: PKey<Private>,
}

/// As in etcd, the list is believed for being in its file: its signature and dates are not looked at.
pub struct Revocations {
    file: PathBuf,
    serials: HashSet<Vec<u8>>,
}

pub fn read_all<const N: usize>(paths: [&Path; N]) -> Result<[Contents; N], Error> {
    let mut all = paths.map(|path| Contents { path: path.to_owned(), bytes: Vec::new() });
    for Contents { path, bytes } in &mut all {
        let read = File::open(&path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(bytes));
        let path = path.display();
        let len = read
            .map_err(|cause| Error(format!("cannot read {path}: {cause}; check the path and its owner")))?;
        require!(
            len as u64 <= FILE_BYTES_MAX,
            "{path} is larger than {FILE_BYTES_MAX} bytes; check the path"
        );
    }
    Ok(all)
}

/// From PEM, in PKCS#1, PKCS#8 or SEC1 form. It never asks for a passphrase.
pub fn private_key(pem: &[u8]) -> Option<PKey<Private>> {
    PKey::private_key_from_pem_callback(pem, |_| Ok(0)).ok()
}

impl Contents {
    fn certificates(&self) -> Result<Vec<Certificate>, Error> {
        let path = self.path.display();
        let all = X509::stack_from_pem(&self.bytes).map_err(Error::from);
        let all = all.and_then(|all| all.into_iter().map(Certificate::new).collect::<Result<Vec<_>, _>>());
        let all =
            all.map_err(|cause| Error(format!("{path} is cut short or damaged ({cause}); write it again")))?;
        require!(
            !all.is_empty(),
            "{path} holds no certificate in PEM form; if it is DER, convert it with `openssl x509 -inform der`"
        );
        Ok(all)
    }
}

impl FromFiles<2> for Identity {
    fn parse([certificates, key]: &[Contents; 2]) -> Result<Identity, Error> {
        let (cert_file, key_file) = (certificates.path.display(), key.path.display());
        let mut intermediates = certificates.certificates()?;
        let leaf = intermediates.remove(0);
        leaf.check_key().map_err(|cause| Error(format!("{cert_file}: {cause}")))?;
        let key = private_key(&key.bytes).ok_or_else(|| {
            Error(format!("{key_file} holds no private key in PEM form; if it has a passphrase, remove that with `openssl pkey`"))
        })?;
        require!(
            leaf.x509.public_key()?.public_eq(&key),
            "the private key in {key_file} does not match the first certificate in {cert_file}; give the key that it was issued for"
        );
        if let Err(cause) = leaf.check_dates() {
            tracing::warn!(path = %cert_file, error = %cause, "others will refuse this certificate");
        }
        Ok(Identity { leaf, intermediates, key })
    }
}

impl FromFiles<1> for Anchors {
    fn parse([bundle]: &[Contents; 1]) -> Result<Anchors, Error> {
        Ok(Anchors { file: bundle.path.clone(), certificates: bundle.certificates()? })
    }
}

/// The file given, or else the system's.
pub fn anchors_file(given: Option<&Path>) -> PathBuf {
    let system = || openssl_probe::probe().cert_file.unwrap_or("/etc/ssl/certs/ca-certificates.crt".into());
    given.map_or_else(system, Path::to_owned)
}

impl FromFiles<1> for Revocations {
    fn parse([Contents { path, bytes }]: &[Contents; 1]) -> Result<Revocations, Error> {
        let list = X509Crl::from_der(bytes).or_else(|_| X509Crl::from_pem(bytes)).map_err(|_| {
            Error(format!("{} holds no revocation list in DER or PEM form; write it again", path.display()))
        })?;
        let serials =
            list.get_revoked().into_iter().flatten().map(|entry| Ok(entry.serial_number().to_bn()?.to_vec()));
        Ok(Revocations { file: path.clone(), serials: serials.collect::<Result<_, Error>>()? })
    }
}

impl Revocations {
    pub fn check(&self, certificate: &Certificate) -> Result<(), Error> {
        let serial = certificate.x509.serial_number().to_bn()?;
        require!(
            !self.serials.contains(&serial.to_vec()),
            "{certificate} with serial {} is revoked in {}; issue a new one",
            serial.to_hex_str()?,
            self.file.display()
        );
        Ok(())
    }
}
