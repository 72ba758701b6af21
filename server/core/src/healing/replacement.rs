//! A peer's db that has passed every check which needs no other member.

use std::path::Path;
use std::sync::Arc;

use retcd_formats::{LogIndex, Revision};
use retcd_mvcc::{Committer, KvHash, Store};

use crate::recovery::check_readable;
use crate::{DataDir, FatalError, StageSettings};

/// Its index is built already, so that swapping it in holds apply up only briefly.
pub struct ReplacementDb {
    pub(crate) committer: Committer,
    pub(crate) store: Store,
}

impl ReplacementDb {
    /// Checks every page and every row of the file, and returns it with the hash of its keys.
    pub(super) fn open(
        dir: &DataDir,
        path: &Path,
        settings: &StageSettings,
    ) -> Result<(ReplacementDb, KvHash), String> {
        let db = ReplacementDb::load(dir, path, settings).map_err(|fatal| fatal.to_string())?;
        let hash = db.store.view().hash_kv(Revision::CURRENT).map_err(|error| error.to_string())?;
        Ok((db, hash))
    }

    /// The last entry that the db has applied.
    pub(crate) fn index(&self) -> LogIndex {
        self.committer.committed_db().applied.index
    }

    /// Records that the db's content is known to be right, so that its checksums vouch for it.
    pub(super) fn confirm(&self) {
        if let Some(checksums) = self.committer.committed_db().reader.checksums() {
            checksums.confirm();
        }
    }

    fn load(dir: &DataDir, path: &Path, settings: &StageSettings) -> Result<ReplacementDb, FatalError> {
        let committer = Committer::open(Arc::clone(dir.disk()), path)?;
        check_readable(committer.committed_db())?;
        let store = Store::load(Arc::clone(committer.committed_db()), settings.store_options())?;
        Ok(ReplacementDb { committer, store })
    }
}
