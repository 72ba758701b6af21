//! etcd's three kinds of snapshot file. Internal to retcd.
//!
//! | File | Holds | Here |
//! |---|---|---|
//! | `<term>-<index>.snap` | Raft's view at one index: the voters, and the v2 store | [`SnapDir::save`] |
//! | `<index>.snap.db` | a database from the leader, until it replaces `db` | [`SnapDir::receive_db`] |
//! | a backup, by any name | a copy of `db`, then its SHA-256 | [`Backup`], [`verify_backup`] |
//!
//! A member that heals adds two of its own: the db out of a peer's backup ([`SnapDir::receive_backup`]), and
//! the db that this replaces ([`SnapDir::keep_db`]).
//!
//! A file in the directory appears whole or not at all, and is durable when the call returns.
//!
//! ```
//! use retcd_formats::raftpb::{Snapshot, SnapshotMetadata};
//! use retcd_formats::{LogIndex, Term};
//! use retcd_snap::{SnapDir, SnapName};
//!
//! let dir = SnapDir::new(std::sync::Arc::new(retcd_disk::SimDisk::new()), "/".into());
//! let metadata = SnapshotMetadata { conf_state: None, index: Some(151), term: Some(2) };
//! let snapshot = Snapshot { data: Some("{}".into()), metadata: Some(metadata) };
//! dir.save(&snapshot)?;
//!
//! let name = SnapName { term: Term(2), index: LogIndex(151) };
//! assert_eq!(name.to_string(), "0000000000000002-0000000000000097.snap");
//! assert_eq!(dir.list()?, [name]);
//! assert_eq!(dir.load(name)?, snapshot);
//! # Ok::<(), retcd_snap::Error>(())
//! ```

mod backup;
mod dir;
mod error;
mod incoming;
mod incoming_backup;
mod name;
mod snap_file;

pub use backup::{Backup, Trailer, verify_backup};
pub use dir::SnapDir;
pub use error::{Error, Result};
pub use incoming::IncomingDb;
pub use incoming_backup::IncomingBackup;
pub use name::{Evidence, SnapName};
pub use snap_file::{decode_snap, encode_snap, read_snap_file};
