//! The `du` command, which shows what takes the space in a db: live data and history for each prefix, and the
//! free pages.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use clap::Args;
use retcd_mvcc::Row;

use super::Globals;
use super::input::InputPath;
use super::output::Output;
use super::progress::with_progress;
use crate::Result;
use crate::layout::human_bytes;
use crate::quote::Quoted;
use crate::value::Record;

/// The bytes that a leaf page spends on each row, besides its key and value.
const ELEMENT_BYTES: usize = 16;

/// Shows the db's space by prefix: live data, history that a compaction would drop, and free pages
#[derive(Args)]
pub(super) struct Du {
    /// A data dir, a db or a backup
    path: PathBuf,
    /// List only what is below this
    #[arg(long)]
    prefix: Option<OsString>,
    /// How many parts of a key, after the prefix, make its group
    #[arg(long, default_value_t = 2, value_name = "COUNT")]
    depth: usize,
    /// What parts a key
    #[arg(long, default_value = "/", value_name = "CHARACTER", value_parser = one_byte)]
    separator: u8,
}

#[derive(Clone, Copy, Default)]
struct PrefixTotals {
    keys: u64,
    live_bytes: u64,
    old_rows: u64,
    history_bytes: u64,
}

impl Du {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let offline_store =
            InputPath::recognise(&self.path, globals.wal_dir.as_deref())?.read_db()?.offline_store;
        let mut groups = BTreeMap::<Vec<u8>, PrefixTotals>::new();
        let mut all = PrefixTotals::default();
        let db_bytes = offline_store.reader().size_bytes();
        let in_use_bytes = with_progress("Measuring", db_bytes.saturating_mul(3), || {
            let counted =
                offline_store.for_each_row_with_liveness(offline_store.revision(), |row, is_live| {
                    all.add(row, is_live);
                    let Some(group) = self.group_of(row.fields.key) else { return };
                    match groups.get_mut(group) {
                        Some(usage) => usage.add(row, is_live),
                        None => groups.entry(group.to_vec()).or_default().add(row, is_live),
                    }
                });
            counted.map(|()| offline_store.reader().in_use_bytes())
        })?;
        let mut groups = Vec::from_iter(groups);
        groups.sort_by_key(|(_, usage)| Reverse(usage.live_bytes + usage.history_bytes));
        let other_bytes = in_use_bytes.saturating_sub(all.live_bytes + all.history_bytes);
        let free_bytes = db_bytes - in_use_bytes;

        if out.is_json() {
            for (prefix, usage) in groups {
                out.record_of_kind("prefix", Record::default().with("prefix", &*prefix).and(usage.record()))?;
            }
            let record = all.record().with("other_bytes", other_bytes).with("free_bytes", free_bytes);
            return out.record_of_kind("db", record.with("bytes", db_bytes));
        }
        out.line("    LIVE   HISTORY       KEYS   OLD ROWS  PREFIX")?;
        for (prefix, PrefixTotals { keys, live_bytes, old_rows, history_bytes }) in groups {
            let live = human_bytes(live_bytes);
            let history = human_bytes(history_bytes);
            out.line(format_args!("{live:>8}  {history:>8}  {keys:>9}  {old_rows:>9}  {}", Quoted(&prefix)))?;
        }
        out.line("")?;
        let totals = [
            (all.live_bytes, "live data"),
            (all.history_bytes, "history, which a compaction turns into free pages"),
            (other_bytes, "other buckets, branches and unfilled parts of pages"),
            (free_bytes, "free pages, which a defragmentation gives back"),
            (db_bytes, "in all"),
        ];
        for (bytes, what) in totals {
            out.line(format_args!("{:>8}  {what}", human_bytes(bytes)))?;
        }
        Ok(())
    }

    /// The prefix that a key is counted under, or `None` if it lies outside `--prefix`. A key's last part
    /// never counts, so keys are grouped like the files of a folder.
    fn group_of<'k>(&self, key: &'k [u8]) -> Option<&'k [u8]> {
        let prefix = self.prefix.as_ref().map_or(&[][..], |prefix| prefix.as_bytes());
        let rest = key.strip_prefix(prefix)?;
        let ends = (1..=rest.len()).filter(|end| rest[end - 1] == self.separator);
        let parts = self.depth.saturating_add(usize::from(rest.first() == Some(&self.separator)));
        Some(&key[..prefix.len() + ends.take(parts).last().unwrap_or(0)])
    }
}

impl PrefixTotals {
    fn add(&mut self, row: &Row<'_>, is_live: bool) {
        let bytes = row_bytes(row);
        // The row without a key only marks a restore's bumped revision.
        if is_live && !row.fields.key.is_empty() {
            self.keys += 1;
            self.live_bytes += bytes;
        } else {
            self.old_rows += 1;
            self.history_bytes += bytes;
        }
    }

    fn record(self) -> Record {
        let live = Record::default().with("keys", self.keys).with("live_bytes", self.live_bytes);
        live.with("old_rows", self.old_rows).with("history_bytes", self.history_bytes)
    }
}

/// What a row takes in its leaf.
pub(super) fn row_bytes(row: &Row<'_>) -> u64 {
    (ELEMENT_BYTES + row.key.encode().len() + row.encoded.len()) as u64
}

fn one_byte(text: &str) -> Result<u8, &'static str> {
    if let [byte] = text.as_bytes() { Ok(*byte) } else { Err("give one ASCII character") }
}
