//! A member of an etcd cluster, without sockets, threads or a clock. Internal to retcd.
//!
//! Recovery turns a data dir into four [`Stage`]s. Each owns its state, takes inputs and a time, and
//! returns effects; only the WAL writer and the backend touch files, through the disk trait.
//!
//! ```text
//! proposals -> RaftNode -> WalWriter (one sync per batch) -> RaftNode -> Applier -> answers, events
//!                  \-> peers                                               \-> Backend -> db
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
//! retcd_core::bootstrap(&dir, identity, &[founder], EtcdVersion::NEWEST, &settings)?;
//!
//! let mut member = Inline::new(Plan::new(&dir, &settings)?.execute(&settings, &Start::default())?);
//! member.settle(Default::default())?;
//! assert!(member.shared().is_leader());
//! # Ok::<(), retcd_core::FatalError>(())
//! ```

mod apply;
mod auth;
mod backend;
mod data_dir;
mod error;
mod inline;
mod raft;
mod recovery;
pub mod request_text;
mod revocations;
mod settings;
mod shared;
mod stage;
mod timeline;
mod wal_writer;

pub use self::apply::machine::{
    Alarms, Cluster, Contested, PeerPrograms, UNDECIDED_VERSION, Write, log_refusal, space_needed,
};
pub use self::apply::{Applier, ApplyInput};
pub use self::auth::{
    Auth, Caller, PASSWORD_BYTES_MAX, PermissionChecks, ROOT, SimpleTokens, changes_accounts, check_name,
    hash_password, verify_password,
};
pub use self::backend::{Backend, BackendInput, Request};
pub use self::data_dir::DataDir;
pub use self::error::{FatalError, Unusable};
pub use self::inline::{Inline, StageName};
pub use self::raft::{Progress, Proposal, RaftInput, RaftNode};
pub use self::recovery::{
    BeforeTear, Bump, ClusterEntries, DbSource, Findings, ForceAlone, Plan, ProofOfSync, Reading, Replay,
    Resumed, Stages, Start, bootstrap, bootstrap_on_db, check_received, is_initialised,
};
pub use self::revocations::Revocations;
pub use self::settings::Settings;
pub use self::shared::{Identity, SharedState, State};
pub use self::stage::{Notice, Outbox, Stage, Work};
pub use self::timeline::{EntryTimeline, Passage};
pub use self::wal_writer::{WalWriter, WalWriterInput};
