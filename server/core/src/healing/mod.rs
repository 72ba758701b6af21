//! Decides when a member stops serving, and how it replaces a bad db with a peer's.
//!
//! A member is *fenced* when apply cannot go on, or when a majority contradicts its state. It then serves no
//! client, but its log is sound, so it goes on voting. A bad page alone fences nobody: every page is verified
//! as it is used, so the other keys are served while the member heals.
//!
//! The [`Comparer`] finds out whether the member has diverged. The [`Healer`] fetches a peer's db, checks it
//! and offers it to the apply stage, which swaps it in and applies the newer entries from the WAL. The log,
//! the hard state and the conf state are never touched. Both are futures over a [`HealingHost`], so the
//! server and the simulation run the same code. `source` is the side of the peer that they ask.

mod comparer;
mod condition;
mod digest;
mod fence;
mod healer;
mod host;
mod replacement;
mod source;
mod witnesses;

pub use self::comparer::Comparer;
pub use self::condition::{HealingStatus, MemberCondition};
pub use self::digest::{Digest, PeerDigest, TableHashes};
pub(crate) use self::fence::FenceFile;
pub use self::fence::{Fence, FenceCause};
pub use self::healer::Healer;
pub use self::host::{FetchedDb, HealingHost};
pub use self::replacement::ReplacementDb;
pub use self::source::DbForPeer;
