//! etcd's multi-version key-value store, on a bolt file. Internal to retcd.
//!
//! One [`Store`] applies changes in memory: it updates the revision index and keeps the new rows in an
//! overlay. Sealing the changes gives a [`Batch`], which the [`Committer`] writes to the db later, and an
//! immutable [`View`], which any number of threads read without a lock. After a commit the store is rebased
//! onto it, which drops the committed rows from the overlay. [`Watches`] sends each new view's rows to
//! watchers, and [`OfflineStore`] reads a db for the offline tools. Nothing here waits, spawns a lasting
//! thread or reads a clock.
//!
//! A compaction has two phases, as in etcd. [`Store::compact`] hides the old revisions at once. The physical
//! compaction then removes them from the index and from the db, a bounded number at a time.
//!
//! Each page of the db is verified against a checksum whenever it is used. Damage gives a [`StoreFault`] to
//! the read or the watch that needs the damaged row, and the others go on. Assertions check only what retcd's
//! own code guarantees, whatever the db holds.
//!
//! ```
//! use std::sync::Arc;
//! use prost::Message;
//! use retcd_formats::etcdserverpb::{PutRequest, RangeRequest, RangeResponse};
//! use retcd_formats::{LogIndex, Term};
//! use retcd_mvcc::{Applied, Committer, HeaderFields, Store, StoreOptions};
//!
//! let mut committer = Committer::create(Arc::new(retcd_disk::SimDisk::new()), "/db".as_ref())?;
//! let options = StoreOptions { lease_ttl_secs_min: 2, load_threads: 1 };
//! let mut store = Store::load(committer.committed_db().clone(), options)?;
//!
//! let put = PutRequest { key: "colour".into(), value: "red".into(), ..Default::default() };
//! store.put(&put, None)?;
//! committer.stage(store.seal(Applied { index: LogIndex(1), term: Some(Term(1)) }));
//!
//! // The put is readable at once, long before it is committed.
//! let mut answer = Vec::new();
//! store.view().range(&RangeRequest { key: put.key, ..Default::default() }, HeaderFields::default(), &mut answer)?;
//! assert_eq!(RangeResponse::decode(&*answer)?.kvs[0].value, "red");
//!
//! committer.commit(0)?;
//! store.rebase(committer.committed_db().clone());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod batch;
mod committed;
mod committer;
mod compaction;
mod damaged_keys;
mod db_reader;
mod defragment;
mod error;
mod hash;
mod index;
mod key_map;
mod kv;
mod lease;
mod load;
mod offline_store;
mod overlay;
mod pins;
mod row;
mod store;
mod usage;
mod view;
mod watch;

pub use batch::{Applied, Batch, Edits};
pub use committed::CommittedDb;
pub use committer::{Committer, DefragmentationProgress, FinishedCompaction};
pub use damaged_keys::DamagedKeys;
pub use db_reader::{DbReader, FILL_PERCENT};
pub use error::{Error, Result, StoreFault};
pub use hash::KvHash;
pub use key_map::KeyMap;
pub use kv::{
    AnswerFrame, DeferredRead, HeaderFields, MemoryEstimate, Outline, RangeCursor, TxnPlan, WriteAnswer,
    is_read_only, is_serializable, ranges_of, reads_history, validate,
};
pub use lease::{LeaseStatus, Lessor, RenewalOutcome};
pub use offline_store::OfflineStore;
pub use pins::{Pin, Pins};
pub use retcd_bolt::{ChecksumOrigin, PageChecksums, Problem, RebuildCause};
pub use row::Row;
pub use store::{Store, StoreCounters, StoreOptions};
pub use usage::PrefixUsage;
pub use view::View;
pub use watch::{WatchReply, WatchStats, WatchStream, Watches};
