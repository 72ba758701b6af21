//! Checks the rows of the `key` bucket against each other, without the log.

use std::ops::Range;

use retcd_formats::schema::EtcdBucket;
use retcd_formats::{Revision, RowRevision, leasepb};
use retcd_mvcc::{KeyMap, OfflineStore, Row};

use crate::{Error, Finding, Result, quoted};

/// The most flaws to report. One damaged page can make many later rows look wrong.
const FLAWS_MAX: usize = 1000;

/// A finding, with the revisions whose rows are missing or wrong.
pub(crate) struct RowFlaw {
    pub rows: Range<RowRevision>,
    pub finding: Finding,
}

/// Checks that no revision is missing above the last compaction, and that each row there continues its key's
/// history. It fails if a lease cannot be decoded.
pub(crate) fn audit(offline_store: &OfflineStore) -> Result<Vec<RowFlaw>> {
    let reader = offline_store.reader();
    let compacted = offline_store.compacted();
    reader.rows(EtcdBucket::Lease, |_, value| {
        retcd_formats::decode::<leasepb::Lease>("a lease", value).map(drop)
    })?;
    let mut flaws = Vec::new();
    let mut previous = RowRevision::default();
    // The create revision and version of each key that exists.
    let mut keys = KeyMap::<Option<(Revision, i64)>>::default();
    offline_store.for_each_row(|row| {
        let revision = row.key.revision;
        let fields = &row.fields;
        let mut note = |rows, code, what: String, meaning| {
            if flaws.len() < FLAWS_MAX {
                let offset = reader.locate(EtcdBucket::Key, &row.key.encode());
                flaws.push(RowFlaw {
                    rows,
                    finding: Finding::damage(code, reader.path(), what, meaning).at(offset),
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
pub(crate) fn follows(previous: RowRevision, next: RowRevision, compacted: Revision) -> bool {
    next.main <= compacted
        || next == previous.successor()
        || next == RowRevision::first_of(previous.main.max(compacted).max(Revision::FIRST).next())
}

/// Describes how a row contradicts its key's history, if it does. `before` is the key's create revision and
/// version before the row, if the key existed.
fn contradiction(row: &Row<'_>, before: Option<(Revision, i64)>, compacted: Revision) -> Option<String> {
    let main = row.main();
    let fields = &row.fields;
    if row.key.tombstone {
        return (before.is_none() && main > compacted).then(|| "deletes a key that did not exist".to_owned());
    }
    // A restore marks its bumped revision with an empty row.
    if row.encoded.is_empty() && main <= compacted {
        return None;
    }
    if fields.mod_revision != main {
        return Some(format!("says it is of revision {}", fields.mod_revision));
    }
    let (created, version) = match before {
        Some((created, version)) => (created, version.wrapping_add(1)),
        None => (main, 1),
    };
    if main > compacted && (fields.create_revision != created || fields.version != version) {
        return Some(format!(
            "is version {} since revision {}, and should be version {version} since {created}",
            fields.version, fields.create_revision
        ));
    }
    None
}
