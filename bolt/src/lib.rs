//! An embedded key-value store in [bbolt](https://github.com/etcd-io/bbolt)'s file format: either
//! library continues a file that the other wrote.
//!
//! A file holds named *buckets*, each an ordered map from bytes to bytes or to further buckets, and
//! each a copy-on-write B+tree. One [`WriteTx`] at a time changes them, atomically and durably. Any
//! number of [`ReadTx`] see the file as it was when they began, and borrow keys and values straight
//! from a memory map. Readers and the writer never wait for each other.
//!
//! ```
//! use retcd_bolt::{Db, Options};
//!
//! # let dir = tempfile::tempdir().unwrap();
//! let db = Db::open(dir.path().join("db"), Options::default().create(true))?;
//! let before = db.read();
//!
//! let mut tx = db.write()?;
//! let mut colours = tx.create_bucket(b"colours")?;
//! colours.put(b"sky", b"blue")?;
//! colours.put(b"grass", b"green")?;
//! tx.commit()?;
//!
//! let after = db.read();
//! let colours = after.bucket(b"colours")?.expect("committed above");
//! assert_eq!(colours.get(b"sky")?, Some(&b"blue"[..]));
//! assert_eq!(colours.cursor().first()?.map(|entry| entry.key), Some(&b"grass"[..]));
//! assert!(before.bucket(b"colours")?.is_none());
//! # Ok::<(), retcd_bolt::Error>(())
//! ```
//!
//! # Damaged files
//!
//! Every offset and length in a page is checked before use, so damage gives an [`Error::Corrupt`]
//! that says where it is. A file is checked in full before it is opened for writing.
//!
//! bbolt's format has no room for a checksum of a page. So by default an altered value goes unnoticed, and a
//! read error under the map kills the process with `SIGBUS` ([`Source::Pread`] makes it an error instead).
//! With [`Checksums`], which are kept outside the database, each page is verified whenever it is used, and
//! both are an [`Error::Corrupt`] too.
//!
//! ```
//! use retcd_bolt::{ChecksumFile, ChecksumOrigin, Checksums, Db, Options};
//!
//! # let dir = tempfile::tempdir().unwrap();
//! let checksums = Checksums::File(ChecksumFile::at(dir.path().join("checksums")));
//! let options = Options::default().create(true).checksums(checksums);
//! let db = Db::open(dir.path().join("db"), options.clone())?;
//! db.write()?.commit()?;
//! drop(db);
//!
//! let tx = Db::open(dir.path().join("db"), options)?.read();
//! assert_eq!(tx.checksums().expect("asked for above").origin(), ChecksumOrigin::Loaded);
//! # Ok::<(), retcd_bolt::Error>(())
//! ```

#![warn(missing_docs)]

// The layers, from the bottom up: `page` has the byte layouts, `store` finds a commit's pages in the file and
// verifies them against `checksums`, `tree` reads them as trees, and `write` changes those trees and commits
// them. The other modules are the public API.
mod bucket;
mod bucket_mut;
mod check;
mod checksums;
mod compact;
mod cursor;
mod damaged_db;
mod db;
mod entry;
mod error;
mod hot_copy;
mod inspect;
mod limits;
mod options;
mod page;
mod read_tx;
mod stats;
mod store;
mod tree;
mod write;
mod write_tx;

pub use bucket::{Bucket, BucketRoot};
pub use bucket_mut::BucketMut;
pub use checksums::{ChecksumFile, ChecksumOrigin, PageChecksums, RebuildCause};
pub use cursor::{Cursor, Iter};
pub use damaged_db::DamagedDb;
pub use db::Db;
pub use entry::Entry;
pub use error::{DamagedRange, Error, Problem, Result};
pub use inspect::{PageContent, StoredPage};
pub use limits::{KEY_BYTES_MAX, VALUE_BYTES_MAX};
pub use options::{Checksums, Options, Source};
pub use read_tx::{ReadTx, Size};
pub use retcd_disk::{Access, Disk, DiskError, File, Lock, OsDisk, Stat};
pub use stats::Stats;
pub use write_tx::WriteTx;

#[cfg(test)]
mod real_files;
