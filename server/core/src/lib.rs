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

mod applier;
mod auth;
mod board;
mod consensus;
mod data_dir;
mod defragmenter;
mod error;
mod inline;
mod journal;
mod machine;
mod milestones;
mod peer_roll;
mod recovery;
pub mod request_text;
mod revocations;
mod settings;
mod stage;
mod storage;

pub use applier::{Applier, ApplyInput};
pub use auth::{
    Auth, Caller, PASSWORD_BYTES_MAX, PermissionChecks, ROOT, SimpleTokens, changes_accounts, check_name,
    hash_password, verify_password,
};
pub use board::{Board, Identity, State};
pub use consensus::{Consensus, Progress, Proposal, RaftInput};
pub use data_dir::DataDir;
pub use error::{Halt, Unusable};
pub use inline::{Inline, StageName};
pub use journal::{Journal, JournalInput};
pub use machine::{
    Alarms, Cluster, Contested, PeerPrograms, UNDECIDED_VERSION, Write, log_refusal, space_needed,
};
pub use milestones::{Milestones, Passage};
pub use recovery::{
    BeforeTear, Bump, DbSource, Findings, ForceAlone, Plan, ProofOfSync, Reading, Replay, Resumed, Stages,
    Start, Survey, check_received, found, found_on_db, is_initialised,
};
pub use revocations::Revocations;
pub use settings::Settings;
pub use stage::{Notice, Outbox, Stage, Work};
pub use storage::{Request, Storage, StorageInput};
