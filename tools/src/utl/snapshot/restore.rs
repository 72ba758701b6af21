//! The `snapshot restore` command, which makes a data dir from a backup for one member of a new cluster. For
//! the data of Kubernetes or Patroni it raises the revision unless told otherwise, since those clients go
//! wrong when it goes back.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use clap::Args;
use retcd_config::parse_integer;
use retcd_core::{Bump, Cluster, StageSettings};
use retcd_formats::{EtcdVersion, Revision, Version, schema};
use retcd_mvcc::{CommittedDb, Edits, OfflineStore, StoreFault};
use retcd_snap::{Trailer, verify_backup};

use super::founders::InitialClusterFlags;
use crate::failure::warn;
use crate::utl::files::{CountingDisk, Ownership};
use crate::utl::input::{InputPath, require_etcd_db};
use crate::utl::output::{Output, warning};
use crate::utl::progress::with_progress;
use crate::utl::{Globals, any_path, kubernetes, new_dir};
use crate::value::{Record, Value};
use crate::{Exit, Result};

/// Makes a data dir from a backup, for one member of a new cluster
#[derive(Args)]
pub(in crate::utl) struct Restore {
    /// A backup; with --skip-hash-check, also a db or a data dir
    path: Option<PathBuf>,
    /// The dir to make: NAME.etcd unless given
    #[arg(long, value_name = "DIR", value_parser = any_path)]
    data_dir: Option<PathBuf>,
    #[command(flatten)]
    founders: InitialClusterFlags,
    /// Go on if the SHA-256 is missing or wrong
    #[arg(long)]
    skip_hash_check: bool,
    /// Raise the revision by this much, to above any that a client has seen; 0 leaves it. For the data of
    /// Kubernetes or Patroni it is derived from the time unless given
    #[arg(long, value_parser = parse_integer::<u64>, value_name = "COUNT")]
    bump_revision: Option<u64>,
    /// Compact at the raised revision, so that watchers start over. Goes with --bump-revision
    #[arg(long)]
    mark_compacted: bool,
    /// Has no effect: the map grows as needed
    #[arg(long, value_parser = parse_integer::<u64>, value_name = "BYTES")]
    initial_memory_map_size: Option<u64>,
}

impl Restore {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        let path = self.path.as_deref();
        let path =
            path.ok_or_else(|| Exit::BadArguments.because("snapshot restore requires exactly one argument"))?;
        if self.bump_revision.is_some_and(|count| count > 0) != self.mark_compacted {
            return Err(Exit::BadArguments
                .because("--bump-revision and --mark-compacted go together; give both or neither"));
        }
        if self.initial_memory_map_size.is_some() {
            warning("--initial-memory-map-size has no effect: the map grows as needed");
        }
        let (mut identity, founders) = self.founders.resolve()?;
        let root = self.data_dir.clone().filter(|dir| !dir.as_os_str().is_empty());
        let root = root.unwrap_or_else(|| format!("{}.etcd", self.founders.name).into());

        let input = InputPath::recognise(path, None)?;
        let source = input.db()?;
        let tx = input.open_db()?;
        self.verify(&source, tx.size_bytes())?;
        if input.wal_dir().is_some() {
            warning("only the db is restored, so the last writes before a crash may be missing");
        }
        let ownership = Ownership::suggested_by(if root.exists() { &root } else { &source }, &source)?;
        let new = new_dir::begin(&root, globals.wal_dir.as_deref(), ownership, tx.size_bytes())?;
        with_progress("Copying", 3 * tx.size_bytes(), || retcd_repair::copy_db(&tx, &source, new.dir()))?;

        let db = CommittedDb::inspect(&**new.dir().disk(), &new.dir().snaps().db_path())?;
        require_etcd_db(&db)?;
        let version = version_of(&db)?;
        let stored_revision = db.revision;
        let server = match unknown_version_of(&db)? {
            Some(unknown) => format!("an etcd that knows version {unknown}, which retcd does not,"),
            None => format!("etcd {version} or retcd"),
        };
        // etcdutl counts from the last row too, and members that either tool restored must agree.
        let counted_from = db.last_row_revision()?.unwrap_or(Revision::ZERO);
        let offline_store = OfflineStore::new(db.into(), None)?;
        let client =
            with_progress("Checking rows", tx.size_bytes(), || client_that_remembers(&offline_store))?;
        let count = match (self.bump_revision, client) {
            (Some(count), _) => count,
            (None, Some(_)) => Bump::count_at(SystemTime::now(), counted_from),
            (None, None) => 0,
        };
        let mut revision = stored_revision;
        let mut edits = Edits::default();
        if count > 0 {
            let bump = checked_bump(count, counted_from, stored_revision)?;
            bump.add_to(&mut edits);
            revision = bump.revision();
            if bump.may_be_unasked() {
                identity.cluster = bump.mix_into(identity.cluster, None);
            }
        }
        retcd_core::bootstrap_on_db(
            new.dir(),
            identity,
            &founders,
            version,
            edits,
            &StageSettings::default(),
        )?;
        new.finish()?;

