//! Reports for monitoring what is in force from each TLS file: when it expires, and whether it is stale.

use std::path::{Path, PathBuf};

use crate::certificate::Certificate;
use crate::chain::Anchors;
use crate::files::TlsIdentity;
use crate::revocations::RevocationLists;

#[derive(Clone, Debug)]
pub struct FileStatus {
    /// `certificate`, `ca` or `crl`.
    pub kind: &'static str,
    pub path: PathBuf,
    /// The file has changed and cannot be used, so the other fields tell of what it held before.
    pub is_stale: bool,
    /// When its first certificate expires, or its first revocation list is due for an update.
    pub expiry_unix_secs: Option<i64>,
    /// Only a file of revocation lists has this.
    pub revoked_count: Option<usize>,
}

/// The parsed contents of a TLS file, which can report a [`FileStatus`].
pub(crate) trait Monitored {
    const KIND: &'static str;

    fn expiry_unix_secs(&self) -> Option<i64>;

    fn revoked_count(&self) -> Option<usize> {
        None
    }

    fn status(&self, path: &Path, is_stale: bool) -> FileStatus {
        FileStatus {
            kind: Self::KIND,
            path: path.to_owned(),
            is_stale,
            expiry_unix_secs: self.expiry_unix_secs(),
            revoked_count: self.revoked_count(),
        }
    }
}

impl Monitored for TlsIdentity {
    const KIND: &'static str = "certificate";

    fn expiry_unix_secs(&self) -> Option<i64> {
        first_expiry(self.intermediates.iter().chain([&self.leaf]))
    }
}

impl Monitored for Anchors {
    const KIND: &'static str = "ca";

    fn expiry_unix_secs(&self) -> Option<i64> {
        first_expiry(self.certificates.iter())
    }
}

impl Monitored for RevocationLists {
    const KIND: &'static str = "crl";

    fn expiry_unix_secs(&self) -> Option<i64> {
        self.next_update_unix_secs()
    }

    fn revoked_count(&self) -> Option<usize> {
        Some(self.serial_count())
    }
}

pub(crate) fn first_expiry<'a>(certificates: impl Iterator<Item = &'a Certificate>) -> Option<i64> {
    certificates.map(|certificate| certificate.validity.not_after.timestamp()).min()
}
