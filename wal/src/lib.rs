//! etcd's write-ahead log. Internal to retcd.
//!
//! The log is a directory of numbered segments, each a series of frames that hold Raft entries, hard
//! states and notes of snapshots. One CRC runs through them all. Nothing is ever changed in place:
//! an entry replaces those before it that have its index or a higher one.
//!
//! A [`Wal`] appends, and its [`Log`] reads entries back. Recovery takes two steps, so that a directory can
//! be checked, and refused, without altering it: a [`Scan`] reads everything, and only [`Scan::resume`]
//! writes. Where a scan refuses a log, [`DamagedLog`] reads what is left of it for the repair tools.
//!
//! Beside a running writer, [`WrittenSegment::check`] finds damage that the next scan would refuse, and
//! [`Wal::mark_damaged`] begins to take such a segment out of the log.
//!
//! ```
//! use std::sync::Arc;
//!
//! use retcd_formats::{LogIndex, raftpb, walpb};
//! use retcd_wal::{Scan, Wal, WalOptions};
//!
//! let disk = retcd_disk::SimDisk::new();
//! let shared = Arc::new(disk.clone());
//! let dir = "/wal".as_ref();
//! let entry = |index| raftpb::Entry { index: Some(index), term: Some(1), ..Default::default() };
//!
//! let mut wal = Wal::create(shared.clone(), dir, Default::default(), &[], None, WalOptions::default())?;
//! wal.append(&[entry(1), entry(2)], None)?;
//! wal.sync()?;
//! wal.append(&[entry(3)], None)?;
//! disk.crash(0);
//!
//! let scan = Scan::read_locked(shared, dir)?;
//! let log = scan.log_after(&walpb::Snapshot::default())?;
//! assert_eq!(log.entries(LogIndex(1)..LogIndex(3), usize::MAX)?, [entry(1), entry(2)]);
//! assert_eq!(scan.resume(log, WalOptions::default())?.log().last_index(), LogIndex(2));
//! # Ok::<(), retcd_wal::Error>(())
//! ```

mod batch;
mod damaged_log;
mod digest;
mod error;
mod frame;
mod log;
mod positions;
mod reader;
mod repair;
mod resume;
mod scan;
mod scrub;
mod segment;
mod tail;
mod writer;

pub use damaged_log::{Damage, DamageKind, DamagedLog, RecoveredState, SegmentSummary};
pub use error::{Error, Result};
pub use frame::{Frame, RecordContent, encode_frame};
pub use log::Log;
pub use reader::SegmentReader;
pub use scan::Scan;
pub use scrub::{SegmentDamage, WrittenSegment, is_lost};
pub use segment::{SegmentName, exists, segments};
pub use tail::TornTail;
pub use writer::{Wal, WalOptions};
