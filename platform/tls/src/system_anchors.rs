//! The authorities that the system trusts, found where Go finds them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pem::Pem;

use crate::certificate::Certificate;
use crate::chain::Anchors;
use crate::encoding::pem_blocks;
use crate::files::read_all;

/// The first of these bundles that can be read is used, unless `SSL_CERT_FILE` names another.
const BUNDLES: [&str; 6] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/pki/tls/cacert.pem",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
/// Every file in these directories is used too, unless `SSL_CERT_DIR` lists others.
const DIRECTORIES: [&str; 2] = ["/etc/ssl/certs", "/etc/pki/tls/certs"];
/// The files are read at most this often. There are hundreds, which is too many to read for each connection.
const READ_INTERVAL: Duration = Duration::from_secs(1);

pub struct SystemAnchors {
    pub anchors: Arc<Anchors>,
    /// The same certificates in DER, with those that cannot be parsed.
    found: BTreeSet<Vec<u8>>,
    read_at: Instant,
}

impl SystemAnchors {
    /// As in Go, anything that is not a certificate is skipped, since these files are not the user's to
    /// repair.
    pub fn load() -> SystemAnchors {
        let found = read_certificates();
        SystemAnchors { anchors: parse(&found), found, read_at: Instant::now() }
    }

    /// Reads the files again if that is due, and returns whether the authorities have changed.
    pub fn refresh(&mut self) -> bool {
        if self.read_at.elapsed() < READ_INTERVAL {
            return false;
        }
        let found = read_certificates();
        self.read_at = Instant::now();
        // Finding nothing is more likely a passing fault, such as a lack of descriptors, than a decision.
        if found == self.found || found.is_empty() {
            return false;
        }
        self.anchors = parse(&found);
        self.found = found;
        true
    }
}

fn read_certificates() -> BTreeSet<Vec<u8>> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    let bundles = match variable("SSL_CERT_FILE") {
        Some(file) => vec![PathBuf::from(file)],
        None => BUNDLES.map(PathBuf::from).to_vec(),
    };
    let directories = match variable("SSL_CERT_DIR") {
        Some(list) => std::env::split_paths(&list).collect(),
        None => DIRECTORIES.map(PathBuf::from).to_vec(),
    };

    let mut found = BTreeSet::new();
    found.extend(bundles.iter().find_map(|bundle| certificates_in(bundle)).unwrap_or_default());
    for directory in directories {
        let Ok(entries) = std::fs::read_dir(directory) else { continue };
        for path in entries.flatten().map(|entry| entry.path()) {
            // Opening a named pipe would block.
            if path.is_file() {
                found.extend(certificates_in(&path).unwrap_or_default());
            }
        }
    }
    found
}

fn certificates_in(path: &Path) -> Option<Vec<Vec<u8>>> {
    let [file] = read_all([path]).ok()?;
    let blocks = pem_blocks(&file.bytes).into_iter().flatten();
    Some(blocks.filter(|block| block.tag() == "CERTIFICATE").map(Pem::into_contents).collect())
}

fn parse(found: &BTreeSet<Vec<u8>>) -> Arc<Anchors> {
    let certificates = found.iter().filter_map(|der| Certificate::parse(der).ok()).collect();
    Arc::new(Anchors { file: "the system's authorities".into(), certificates })
}
