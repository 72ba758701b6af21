//! Reads what an input holds. No lock is taken, so a member may be running on the files. In that case the
//! user is warned that they can be caught in the middle of a write.
//!
//! The db of a data dir is verified against that dir's page checksums, if they know it, whatever path led to
//! it.

use std::path::Path;
use std::sync::Arc;

use retcd_bolt::ReadTx;
use retcd_core::{Cluster, DataDir, MemberContents, StageSettings};
use retcd_disk::OsDisk;
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{EtcdVersion, Refusal, Revision};
use retcd_mvcc::{CommittedDb, OfflineStore};
use retcd_repair::DirContents;

use super::{InputKind, InputPath};
use crate::utl::files::CountingDisk;
use crate::utl::output::warning;
use crate::utl::progress::with_progress;
use crate::{Exit, Failure, Result};

const LOOKS_MAX: usize = 5;

impl InputPath {
    /// Opens the db at its last commit, without locking or mapping it.
    pub fn open_db(&self) -> Result<ReadTx> {
        let path = self.db()?;
        self.warn_if_in_use();
        open_db(&path)
    }

    /// What the db alone holds, without the entries that the log may add.
    pub fn read_db(&self) -> Result<MemberContents> {
        self.warn_if_in_use();
        read_db(&self.db()?)
    }

    /// What a member would serve from these files. For a data dir that is the db with the log applied, or
    /// with a warning the db alone if the log cannot be used.
    pub fn read(&self) -> Result<MemberContents> {
        let InputKind::Member(member) = &self.kind else {
            self.refuse_wal_dir()?;
            return self.read_db();
        };
        self.warn_if_in_use();
        let dir = DataDir::of_member(CountingDisk::for_reading(), member, self.wal_dir.as_deref());
        let whole = self.segments().and_then(|_| {
            Ok(with_progress("Reading the log", self.bytes(), || {
                MemberContents::of(&dir, &retcd_repair::for_reading(StageSettings::default()))
            })?)
        });
        match whole {
            Ok(reading) => {
                let count = reading.undecided_entries;
                if count > 0 {
                    warning(format_args!(
                        "the log's last {count} entries are left out: they may not be committed"
                    ));
                }
                Ok(reading)
            }
            Err(failure) => {
                let reading = read_db(&self.db()?)?;
                warning(format_args!(
                    "reading the db alone, so the last writes may be missing: {}",
                    failure.message
                ));
                Ok(reading)
            }
        }
    }

    /// All that can be read from the member's files.
    pub fn dir_contents(&self, backup: Option<&Path>) -> Result<DirContents> {
        let dir = DataDir::of_member(CountingDisk::for_reading(), &self.member()?, self.wal_dir.as_deref());
        let gather = || DirContents::gather(&dir, backup);
        Ok(with_progress("Reading", 2 * self.bytes(), gather)?)
    }

    /// Calls `look`, and while a member is running on the files, repeats it a few times if it fails or its
    /// result is not good. A write in progress can look like damage.
    pub fn retry_while_in_use<T>(
        &self,
        look: impl Fn() -> Result<T>,
        is_good: impl Fn(&T) -> bool,
    ) -> Result<T> {
        self.warn_if_in_use();
        let mut outcome = look();
        for _ in 1..LOOKS_MAX {
            if !outcome.as_ref().is_ok_and(&is_good) && self.is_in_use() {
                outcome = look();
            }
        }
        outcome
    }

    pub fn warn_if_in_use(&self) {
        if self.is_in_use() {
            warning(format_args!(
                "{} is in use, so it may be caught mid-write and look damaged; a backup gives a consistent view",
                self.path.display()
            ));
        }
    }
}

/// The revision that `--rev` stands for. An error begins with the same words as etcdutl's.
pub(in crate::utl) fn resolve(offline_store: &OfflineStore, wanted: Revision) -> Result<Revision> {
    offline_store.resolve(wanted).map_err(|refusal| {
        let what = if refusal == Refusal::Compacted { "has been compacted" } else { "is a future revision" };
        let path = offline_store.reader().path().display();
        let oldest = offline_store.compacted().max(Revision::FIRST);
        let newest = offline_store.revision();
        Exit::Error.because(format_args!("mvcc: required revision {what}; {path} has {oldest} to {newest}"))
    })
}

/// Refuses a bbolt file of some other program.
pub(in crate::utl) fn require_etcd_db(db: &CommittedDb) -> Result {
    if db.reader.has(EtcdBucket::Key)? {
        return Ok(());
    }
    let path = db.reader.path().display();
    Err(Exit::Error.because(format_args!(
        "{path} has no bucket \"key\", so it is not etcd's; `bolt` reads any bbolt file"
    )))
}

fn open_db(path: &Path) -> Result<ReadTx> {
    let opened = retcd_repair::open_db(&CountingDisk::for_reading(), path);
    opened.map_err(|cause| explain_unreadable(path, cause.into()))
}

fn read_db(path: &Path) -> Result<MemberContents> {
    let db = CommittedDb::of(open_db(path)?, path).map_err(|cause| explain_unreadable(path, cause.into()))?;
    require_etcd_db(&db)?;
    let cluster = Cluster::load(&db.reader, EtcdVersion::OLDEST)?;
    Ok(MemberContents {
        offline_store: OfflineStore::new(Arc::new(db), None)?,
        cluster,
        undecided_entries: 0,
    })
}

/// Replaces the failure by that of verifying the file as a backup, if that fails too. That a file is an
/// archive, or is cut short, says more than the first page that could not be read.
fn explain_unreadable(path: &Path, failure: Failure) -> Failure {
    retcd_snap::verify_backup(&OsDisk, path).err().map_or(failure, Failure::from)
}
