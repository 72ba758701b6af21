//! The inputs of the backend stage, among them the work on the db that a client may ask for.

use retcd_formats::{Revision, raftpb};
use retcd_mvcc::{Batch, Committer, DbReader};

pub(crate) enum BackendInput {
    Batch(Batch),
    /// Commit the batches so far at once.
    CommitDb,
    SaveSnapshot(raftpb::Snapshot),
    SendSnapshot(Box<raftpb::Message>),
    Install(raftpb::Snapshot),
    /// Put this db in the place of the old one.
    Replace(Box<Committer>),
    /// Keep a fence for divergence, which has this detail, through a restart.
    RecordFence(String),
    Request(BackendRequest),
    Stop,
}

/// Work on the db for a client. It sees every write that was answered before the request was made.
pub enum BackendRequest {
    /// Commit what is staged, and answer with the db, or with the damage that prevents this.
    Flush(Box<dyn FnOnce(Result<FlushedDb, String>) + Send>),
    /// Defragment the db. Requests that overlap share one defragmentation. After an error the db is as it
    /// was.
    Defragment(Box<dyn FnOnce(Result<(), String>) + Send>),
}

/// A read transaction on the db, and the revision that it is at.
pub struct FlushedDb {
    pub reader: DbReader,
    pub revision: Revision,
}

impl BackendRequest {
    pub(crate) fn refuse(self, cause: String) {
        match self {
            BackendRequest::Flush(reply) => reply(Err(cause)),
            BackendRequest::Defragment(reply) => reply(Err(cause)),
        }
    }
}
