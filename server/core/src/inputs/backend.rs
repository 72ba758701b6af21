//! The inputs of the backend stage, among them the work on the db that a client may ask for.

use retcd_formats::{Revision, raftpb};
use retcd_mvcc::{Batch, DbReader};

pub(crate) enum BackendInput {
    Batch(Batch),
    /// Commit the batches so far at once.
    CommitDb,
    SaveSnapshot(raftpb::Snapshot),
    SendSnapshot(Box<raftpb::Message>),
    Install(raftpb::Snapshot),
    Request(BackendRequest),
    Stop,
}

/// Work on the db for a client. It sees every write that was answered before the request was made.
pub enum BackendRequest {
    /// Commit what is staged, and answer with a read transaction and the revision that it is at.
    Flush(Box<dyn FnOnce(DbReader, Revision) + Send>),
    /// Defragment the db. Requests that overlap share one defragmentation. After an error the db is as it
    /// was.
    Defragment(Box<dyn FnOnce(Result<(), String>) + Send>),
}
