//! Saves the checksums with each commit.
//!
//! The file is only ever appended to or replaced whole, so a torn write harms no earlier record. A failure to
//! save does not fail a commit: the checksums are still in memory, and the next commit tries a new file. The
//! exception is a database with known damage, which would get fresh checksums at its next open.

use std::path::PathBuf;
use std::sync::Arc;

use retcd_disk::{Access, Disk, File, OsDisk, Result, parent_dir};

use super::PageChecksums;
use super::record::{CommitRecord, LogEnd, LogHeader, RECENT_METAS};
use crate::page::{Meta, PageId, PageRun};
use crate::{Checksums, Problem};

/// The file is replaced once its commit records outweigh its base by this much. So replacing it at most
/// doubles what is written.
const SLACK_BYTES: u64 = 1 << 20;

/// Where a database's checksums are kept. Its directory is created if it is missing, and the same name with
/// `.tmp` after it is used too.
#[derive(Clone, Debug)]
pub struct ChecksumFile {
    disk: Arc<dyn Disk>,
    path: PathBuf,
}

/// The writer's side of the checksums.
pub(crate) struct ChecksumLog {
    checksums: Arc<PageChecksums>,
    /// The metas of the last few commits, oldest first. It is never empty.
    recent_metas: Vec<Meta>,
    /// `None` while the checksums are kept only in memory.
    destination: Option<ChecksumFile>,
    /// `None` if the next commit must write a new file.
    current: Option<AppendableLog>,
}

/// A checksum file that this process has written, and that ends with the newest commit.
struct AppendableLog {
    file: Box<dyn File>,
    base_bytes: u64,
    end: LogEnd,
}

impl ChecksumFile {
    /// A file on the operating system's file system.
    pub fn at(path: impl Into<PathBuf>) -> ChecksumFile {
        ChecksumFile::on(Arc::new(OsDisk), path)
    }

    /// A file on a file system of the caller's, such as a simulated one.
    pub fn on(disk: Arc<dyn Disk>, path: impl Into<PathBuf>) -> ChecksumFile {
        ChecksumFile { disk, path: path.into() }
    }

    pub(super) fn read(&self, bytes_max: u64) -> Result<Vec<u8>> {
        self.disk.open(&self.path, Access::Read)?.read_all(bytes_max)
    }

    /// Makes durable what a killed writer may have left only visible.
    pub(super) fn sync(&self) -> Result<()> {
        self.disk.open(&self.path, Access::Read)?.sync_data()?;
        self.disk.sync_dir(parent_dir(&self.path))
    }

    /// Durably replaces the file with one that holds `bytes`, and opens that.
    fn replace(&self, bytes: &[u8]) -> Result<Box<dyn File>> {
        let dir = parent_dir(&self.path);
        self.disk.create_dir_all(dir)?;
        let temporary = self.disk.open(&self.temporary_path(), Access::Create)?;
        temporary.set_size(0)?;
        temporary.write_all_at(bytes, 0)?;
        temporary.sync_data()?;
        self.disk.rename(temporary.path(), &self.path)?;
        self.disk.sync_dir(dir)?;
        self.disk.open(&self.path, Access::Write)
    }

    /// Removes the file after a failed save, as far as the disk allows. It is about to be out of date, and
    /// may end with a commit that never took effect, whose meta a later commit could repeat above other
    /// pages.
    fn discard(&self) {
        _ = self.disk.remove_file(&self.temporary_path());
        if self.disk.remove_file(&self.path).is_ok() {
            _ = self.disk.sync_dir(parent_dir(&self.path));
        }
    }

    fn temporary_path(&self) -> PathBuf {
        let mut path = self.path.clone().into_os_string();
        path.push(".tmp");
        path.into()
    }
}

impl ChecksumLog {
    pub fn new(checksums: Arc<PageChecksums>, recent_metas: Vec<Meta>, setting: Checksums) -> ChecksumLog {
        let destination = match setting {
            Checksums::File(file) => Some(file),
            Checksums::Off | Checksums::InMemory => None,
        };
        ChecksumLog { checksums, recent_metas, destination, current: None }
    }

