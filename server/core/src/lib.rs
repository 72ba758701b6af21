//! A member of an etcd cluster, without sockets, threads or a clock. Internal to retcd.
//!
//! Recovery turns a data dir into four [`Stage`]s. Each owns its state, takes inputs and a time, and
//! returns effects; only the journal and storage touch files, through the disk trait.
//!
//! ```text
//! proposals -> Consensus -> Journal (one sync per batch) -> Consensus -> Applier -> answers, events
//!                  \-> peers                                               \-> Storage -> db
//! ```
//!
//! The server gives each stage a thread. [`Inline`] runs all four on one, so that a seed replays exactly:
//!
//! ```
//! use std::sync::Arc;
//! use retcd_core::{DataDir, Identity, Inline, Plan, Settings, Start};
//! use retcd_formats::{ClusterId, EtcdVersion, Member, MemberId};
//!
//! let dir = DataDir::new(Arc::new(retcd_disk::SimDisk::new()), "/data".as_ref(), None);
//! let (identity, settings) = (Identity { cluster: ClusterId(1), member: MemberId(1) }, Settings::default());
//! let founder = Member { id: identity.member, ..Member::default() };
//! retcd_core::found(&dir, identity, &[founder], EtcdVersion::NEWEST, &settings)?;
//!
//! let mut member = Inline::new(Plan::new(&dir, &settings)?.execute(&settings, &Start::default())?);
//! member.settle(Default::default())?;
//! assert!(member.board().is_leader());
//! # Ok::<(), retcd_core::Halt>(())
//! ```

mod apply;
mod auth;
mod backend;
mod board;
mod data_dir;
mod error;
mod inline;
mod milestones;
mod raft;
mod recovery;
pub mod request_text;
mod revocations;
mod settings;
mod stage;
mod wal_writer;

pub use self::apply::machine::{
    Alarms, Cluster, Contested, PeerPrograms, UNDECIDED_VERSION, Write, log_refusal, space_needed,
};
pub use self::apply::{Applier, ApplyInput};
pub use self::auth::{
    Auth, Caller, PASSWORD_BYTES_MAX, PermissionChecks, ROOT, SimpleTokens, changes_accounts, check_name,
    hash_password, verify_password,
};
pub use self::backend::{Request, Storage, StorageInput};
pub use self::board::{Board, Identity, State};
pub use self::data_dir::DataDir;
pub use self::error::{Halt, Unusable};
pub use self::inline::{Inline, StageName};
pub use self::milestones::{Milestones, Passage};
pub use self::raft::{Consensus, Progress, Proposal, RaftInput};
pub use self::recovery::{
    BeforeTear, Bump, DbSource, Findings, ForceAlone, Plan, ProofOfSync, Reading, Replay, Resumed, Stages,
    Start, Survey, check_received, found, found_on_db, is_initialised,
};
pub use self::revocations::Revocations;
pub use self::settings::Settings;
pub use self::stage::{Notice, Outbox, Stage, Work};
pub use self::wal_writer::{Journal, JournalInput};
