//! The `migrate` command, which changes the storage version of a stopped member. Between etcd 3.5 and 3.7 the
//! schemas differ in one row only, the storage version itself, so that row is all that it writes.

use std::path::{Path, PathBuf};

use clap::Args;
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::schema::{self, parse_text};
use retcd_formats::{EtcdVersion, Payload, Term, Version};
use retcd_mvcc::Edits;
use retcd_wal::Scan;

use super::Globals;
use super::files::CountingDisk;
use super::in_place::{InPlace, warn_of_unsaved_checksums};
use super::output::{Output, warning};
use crate::value::Record;
use crate::{Exit, Result};

/// The first version with a schema. Its db has no storage version, and is recognised by its stored term.
const OLDEST: EtcdVersion = EtcdVersion::V3_5;
const CHUNK_BYTES: usize = 4 << 20;

/// Changes the storage version of a stopped member
#[derive(Args)]
pub(super) struct Migrate {
    #[arg(long, value_name = "PATH")]
    data_dir: PathBuf,
    /// From 3.5 to 3.7
    #[arg(long, value_name = "X.Y")]
    target_version: String,
    /// Set the version even if it is unknown, or the log has entries that are newer
    #[arg(long)]
    force: bool,
}

impl Migrate {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        let target = self.target()?;
        let InPlace { path, db, log } = InPlace::lock(&self.data_dir, globals)?;
        let reader = db.committed_db().reader.clone();
        let has_term = db.committed_db().applied.term.is_some_and(|term| term > Term::ZERO);
        let stated = reader.get(schema::STORAGE_VERSION, parse_text)?;
        let cluster_version: Option<Version> = reader.get(schema::CLUSTER_VERSION, parse_text)?;
        let current = stated.or(has_term.then_some(OLDEST.version())).ok_or_else(|| {
            let path = path.display();
            Exit::Error
                .because(format_args!("{path} is missing term information; run etcd {OLDEST} on it first"))
        })?;

        let record = Record::default().with("from", current.to_string()).with("to", target.to_string());
        if current == target {
            return out.done(format_args!("The storage version is {target} already."), record);
        }
        match obstacle(current, target, log.dir.as_deref())? {
            Some(obstacle) if self.force => warning(format_args!("going on by force: {obstacle}")),
            Some(obstacle) => return Err(Exit::Error.because(obstacle)),
            None => {}
        }
        let mut edits = Edits::default();
        if target > OLDEST.version() {
            edits.set(schema::STORAGE_VERSION, target.to_string())
        } else {
            edits.clear(schema::STORAGE_VERSION)
        }
        db.amend(&edits)?;
        warn_of_unsaved_checksums(&reader);
        if let Some(newer) = cluster_version.filter(|version| *version > target) {
            warning(format_args!(
                "the cluster version is still {newer}, which an older etcd may refuse; `etcdctl downgrade` lowers it"
            ));
        }
        out.done(format_args!("Changed the storage version from {current} to {target}."), record)
    }

    fn target(&self) -> Result<Version> {
        let text = &self.target_version;
        match text.parse::<Version>() {
            Ok(target) if text.matches('.').count() == 1 && target >= OLDEST.version() => Ok(target),
            Ok(_) if text.matches('.').count() == 1 => Err(Exit::BadArguments
                .because(format_args!("target version {text:?} not supported. Minimal \"{OLDEST}\""))),
            _ => Err(Exit::BadArguments
                .because(format_args!("wrong target version format, expected \"X.Y\", got {text:?}"))),
        }
    }
}

/// The reason not to migrate, if there is one. `--force` overrides it.
fn obstacle(current: Version, target: Version, wal_dir: Option<&Path>) -> Result<Option<String>> {
    let is_known = |version| EtcdVersion::of(version).is_some_and(|known| known >= OLDEST);
    if let Some(unknown) = [current, target].into_iter().find(|version| !is_known(*version)) {
        let newest = EtcdVersion::NEWEST;
        return Ok(Some(format!(
            "version \"{unknown}\" is not supported; this program knows {OLDEST} to {newest}"
        )));
    }
    if target >= current {
        return Ok(None);
    }
    let Some(wal_dir) = wal_dir else {
        return Ok(Some("cannot downgrade storage without checking the log; give --wal-dir".into()));
    };
    let needed = version_needed_by_log(wal_dir)?;
    if needed > target {
        return Ok(Some(format!(
            "cannot downgrade storage, WAL contains newer entries, which need {needed}; let the member take a \
             snapshot first"
        )));
    }
    Ok(None)
}

/// The oldest version that can apply the entries after the last snapshot. Only one kind of request has been
/// added to the log since 3.5, and it names the version that it needs.
fn version_needed_by_log(dir: &Path) -> Result<Version> {
    let scan = Scan::read(CountingDisk::for_reading(), dir)?;
    let log = scan.log_after(&scan.snapshots().last().cloned().unwrap_or_default())?;
    let mut needed = OLDEST.version();
    let mut indexes = log.first_index()..log.last_index() + 1;
    while !indexes.is_empty() {
        for entry in log.entries(indexes.clone(), CHUNK_BYTES)? {
            let index = entry.log_index();
            let bad_entry = |cause| retcd_core::FatalError::BadEntry { index, cause };
            let payload = Payload::decode(&entry).map_err(bad_entry)?;
            if let Payload::Request(LoggedRequest {
                admin_request: Some(AdminRequest::DowngradeVersionTest(test)),
                ..
            }) = payload
            {
                let named = test.version.parse().map_err(bad_entry)?;
                needed = needed.max(named).max(EtcdVersion::V3_6.version());
            }
            indexes.start += 1;
        }
    }
    Ok(needed)
}
