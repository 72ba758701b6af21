//! What a PATH is, judged by its content, and the member's files that it leads to.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_bolt::{Db, Options, ReadTx};
use retcd_core::{Cluster, DataDir, Reading, Settings};
use retcd_disk::{Access, Disk, DiskError, OsDisk, parent_dir};
use retcd_formats::schema::Bucket;
use retcd_formats::{EtcdVersion, Refusal};
use retcd_mvcc::{Committed, Ledger};
use retcd_rescue::Evidence;

use super::files::Files;
use super::output::warning;
use super::progress::with_progress;
use crate::{Exit, Failure, Result};

const LOOKS_MAX: usize = 5;

pub(super) struct Input {
    path: PathBuf,
    kind: Kind,
    wal_dir: Option<PathBuf>,
}

#[derive(PartialEq)]
pub(super) enum Kind {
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

impl Input {
    pub fn recognise(path: &Path, wal_dir: Option<&Path>) -> Result<Input> {
        let found = fs::metadata(path).map_err(|cause| DiskError::io("open", path, cause))?;
        let kind = if found.is_dir() {
            let is_member = |dir: &PathBuf| ["snap", "wal"].iter().any(|folder| dir.join(folder).is_dir());
            [path.join("member"), path.to_owned()]
                .into_iter()
                .find(is_member)
                .map_or(Kind::Folder, Kind::Member)
        } else if found.is_file() {
            let mut head = [0; 20];
            OsDisk.open(path, Access::Read)?.read_at(&mut head, 0)?;
            Kind::of_file(&head)
        } else {
            let path = path.display();
            return Err(
                Exit::Error.because(format_args!("{path} is a pipe or a device; save its content to a file"))
            );
        };
        Ok(Input { path: path.to_owned(), kind, wal_dir: wal_dir.map(Path::to_owned) })
    }

    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder that holds `snap`. Either folder in it stands for the whole member, too.
    pub fn member(&self) -> Result<PathBuf> {
        match &self.kind {
            Kind::Member(member) => Ok(member.clone()),
            Kind::Folder if self.path.ends_with("snap") || self.path.ends_with("wal") => {
                Ok(parent_dir(&self.path).to_owned())
            }
            other => Err(Exit::Error.because(format_args!(
                "{} is {}, not a data dir; give the dir that holds `member`",
                self.path.display(),
                other.name()
            ))),
        }
    }

    /// All that can be read from the member's files.
    pub fn evidence(&self, backup: Option<&Path>) -> Result<Evidence> {
        let dir = DataDir::of_member(Files::for_reading(), &self.member()?, self.wal_dir.as_deref());
        let gather = || Evidence::gather(&dir, backup);
        Ok(with_progress("Reading", 2 * self.bytes(), gather)?)
    }

    /// Of the db and the log.
    pub fn bytes(&self) -> u64 {
        let files = self.segments().unwrap_or_default().into_iter().chain(self.db());
        files.flat_map(fs::metadata).map(|file| file.len()).sum()
    }

    pub fn is_member(&self) -> bool {
        matches!(self.kind, Kind::Member(_))
    }

    pub fn db(&self) -> Result<PathBuf> {
        let dir = match &self.kind {
            Kind::Member(member) => member.join("snap"),
            Kind::Folder => self.path.clone(),
            _ => return self.file_of_kind(Kind::Db),
        };
        Some(dir.join("db")).filter(|db| db.is_file()).ok_or_else(|| {
            Exit::Error.because(format_args!(
                "{} holds no db file; give a data dir, a db or a backup",
                dir.display()
            ))
        })
    }

    /// The directory of the log that goes with the db, which may not exist. A backup has none.
    pub fn wal_dir(&self) -> Option<PathBuf> {
        let snap_dir = match &self.kind {
            _ if self.wal_dir.is_some() => return self.wal_dir.clone(),
            Kind::Member(member) => return Some(member.join("wal")),
            Kind::Folder => &self.path,
            _ => parent_dir(&self.path),
        };
        Some(snap_dir.join("../wal")).filter(|dir| snap_dir.ends_with("snap") && dir.is_dir())
    }

