//! A member of an etcd cluster, without sockets, threads or a clock. Internal to retcd.
//!
//! Recovery turns a data dir into five stages. Each owns its state, takes inputs and a time, and returns
//! effects. Only the WAL writer and the backend write files, and they do so through the disk trait. Every
//! decision that safety rests on is taken in this crate, so the simulation runs all of them.
//!
//! ```text
//! Requester -> requests -> raft -> wal_writer -> raft -> apply -> requests -> answer
//!                           \-> peers                     |-> watchers
//!                                                         \-> backend -> db
//! ```
//!
//! The [`Scheduler`] carries effects from stage to stage, and a driver runs its [`Worker`]s. The server gives each
//! worker a thread or a task. [`Inline`] runs them all on the caller's thread:
//!
//! ```
//! use std::sync::Arc;
//! use retcd_core::{DataDir, Identity, Inline, RecoveryPlan, StageSettings, StartOptions};
//! use retcd_formats::{ClusterId, EtcdVersion, Member, MemberId};
//!
//! let dir = DataDir::new(Arc::new(retcd_disk::SimDisk::new()), "/data".as_ref(), None);
//! let identity = Identity { cluster: ClusterId(1), member: MemberId(1) };
//! let settings = StageSettings::default();
//! let founder = Member { id: identity.member, ..Member::default() };
//! retcd_core::bootstrap(&dir, identity, &[founder], EtcdVersion::NEWEST, &settings)?;
//!
//! let plan = RecoveryPlan::new(&dir, &settings)?;
//! let mut member = Inline::new(plan.execute(&settings, &StartOptions::default())?);
//! member.settle(Default::default())?;
//! assert!(member.shared().is_leader());
//! # Ok::<(), retcd_core::FatalError>(())
//! ```

mod apply;
mod auth;
mod backend;
mod data_dir;
mod error;
mod healing;
mod inline;
mod inputs;
mod machine;
mod precheck;
mod proposal;
mod quota;
mod raft;
mod recovery;
pub mod request_text;
mod requester;
mod requests;
mod revocations;
mod scheduler;
mod settings;
mod shared;
mod stage;
mod timeline;
mod wal_writer;
mod write_request;

use self::apply::Applier;
pub use self::auth::{
    AuthStore, Caller, PASSWORD_BYTES_MAX, PermissionChecks, ROOT, SimpleTokens, changes_accounts,
    check_name, hash_password, verify_password,
};
use self::backend::Backend;
pub use self::data_dir::DataDir;
pub use self::error::{FatalError, ProofOfSync, Unusable};
pub use self::healing::{
    Comparer, DbForPeer, Digest, Fence, FenceCause, FetchedDb, Healer, HealingHost, HealingStatus,
    MemberCondition, PeerDigest, ReplacementDb, TableHashes,
};
pub use self::inline::Inline;
pub use self::inputs::{
    ApplyInput, BackendRequest, FlushedDb, HealingInput, MatchedIndexes, RaftInput, WriteOutcome,
};
pub use self::machine::{
    Alarms, AppliedState, Cluster, Contested, PeerPrograms, UNDECIDED_VERSION, log_refusal, space_needed,
};
pub use self::proposal::{LoggedChange, Proposal};
pub use self::quota::Quota;
use self::raft::RaftNode;
pub use self::recovery::{
    BeforeTornTail, Bump, ClusterEntries, DbSource, ForceAlone, MemberContents, RecoveryPlan, Replay,
    ResumedMember, Stages, StartFindings, StartOptions, bootstrap, bootstrap_on_db, check_received,
    is_initialised,
};
pub use self::requester::Requester;
use self::requests::RequestsStage;
use self::revocations::Revocations;
pub use self::scheduler::{Action, Scheduler, StepReport, Worker};
pub use self::settings::StageSettings;
pub use self::shared::{Identity, SharedState};
pub use self::stage::{Counter, Notice, StageName, Work};
use self::stage::{Outbox, Stage};
pub use self::timeline::{EntryTimeline, EntryTimes};
use self::wal_writer::WalWriter;
pub use self::write_request::WriteRequest;
