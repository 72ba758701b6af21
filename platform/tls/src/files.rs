//! Reads certificates and keys from their files. Reading is apart from parsing, so that `reload` can compare
//! contents and parse only what has changed.

use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use pem::Pem;

use crate::certificate::Certificate;
use crate::chain::Anchors;
use crate::encoding::pem_blocks;
use crate::keys::PrivateKey;
use crate::{Error, require};

const FILE_BYTES_MAX: u64 = 64 << 20;

#[derive(PartialEq, Eq)]
pub struct FileContents {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
}

/// A value that is parsed from `N` files.
pub trait FromFiles<const N: usize>: Sized {
    fn parse(files: &[FileContents; N]) -> Result<Self, Error>;

    fn load(paths: [&Path; N]) -> Result<Self, Error> {
        Self::parse(&read_all(paths)?)
    }
}

/// The certificates that this end presents, and the private key of the leaf.
pub struct TlsIdentity {
    pub leaf: Certificate,
    pub intermediates: Vec<Certificate>,
    pub key: Arc<PrivateKey>,
}

pub fn read_all<const N: usize>(paths: [&Path; N]) -> Result<[FileContents; N], Error> {
    let mut all = paths.map(|path| FileContents { path: path.to_owned(), bytes: Vec::new() });
    for FileContents { path, bytes } in &mut all {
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

impl FileContents {
    /// Fails if a PEM block cannot be read, as in a file that is still being written.
    pub fn require_whole(&self) -> Result<(), Error> {
        match pem_blocks(&self.bytes).into_iter().find_map(Result::err) {
            Some(cause) => Err(self.damaged(cause)),
            None => Ok(()),
        }
    }

    /// The contents of the readable PEM blocks that have one of these labels.
    pub fn blocks(&self, labels: &[&str]) -> Vec<Vec<u8>> {
        let blocks = pem_blocks(&self.bytes).into_iter().flatten();
        blocks.filter(|block| labels.contains(&block.tag())).map(Pem::into_contents).collect()
    }

    pub fn damaged(&self, cause: impl Display) -> Error {
        Error(format!("{} is cut short or damaged ({cause}); write it again", self.path.display()))
    }

    /// The file's certificates, of which there is at least one. As in etcd, a damaged PEM block is skipped if
    /// others can be read.
    fn certificates(&self) -> Result<Vec<Certificate>, Error> {
        let path = self.path.display();
        let blocks = self.blocks(&["CERTIFICATE", "X509 CERTIFICATE"]);
        match self.require_whole() {
            Err(error) if blocks.is_empty() => return Err(error),
            Err(error) => tracing::warn!(%error, "using only the certificates that can be read"),
            Ok(()) => {}
        }
        let parse = |der: &Vec<u8>| Certificate::parse(der).map_err(|cause| self.damaged(cause));
        let all = blocks.iter().map(parse).collect::<Result<Vec<_>, _>>()?;
        require!(
            !all.is_empty(),
            "{path} holds no certificate in PEM form; if it is DER, convert it with `openssl x509 -inform der`"
        );
        Ok(all)
    }
}

/// The files are in the order `[certificate, key]`.
impl FromFiles<2> for TlsIdentity {
    fn parse([certificates, key]: &[FileContents; 2]) -> Result<TlsIdentity, Error> {
        let cert_file = certificates.path.display();
        let key_file = key.path.display();
        let mut intermediates = certificates.certificates()?;
        let leaf = intermediates.remove(0);
        let public = leaf.key().map_err(|cause| Error(format!("{cert_file}: {cause}")))?;
        let key = PrivateKey::from_pem(&key.bytes).ok_or_else(|| {
            Error(format!(
                "{key_file} holds no private key of a supported kind in PEM form; if it has a \
                 passphrase, remove that with `openssl pkey`"
            ))
        })?;
        require!(
            public == key.public(),
            "the private key in {key_file} does not match the first certificate in {cert_file}; give the key that it was issued for"
        );
        if let Err(cause) = leaf.check_dates() {
            tracing::warn!(path = %cert_file, error = %cause, "others will refuse this certificate");
        }
        Ok(TlsIdentity { leaf, intermediates, key: Arc::new(key) })
    }
}

impl FromFiles<1> for Anchors {
    fn parse([bundle]: &[FileContents; 1]) -> Result<Anchors, Error> {
        Ok(Anchors { file: bundle.path.clone(), certificates: bundle.certificates()? })
    }
}
