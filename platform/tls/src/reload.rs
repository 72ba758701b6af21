//! Following the files as they change.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use tokio::sync::Mutex;

use crate::Error;
use crate::chain::Anchors;
use crate::files::{Contents, FromFiles, Identity, read_all};
use crate::protocol::Protocol;
use crate::revocations::Revocations;
use crate::status::{FileStatus, Monitored};
use crate::system_anchors::SystemAnchors;
use crate::tickets::TicketKey;

/// A disk that hangs must not stop new connections.
const READ_TIME_MAX: Duration = Duration::from_secs(1);

/// All that one handshake goes by.
pub struct Material {
    pub protocol: Protocol,
    pub identity: Option<Arc<Identity>>,
    /// `None` if the other end is not verified.
    pub anchors: Option<Arc<Anchors>>,
    pub revocations: Option<Arc<Revocations>>,
    pub ticket_key: TicketKey,
}

pub struct Paths {
    pub identity: Option<[PathBuf; 2]>,
    pub anchors: Trust,
    pub revocations: Option<PathBuf>,
    /// The identity may have no common name.
    pub is_nameless: bool,
}

/// By which authorities the other end is verified.
pub enum Trust {
    Unverified,
    System,
    File(PathBuf),
}

pub struct Store {
    /// Held for as long as a read takes, so that a disk that hangs costs one thread.
    sources: Arc<Mutex<Sources>>,
    latest: Arc<RwLock<Arc<Material>>>,
}

/// Each follows its own files, so that a damaged revocation list does not hold up a renewal.
struct Sources {
    protocol: Protocol,
    is_nameless: bool,
    identity: Option<Source<Identity, 2>>,
    anchors: Option<Source<Anchors, 1>>,
    system_anchors: Option<SystemAnchors>,
    revocations: Option<Source<Revocations, 1>>,
}

struct Source<T, const N: usize> {
    paths: [PathBuf; N],
    /// Contents are compared, not times, which a quick rewrite or a swapped link can leave the same.
    last_read: Result<[Contents; N], Error>,
    last_good: Arc<T>,
    /// Whether `last_read` could not be used.
    is_stale: bool,
}

impl Trust {
    pub fn new(verifies: bool, ca_file: Option<&Path>) -> Trust {
        match ca_file {
            _ if !verifies => Trust::Unverified,
            Some(file) => Trust::File(file.to_owned()),
            None => Trust::System,
        }
    }
}

impl Store {
    pub fn load(paths: Paths, protocol: Protocol) -> Result<Store, Error> {
        let sources = Sources {
            protocol,
            is_nameless: paths.is_nameless,
            identity: paths.identity.map(Source::load).transpose()?,
            system_anchors: matches!(paths.anchors, Trust::System).then(SystemAnchors::load),
            anchors: match paths.anchors {
                Trust::File(path) => Some(Source::load([path])?),
                Trust::System | Trust::Unverified => None,
            },
            revocations: paths.revocations.map(|path| Source::load([path])).transpose()?,
        };
        Ok(Store {
            latest: Arc::new(RwLock::new(sources.material()?)),
            sources: Arc::new(Mutex::new(sources)),
        })
    }

    /// What the files hold now, or the last that they held that was whole.
    pub async fn current(&self) -> Arc<Material> {
        let refresh = async {
            let (mut sources, latest) =
                (Arc::clone(&self.sources).lock_owned().await, Arc::clone(&self.latest));
            tokio::task::spawn_blocking(move || match sources.refresh().then(|| sources.material()) {
                Some(Ok(material)) => *latest.write().unwrap_or_else(PoisonError::into_inner) = material,
                Some(Err(error)) => {
                    tracing::warn!(%error, "cannot use the changed TLS files; keeping the old ones")
                }
                None => {}
            })
            .await
        };
        if tokio::time::timeout(READ_TIME_MAX, refresh).await.is_err() {
            tracing::warn!("the TLS files are slow to read; going by what they held before");
        }
        Arc::clone(&self.latest.read().unwrap_or_else(PoisonError::into_inner))
    }

    /// Reads the files first, so that a renewal shows although nobody has connected since. While the disk
    /// hangs, nothing is known.
    pub async fn files(&self) -> Vec<FileStatus> {
        self.current().await;
        let Ok(sources) = tokio::time::timeout(READ_TIME_MAX, self.sources.lock()).await else {
            return Vec::new();
        };
        let identity = sources.identity.as_ref().map(Source::status);
        let anchors = sources.anchors.as_ref().map(Source::status);
        let revocations = sources.revocations.as_ref().map(Source::status);
        [identity, anchors, revocations].into_iter().flatten().collect()
    }
}

impl Sources {
    /// Says whether anything is new.
    fn refresh(&mut self) -> bool {
        self.identity.as_mut().is_some_and(Source::refresh)
            | self.anchors.as_mut().is_some_and(Source::refresh)
            | self.system_anchors.as_mut().is_some_and(SystemAnchors::refresh)
            | self.revocations.as_mut().is_some_and(Source::refresh)
    }

    fn material(&self) -> Result<Arc<Material>, Error> {
        if let Some(identity) = self.identity.as_ref().filter(|_| self.is_nameless)
            && let Some(name) = &identity.last_good.leaf.subject.common
        {
            return Err(Error(format!(
                "{} has the common name {name:?}, and the members would take every caller for that user; use a \
                 certificate without one",
                identity.paths[0].display()
            )));
        }
        Ok(Arc::new(Material {
            protocol: self.protocol.clone(),
            identity: self.identity.as_ref().map(|source| Arc::clone(&source.last_good)),
            anchors: match &self.system_anchors {
                Some(system) => Some(Arc::clone(&system.anchors)),
                None => self.anchors.as_ref().map(|source| Arc::clone(&source.last_good)),
            },
            ticket_key: TicketKey::default(),
            revocations: self.revocations.as_ref().map(|source| Arc::clone(&source.last_good)),
        }))
    }
}

impl<T: FromFiles<N> + Monitored, const N: usize> Source<T, N> {
    fn status(&self) -> FileStatus {
        self.last_good.status(&self.paths[0], self.is_stale)
    }

    fn load(paths: [PathBuf; N]) -> Result<Self, Error> {
        let contents = read_all(paths.each_ref().map(PathBuf::as_path))?;
        Ok(Source {
            last_good: Arc::new(T::parse(&contents)?),
            last_read: Ok(contents),
            is_stale: false,
            paths,
        })
    }

    fn refresh(&mut self) -> bool {
        let paths: [&Path; N] = self.paths.each_ref().map(PathBuf::as_path);
        let read = read_all(paths);
        if read == self.last_read {
            return false;
        }
        self.last_read = read;
        // A start passes over a damaged block. Here that would drop what the file held a moment ago.
        let parse_whole = |files: &[Contents; N]| {
            files.iter().try_for_each(Contents::require_whole)?;
            T::parse(files)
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
