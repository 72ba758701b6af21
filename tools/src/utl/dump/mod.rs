//! `dump`: a member's files, decoded, one record a line. It takes no lock and writes nothing.

mod db;
mod snap;
mod wal;

use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};

use super::input::Input;
use super::{Globals, output};
use crate::value::Record;
use crate::{Exit, Result};

/// Prints what a file holds, with passwords and tokens masked. Safe beside a running member
#[derive(Args)]
pub(super) struct Dump {
    what: Part,
    /// A data dir, a folder in one, or one file
    path: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// Every row of the database, or of a backup
    Db,
    /// Every record of the write-ahead log
    Wal,
    /// Every Raft snapshot
    Snap,
}

struct Output<'a> {
    out: &'a mut output::Output,
    damage: Option<Damage>,
}

struct Damage {
    first: String,
    places: u64,
}

impl Dump {
    pub fn run(self, globals: &Globals, out: &mut output::Output) -> Result {
        out.require_simple_or_json()?;
        let input = Input::recognise(&self.path, globals.wal_dir.as_deref())?;
        let mut output = Output { out, damage: None };
        match self.what {
            Part::Db => db::dump(&input.open_db()?, &input.db()?, &mut output),
            Part::Wal => {
                input.warn_if_in_use();
                wal::dump(&input.segments()?, self.path.is_dir(), &mut output)
            }
            Part::Snap => snap::dump(&input.snaps()?, &mut output),
        }?;
        match output.damage {
            None => Ok(()),
            Some(Damage { first, places: 1 }) => Err(Exit::Error.because(first)),
            Some(Damage { first, places }) => {
                Err(Exit::Error.because(format_args!("{first} (first of {places})")))
            }
        }
    }
}

impl Output<'_> {
    fn line(&mut self, kind: &str, record: Record) -> Result {
        self.out.record_of_kind(kind, record)
    }

    /// Notes something undecodable and goes on. Its bytes are never shown, since they may hold a secret.
    fn damage(&mut self, cause: impl Display) -> Result {
        self.damage.get_or_insert_with(|| Damage { first: cause.to_string(), places: 0 }).places += 1;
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
