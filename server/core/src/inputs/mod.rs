//! What each stage can be sent, in one file for each stage. A stage names these types to reach another stage,
//! so no stage imports another.

mod apply;
mod backend;
mod healing;
mod raft;
mod requests;
mod wal_writer;

pub use self::apply::ApplyInput;
pub(crate) use self::backend::BackendInput;
pub use self::backend::{BackendRequest, FlushedDb};
pub use self::healing::HealingInput;
pub(crate) use self::healing::HealingReply;
pub(crate) use self::raft::MESSAGE_BYTES_MAX;
pub use self::raft::{MatchedIndexes, RaftInput};
pub use self::requests::WriteOutcome;
pub(crate) use self::requests::{LeaseQuestion, RequestsInput, Responder};
pub(crate) use self::wal_writer::{WalWrite, WalWriterInput};
