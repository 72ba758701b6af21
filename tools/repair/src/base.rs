//! Opens and checks a *base*, which is a db that the log could be applied to.
//!
//! The checks here look only at the db itself: its pages with their checksums, its buckets, and whether its
//! rows fit each other. The `verify` module compares it with the log.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_bolt::{Problem, ReadTx};
use retcd_core::Replay;
use retcd_disk::Disk;
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{LogIndex, Revision};
use retcd_mvcc::{CommittedDb, OfflineStore};

use crate::audit::audit;
use crate::checksums::{failed_pages, open_db};
use crate::{Finding, Result};

/// A db that has passed the checks of this module.
#[derive(Clone)]
pub(crate) struct Base {
    pub origin: BaseOrigin,
    pub db: Arc<CommittedDb>,
}

/// Where a base comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BaseOrigin {
    /// The db's last commit.
    Db,
    /// The db's commit before the last, which the other meta page leads to.
    OlderMeta,
    /// The tree below this page, which no meta page leads to.
    RootPage(u64),
    /// A db from the leader that was not yet installed.
    Received(PathBuf),
    Backup(PathBuf),
    /// No db at all: the log goes back to the cluster's first entry.
    Nothing,
    /// A db that was pieced together from the pages of a damaged one.
    Salvage,
}

/// A base, or the findings that rule the db out as one.
pub(crate) type CheckedBase = Result<Base, Vec<Finding>>;

impl Base {
    pub fn empty() -> Result<Base> {
        Ok(Base { origin: BaseOrigin::Nothing, db: Replay::empty_db()? })
    }

    pub fn open(origin: BaseOrigin, disk: &Arc<dyn Disk>, path: &Path) -> Result<CheckedBase> {
        Base::of_opened(origin, open_db(disk, path), path)
    }

    /// Like [`Base::check`], for the result of opening a db, which may itself have failed on damage.
    pub fn of_opened(
        origin: BaseOrigin,
        opened: retcd_bolt::Result<ReadTx>,
        path: &Path,
    ) -> Result<CheckedBase> {
        match opened {
            Ok(tx) => Base::check(origin, tx, path),
            Err(error) => Ok(Err(vec![Finding::of_error(path, error)?])),
        }
    }

    /// Checks the tree that `tx` reads. The outer error means that the disk could not be read.
    pub fn check(origin: BaseOrigin, tx: ReadTx, path: &Path) -> Result<CheckedBase> {
        let problems = tx.check();
        if !problems.is_empty() {
            let failed = failed_pages(&tx);
            let finding = |problem: Problem| {
                if failed.contains(&problem) {
                    Finding::of_checksum(path, problem)
                } else {
                    Finding::of_page(path, problem)
                }
            };
            return Ok(Err(problems.into_iter().map(finding).collect()));
        }
        match Base::read(origin, tx, path) {
            Ok((base, flaws)) => Ok(if flaws.is_empty() { Ok(base) } else { Err(flaws) }),
            Err(error) => Ok(Err(vec![Finding::of_error(path, error)?])),
        }
    }

    pub fn applied(&self) -> LogIndex {
        self.db.applied.index
    }

    pub fn offline_store(&self) -> Result<OfflineStore> {
        Ok(OfflineStore::new(Arc::clone(&self.db), None)?)
    }

    fn read(origin: BaseOrigin, tx: ReadTx, path: &Path) -> Result<(Base, Vec<Finding>)> {
        let base = Base { origin, db: Arc::new(CommittedDb::of(tx, path)?) };
        let reader = &base.db.reader;
        Replay::check_tables(reader)?;
        let mut flaws = Vec::from_iter(audit(&base.offline_store()?)?.into_iter().map(|flaw| flaw.finding));
        // A db that has applied nothing may have been caught before etcd made its buckets.
        let is_begun = base.applied() > LogIndex::ZERO
            || base.db.revision > Revision::FIRST
            || reader.has_foreign_buckets()?;
        if !is_begun {
            return Ok((base, flaws));
        }
        for bucket in EtcdBucket::ALL {
            if !reader.has(bucket)? {
                let what = format!("it lacks the bucket {}", bucket.name());
                flaws.push(Finding::damage(
                    "db-bucket",
                    path,
                    what,
                    "it is not etcd's, or has lost those rows",
                ));
            }
        }
        Ok((base, flaws))
    }
}
