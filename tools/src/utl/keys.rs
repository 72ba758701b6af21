//! The `get`, `history` and `export` commands, which read the keys in a member's files or in a backup. For a
//! data dir they include the committed writes that are only in the log.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Args;
use retcd_formats::schema::EtcdBucket;
use retcd_formats::{KeyRange, KeyValueRef, LeaseId, Revision, leasepb, prefix_end};
use retcd_mvcc::{OfflineStore, Row};

use super::input::{InputPath, resolve};
use super::output::{Output, warning};
use super::progress::with_progress_beside_output;
use super::{Globals, kubernetes};
use crate::value::{Record, Value};
use crate::{Failure, Result};

/// Prints keys as they are, or as they were at some revision
#[derive(Args)]
pub(super) struct Get {
    #[command(flatten)]
    selection: KeySelection,
    /// Read as of this revision, instead of the last
    #[arg(long, default_value_t = 0)]
    rev: i64,
    /// Print each value's own bytes and a newline. A terminal gets them escaped
    #[arg(long, conflicts_with = "keys_only")]
    print_value_only: bool,
}

/// Prints every change to some keys that is still stored, oldest first
#[derive(Args)]
pub(super) struct History {
    #[command(flatten)]
    selection: KeySelection,
    /// Begin with this revision
    #[arg(long, default_value_t = 0, value_name = "REV")]
    since: i64,
    /// End with this revision
    #[arg(long, default_value_t = 0)]
    rev: i64,
}

/// Writes keys as JSON lines, with their values in base64
#[derive(Args)]
pub(super) struct Export {
    /// A data dir, a db or a backup
    path: PathBuf,
    /// Only the keys that begin with this. It may be given more than once
    #[arg(long)]
    prefix: Vec<OsString>,
    /// Read as of this revision, instead of the last
    #[arg(long, default_value_t = 0)]
    rev: i64,
}

#[derive(Args)]
struct KeySelection {
    /// A data dir, a db or a backup
    path: PathBuf,
    key: OsString,
    /// Take all keys from KEY up to this one, which is left out
    #[arg(conflicts_with_all = ["prefix", "from_key"])]
    end: Option<OsString>,
    /// Take all keys that begin with KEY
    #[arg(long, conflicts_with = "from_key")]
    prefix: bool,
    /// Take all keys from KEY on
    #[arg(long)]
    from_key: bool,
    /// Leave out the values
    #[arg(long)]
    keys_only: bool,
}

/// A [`KeyRange`] that owns its bytes.
pub(super) struct OwnedKeyRange {
    start: Vec<u8>,
    end: Vec<u8>,
}

impl Get {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let (offline_store, keys) = self.selection.open(globals)?;
        let revision = resolve(&offline_store, Revision(self.rev))?;
        scanning(&offline_store, 2, || {
            offline_store.for_each_key(keys.range(), revision, |row| {
                if self.print_value_only {
                    out.bytes(row.fields.value)
                } else {
                    out.record(self.selection.describe(row, out.is_json()))
                }
            })
        })
    }
}

impl History {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let (offline_store, keys) = self.selection.open(globals)?;
        let since = Revision(self.since);
        let revisions = since..=resolve(&offline_store, Revision(self.rev))?;
        if since.max(Revision::FIRST) < offline_store.compacted() {
            warning(format_args!(
                "changes before revision {} may be gone: it was compacted",
                offline_store.compacted()
            ));
        }
        scanning(&offline_store, 1, || {
            offline_store.for_each_row(|row| {
                if !revisions.contains(&row.main()) || !keys.range().contains(row.fields.key) {
                    return Ok(());
                }
                let revision = Record::default().with("revision", row.main().0);
                if row.key.tombstone {
                    out.record_of_kind("delete", revision.with("key", row.fields.key))
                } else {
                    out.record_of_kind("put", revision.and(self.selection.describe(row, out.is_json())))
                }
            })
        })
    }
}

