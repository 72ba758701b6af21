//! The errors that stop a member or keep it from starting. Their messages name the cause and the operator's
//! next step.

use std::fmt;
use std::path::PathBuf;

use retcd_formats::{EtcdVersion, FormatError, LogIndex, MemberId, Revision, Term, Version};

/// Why a member cannot start, or cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum FatalError {
    #[error(transparent)]
    Store(#[from] retcd_mvcc::StoreFault),
    #[error(transparent)]
    Wal(#[from] retcd_wal::Error),
    #[error(transparent)]
    Snap(#[from] retcd_snap::Error),
    #[error(transparent)]
    Disk(#[from] retcd_disk::DiskError),
    #[error(transparent)]
    Unusable(#[from] Unusable),
    #[error("cannot apply log entry {index}: {cause}; if a newer etcd wrote it, run that etcd instead")]
    BadEntry { index: LogIndex, cause: FormatError },
    #[error("the snapshot at index {index} cannot be used: {cause}; {REPLACE}")]
    BadSnapshot { index: LogIndex, cause: FormatError },
    #[error(
        "the cluster's version is {0}, and retcd can act as etcd {oldest} to {newest}; bring the cluster into \
         that range with etcd first",
        oldest = EtcdVersion::OLDEST,
        newest = EtcdVersion::NEWEST
    )]
    UnknownVersion(Version),
    #[error(
        "the leader knows this member to have entry {commit}, but its log ends at {last}: the data dir is an \
         old copy, or has lost writes. Run `etcdctl member remove {member}`, empty the data dir, run \
         `etcdctl member add`, and start with --initial-cluster-state=existing"
    )]
    LogWentBack { member: MemberId, commit: LogIndex, last: LogIndex },
    #[error(
        "the member has been permanently removed from the cluster; to rejoin, empty its data dir and add it again"
    )]
    Removed,
    #[error("Raft cannot use this configuration: {0}; {REPLACE}")]
    Raft(#[from] raft::Error),
}

const REPLACE: &str =
    "run `retcdutl check` on the data dir; then repair it, replace this member or restore it from a backup";

/// Files that are each sound, but do not make up a data dir.
#[derive(Debug, thiserror::Error)]
pub enum Unusable {
    #[error(
        "{} exists, but {} holds no log. If the log is elsewhere, mount its disk or name it with --wal-dir. \
         If it is lost, restore from a backup or from the db. To start a new, empty member, use another --data-dir",
        found.display(), wal_dir.display()
    )]
    NoLog { found: PathBuf, wal_dir: PathBuf },
    #[error(
        "{} looks like the `member` folder of a data dir, or a data dir of etcd 2; give --data-dir the folder \
         that holds `member`",
        .0.display()
    )]
    NotADataDir(PathBuf),
    #[error("{} is missing or empty, and the log does not reach back before the snapshot at index {index}; {REPLACE}", db.display())]
    NoDb { db: PathBuf, index: LogIndex },
    #[error(
        "{} {db_condition}, and {evidence_of_loss}. No first start leaves that, so the member may have lost \
         data; {REPLACE}. If it has never served, move its `member` folder and its log aside, and start \
         again",
        db.display()
    )]
    LostData { db: PathBuf, db_condition: &'static str, evidence_of_loss: String },
    #[error("{} ends at entry {applied}, before the snapshot at index {index}: it is an old copy; {REPLACE}", db.display())]
    DbBehindSnapshot { db: PathBuf, applied: LogIndex, index: LogIndex },
    #[error(
        "{} has applied entry {applied}, beyond the snapshot at index {index} that it came with; the leader will \
         send another",
        db.display()
    )]
    DbAheadOfSnapshot { db: PathBuf, applied: LogIndex, index: LogIndex },
    #[error(
        "{} is damaged: at byte {offset}, after entry {last}, a part of the log is blank. That is no interrupted \
         write: {proof}; {REPLACE}",
        segment.display()
    )]
    HoleInLog { segment: PathBuf, offset: u64, last: LogIndex, proof: ProofOfSync },
    #[error(
        "{} ends at byte {offset} with entry {last}, but the db has applied entry {applied}: the log has lost \
         entries, or is another member's; {REPLACE}",
        segment.display()
    )]
    LogBehindDb { segment: PathBuf, offset: u64, last: LogIndex, applied: LogIndex },
    #[error(
        "the revision, {revision}, is too high to be raised; export the keys, and import them into a new cluster"
    )]
    RevisionTooHigh { revision: Revision },
    #[error("{} lacks the bucket {bucket}, so it is not an etcd db; {REPLACE}", db.display())]
    MissingBucket { db: PathBuf, bucket: &'static str },
    #[error("{} is damaged: in the snapshot that starts at byte 0, {cause}; {REPLACE}", path.display())]
    BadSnapFile { path: PathBuf, cause: FormatError },
}

/// Why a torn part of the log must have been synced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProofOfSync {
    Commit(LogIndex),
    Term(Term),
}

impl fmt::Display for ProofOfSync {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            ProofOfSync::Commit(index) => write!(
                f,
                "the log goes on to say that entry {index} is committed, which a sole voter records only after \
                 syncing it"
            ),
            ProofOfSync::Term(term) => {
                write!(f, "the log goes on to term {term}, so the member has been started again since")
            }
        }
    }
}
