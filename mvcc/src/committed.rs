//! What one commit of the db holds: its buckets, the last log entry and the last revision that it includes,
//! and its last finished compaction. The committer produces these, and a store or an offline tool reads from
//! one.

use std::path::Path;
use std::sync::Arc;

use retcd_bolt::{ChecksumFile, Checksums, Db, Options, ReadTx};
use retcd_disk::Disk;
use retcd_formats::schema::{self, FixedKey};
use retcd_formats::{Revision, RowKey};

use crate::{Applied, DbReader, KvHash, Result, Row, StoreFault};

/// The db as of one commit, with the log entry and the revision that the commit includes.
pub struct CommittedDb {
    pub reader: DbReader,
    pub applied: Applied,
    /// Every row up to this revision is in `reader`, or has been compacted.
    pub revision: Revision,
    /// The revision of the last finished compaction, whose rows have all been deleted, or -1.
    pub finished_compaction: Revision,
    /// The hashes computed by the most recent compactions since the db was opened, oldest first.
    pub compaction_hashes: Vec<KvHash>,
}

impl CommittedDb {
    /// Reads a db without locking or mapping it, so the file may be damaged or in use by a member.
    pub fn inspect(disk: &dyn Disk, path: &Path) -> Result<CommittedDb, StoreFault> {
        CommittedDb::of(Db::open_on(disk, path, inspection_options())?.read(), path)
    }

    /// Like [`CommittedDb::inspect`], but pages are verified if the file at `checksums` knows the db's last
    /// commit. [`DbReader::checksums`] tells whether it does.
    pub fn inspect_with_checksums(
        disk: &Arc<dyn Disk>,
        path: &Path,
        checksums: &Path,
    ) -> Result<CommittedDb, StoreFault> {
        let file = ChecksumFile::on(Arc::clone(disk), checksums);
        let options = inspection_options().checksums(Checksums::File(file));
        CommittedDb::of(Db::open_on(&**disk, path, options)?.read(), path)
    }

    pub fn of(tx: ReadTx, path: &Path) -> Result<CommittedDb, StoreFault> {
        CommittedDb::read(DbReader::of(tx, path)?)
    }

    /// The revision of the newest row. A compaction may have removed later ones, if they were tombstones.
    pub fn last_row_revision(&self) -> Result<Option<Revision>, StoreFault> {
        last_row_revision(&self.reader)
    }

    pub(crate) fn read(reader: DbReader) -> Result<CommittedDb, StoreFault> {
        let index = reader.get(schema::CONSISTENT_INDEX, schema::parse_index)?.unwrap_or_default();
        let applied = Applied { index, term: reader.get(schema::TERM, schema::parse_term)? };
        let finished_compaction = compaction_revision(&reader, schema::FINISHED_COMPACTION)?;
        let last_row = last_row_revision(&reader)?.unwrap_or(Revision::FIRST);
        let scheduled = compaction_revision(&reader, schema::SCHEDULED_COMPACTION)?;
        // A compaction may have deleted the newest rows, and the revision must not fall because of that.
        let revision = last_row.max(finished_compaction).max(scheduled);
        Ok(CommittedDb { reader, applied, revision, finished_compaction, compaction_hashes: Vec::new() })
    }
}

fn inspection_options() -> Options {
    Options::default().read_only(true).lock(false).source(retcd_bolt::Source::Pread)
}

fn last_row_revision(reader: &DbReader) -> Result<Option<Revision>, StoreFault> {
    let Some(keys) = reader.keys() else { return Ok(None) };
    let Some(last) = keys.cursor().last()? else { return Ok(None) };
    Ok(Some(Row::stored(reader, last)?.main()))
}

/// Reads the revision of the scheduled or the finished compaction. It is -1 if there has been none.
pub(crate) fn compaction_revision(reader: &DbReader, slot: FixedKey) -> Result<Revision, StoreFault> {
    Ok(reader.get(slot, RowKey::parse)?.map_or(Revision::NOT_COMPACTED, |key| key.revision.main))
}
