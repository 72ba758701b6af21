//! The `snapshot status` command. It verifies a backup's SHA-256 and its pages, and prints the same figures
//! as etcdutl.

use std::path::{Path, PathBuf};
use std::thread;

use clap::Args;
use retcd_bolt::{Entry, ReadTx};
use retcd_formats::hash::RowHasher;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_formats::{FormatError, KeyValueRef, Revision, RowKey, Version};
use retcd_mvcc::{KeyMap, StoreFault};
use retcd_snap::{Trailer, verify_backup};

use crate::layout::human_bytes;
use crate::quote::Quoted;
use crate::utl::Globals;
use crate::utl::files::CountingDisk;
use crate::utl::input::InputPath;
use crate::utl::output::{Figure, Output, warning};
use crate::utl::progress::with_progress;
use crate::{Exit, Result};

/// Verifies a backup's SHA-256 and structure, and prints its hash, revision, keys, size and version
#[derive(Args)]
pub(in crate::utl) struct SnapshotStatus {
    /// A backup, a db or a data dir
    path: Option<PathBuf>,
}

/// What a pass over all the rows of a db adds up to.
#[derive(Default)]
struct RowTotals {
    hasher: RowHasher,
    revision: Revision,
    is_live: KeyMap<bool>,
    version: Option<Version>,
}

impl SnapshotStatus {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        let path = self
            .path
            .ok_or_else(|| Exit::BadArguments.because("snapshot status requires exactly one argument"))?;
        let input = InputPath::recognise(&path, globals.wal_dir.as_deref())?;
        let path = input.db()?;
        let tx = input.open_db()?;
        let ((trailer, problems), contents) =
            with_progress("Verifying", tx.size_bytes().saturating_mul(3), || {
                thread::scope(|scope| {
                    // Verifying the hash and checking the pages together take about as long as reading the
                    // rows, so they share one thread.
                    let verified =
                        scope.spawn(|| (verify_backup(&*CountingDisk::for_reading(), &path), tx.check()));
                    let contents = RowTotals::read(&tx, &path);
                    (verified.join().expect("no panic"), contents)
                })
            });
        // A file that is cut or altered has bad pages too, but those are only the symptom.
        let trailer = trailer?;
        if let Some(problem) = problems.into_iter().next() {
            return Err(retcd_bolt::Error::Corrupt { path, problem }.into());
        }
        let RowTotals { hasher, revision, is_live, version } = contents?;
        if trailer == Trailer::Absent {
            let consequence = match tx.checksums() {
                Some(_) => "but its pages match the checksums in its data dir",
                None => "so an altered value would go unnoticed",
            };
            warning(format_args!(
                "{} has no SHA-256 at its end, {consequence}; restoring it takes --skip-hash-check",
                path.display()
            ));
        }

        let hash = hasher.finish();
        let bytes = tx.size_bytes();
        let keys = is_live.iter().filter(|(_, is_live)| **is_live).count() as u64;
        out.figures(&[
            Figure::new(["HASH", "Hash", "hash"], hash).shown_as(format!("{hash:x}")),
            Figure::new(["REVISION", "Revision", "revision"], revision.0),
            Figure::new(["TOTAL KEYS", "Keys", "totalKey"], keys),
            Figure::new(["TOTAL SIZE", "Size", "totalSize"], bytes).shown_as(human_bytes(bytes)),
            Figure::new(
                ["VERSION", "Version", "version"],
                version.map(|known| known.to_string()).unwrap_or_default(),
            ),
        ])
    }
}

impl RowTotals {
    fn read(tx: &ReadTx, path: &Path) -> Result<RowTotals> {
        let mut contents = RowTotals::default();
        tx.root().for_each(|Entry { key: name, .. }| {
            let bucket = tx.bucket(name)?.ok_or_else(|| {
                let path = path.display();
                let name = Quoted(name);
                Exit::Error
                    .because(format_args!("{path} is damaged: {name} is not a bucket; use another backup"))
            })?;
            contents.hasher.bucket(name);
            let known = EtcdBucket::named(name);
            bucket.for_each(|row| {
                contents.hasher.row(row.key, row.value);
                let Some(known) = known else { return Ok(()) };
                contents.note(known, row).or_else(|cause| {
                    let offset = bucket.locate(row.key)?.unwrap_or_default();
                    Err(StoreFault::BadRow { path: path.to_owned(), offset, bucket: known.name(), cause })
                })
            })?;
            Ok::<(), crate::Failure>(())
        })?;
        Ok(contents)
    }

    fn note(&mut self, bucket: EtcdBucket, Entry { key, value, .. }: Entry) -> Result<(), FormatError> {
        if bucket == EtcdBucket::Key {
            let RowKey { revision, tombstone } = RowKey::parse(key)?;
            self.revision = revision.main;
            self.is_live.insert(KeyValueRef::parse(value)?.key, !tombstone);
        } else if (schema::STORAGE_VERSION.bucket, schema::STORAGE_VERSION.key) == (bucket, key) {
            self.version = schema::parse_text(value).ok();
        }
        Ok(())
    }
}
