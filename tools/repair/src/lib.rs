//! Explains and repairs etcd data dirs. Internal to retcd.
//!
//! A member's state is a *base*, which is any db that once was correct, plus the log entries after it.
//! So every repair works the same way: find the base from which the log leads furthest, apply those entries,
//! and write a fresh log around the result. Only if no base reaches far enough is one salvaged from the
//! pages of a damaged db. If retcd has kept checksums of those pages, only the ones that match are used.
//!
//! [`DirContents`] is all that can be read from the files. A [`Verdict`] says what is wrong with them. A
//! [`RepairRoute`] is the chosen base, with what a repair from it loses, and a [`DirDraft`] writes the new
//! dir.
//!
//! ```text
//! files -> DirContents -> Verdict
//!              \-> RepairRoute -> DirDraft -> a new data dir
//! ```
//!
//! Nothing here alters the dir that it reads.
//!
//! ```
//! use std::sync::Arc;
//! use retcd_core::{DataDir, Identity};
//! use retcd_formats::{ClusterId, EtcdVersion, Member, MemberId};
//! use retcd_repair::{DirContents, DirDraft, RepairRoute, Verdict};
//!
//! let disk = Arc::new(retcd_disk::SimDisk::new());
//! let [old, new] = ["/old", "/new"].map(|root| DataDir::new(disk.clone(), root.as_ref(), None));
//! let identity = Identity { cluster: ClusterId(1), member: MemberId(1) };
//! let founder = Member { id: identity.member, ..Member::default() };
//! retcd_core::bootstrap(&old, identity, &[founder], EtcdVersion::NEWEST, &Default::default())?;
//!
//! let dir_contents = DirContents::gather(&old, None)?;
//! let route = RepairRoute::exact(&dir_contents)?.expect("the log is whole");
//! let whole_log = false;
//! DirDraft::new(&dir_contents, &route, identity, &new, whole_log)?.finish()?;
//! assert!(Verdict::on(&DirContents::gather(&new, None)?)?.findings.is_empty());
//! # Ok::<(), retcd_repair::Error>(())
//! ```

mod audit;
mod base;
mod checksums;
mod copy;
mod damaged_pages;
mod dir_contents;
mod draft;
mod entries;
mod error;
mod finding;
mod gather;
mod hole;
mod loss;
mod membership;
mod new_dir;
mod remedy;
mod replay;
mod roots;
mod route;
mod salvage;
mod size_estimate;
mod verdict;
mod verify;

pub use base::BaseOrigin;
pub use checksums::{PageIntegrity, checksums_path_of, open_db};
pub use copy::{copy_db, copy_trimmed};
pub use dir_contents::{DirContents, for_reading};
pub use draft::DirDraft;
pub use error::{Error, Result};
pub use finding::{Finding, Severity};
pub use loss::Loss;
pub use new_dir::NewDir;
pub use remedy::Remedy;
pub use route::RepairRoute;
pub use size_estimate::SizeEstimate;
pub use verdict::{ChecksumCover, DamagedDbStart, MemberProgress, Verdict};

/// Puts bytes in quotes, escaped so that they are harmless to a terminal.
fn quoted(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes.escape_ascii())
}
