//! Recognises what a PATH argument is, and finds the member's files that it leads to. A file is recognised by
//! its first bytes and not by its name, so the commands accept a data dir, a folder in one, or a single file.

mod reading;

use std::fs;
use std::path::{Path, PathBuf};

use retcd_disk::{Access, Disk, DiskError, OsDisk, parent_dir};

pub(super) use self::reading::{require_etcd_db, resolve};
use crate::{Exit, Failure, Result};

/// A PATH argument that has been recognised, with the `--wal-dir` that goes with it.
pub(super) struct InputPath {
    path: PathBuf,
    kind: InputKind,
    wal_dir: Option<PathBuf>,
}

#[derive(PartialEq)]
pub(super) enum InputKind {
    /// A data dir or its `member` folder, by the path of the latter.
    Member(PathBuf),
    /// Any other directory, such as `snap` or `wal`.
    Folder,
    Db,
    Segment,
    Snap,
    /// Perhaps a damaged file: the reader that it is given to will say what is wrong.
    Unknown,
}

impl InputPath {
    pub fn recognise(path: &Path, wal_dir: Option<&Path>) -> Result<InputPath> {
        let found = fs::metadata(path).map_err(|cause| DiskError::io("open", path, cause))?;
        let kind = if found.is_dir() {
            let is_member = |dir: &PathBuf| ["snap", "wal"].iter().any(|folder| dir.join(folder).is_dir());
            [path.join("member"), path.to_owned()]
                .into_iter()
                .find(is_member)
                .map_or(InputKind::Folder, InputKind::Member)
        } else if found.is_file() {
            let mut head = [0; 20];
            OsDisk.open(path, Access::Read)?.read_at(&mut head, 0)?;
            InputKind::of_file(&head)
        } else {
            let path = path.display();
            return Err(
                Exit::Error.because(format_args!("{path} is a pipe or a device; save its content to a file"))
            );
        };
        Ok(InputPath { path: path.to_owned(), kind, wal_dir: wal_dir.map(Path::to_owned) })
    }

