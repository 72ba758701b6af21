//! What the healer and the comparer need from the program around them: a clock, a thread that may block, and
//! a way to reach the peers. A host decides nothing.

use std::path::PathBuf;
use std::time::Duration;

use retcd_formats::{LogIndex, Member, MemberId, Revision};
use retcd_snap::IncomingBackup;

use super::PeerDigest;

/// Every question to a peer must end by itself, if need be with an error that says why.
pub trait HealingHost: Send + Sync {
    fn now(&self) -> Duration;

    fn sleep(&self, time: Duration) -> impl Future<Output = ()> + Send;

    /// Runs work that reads a whole db.
    fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> impl Future<Output = T> + Send;

    fn is_connected(&self, peer: MemberId) -> bool;

    /// Asks for a peer's hashes at `revision`, where 0 is its newest. The peer must first have applied all that
    /// was committed when it was asked.
    fn digest_of(
        &self,
        peer: &Member,
        revision: Revision,
    ) -> impl Future<Output = Result<PeerDigest, String>> + Send;

    /// Has a peer send a backup of its db, and writes all of it to `incoming`. The db is of use only if it has
    /// applied the entry at `index_min`.
    fn fetch_db(
        &self,
        peer: &Member,
        index_min: LogIndex,
        incoming: IncomingBackup,
    ) -> impl Future<Output = Result<FetchedDb, String>> + Send;
}

/// A peer's db that has arrived whole.
pub struct FetchedDb {
    /// What [`IncomingBackup::finish`] has returned.
    pub path: PathBuf,
    /// Whether the peer has verified every page against checksums that it has confirmed. etcd has none.
    pub is_vouched_for: bool,
}
