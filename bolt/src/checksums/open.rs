//! Decides, as a database is opened, which commit it is at and whether the checksum file knows that commit.
//!
//! Another bbolt may have written or replaced the database since the checksums were saved, and that must
//! never look like damage. So they are used only if the metas are ones that the checksum file names. Then a
//! wrong page is damage, and a meta that is bad or was never written is taken from the checksum file. Nothing
//! is written.

use std::io::ErrorKind;
use std::sync::Arc;

use retcd_disk::File;

use super::record::{CommitRecord, DecodedLog};
use super::{ChecksumFile, ChecksumOrigin, PageChecksums, RebuildCause, page_checksum};
use crate::page::{FileLocation, Meta, PageId};
use crate::store::{MetaPages, is_device_error};
use crate::{Checksums, Options, Problem, Result};

/// A checksum file is not read if it is larger than this, plus [`LOG_BYTES_MAX_PER_PAGE`] for each page of
/// the database. Both are well above what is ever written.
const LOG_BYTES_MAX: u64 = 64 << 20;
const LOG_BYTES_MAX_PER_PAGE: u64 = 64;

/// The commit at which a database is opened.
pub(crate) struct OpenedCommit {
    /// What the meta pages should hold. The newest meta may have come from the checksum file.
    pub metas: MetaPages,
    /// If these were not loaded, the check of the whole file fills them in.
    pub checksums: Option<Arc<PageChecksums>>,
    /// The metas of this commit and of those just before it, oldest first.
    pub recent_metas: Vec<Meta>,
}

impl OpenedCommit {
    /// `is_new` says that this open has created the database.
    pub fn find(db: &dyn File, options: &Options, is_new: bool) -> Result<OpenedCommit> {
        let metas = MetaPages::read(db)?;
        let origin = match &options.checksums {
            Checksums::Off => None,
            _ if is_new => Some(ChecksumOrigin::Created),
            Checksums::InMemory => Some(ChecksumOrigin::Rebuilt(RebuildCause::NotKept)),
            Checksums::File(file) => match OpenedCommit::load(db, metas, file)? {
                Ok(opened) => {
                    if !options.read_only && opened.metas.newest != metas.newest {
                        // A meta must not be durable before its record. If this fails, the worst that can
                        // follow is a rebuild.
                        _ = file.sync();
                    }
                    return Ok(opened);
                }
                Err(cause) => Some(ChecksumOrigin::Rebuilt(cause)),
            },
        };
        let newest = metas.newest;
        let origin = origin.filter(|_| !options.read_only);
        let checksums = origin.map(|origin| Arc::new(PageChecksums::new(&newest, origin, None)));
        let recent_metas = match metas.other() {
            Ok(older) if older.txid < newest.txid => vec![older, newest],
            _ => vec![newest],
        };
        Ok(OpenedCommit { metas, checksums, recent_metas })
    }

    /// The outer error is a failure to read the database. The inner one says why the checksum file is of no
    /// use.
    fn load(
        db: &dyn File,
        metas: MetaPages,
        file: &ChecksumFile,
    ) -> Result<Result<OpenedCommit, RebuildCause>> {
        let pages_present = db.size()? / u64::from(metas.newest.page_size);
        let log = match read_log(file, pages_present) {
            Ok(log) => log,
            Err(cause) => return Ok(Err(cause)),
        };
        let commits = commits_in_db(db, &metas, &log)?;
        let Some(newest) = commits.last() else {
            return Ok(Err(if log.has_bad_record {
                RebuildCause::Damaged
            } else {
                RebuildCause::OtherWriter
            }));
        };

        let checksums = PageChecksums::new(&newest.meta, ChecksumOrigin::Loaded, meta_problem(db, &metas));
        for (id, checksum) in commits.iter().flat_map(|commit| commit.checksums()) {
            if id.0 < pages_present {
                checksums.set(id, checksum);
            }
        }
        if newest.is_confirmed {
            checksums.confirm();
        }

        // A file of another identity is either a copy, or a different database whose metas happen to be
        // equal.
        let root = newest.meta.root.root;
        let is_same_file = db.identity()?.unwrap_or(0) == log.header.db_identity;
        if !is_same_file && !page_matches(db, &newest.meta, root, checksums.get(root))? {
            return Ok(Err(RebuildCause::OtherWriter));
        }
        Ok(Ok(OpenedCommit {
            metas: if newest.meta == metas.newest { metas } else { metas.after(newest.meta) },
            checksums: Some(Arc::new(checksums)),
            recent_metas: log.recent_metas(commits),
        }))
    }
}

fn read_log(file: &ChecksumFile, db_pages: u64) -> Result<DecodedLog, RebuildCause> {
    match file.read(LOG_BYTES_MAX + db_pages * LOG_BYTES_MAX_PER_PAGE) {
        Ok(bytes) => DecodedLog::decode(&bytes),
        Err(error) if error.kind() == ErrorKind::NotFound => Err(RebuildCause::Missing),
        Err(_) => Err(RebuildCause::Damaged),
    }
}

/// The commits of `log` that the database holds: all, all but the last one or two, or none if the log does
/// not know it.
fn commits_in_db<'a>(db: &dyn File, metas: &MetaPages, log: &'a DecodedLog) -> Result<&'a [CommitRecord]> {
    let recent_metas = log.recent_metas(&log.commits);
    if metas.other().is_ok_and(|other| !recent_metas.contains(&other)) {
        return Ok(&[]);
    }
    // One meta is missing after a crash within a commit, or if it has gone bad. Both at once make two.
    let missing = recent_metas.iter().rev().take(3).position(|meta| *meta == metas.newest);
    let Some(missing) = missing else { return Ok(&[]) };
    let first_without_meta = log.commits.len().saturating_sub(missing);
    // The pages of those commits were synced before their records. But they were free in the eyes of any
    // other writer that has been here since, so they must all still match.
    for (position, commit) in log.commits.iter().enumerate().skip(first_without_meta) {
        for (id, checksum) in commit.checksums() {
            if !page_matches(db, &commit.meta, id, checksum)? {
                // If this goes back by two commits, the last may have reused pages. The earlier checksums
                // then show that damage, which a rebuild would hide.
                return Ok(&log.commits[..position]);
            }
        }
    }
    Ok(&log.commits)
}

/// Whether the page can be read, and matches `checksum`.
fn page_matches(db: &dyn File, meta: &Meta, id: PageId, checksum: u32) -> Result<bool> {
    if id >= meta.high_water {
        return Ok(false);
    }
    let mut page = vec![0; meta.page_size as usize];
    match db.read_at(&mut page, meta.offset_of(id)) {
        Ok(len) => Ok(len == page.len() && page_checksum(id, &page) == checksum),
        Err(error) if is_device_error(&error) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// What is wrong with the meta page that does not hold the newest valid meta, unless a power cut can leave it
/// so.
fn meta_problem(db: &dyn File, metas: &MetaPages) -> Option<Problem> {
    let flaw = match metas.other() {
        Err(flaw) => flaw,
        Ok(other) if other == metas.newest => "is a copy of the other one",
        // The two metas are one commit apart, or two after the first commit to a hot copy.
        Ok(other) if other.txid + 2 < metas.newest.txid => "is stale, so a write to it was lost",
        Ok(_) => return None,
    };
    let page = metas.other_page();
    let location = FileLocation { file: db, page, offset: metas.newest.offset_of(page) };
    Some(location.problem(format_args!("the meta page {flaw}")))
}