    pub fn kind(&self) -> &InputKind {
        &self.kind
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The `member` folder, which holds `snap`. The path of `snap` or `wal` leads to it too.
    pub fn member(&self) -> Result<PathBuf> {
        match &self.kind {
            InputKind::Member(member) => Ok(member.clone()),
            InputKind::Folder if self.path.ends_with("snap") || self.path.ends_with("wal") => {
                Ok(parent_dir(&self.path).to_owned())
            }
            other => Err(Exit::Error.because(format_args!(
                "{} is {}, not a data dir; give the dir that holds `member`",
                self.path.display(),
                other.name()
            ))),
        }
    }

    /// The size of the db and the log together, for progress bars. A file that cannot be examined counts as
    /// empty.
    pub fn bytes(&self) -> u64 {
        let files = self.segments().unwrap_or_default().into_iter().chain(self.db());
        files.flat_map(fs::metadata).map(|file| file.len()).sum()
    }

    pub fn is_member(&self) -> bool {
        matches!(self.kind, InputKind::Member(_))
    }

    pub fn db(&self) -> Result<PathBuf> {
        let dir = match &self.kind {
            InputKind::Member(member) => member.join("snap"),
            InputKind::Folder => self.path.clone(),
            _ => return self.file_of_kind(InputKind::Db),
        };
        let db = dir.join("db");
        if !db.is_file() {
            let dir = dir.display();
            return Err(Exit::Error
                .because(format_args!("{dir} holds no db file; give a data dir, a db or a backup")));
        }
        Ok(db)
    }

    /// The directory of the log that goes with the db, which may not exist. A backup has none.
    pub fn wal_dir(&self) -> Option<PathBuf> {
        if self.wal_dir.is_some() {
            return self.wal_dir.clone();
        }
        let snap_dir = match &self.kind {
            InputKind::Member(member) => return Some(member.join("wal")),
            InputKind::Folder => &self.path,
            _ => parent_dir(&self.path),
        };
        let beside = snap_dir.join("../wal");
        (snap_dir.ends_with("snap") && beside.is_dir()).then_some(beside)
    }

    /// The log's segments, oldest first. It is an error if there are none.
    pub fn segments(&self) -> Result<Vec<PathBuf>> {
        let dir = match &self.kind {
            InputKind::Member(member) => self.wal_dir.clone().unwrap_or_else(|| member.join("wal")),
            InputKind::Folder => self.wal_dir.clone().unwrap_or_else(|| self.path.clone()),
            _ => {
                self.refuse_wal_dir()?;
                return Ok(vec![self.file_of_kind(InputKind::Segment)?]);
            }
        };
        let files = files_ending(&dir, ".wal")?;
        if files.is_empty() {
            return Err(no_log(&dir));
        }
        Ok(files)
    }

    /// The `.snap` files, oldest first. It is an error if there are none.
    pub fn snaps(&self) -> Result<Vec<PathBuf>> {
        let dir = match &self.kind {
            InputKind::Member(member) => member.join("snap"),
            InputKind::Folder => self.path.clone(),
            _ => return self.file_of_kind(InputKind::Snap).map(|path| vec![path]),
        };
        let files = files_ending(&dir, ".snap")?;
        if files.is_empty() {
            let dir = dir.display();
            return Err(Exit::Error
                .because(format_args!("{dir} holds no .snap file; a young member has not written one yet")));
        }
        Ok(files)
    }

    /// Whether another process, such as a running member, holds the db's lock.
    pub fn is_in_use(&self) -> bool {
        self.db().is_ok_and(|db| retcd_disk::is_locked_for_writing(&db))
    }

    fn file_of_kind(&self, wanted: InputKind) -> Result<PathBuf> {
        if self.kind == wanted || self.kind == InputKind::Unknown {
            return Ok(self.path.clone());
        }
        let path = self.path.display();
        let found = self.kind.name();
        let wanted = wanted.name();
        Err(Exit::Error.because(format_args!("{path} is {found}, not {wanted}; give its data dir instead")))
    }

    /// Fails if `--wal-dir` was given. Callers use this when the input is a single file.
    pub fn refuse_wal_dir(&self) -> Result {
        if self.wal_dir.is_none() {
            return Ok(());
        }
        let path = self.path.display();
        Err(Exit::BadArguments.because(format_args!("--wal-dir goes with a data dir, and {path} is none")))
    }
}

impl InputKind {
    fn of_file(head: &[u8; 20]) -> InputKind {
        const BOLT_MAGIC: [u8; 4] = 0xED0C_DAED_u32.to_ne_bytes();
        let after_varint = || head[1..].iter().skip_while(|&&byte| byte >= 0x80).nth(1);
        match head {
            _ if head.ends_with(&BOLT_MAGIC) => InputKind::Db,
            // The length of a short frame, then the record type of a running CRC.
            [1..=16, 0, 0, 0, 0, 0, 0, _, 0x08, 4, ..] => InputKind::Segment,
            // A CRC as field 1, then the data as field 2.
            [0x08, ..] if after_varint() == Some(&0x12) => InputKind::Snap,
            _ => InputKind::Unknown,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            InputKind::Member(_) | InputKind::Folder => "a directory",
            InputKind::Db => "a db",
            InputKind::Segment => "a WAL segment",
            InputKind::Snap => "a .snap file",
            InputKind::Unknown => "an unknown file",
        }
    }
}

pub(super) fn no_log(dir: &Path) -> Failure {
    let dir = dir.display();
    Exit::Error
        .because(format_args!("{dir} holds no log; if it is elsewhere, mount its disk or give --wal-dir"))
}

fn files_ending(dir: &Path, suffix: &str) -> Result<Vec<PathBuf>> {
    let names = if dir.exists() { OsDisk.list(dir)? } else { Vec::new() };
    let paths = names.iter().filter(|name| name.ends_with(suffix)).map(|name| dir.join(name));
    Ok(paths.filter(|path| path.is_file()).collect())
}
