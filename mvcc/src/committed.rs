//! What one commit of the db holds: its tables, the last log entry and the last revision that it includes,
//! and its last finished compaction. The committer produces these, and a store or an offline tool reads from
//! one.

use std::path::Path;

use retcd_bolt::{Db, Options, ReadTx};
use retcd_disk::Disk;
use retcd_formats::RowKey;
use retcd_formats::schema::{self, Slot};

use crate::{Applied, Fault, KvHash, Result, Row, Tables};

/// The db as of one commit, with the log entry and the revision that the commit includes.
pub struct Committed {
    pub tables: Tables,
    pub applied: Applied,
    /// Every row up to this revision is in `tables`, or has been compacted.
    pub revision: i64,
    /// The revision of the last finished compaction, whose rows have all been deleted, or -1.
    pub swept: i64,
    /// The hashes computed by the most recent compactions since the db was opened, oldest first.
    pub compaction_hashes: Vec<KvHash>,
}

impl Committed {
    /// Reads a db without locking or mapping it, so the file may be damaged or in use by a member.
    pub fn inspect(disk: &dyn Disk, path: &Path) -> Result<Committed, Fault> {
        let options = Options::default().read_only(true).lock(false).source(retcd_bolt::Source::Pread);
        Committed::of(Db::open_on(disk, path, options)?.read(), path)
    }

    pub fn of(tx: ReadTx, path: &Path) -> Result<Committed, Fault> {
        Committed::read(Tables::of(tx, path)?)
    }

    /// The revision of the newest row. A compaction may have removed later ones, if they were tombstones.
    pub fn last_row_revision(&self) -> Result<Option<i64>, Fault> {
        last_row_revision(&self.tables)
    }

    pub(crate) fn read(tables: Tables) -> Result<Committed, Fault> {
        let index = tables.get(schema::CONSISTENT_INDEX, schema::parse_index)?.unwrap_or(0);
        let applied = Applied { index, term: tables.get(schema::TERM, schema::parse_index)? };
        let swept = compaction_revision(&tables, schema::FINISHED_COMPACTION)?;
        let last_row = last_row_revision(&tables)?.unwrap_or(1);
        let scheduled = compaction_revision(&tables, schema::SCHEDULED_COMPACTION)?;
        // A compaction may have deleted the newest rows, and the revision must not fall because of that.
        let revision = last_row.max(swept).max(scheduled);
        Ok(Committed { tables, applied, revision, swept, compaction_hashes: Vec::new() })
    }
}

fn last_row_revision(tables: &Tables) -> Result<Option<i64>, Fault> {
    let Some(keys) = tables.keys() else { return Ok(None) };
    let Some(last) = keys.cursor().last()? else { return Ok(None) };
    Ok(Some(Row::stored(tables, last)?.main()))
}

/// Reads the revision of the scheduled or the finished compaction. It is -1 if there has been none.
pub(crate) fn compaction_revision(tables: &Tables, slot: Slot) -> Result<i64, Fault> {
    Ok(tables.get(slot, RowKey::parse)?.map_or(-1, |key| key.revision.main))
}
