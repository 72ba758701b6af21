//! The store's errors. They separate a request that every member refuses alike from a fault of this member's
//! db or disk, because apply goes on after the first and must stop at the second.

use std::path::PathBuf;

use retcd_bolt::Error as BoltError;
use retcd_disk::DiskError;
use retcd_formats::{FormatError, Refusal, Revision, RowRevision};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Every member refuses this request alike. The client is told, and the member goes on.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// This member cannot do what the others can, so it must stop.
    #[error(transparent)]
    Fault(Box<StoreFault>),
}

impl<T: Into<StoreFault>> From<T> for Error {
    fn from(fault: T) -> Error {
        Error::Fault(Box::new(fault.into()))
    }
}

const NEXT_STEP: &str = "a member with healthy peers heals by itself; otherwise stop it and run \
                         `retcdutl repair`, or restore a backup";
/// A message shows this much of a user's key.
const SHOWN_KEY_BYTES_MAX: usize = 256;

/// A failure of this member's disk, or damage in its db.
#[derive(Debug, thiserror::Error)]
pub enum StoreFault {
    #[error("{}", describe(.0))]
    Db(BoltError),
    #[error(transparent)]
    Disk(#[from] DiskError),
    #[error("{}: at byte {offset}, in bucket {bucket}: {cause}; {NEXT_STEP}", path.display())]
    BadRow { path: PathBuf, offset: u64, bucket: &'static str, cause: FormatError },
    #[error("{}: the row of revision {}.{} has vanished; {NEXT_STEP}", path.display(), revision.main, revision.sub)]
    MissingRow { path: PathBuf, revision: RowRevision },
    /// Damage in a row whose key the index knows. `key` is escaped, and may be cut short.
    #[error("cannot read key \"{key}\" at revision {revision}: {cause}")]
    DamagedKey { key: String, revision: Revision, cause: Box<StoreFault> },
    /// Ends a watch stream that was open at [`Watches::start_over`](crate::Watches::start_over).
    #[error(
        "this member's db differed from its peers' and has been replaced, so earlier events may have been \
         wrong; read the keys again and start a new watch"
    )]
    HistoryReplaced,
}

impl StoreFault {
    /// Whether the db holds damaged bytes, as against a call to the disk that has failed.
    pub fn is_damage(&self) -> bool {
        match self {
            StoreFault::Db(error) => matches!(error, BoltError::Corrupt { .. }),
            StoreFault::BadRow { .. } | StoreFault::MissingRow { .. } | StoreFault::DamagedKey { .. } => true,
            StoreFault::Disk(_) | StoreFault::HistoryReplaced => false,
        }
    }

    /// Adds to damage the user's key whose row was being read. Any other fault is returned as it is.
    #[cold]
    pub(crate) fn of_key(self, key: &[u8], revision: Revision) -> StoreFault {
        if !self.is_damage() {
            return self;
        }
        let mut shown = key[..key.len().min(SHOWN_KEY_BYTES_MAX)].escape_ascii().to_string();
        if key.len() > SHOWN_KEY_BYTES_MAX {
            shown.push_str("...");
        }
        StoreFault::DamagedKey { key: shown, revision, cause: Box::new(self) }
    }
}

impl From<BoltError> for StoreFault {
    fn from(error: BoltError) -> StoreFault {
        StoreFault::Db(error)
    }
}

/// bolt's advice for damage is that for any bolt file, and a member has better ways out.
fn describe(error: &BoltError) -> String {
    match error {
        BoltError::Corrupt { path, problem } => {
            format!("{} is damaged: {problem}; {NEXT_STEP}", path.display())
        }
        other => other.to_string(),
    }
}
