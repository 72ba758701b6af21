//! Reloads the TLS files before each handshake. If a changed file cannot be used, what it held before stays
//! in force.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use tokio::sync::Mutex;

use crate::Error;
use crate::chain::Anchors;
use crate::files::{FileContents, FromFiles, TlsIdentity, read_all};
use crate::material::{TicketKey, TlsMaterial};
use crate::protocol::TlsProtocol;
use crate::revocations::RevocationLists;
use crate::status::{FileStatus, Monitored};
use crate::system_anchors::SystemAnchors;

/// How long a handshake waits for the files. A disk that hangs must not stop new connections.
const READ_TIME_MAX: Duration = Duration::from_secs(1);

pub struct TlsPaths {
    /// The files of what this end presents, in the order `[certificate, key]`.
    pub identity: Option<[PathBuf; 2]>,
    pub anchors: Trust,
    pub revocations: Option<PathBuf>,
    /// Whether an identity with a common name is refused.
    pub refuses_common_name: bool,
}

/// The authorities by which the other end is verified.
pub enum Trust {
    Unverified,
    System,
    File(PathBuf),
}

/// Watches one side's files, and provides the current [`TlsMaterial`].
pub struct Reloader {
    /// This lock is held for as long as a read takes, so that a disk that hangs blocks only one thread.
    sources: Arc<Mutex<TlsFiles>>,
    latest: Arc<RwLock<Arc<TlsMaterial>>>,
}

/// Each field is reloaded by itself, so that a damaged revocation list does not hold up a renewal.
struct TlsFiles {
    protocol: TlsProtocol,
    refuses_common_name: bool,
    identity: Option<WatchedFiles<TlsIdentity, 2>>,
    anchors: Option<WatchedFiles<Anchors, 1>>,
    system_anchors: Option<SystemAnchors>,
    revocations: Option<WatchedFiles<RevocationLists, 1>>,
}

/// A value that is parsed from `N` files, and parsed again when they change.
struct WatchedFiles<T, const N: usize> {
    paths: [PathBuf; N],
    /// Contents are compared, not times, which a quick rewrite or a swapped link can leave the same.
    last_read: Result<[FileContents; N], Error>,
    last_good: Arc<T>,
    /// Whether `last_read` could not be used.
    is_stale: bool,
}

impl Trust {
    pub fn new(verifies: bool, ca_file: Option<&Path>) -> Trust {
        if !verifies {
            return Trust::Unverified;
        }
        match ca_file {
            Some(file) => Trust::File(file.to_owned()),
            None => Trust::System,
        }
    }
}

impl Reloader {
    pub fn load(paths: TlsPaths, protocol: TlsProtocol) -> Result<Reloader, Error> {
        let sources = TlsFiles {
            protocol,
            refuses_common_name: paths.refuses_common_name,
            identity: paths.identity.map(WatchedFiles::load).transpose()?,
            system_anchors: matches!(paths.anchors, Trust::System).then(SystemAnchors::load),
            anchors: match paths.anchors {
                Trust::File(path) => Some(WatchedFiles::load([path])?),
                Trust::System | Trust::Unverified => None,
            },
            revocations: paths.revocations.map(|path| WatchedFiles::load([path])).transpose()?,
        };
        if sources.refuses_common_name
            && let Some(identity) = &sources.identity
        {
            require_no_common_name(&identity.last_good, &identity.paths[0])?;
        }
        Ok(Reloader {
            latest: Arc::new(RwLock::new(sources.material())),
            sources: Arc::new(Mutex::new(sources)),
        })
    }