    /// Oldest first, and never none.
    pub fn segments(&self) -> Result<Vec<PathBuf>> {
        let dir = match &self.kind {
            Kind::Member(member) => self.wal_dir.clone().unwrap_or_else(|| member.join("wal")),
            Kind::Folder => self.wal_dir.clone().unwrap_or_else(|| self.path.clone()),
            _ => return self.refuse_wal_dir().and(self.file_of_kind(Kind::Segment)).map(|path| vec![path]),
        };
        Some(files_ending(&dir, ".wal")?).filter(|files| !files.is_empty()).ok_or_else(|| no_log(&dir))
    }

    /// Oldest first, and never none.
    pub fn snaps(&self) -> Result<Vec<PathBuf>> {
        let dir = match &self.kind {
            Kind::Member(member) => member.join("snap"),
            Kind::Folder => self.path.clone(),
            _ => return self.file_of_kind(Kind::Snap).map(|path| vec![path]),
        };
        Some(files_ending(&dir, ".snap")?).filter(|files| !files.is_empty()).ok_or_else(|| {
            let dir = dir.display();
            Exit::Error
                .because(format_args!("{dir} holds no .snap file; a young member has not written one yet"))
        })
    }

    /// The db's last commit, with no lock and no map.
    pub fn open_db(&self) -> Result<ReadTx> {
        let (path, disk) = (self.db()?, Files::for_reading());
        self.warn_if_in_use();
        let db = Db::open_on(&*disk, &path, Options::default().read_only(true).lock(false));
        Ok(db.map_err(|cause| explain_unreadable(&path, cause.into()))?.read())
    }

    /// What the db holds, whatever the log may add.
    pub fn read_db(&self) -> Result<Reading> {
        self.warn_if_in_use();
        read_db(&self.db()?)
    }

    /// What a member would serve from here: for a data dir, its db with its log applied.
    pub fn read(&self) -> Result<Reading> {
        let Kind::Member(member) = &self.kind else {
            return self.refuse_wal_dir().and_then(|()| self.read_db());
        };
        self.warn_if_in_use();
        let dir = DataDir::of_member(Files::for_reading(), member, self.wal_dir.as_deref());
        let whole = self.segments().and_then(|_| {
            Ok(with_progress("Reading the log", self.bytes(), || {
                Reading::of(&dir, &retcd_rescue::for_reading(Settings::default()))
            })?)
        });
        match whole {
            Ok(reading) => {
                if let count @ 1.. = reading.undecided_entries {
                    warning(format_args!(
                        "the log's last {count} entries are left out: they may not be committed"
                    ));
                }
                Ok(reading)
            }
            Err(failure) => {
                let reading = read_db(&self.db()?)?;
                warning(format_args!(
                    "reading the db alone, so the last writes may be missing: {}",
                    failure.message
                ));
                Ok(reading)
            }
        }
    }

    /// Looks for the db's lock without taking it, which could fail a member that is starting.
    pub fn is_in_use(&self) -> bool {
        let Some(found) = self.db().ok().and_then(|db| fs::metadata(db).ok()) else { return false };
        let (locks, inode) =
            (fs::read_to_string("/proc/locks").unwrap_or_default(), format!(":{} ", found.ino()));
        locks.lines().any(|lock| lock.contains("FLOCK") && lock.contains("WRITE") && lock.contains(&inode))
    }

    /// Beside a running member, what fails or looks damaged is tried again.
    pub fn patiently<T>(&self, look: impl Fn() -> Result<T>, is_good: impl Fn(&T) -> bool) -> Result<T> {
        self.warn_if_in_use();
        let mut outcome = look();
        for _ in 1..LOOKS_MAX {
            if !outcome.as_ref().is_ok_and(&is_good) && self.is_in_use() {
                outcome = look();
            }
        }
        outcome
    }

    pub fn warn_if_in_use(&self) {
        if self.is_in_use() {
            warning(format_args!(
                "{} is in use, so it may be caught mid-write and look damaged; a backup gives a consistent view",
                self.path.display()
            ));
        }
    }

