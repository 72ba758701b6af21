//! A db that the log could be applied to.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_bolt::{Db, Options, ReadTx};
use retcd_core::Replay;
use retcd_disk::Disk;
use retcd_formats::schema::Bucket;
use retcd_mvcc::{Committed, OfflineStore};

use crate::verify::audit;
use crate::{Finding, Result};

/// One that is sound in itself.
#[derive(Clone)]
pub(crate) struct Base {
    pub origin: Origin,
    pub db: Arc<Committed>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The db's last commit.
    Db,
    /// The commit before it.
    OlderMeta,
    /// The tree below this page, which no meta page leads to.
    RootPage(u64),
    /// A db from the leader that was not yet installed.
    Received(PathBuf),
    Backup(PathBuf),
    /// No db at all: the log goes back to the cluster's first entry.
    Nothing,
    Salvage,
}

/// A base, or why it is none.
pub(crate) type Judged = Result<Base, Vec<Finding>>;

impl Base {
    pub fn empty() -> Result<Base> {
        Ok(Base { origin: Origin::Nothing, db: Replay::empty_db()? })
    }

    pub fn open(origin: Origin, disk: &dyn Disk, path: &Path) -> Result<Judged> {
        match Db::open_on(disk, path, Options::default().read_only(true).lock(false)) {
            Ok(db) => Base::judge(origin, db.read(), path),
            Err(error) => Ok(Err(vec![Finding::of_error(path, error)?])),
        }
    }

    pub fn judge(origin: Origin, tx: ReadTx, path: &Path) -> Result<Judged> {
        let problems = tx.check();
        if !problems.is_empty() {
            return Ok(Err(problems.into_iter().map(|problem| Finding::of_page(path, problem)).collect()));
        }
        match Base::read(origin, tx, path) {
            Ok((base, flaws)) => Ok(if flaws.is_empty() { Ok(base) } else { Err(flaws) }),
            Err(error) => Ok(Err(vec![Finding::of_error(path, error)?])),
        }
    }

    pub fn applied(&self) -> u64 {
        self.db.applied.index
    }

    pub fn offline_store(&self) -> Result<OfflineStore> {
        Ok(OfflineStore::new(Arc::clone(&self.db), None)?)
    }

    fn read(origin: Origin, tx: ReadTx, path: &Path) -> Result<(Base, Vec<Finding>)> {
        let base = Base { origin, db: Arc::new(Committed::of(tx, path)?) };
        let tables = &base.db.tables;
        Replay::check_tables(tables)?;
        let mut flaws = Vec::from_iter(audit(&base.offline_store()?)?.into_iter().map(|flaw| flaw.finding));
        // A db that has applied nothing may have been caught before etcd made its buckets.
        let is_begun = base.applied() > 0 || base.db.revision > 1 || tables.has_foreign_buckets()?;
        for bucket in Bucket::ALL.into_iter().filter(|_| is_begun) {
            if !tables.has(bucket)? {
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