impl Export {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let offline_store =
            InputPath::recognise(&self.path, globals.wal_dir.as_deref())?.read()?.offline_store;
        let revision = resolve(&offline_store, Revision(self.rev))?;
        let mut ttl_secs = BTreeMap::new();
        for (key, value) in offline_store.table(EtcdBucket::Lease)? {
            let lease = retcd_formats::decode::<leasepb::Lease>("a lease", &*value);
            let lease =
                lease.map_err(|cause| offline_store.reader().bad_row(EtcdBucket::Lease, &key, cause))?;
            ttl_secs.insert(LeaseId(lease.id), lease.ttl);
        }
        let ranges = self.ranges();
        scanning(&offline_store, 2 * ranges.len() as u64, || {
            for keys in &ranges {
                offline_store.for_each_key(keys.range(), revision, |Row { fields, .. }| {
                    let record = Record::default().with("key", fields.key).and(facts(fields));
                    let record = record.with_some("lease_ttl", ttl_secs.get(&fields.lease).copied());
                    out.line(record.with("value", fields.value).to_json())
                })?;
            }
            Ok(())
        })
    }

    /// The ranges of the prefixes, in order and with no key in two of them.
    fn ranges(&self) -> Vec<OwnedKeyRange> {
        let mut prefixes = Vec::from_iter(&self.prefix);
        if prefixes.is_empty() {
            return vec![OwnedKeyRange::with_prefix(None)];
        }
        prefixes.sort();
        prefixes.dedup_by(|longer, kept| longer.as_bytes().starts_with(kept.as_bytes()));
        prefixes.into_iter().map(|prefix| OwnedKeyRange::with_prefix(Some(prefix))).collect()
    }
}

impl KeySelection {
    fn open(&self, globals: &Globals) -> Result<(OfflineStore, OwnedKeyRange)> {
        let keys = match &self.end {
            Some(end) => OwnedKeyRange::new(self.key.as_bytes(), end.as_bytes()),
            None if self.prefix => OwnedKeyRange::with_prefix(Some(&self.key)),
            None if self.from_key => OwnedKeyRange::new(self.key.as_bytes(), b"\0"),
            None if self.key.is_empty() => {
                return Err(
                    crate::Exit::BadArguments.because("no key is empty; add --prefix to take them all")
                );
            }
            None => OwnedKeyRange::new(self.key.as_bytes(), b""),
        };
        let reading = InputPath::recognise(&self.path, globals.wal_dir.as_deref())?.read()?;
        Ok((reading.offline_store, keys))
    }

    /// The record of one key. A Kubernetes object is decoded: text shows it in place of the raw value, and
    /// JSON has both.
    fn describe(&self, Row { fields, .. }: &Row<'_>, is_json: bool) -> Record {
        let record = Record::default().with("key", fields.key).and(facts(fields));
        if self.keys_only {
            return record;
        }
        let object = kubernetes::describe(fields.value);
        record
            .with_some("value", (is_json || object.is_none()).then_some(fields.value))
            .with_some("kubernetes", object)
    }
}

impl OwnedKeyRange {
    pub fn with_prefix(prefix: Option<&OsString>) -> OwnedKeyRange {
        let prefix = prefix.map_or(&[][..], |prefix| prefix.as_bytes());
        OwnedKeyRange::new(prefix, &prefix_end(prefix))
    }

    /// The range never includes the empty key, whose row only marks a restore's bumped revision.
    pub fn new(start: &[u8], end: &[u8]) -> OwnedKeyRange {
        OwnedKeyRange { start: if start.is_empty() { vec![0] } else { start.to_vec() }, end: end.to_vec() }
    }

    pub fn range(&self) -> KeyRange<'_> {
        KeyRange::new(&self.start, &self.end)
    }
}

/// All that is stored of a key besides its name and value.
pub(super) fn facts(fields: &KeyValueRef<'_>) -> Record {
    Record::default()
        .with("create_revision", fields.create_revision.0)
        .with("mod_revision", fields.mod_revision.0)
        .with("version", fields.version)
        .with_some("lease", (fields.lease != LeaseId::NONE).then(|| Value::id(fields.lease.0 as u64)))
}

/// Does `work` with a progress bar that expects it to read the db `passes` times.
fn scanning(offline_store: &OfflineStore, passes: u64, work: impl FnOnce() -> Result<(), Failure>) -> Result {
    with_progress_beside_output("Reading", passes.saturating_mul(offline_store.reader().size_bytes()), work)
}
