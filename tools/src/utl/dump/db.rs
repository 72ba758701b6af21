//! The `dump db` command, which prints the rows of a db, decoded according to their bucket. It reports a
//! damaged page or row, and goes on with the rest.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::Args;
use retcd_bolt::{Entry, PageContent, ReadTx};
use retcd_formats::hash::{RowHasher, is_local_row};
use retcd_formats::schema::{self, EtcdBucket, FixedKey};
use retcd_formats::{FormatError, KeyValueRef, RowKey};
use retcd_repair::PageIntegrity;

use super::{DumpOutput, KeyFilter, file_record};
use crate::quote::Quoted;
use crate::utl::input::InputPath;
use crate::utl::keys::OwnedKeyRange;
use crate::value::{Record, Style, Value};
use crate::{Exit, Failure, Result};

/// Every row of the database, or of a backup
#[derive(Args)]
pub(in crate::utl) struct DumpDb {
    /// A data dir, a folder in one, a db or a backup
    pub(super) path: PathBuf,
    /// Only this bucket
    #[arg(long, conflicts_with_all = KEY_ROW_FLAGS)]
    bucket: Option<OsString>,
    #[command(flatten)]
    keys: KeyFilter,
    /// Only changes to keys from this revision on
    #[arg(long, value_name = "REV")]
    start_rev: Option<i64>,
    /// Only changes to keys before this revision
    #[arg(long, value_name = "REV")]
    end_rev: Option<i64>,
    /// At most this many rows of each bucket
    #[arg(long, value_name = "COUNT")]
    limit: Option<u64>,
    /// Print rows as they are stored. Nothing is masked then
    #[arg(long)]
    raw: bool,
    /// Look for changes to keys in every page, also in free ones and those that damage has cut off
    #[arg(long)]
    scan: bool,
    /// Print only each bucket's size, and the hash that the Hash call would give
    #[arg(long, conflicts_with_all = KEY_ROW_FLAGS, conflicts_with_all = ["bucket", "limit", "raw"])]
    summary: bool,
}

/// Each of these narrows the dump to the `key` bucket.
const KEY_ROW_FLAGS: [&str; 5] = ["key", "prefix", "start_rev", "end_rev", "scan"];

/// Prints those rows of one bucket that the flags select.
struct RowPrinter<'a> {
    flags: &'a DumpDb,
    path: &'a Path,
    bucket: &'a [u8],
    keys: Option<OwnedKeyRange>,
    printed: u64,
}

impl DumpDb {
    pub(super) fn run(&self, input: &InputPath, output: &mut DumpOutput) -> Result {
        let path = &input.db()?;
        let tx = input.open_db()?;
        let file = file_record(path).with("transaction", tx.id()).with("page_size", tx.page_size());
        output.line("file", file.with("bytes", tx.size_bytes()))?;
        if self.summary {
            return summarise(&tx, output);
        }
        let key_bucket = EtcdBucket::Key.name().as_bytes();
        if self.scan {
            return RowPrinter::new(self, path, key_bucket).scan(&tx, output);
        }
        let is_narrowed = self.keys.keys().is_some() || self.start_rev.or(self.end_rev).is_some();
        match self.bucket.as_ref().map(|name| name.as_bytes()).or(is_narrowed.then_some(key_bucket)) {
            Some(name) if tx.bucket(name)?.is_none() => Err(Exit::Error.because(format_args!(
                "{} has no bucket {}; --summary lists them",
                path.display(),
                Quoted(name)
            ))),
            Some(name) => RowPrinter::new(self, path, name).walk(&tx, output),
            None => tx.root().for_each(|entry| RowPrinter::new(self, path, entry.key).walk(&tx, output)),
        }
    }
}

