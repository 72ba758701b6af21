//! The `dump` commands, which print a member's files decoded, one record a line. They take no lock and write
//! nothing. They go on past damage, and fail at the end if there was any.

mod db;
mod decoder;
mod entry_filter;
mod snap;
mod wal;

use std::ffi::OsString;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::{Args, Subcommand};

use super::input::InputPath;
use super::keys::OwnedKeyRange;
use super::{Globals, output};
use crate::value::Record;
use crate::{Exit, Result};

/// Prints what a file holds, with passwords and tokens masked. Safe beside a running member
#[derive(Subcommand)]
pub(super) enum Dump {
    Db(db::DumpDb),
    Wal(wal::DumpWal),
    /// Every Raft snapshot
    Snap {
        /// A data dir, a folder in one, or a .snap file
        path: PathBuf,
    },
}

#[derive(Args)]
struct KeyFilter {
    /// Only what concerns this key
    #[arg(long, conflicts_with = "prefix")]
    key: Option<OsString>,
    /// Only what concerns keys that begin with this
    #[arg(long)]
    prefix: Option<OsString>,
}

/// Standard output, together with the damage that has been reported on it.
struct DumpOutput<'a> {
    out: &'a mut output::Output,
    damage: Option<DamageCount>,
}

/// The first damage that was found, and the number of damaged places.
struct DamageCount {
    first: String,
    places: u64,
}

impl Dump {
    pub fn run(self, globals: &Globals, out: &mut output::Output) -> Result {
        out.require_simple_or_json()?;
        let input = |path: &Path| InputPath::recognise(path, globals.wal_dir.as_deref());
        let mut output = DumpOutput { out, damage: None };
        match self {
            Dump::Db(dump) => dump.run(&input(&dump.path)?, &mut output),
            Dump::Wal(dump) => dump.run(&input(&dump.path)?, &mut output),
            Dump::Snap { path } => snap::dump(&input(&path)?.snaps()?, &mut output),
        }?;
        match output.damage {
            None => Ok(()),
            Some(DamageCount { first, places: 1 }) => Err(Exit::Error.because(first)),
            Some(DamageCount { first, places }) => {
                Err(Exit::Error.because(format_args!("{first} (first of {places})")))
            }
        }
    }
}

impl KeyFilter {
    fn keys(&self) -> Option<OwnedKeyRange> {
        let one = self.key.as_ref().map(|key| OwnedKeyRange::new(key.as_bytes(), b""));
        one.or_else(|| self.prefix.as_ref().map(|prefix| OwnedKeyRange::with_prefix(Some(prefix))))
    }
}

impl DumpOutput<'_> {
    fn line(&mut self, kind: &str, record: Record) -> Result {
        self.out.record_of_kind(kind, record)
    }

    /// Notes something undecodable and goes on. Its bytes are never shown, since they may hold a secret.
    fn damage(&mut self, cause: impl Display) -> Result {
        let damage = self.damage.get_or_insert_with(|| DamageCount { first: cause.to_string(), places: 0 });
        damage.places += 1;
        self.line("damage", Record::default().with("cause", cause.to_string()))
    }
}

fn file_record(path: &Path) -> Record {
    Record::default().with("path", path.display().to_string())
}

/// The v2 store keeps its users, with their password hashes, under this path.
fn is_v2_secret(path: &[u8]) -> bool {
    path.starts_with(b"/2/users")
}
