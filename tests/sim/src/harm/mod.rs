//! What is done to a member's files behind its back, as against the failures that its disk reports.

mod db_copy;
pub mod divergence;
mod rot;

pub use self::db_copy::DbCopy;
pub use self::rot::{FilePage, PAGE_BYTES, Rot};

/// What is still wrong with a member's files.
pub enum Harm {
    DbRot(Rot),
    /// The rot is in a closed segment, and has been reported to the member.
    WalRot(Rot),
    Divergence {
        /// Whether the member has recorded its fence, after which no crash excuses the loss of the db.
        must_be_kept: bool,
    },
}

impl Harm {
    /// Whether the member has nothing to do about it. A bad meta stays until a commit happens to replace it.
    pub fn can_stay(&self) -> bool {
        matches!(self, Harm::DbRot(rot) if rot.is_in_meta())
    }
}