    fn file_of_kind(&self, wanted: Kind) -> Result<PathBuf> {
        if self.kind == wanted || self.kind == Kind::Unknown {
            return Ok(self.path.clone());
        }
        let (path, found, wanted) = (self.path.display(), self.kind.name(), wanted.name());
        Err(Exit::Error.because(format_args!("{path} is {found}, not {wanted}; give its data dir instead")))
    }

    pub fn refuse_wal_dir(&self) -> Result {
        let path = self.path.display();
        self.wal_dir.as_ref().map_or(Ok(()), |_| {
            Err(Exit::BadArguments
                .because(format_args!("--wal-dir goes with a data dir, and {path} is none")))
        })
    }
}

impl Kind {
    fn of_file(head: &[u8; 20]) -> Kind {
        const BOLT_MAGIC: [u8; 4] = 0xED0C_DAED_u32.to_ne_bytes();
        let after_varint = || head[1..].iter().skip_while(|&&byte| byte >= 0x80).nth(1);
        match head {
            _ if head.ends_with(&BOLT_MAGIC) => Kind::Db,
            // The length of a short frame, then the record type of a running CRC.
            [1..=16, 0, 0, 0, 0, 0, 0, _, 0x08, 4, ..] => Kind::Segment,
            // A CRC as field 1, then the data as field 2.
            [0x08, ..] if after_varint() == Some(&0x12) => Kind::Snap,
            _ => Kind::Unknown,
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Kind::Member(_) | Kind::Folder => "a directory",
            Kind::Db => "a db",
            Kind::Segment => "a WAL segment",
            Kind::Snap => "a .snap file",
            Kind::Unknown => "an unknown file",
        }
    }
}

/// The revision that `--rev` stands for. A refusal begins with etcdutl's words.
pub(super) fn resolve(ledger: &Ledger, wanted: i64) -> Result<i64> {
    ledger.resolve(wanted).map_err(|refusal| {
        let what = if refusal == Refusal::Compacted { "has been compacted" } else { "is a future revision" };
        let (path, oldest, newest) =
            (ledger.tables().path().display(), ledger.compacted().max(1), ledger.revision());
        Exit::Error.because(format_args!("mvcc: required revision {what}; {path} has {oldest} to {newest}"))
    })
}

pub(super) fn no_log(dir: &Path) -> Failure {
    let dir = dir.display();
    Exit::Error
        .because(format_args!("{dir} holds no log; if it is elsewhere, mount its disk or give --wal-dir"))
}

/// Refuses a bbolt file of some other program.
pub(super) fn require_etcd_db(db: &Committed) -> Result {
    if db.tables.has(Bucket::Key)? {
        return Ok(());
    }
    let path = db.tables.path().display();
    Err(Exit::Error.because(format_args!(
        "{path} has no bucket \"key\", so it is not etcd's; `bolt` reads any bbolt file"
    )))
}

fn read_db(path: &Path) -> Result<Reading> {
    let db = Committed::inspect(&*Files::for_reading(), path)
        .map_err(|cause| explain_unreadable(path, cause.into()))?;
    require_etcd_db(&db)?;
    let cluster = Cluster::load(&db.tables, EtcdVersion::OLDEST)?;
    Ok(Reading { ledger: Ledger::new(Arc::new(db), None)?, cluster, undecided_entries: 0 })
}

/// That a file is an archive, or cut short, says more than the first page that could not be read.
fn explain_unreadable(path: &Path, failure: Failure) -> Failure {
    retcd_snap::verify_backup(&OsDisk, path).err().map_or(failure, Failure::from)
}

fn files_ending(dir: &Path, suffix: &str) -> Result<Vec<PathBuf>> {
    let names = if dir.exists() { OsDisk.list(dir)? } else { Vec::new() };
    let paths = names.iter().filter(|name| name.ends_with(suffix)).map(|name| dir.join(name));
    Ok(paths.filter(|path| path.is_file()).collect())
}
