//! Connects the core's healer and comparer to the peers. The core takes every decision.
//!
//! `host` asks the peers for their hashes, and `fetch` for a db. `source` is the side that is asked. `tokens`
//! lets a source make sure who asks for its db, and `report` words the member's condition for clients.

mod fetch;
mod host;
pub mod report;
mod source;
mod tokens;

use std::time::Duration;

pub use self::host::ServerHealingHost;
pub use self::source::{DbRefusal, HealingSource};
pub use self::tokens::DbRequestTokens;

/// How long a peer may take to hash its whole history.
pub const DIGEST_TIMEOUT: Duration = Duration::from_secs(600);
/// How long either end of a transfer waits for it to begin, or to make any progress.
pub const TRANSFER_TIMEOUT: Duration = Duration::from_secs(30);
/// How much of a db is read or written in one turn on a blocking thread. No stop has to wait for more.
const PIECE_BYTES: usize = 1 << 20;
