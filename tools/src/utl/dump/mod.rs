//! `dump`: a member's files, decoded, one record a line. It takes no lock and writes nothing.

mod db;
mod snap;
mod wal;

use std::fmt::Display;
use std::io::{self, BufWriter, StdoutLock, Write};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};

use crate::value::Record;
use crate::{Exit, Failure, Result};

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

struct Output {
    out: BufWriter<StdoutLock<'static>>,
    is_json: bool,
    damage: Option<Damage>,
}

struct Damage {
    first: String,
    places: u64,
}

impl Dump {
    pub fn run(self, format: &str) -> Result {
        if !matches!(format, "simple" | "json") {
            return Err(Exit::Unsupported
                .because(format_args!("unsupported output format {format:?}; use simple or json")));
        }
        let mut output =
            Output { out: BufWriter::new(io::stdout().lock()), is_json: format == "json", damage: None };
        let outcome = match self.what {
            Part::Db => db::dump(&self.files("snap", "db")?[0], &mut output),
            Part::Wal => wal::dump(&self.files("wal", "*.wal")?, self.path.is_dir(), &mut output),
            Part::Snap => snap::dump(&self.files("snap", "*.snap")?, &mut output),
        };
        output.out.flush().map_err(Failure::of_output)?;
        outcome?;
        match output.damage {
            None => Ok(()),
            Some(Damage { first, places: 1 }) => Err(Exit::Error.because(first)),
            Some(Damage { first, places }) => {
                Err(Exit::Error.because(format_args!("{first} (first of {places})")))
            }
        }
    }

    /// The path itself if it is a file, or else the files like `pattern` in its `folder`, in order. Never empty.
    fn files(&self, folder: &str, pattern: &str) -> Result<Vec<PathBuf>> {
        let unreadable =
            |path: &Path, cause| Exit::Error.because(format_args!("{}: {cause}", path.display()));
        if self.path.metadata().map_err(|cause| unreadable(&self.path, cause))?.is_file() {
            return Ok(vec![self.path.clone()]);
        }
        let nested = [self.path.join("member").join(folder), self.path.join(folder)];
        let dir = nested.iter().find(|dir| dir.is_dir()).unwrap_or(&self.path);
        let mut files = Vec::new();
        for entry in dir.read_dir().map_err(|cause| unreadable(dir, cause))? {
            let entry = entry.map_err(|cause| unreadable(dir, cause))?;
            let name = entry.file_name().to_string_lossy().into_owned();
            let matches = pattern.strip_prefix('*').map_or(name == pattern, |suffix| name.ends_with(suffix));
            files.extend(Some(entry.path()).filter(|path| matches && path.is_file()));
        }
        files.sort();
        if files.is_empty() {
            return Err(Exit::Error.because(format_args!("{} holds no {pattern} file", dir.display())));
        }
        Ok(files)
    }
}

impl Output {
    fn line(&mut self, kind: &str, record: Record) -> Result {
        let written = match self.is_json {
            true => writeln!(self.out, "{}", Record::default().with("kind", kind).and(record).to_json()),
            false => writeln!(self.out, "{kind} {record}"),
        };
        written.map_err(Failure::of_output)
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
