//! The inputs of the WAL stage.

use std::ops::Range;
use std::path::PathBuf;

use retcd_formats::{LogIndex, raftpb, walpb};
use retcd_wal::WrittenSegment;

pub(crate) enum WalWriterInput {
    Write(WalWrite),
    /// Record a snapshot whose db and `.snap` are durable, then drop what it makes unnecessary.
    Snapshot {
        record: walpb::Snapshot,
        hard_state: raftpb::HardState,
    },
    /// Read entries back for a follower.
    Fetch(Range<LogIndex>),
    /// Read entries back for apply, which has a new db to bring up to date.
    Refetch(Range<LogIndex>),
    /// Name the files of the log that a start would read.
    ListFiles(FilesReply),
    /// This segment or `.snap` file is damaged, and must be made unneeded.
    Damaged(PathBuf),
    /// Write this last hard state, and report that the member has stopped.
    Close(raftpb::HardState),
}

/// Takes the segments, and the `.snap` file of the last snapshot if there has been one.
type FilesReply = Box<dyn FnOnce(Vec<WrittenSegment>, Option<PathBuf>) + Send>;

/// What one of Raft's `Ready`s needs to have on disk.
pub(crate) struct WalWrite {
    /// The number of that `Ready`. Numbers rise, and
    /// [`RaftInput::Persisted`](super::RaftInput::Persisted) reports the last that is synced.
    pub(crate) number: u64,
    /// A snapshot from the leader, with its record for the WAL. Its db has already arrived.
    pub(crate) snapshot: Option<Box<(raftpb::Snapshot, walpb::Snapshot)>>,
    pub(crate) entries: Vec<raftpb::Entry>,
    pub(crate) hard_state: Option<raftpb::HardState>,
}
