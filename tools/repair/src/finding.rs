//! The findings that a check reports. Each names a file, what is wrong with it, what that means for the
//! member, and a remedy.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use retcd_bolt::Problem;
use retcd_core::FatalError;
use retcd_mvcc::StoreFault;

use crate::{Error, Remedy, Result};

/// One thing that is wrong, or worth knowing, about one file.
#[derive(Clone, Debug)]
pub struct Finding {
    pub severity: Severity,
    /// A name that stays the same across releases, for scripts.
    pub code: &'static str,
    pub path: PathBuf,
    pub offset: Option<u64>,
    /// What was found.
    pub what: String,
    /// What follows from it for the member.
    pub meaning: String,
    pub remedy: Remedy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// The member will not start, or not with all its data.
    Damage,
    Warning,
}

impl Finding {
    /// The code of the finding on a page that fails its checksum.
    pub(crate) const CHECKSUM: &str = "db-checksum";

    pub fn damage(code: &'static str, path: &Path, what: impl Display, meaning: impl Display) -> Finding {
        Finding {
            severity: Severity::Damage,
            code,
            path: path.to_owned(),
            offset: None,
            what: what.to_string(),
            meaning: meaning.to_string(),
            remedy: Remedy::Repair,
        }
    }

    pub fn warning(code: &'static str, path: &Path, what: impl Display, meaning: impl Display) -> Finding {
        let damage = Finding::damage(code, path, what, meaning);
        Finding { severity: Severity::Warning, remedy: Remedy::Nothing, ..damage }
    }

    pub fn at(self, offset: impl Into<Option<u64>>) -> Finding {
        Finding { offset: offset.into(), ..self }
    }

    pub fn remedy(self, remedy: Remedy) -> Finding {
        Finding { remedy, ..self }
    }

    pub(crate) fn of_page(path: &Path, Problem { page, offset, what, .. }: Problem) -> Finding {
        let code = match page {
            _ if what.contains("file is cut short") => "db-truncated",
            0 | 1 => "db-meta",
            _ => "db-page",
        };
        let meaning = "etcd panics when it reads this part of the db, which it does at every start";
        Finding::damage(code, path, format_args!("page {page}: {what}"), meaning).at(offset)
    }

    pub(crate) fn of_checksum(path: &Path, Problem { page, offset, what, .. }: Problem) -> Finding {
        let meaning =
            "retcd serves nothing from this page; etcd has no checksums, and serves what is there or panics";
        Finding::damage(Finding::CHECKSUM, path, format_args!("page {page}: {what}"), meaning).at(offset)
    }

    /// Turns the error from reading a db or a `.snap` at `path` into a finding. An error of the disk is
    /// passed on instead.
    pub(crate) fn of_error(path: &Path, error: impl Into<Error>) -> Result<Finding> {
        let refused = "etcd will not start on it";
        Ok(match error.into() {
            error if error.is_of_disk() => return Err(error),
            Error::FatalError(
                FatalError::Store(StoreFault::Db(retcd_bolt::Error::Corrupt { problem, .. }))
                | FatalError::Snap(retcd_snap::Error::Db(retcd_bolt::Error::Corrupt { problem, .. })),
            ) => Finding::of_page(path, problem),
            Error::FatalError(FatalError::Store(StoreFault::BadRow { offset, bucket, cause, .. })) => {
                Finding::damage("db-row", path, format_args!("in bucket {bucket}, {cause}"), refused)
                    .at(offset)
            }
            Error::FatalError(FatalError::Snap(retcd_snap::Error::Corrupt { offset, what, .. })) => {
                Finding::damage("file-corrupt", path, what, refused).at(offset)
            }
            other => Finding::damage("file-corrupt", path, other, refused),
        })
    }
}
