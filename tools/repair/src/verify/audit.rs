//! What the rows of the `key` bucket say of each other.

use std::ops::Range;

use retcd_formats::schema::Bucket;
use retcd_formats::{Revision, leasepb};
use retcd_mvcc::{KeyMap, OfflineStore, Row};

use crate::{Error, Finding, Result, quoted};

/// One damaged page can make many later rows look wrong.
const FLAWS_MAX: usize = 1000;

pub(crate) struct Flaw {
    pub rows: Range<Revision>,
    pub finding: Finding,
}

/// Above the last compaction no revision may be missing, and each row must continue its key's history.
pub(crate) fn audit(offline_store: &OfflineStore) -> Result<Vec<Flaw>> {
    let (tables, compacted) = (offline_store.tables(), offline_store.compacted());
    tables.rows(Bucket::Lease, |_, value| {
        retcd_formats::decode::<leasepb::Lease>("a lease", value).map(drop)
    })?;
    let (mut flaws, mut previous) = (Vec::new(), Revision::default());
    // The create revision and version of each key that exists.
    let mut keys = KeyMap::<Option<(i64, i64)>>::default();
    offline_store.for_each_row(|row| {
        let (revision, fields) = (row.key.revision, &row.fields);
        let mut note = |rows, code, what: String, meaning| {
            if flaws.len() < FLAWS_MAX {
                let offset = tables.locate(Bucket::Key, &row.key.encode());
                flaws.push(Flaw {
                    rows,
                    finding: Finding::damage(code, tables.path(), what, meaning).at(offset),
                });
            }
        };
        if !follows(previous, revision, compacted) {
            let what =
                format!("the rows between revisions {} and {} are missing", previous.main, revision.main);
            note(
                previous.successor()..revision,
                "db-rows-missing",
                what,
                "those writes are lost from the db",
            );
        }
        if let Some(flaw) = contradiction(row, keys.get(fields.key).copied().flatten(), compacted) {
            let what = format!("the row of {} at revision {} {flaw}", quoted(fields.key), revision.main);
            note(
                revision..revision.successor(),
                "db-row",
                what,
                "it, or an earlier row of its key, was altered",
            );
        }
        keys.insert(fields.key, (!row.key.tombstone).then_some((fields.create_revision, fields.version)));
        previous = revision;
        Ok::<(), Error>(())
    })?;
    Ok(flaws)
}

/// Whether no row can be missing between these two.
pub(crate) fn follows(previous: Revision, next: Revision, compacted: i64) -> bool {
    next.main <= compacted
        || next == previous.successor()
        || next == Revision::first_of(previous.main.max(compacted).max(1) + 1)
}

fn contradiction(row: &Row<'_>, before: Option<(i64, i64)>, compacted: i64) -> Option<String> {
    let (main, fields) = (row.main(), &row.fields);
    let stored = (fields.create_revision, fields.version);
    let expected = before.map_or((main, 1), |(created, version)| (created, version.wrapping_add(1)));
    match row.key.tombstone {
        true => (before.is_none() && main > compacted).then(|| "deletes a key that did not exist".to_owned()),
        // A restore marks its bumped revision with an empty row.
        false if row.encoded.is_empty() && main <= compacted => None,
        false if fields.mod_revision != main => {
            Some(format!("says it is of revision {}", fields.mod_revision))
        }
        false if main > compacted && stored != expected => Some(format!(
            "is version {} since revision {}, and should be version {} since {}",
            stored.1, stored.0, expected.1, expected.0
        )),
        false => None,
    }
}