    /// Saves the checksums of the newest commit of `db` in another file, which later commits go on with.
    pub fn move_to(&mut self, destination: ChecksumFile, db: &dyn File) {
        let saved = self.write_new_file(&destination, db, None);
        self.note_outcome(&destination, saved);
        self.destination = Some(destination);
    }

    /// Saves the commit `meta`, whose pages are in `db`, and whose meta is about to be written.
    pub fn save_commit(&mut self, db: &dyn File, meta: &Meta, allocated: &[PageRun], is_synced: bool) {
        if let Some(destination) = self.destination.clone() {
            let checksum_of = |id| self.checksums.get(id);
            let commit = CommitRecord::new(*meta, self.checksums.is_confirmed(), allocated, checksum_of);
            let saved = match self.current.take() {
                Some(log) if log.has_room() => log.append(&commit, is_synced),
                _ => self.write_new_file(&destination, db, Some(&commit)),
            };
            self.note_outcome(&destination, saved);
        }
        self.recent_metas.push(*meta);
        if self.recent_metas.len() > RECENT_METAS {
            self.recent_metas.remove(0);
        }
    }

    /// The damage that the next open would miss, if the commit that has just failed to be saved took effect.
    /// Its description includes that failure.
    pub fn damage_at_risk(&self) -> Option<Problem> {
        let save_error = self.checksums.save_error()?;
        let damage = self.checksums.known_damage().into_iter().next()?;
        let what =
            format!("{}, and the checksums that show this cannot be saved ({save_error})", damage.what);
        Some(Problem { what, ..damage })
    }

    /// Writes a file whose base is the newest commit. It is synced even for an unsynced commit, so that a
    /// later commit has only its own records to sync.
    fn write_new_file(
        &self,
        destination: &ChecksumFile,
        db: &dyn File,
        next: Option<&CommitRecord>,
    ) -> Result<AppendableLog> {
        let (newest, earlier_metas) =
            self.recent_metas.split_last().expect("there is always a newest commit");
        let header =
            LogHeader { db_identity: db.identity()?.unwrap_or(0), earlier_metas: earlier_metas.to_vec() };
        let data_pages =
            PageRun { first: PageId::FIRST_DATA, count: newest.high_water.0 - PageId::FIRST_DATA.0 };
        let checksum_of = |id| self.checksums.get_if_in_use(id);
        let base = CommitRecord::new(*newest, self.checksums.is_confirmed(), &[data_pages], checksum_of);

        let mut bytes = Vec::new();
        let mut end = LogEnd::encode_base(&header, &base, &mut bytes);
        let base_bytes = end.offset;
        if let Some(commit) = next {
            end = end.encode_commit(commit, &mut bytes);
        }
        Ok(AppendableLog { file: destination.replace(&bytes)?, base_bytes, end })
    }

    fn note_outcome(&mut self, destination: &ChecksumFile, saved: Result<AppendableLog>) {
        match saved {
            Ok(log) => {
                self.current = Some(log);
                self.checksums.set_save_error(None);
            }
            Err(error) => {
                self.current = None;
                self.checksums.set_save_error(Some(error.to_string()));
                if !self.checksums.has_damage() {
                    destination.discard();
                }
            }
        }
    }
}

impl AppendableLog {
    fn has_room(&self) -> bool {
        self.end.offset - self.base_bytes < self.base_bytes + SLACK_BYTES
    }

    /// After a failure nothing is known of the file's end, so the log is not given back.
    fn append(self, commit: &CommitRecord, is_synced: bool) -> Result<AppendableLog> {
        let mut bytes = Vec::new();
        let end = self.end.encode_commit(commit, &mut bytes);
        self.file.write_all_at(&bytes, self.end.offset)?;
        if is_synced {
            self.file.sync_data()?;
        }
        Ok(AppendableLog { end, ..self })
    }
}