    /// The material that the files hold now, or else the last that could be used.
    pub async fn current(&self) -> Arc<TlsMaterial> {
        let refresh = async {
            let mut sources = Arc::clone(&self.sources).lock_owned().await;
            let latest = Arc::clone(&self.latest);
            let reload = move || {
                let has_changed = sources.refresh();
                if has_changed {
                    let material = sources.material();
                    *latest.write().unwrap_or_else(PoisonError::into_inner) = material;
                }
            };
            tokio::task::spawn_blocking(reload).await
        };
        if tokio::time::timeout(READ_TIME_MAX, refresh).await.is_err() {
            tracing::warn!("the TLS files are slow to read; going by what they held before");
        }
        Arc::clone(&self.latest.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// The status of each file. It reads them first, so that a renewal shows although nobody has connected
    /// since. While the disk hangs, the list is empty.
    pub async fn files(&self) -> Vec<FileStatus> {
        self.current().await;
        let Ok(sources) = tokio::time::timeout(READ_TIME_MAX, self.sources.lock()).await else {
            return Vec::new();
        };
        let identity = sources.identity.as_ref().map(WatchedFiles::status);
        let anchors = sources.anchors.as_ref().map(WatchedFiles::status);
        let revocations = sources.revocations.as_ref().map(WatchedFiles::status);
        [identity, anchors, revocations].into_iter().flatten().collect()
    }
}

impl TlsFiles {
    /// Reads all the files again, and returns whether any has new contents that can be used.
    fn refresh(&mut self) -> bool {
        let mut has_changed = false;
        if let Some(identity) = &mut self.identity {
            has_changed |= if self.refuses_common_name {
                identity.refresh_checked(require_no_common_name)
            } else {
                identity.refresh()
            };
        }
        if let Some(anchors) = &mut self.anchors {
            has_changed |= anchors.refresh();
        }
        if let Some(system_anchors) = &mut self.system_anchors {
            has_changed |= system_anchors.refresh();
        }
        if let Some(revocations) = &mut self.revocations {
            has_changed |= revocations.refresh();
        }
        has_changed
    }

    fn material(&self) -> Arc<TlsMaterial> {
        Arc::new(TlsMaterial {
            protocol: self.protocol.clone(),
            identity: self.identity.as_ref().map(|source| Arc::clone(&source.last_good)),
            anchors: match &self.system_anchors {
                Some(system) => Some(Arc::clone(&system.anchors)),
                None => self.anchors.as_ref().map(|source| Arc::clone(&source.last_good)),
            },
            ticket_key: TicketKey::default(),
            revocations: self.revocations.as_ref().map(|source| Arc::clone(&source.last_good)),
        })
    }
}

fn require_no_common_name(identity: &TlsIdentity, cert_file: &Path) -> Result<(), Error> {
    let Some(name) = &identity.leaf.subject.common else { return Ok(()) };
    Err(Error(format!(
        "{} has the common name {name:?}, and the members would take every caller for that user; use a \
         certificate without one",
        cert_file.display()
    )))
}

impl<T: FromFiles<N> + Monitored, const N: usize> WatchedFiles<T, N> {
    fn status(&self) -> FileStatus {
        self.last_good.status(&self.paths[0], self.is_stale)
    }

    fn load(paths: [PathBuf; N]) -> Result<Self, Error> {
        let contents = read_all(paths.each_ref().map(PathBuf::as_path))?;
        Ok(WatchedFiles {
            last_good: Arc::new(T::parse(&contents)?),
            last_read: Ok(contents),
            is_stale: false,
            paths,
        })
    }

    /// Reads the files again, and returns whether they have new contents that can be used.
    fn refresh(&mut self) -> bool {
        self.refresh_checked(|_, _| Ok(()))
    }

    /// Like `refresh`, but the new value must also pass `check`, which is given the path of the first file.
    fn refresh_checked(&mut self, check: fn(&T, &Path) -> Result<(), Error>) -> bool {
        let paths: [&Path; N] = self.paths.each_ref().map(PathBuf::as_path);
        let read = read_all(paths);
        if read == self.last_read {
            return false;
        }
        self.last_read = read;
        // At startup a damaged block is skipped. Here that would drop what the file held a moment ago, so all
        // blocks must be whole.
        let parse_whole = |files: &[FileContents; N]| {
            for file in files {
                file.require_whole()?;
            }
            let parsed = T::parse(files)?;
            check(&parsed, paths[0])?;
            Ok(parsed)
        };
        let parsed = self.last_read.as_ref().map_err(Error::clone).and_then(parse_whole);
        self.is_stale = parsed.is_err();
        match parsed {
            Ok(parsed) => {
                tracing::info!(path = %paths[0].display(), "reloaded a TLS file");
                self.last_good = Arc::new(parsed);
                true
            }
            Err(error) => {
                tracing::warn!(%error, "cannot reload a TLS file; keeping what it held before");
                false
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use pem::Pem;
    use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

    use super::*;
    use crate::protocol::HTTP2;

    /// Writes a self-signed certificate and its key.
    fn write_identity([cert_file, key_file]: &[PathBuf; 2], common_name: Option<&str>) {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "retcd");
        if let Some(name) = common_name {
            params.distinguished_name.push(DnType::CommonName, name);
        }
        let key = KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap();
        fs::write(cert_file, pem::encode(&Pem::new("CERTIFICATE", certificate.der().to_vec()))).unwrap();
        fs::write(key_file, pem::encode(&Pem::new("PRIVATE KEY", key.serialize_der()))).unwrap();
    }

    #[test]
    fn a_renewal_with_a_common_name_is_stale_and_holds_up_no_other_file() {
        let dir = tempfile::tempdir().unwrap();
        let identity = ["cert.pem", "key.pem"].map(|name| dir.path().join(name));
        let authority = ["ca.pem", "ca-key.pem"].map(|name| dir.path().join(name));
        write_identity(&identity, None);
        write_identity(&authority, Some("old"));
        let load = || {
            let paths = TlsPaths {
                identity: Some(identity.clone()),
                anchors: Trust::File(authority[0].clone()),
                revocations: None,
                refuses_common_name: true,
            };
            Reloader::load(paths, TlsProtocol::new(HTTP2))
        };
        let reloader = load().unwrap();
        let mut sources = reloader.sources.try_lock().unwrap();

        write_identity(&identity, Some("root"));
        assert!(!sources.refresh());
        assert!(sources.identity.as_ref().unwrap().status().is_stale);
        assert!(load().is_err_and(|error| error.to_string().contains("has the common name")));

        write_identity(&authority, Some("new"));
        assert!(sources.refresh());
        let material = sources.material();
        assert_eq!(material.identity.as_ref().unwrap().leaf.subject.common, None);
        let trusted = &material.anchors.as_ref().unwrap().certificates[0];
        assert_eq!(trusted.subject.common.as_deref(), Some("new"));
    }
}