impl<'a> RowPrinter<'a> {
    fn new(flags: &'a DumpDb, path: &'a Path, bucket: &'a [u8]) -> RowPrinter<'a> {
        RowPrinter { flags, path, bucket, keys: flags.keys.keys(), printed: 0 }
    }

    fn walk(mut self, tx: &ReadTx, output: &mut DumpOutput) -> Result {
        match tx.bucket(self.bucket) {
            Ok(Some(bucket)) => {
                let damage = bucket.salvage(|row| self.print(row, Record::default(), output))?;
                for cause in damage {
                    output.damage(cause)?;
                }
                Ok(())
            }
            Ok(None) => output.damage(format_args!(
                "{}: {} is not a bucket",
                self.path.display(),
                Quoted(self.bucket)
            )),
            Err(cause) => output.damage(cause),
        }
    }

    /// Looks for rows of the `key` bucket in every page. A page that is not a readable leaf is skipped
    /// silently, since a free page may hold anything. If the db has checksums, a leaf that fails its own is
    /// reported in place of its rows, and the rows of a leaf that they do not vouch for are marked.
    fn scan(mut self, tx: &ReadTx, output: &mut DumpOutput) -> Result {
        for id in 0..tx.pages_present() {
            let page = match tx.page(id) {
                Err(retcd_bolt::Error::Corrupt { .. }) => continue,
                page => page?,
            };
            let Ok(PageContent::Leaf(rows)) = page.content() else { continue };
            let integrity = PageIntegrity::of(tx, id, &page);
            if integrity == PageIntegrity::Damaged {
                output.damage(format_args!(
                    "{}: page {id} does not match its checksum; `bolt page` shows it as it is",
                    self.path.display()
                ))?;
                continue;
            }
            let mut place = Record::default().with("page", id);
            if integrity == PageIntegrity::Unknown && tx.checksums().is_some() {
                place = place.with("unverified", true);
            }
            for (row, _) in rows {
                if RowKey::parse(row.key).is_ok() && KeyValueRef::parse(row.value).is_ok() {
                    self.print(row, place.clone(), output)?;
                }
            }
        }
        Ok(())
    }

    fn print(&mut self, row: Entry, place: Record, output: &mut DumpOutput) -> Result {
        if self.flags.limit == Some(self.printed) || !self.is_wanted(row) {
            return Ok(());
        }
        self.printed += 1;
        let Some(known) = EtcdBucket::named(self.bucket).filter(|_| !row.is_bucket && !self.flags.raw) else {
            let value = if row.is_bucket { Value::Word("<bucket>".into()) } else { row.value.into() };
            let record = place.with("bucket", self.bucket).with("key", row.key).with("value", value);
            return output.line(if self.flags.raw { "row" } else { "foreign" }, record);
        };
        match decode(known, row.key, row.value) {
            Ok(record) => output.line(known.name(), place.and(record)),
            Err(cause) => {
                let path = self.path.display();
                let key = Quoted(row.key);
                output.damage(format_args!("{path}: row {key} of {}: {cause}", known.name()))
            }
        }
    }

    /// Whether the row passes the filters. A row that cannot be parsed passes, so that its damage is
    /// reported.
    fn is_wanted(&self, row: Entry) -> bool {
        let DumpDb { start_rev, end_rev, .. } = *self.flags;
        let is_in_time = RowKey::parse(row.key).ok().map(|key| key.revision.main.0).is_none_or(|revision| {
            start_rev.is_none_or(|start| start <= revision) && end_rev.is_none_or(|end| revision < end)
        });
        let is_among = |keys: &OwnedKeyRange| {
            KeyValueRef::parse(row.value).ok().is_none_or(|row| keys.range().contains(row.key))
        };
        is_in_time && self.keys.as_ref().is_none_or(is_among)
    }
}

/// Prints the size of each bucket, and the hash that the Hash call would give.
fn summarise(tx: &ReadTx, output: &mut DumpOutput) -> Result {
    let mut hasher = RowHasher::default();
    tx.root().for_each(|Entry { key: name, .. }| {
        let mut rows = 0u64;
        let mut bytes = 0u64;
        hasher.bucket(name);
        if let Some(bucket) = tx.bucket(name)? {
            bucket.for_each(|Entry { key, value, .. }| {
                rows += 1;
                bytes += (key.len() + value.len()) as u64;
                if !is_local_row(name, key) {
                    hasher.row(key, value);
                }
                Ok::<(), Failure>(())
            })?;
        }
        output.line("bucket", Record::default().with("name", name).with("rows", rows).with("bytes", bytes))
    })?;
    output.line("hash", Record::default().with("value", hasher.finish()))
}

fn decode(bucket: EtcdBucket, key: &[u8], value: &[u8]) -> Result<Record, FormatError> {
    let message = |name, encoded| Record::decode(name, encoded, Style::Inspection);
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let is = |slot: FixedKey| slot.bucket == bucket && slot.key == key;
    let value = match bucket {
        EtcdBucket::Key => {
            let RowKey { revision, tombstone } = RowKey::parse(key)?;
            let place = Record::default().with("revision", revision.main.0).with("sub", revision.sub);
            let place = if tombstone { place.with("deleted", true) } else { place };
            return Ok(place.and(message("mvccpb.KeyValue", value)?));
        }
        EtcdBucket::Lease => return message("leasepb.Lease", value),
        EtcdBucket::Alarm => return message("etcdserverpb.AlarmMember", key),
        EtcdBucket::AuthUsers => return message("authpb.User", value),
        EtcdBucket::AuthRoles => return message("authpb.Role", value),
        _ if is(schema::CONSISTENT_INDEX) || is(schema::TERM) || is(schema::AUTH_REVISION) => {
            schema::parse_u64(value)?.into()
        }
        _ if is(schema::SCHEDULED_COMPACTION) || is(schema::FINISHED_COMPACTION) => {
            RowKey::parse(value)?.revision.main.0.into()
        }
        _ if is(schema::AUTH_ENABLED) => Value::Bool(value == [1]),
        _ => Value::Text(text(value)),
    };
    Ok(Record::default().with("name", text(key)).with("value", value))
}