        if let Some(client) = client {
            self.explain_bump(client, count, founders.len());
        }
        let owner =
            root.metadata().map(|dir| format!(", as the user with id {}", dir.uid())).unwrap_or_default();
        let wal_flag = globals.wal_dir.as_ref().map(|dir| format!(" --wal-dir {dir:?}")).unwrap_or_default();
        let record = Record::default()
            .with("cluster_id", Value::id(identity.cluster.0))
            .with("member_id", Value::id(identity.member.0))
            .with("revision", revision.0)
            .with("bump_revision", count);
        out.done(
            format_args!(
                "Restored revision {revision} for member {} of cluster {}.\nStop every member of the old cluster. \
                 Then start {server} with --name {:?} --data-dir {root:?}{wal_flag}{owner}.",
                identity.member, identity.cluster, self.founders.name
            ),
            record,
        )
    }

    /// Checks the backup's SHA-256. With `--skip-hash-check`, a missing one is accepted and a wrong one is
    /// only a warning.
    fn verify(&self, path: &Path, bytes: u64) -> Result {
        match with_progress("Verifying", bytes, || verify_backup(&*CountingDisk::for_reading(), path)) {
            Ok(Trailer::Absent) if !self.skip_hash_check => Err(Exit::Error.because(format_args!(
                "snapshot missing hash but --skip-hash-check=false; give that flag if {} is from a data dir",
                path.display()
            ))),
            Err(wrong @ retcd_snap::Error::WrongHash { .. }) if self.skip_hash_check => {
                warning(wrong);
                Ok(())
            }
            other => Ok(other.map(drop)?),
        }
    }

    fn explain_bump(&self, client: &str, count: u64, members: usize) {
        if count == 0 {
            return warning(format_args!(
                "this is {client}'s data, and {client} may have seen later revisions; all its processes must start afresh"
            ));
        }
        if self.bump_revision.is_none() {
            warn(format_args!(
                "This is {client}'s data, so the revision was raised by {count} and marked compacted: {client} may \
                 have seen later ones."
            ));
        }
        if self.bump_revision.is_none() && members > 1 {
            warning(format_args!(
                "restore the other members with retcdutl and --bump-revision {count} --mark-compacted, or they \
                 cannot join this one"
            ));
        }
    }
}

/// A bump of `count` from `counted_from`. It is an error unless that ends above the db's own revision.
fn checked_bump(count: u64, counted_from: Revision, stored_revision: Revision) -> Result<Bump> {
    match Bump::by(count, counted_from) {
        Some(bump) if bump.revision() > stored_revision => Ok(bump),
        _ => Err(Exit::BadArguments.because(format_args!(
            "--bump-revision would take the revision from {stored_revision} to {}; 1000000000 is usual",
            counted_from.0.saturating_add_unsigned(count)
        ))),
    }
}

/// The etcd version that the backup is from. The new files are written as that version would write them, so
/// that it can start on them.
fn version_of(db: &CommittedDb) -> Result<EtcdVersion> {
    let stated = db.reader.get(schema::STORAGE_VERSION, schema::parse_text)?;
    let oldest = if db.applied.term.is_some() { EtcdVersion::V3_5 } else { EtcdVersion::OLDEST };
    let assumed = stated.map_or(oldest, |stated| EtcdVersion::of(stated).unwrap_or(EtcdVersion::NEWEST));
    Ok(Cluster::load(&db.reader, assumed)?.effective_version())
}

/// A version that the db names, and for which retcd would refuse to start.
fn unknown_version_of(db: &CommittedDb) -> Result<Option<Version>> {
    for slot in [schema::STORAGE_VERSION, schema::CLUSTER_VERSION] {
        let named = db.reader.get(slot, schema::parse_text)?;
        if named.is_some_and(|version| Cluster::require_known(version).is_err()) {
            return Ok(named);
        }
    }
    Ok(None)
}

/// The name of a known client whose data this is, and which goes wrong when the revision goes back. The
/// search reads every row, so it also proves that they all parse.
fn client_that_remembers(offline_store: &OfflineStore) -> Result<Option<&'static str>, StoreFault> {
    let mut client = None;
    offline_store.for_each_row(|row| {
        let key = row.fields.key;
        let value = row.fields.value;
        if key.starts_with(b"/registry/") || kubernetes::is_marked(value) {
            client = Some("Kubernetes");
        } else if key.ends_with(b"/initialize") && value.iter().all(u8::is_ascii_digit) {
            // Under any namespace and scope, this holds PostgreSQL's system identifier.
            client = client.or(Some("Patroni"));
        }
        Ok::<(), StoreFault>(())
    })?;
    Ok(client)
}
