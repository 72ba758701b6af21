//! Copies a member's files byte for byte, for the cases in which nothing has to be rewritten. Each copy is
//! synced.

use std::path::Path;

use retcd_bolt::ReadTx;
use retcd_core::DataDir;
use retcd_disk::{Access, File};

use crate::{DirContents, Result};

const CHUNK_BYTES: u64 = 1 << 20;

/// Copies a member's files as they are, but for a torn write at the end of its log.
pub fn copy_trimmed(dir_contents: &DirContents, new: &DataDir) -> Result<()> {
    let old = &dir_contents.dir;
    let disk = new.disk();
    let snaps = new.snaps();
    let copy = |from: &Path, to: &Path, bytes| {
        copy_file(&*old.disk().open(from, Access::Read)?, disk.open(to, Access::Create)?, bytes)
    };
    disk.create_dir_all(snaps.path())?;
    disk.create_dir_all(new.wal())?;
    match dir_contents.sound_db().map(|base| base.db.reader.tx()) {
        // The copy has no checksums, so this is the last chance to notice a page that is read wrongly.
        Some(tx) if tx.checksums().is_some() => copy_commit(tx, new)?,
        tx => copy(&old.snaps().db_path(), &snaps.db_path(), tx.map(ReadTx::size_bytes))?.sync_data()?,
    }
    for (name, _) in dir_contents.sound_snaps() {
        copy(&old.snaps().snap_path(name), &snaps.snap_path(name), None)?.sync_data()?;
    }
    for (number, segment) in dir_contents.log.segments.iter().enumerate() {
        let to = new.wal().join(segment.name.to_string());
        let file = copy(&dir_contents.log.path_of(segment.name), &to, Some(segment.used_bytes))?;
        if number + 1 == dir_contents.log.segments.len() {
            file.allocate(segment.used_bytes.max(retcd_wal::WalOptions::default().segment_bytes))?;
        }
        file.sync_data()?;
    }
    disk.sync_dir(snaps.path())?;
    disk.sync_dir(new.wal())?;
    Ok(())
}

/// Copies the db that `tx` reads into a new dir. The source is checked, not the copy, so that an error names
/// a file that will still exist.
pub fn copy_db(tx: &ReadTx, source: &Path, new: &DataDir) -> Result<()> {
    if let Some(problem) = tx.check().into_iter().next() {
        return Err(retcd_bolt::Error::Corrupt { path: source.to_owned(), problem }.into());
    }
    copy_commit(tx, new)
}

/// Writes the commit that `tx` reads as the db of a new dir. If `tx` has checksums, each page is verified.
fn copy_commit(tx: &ReadTx, new: &DataDir) -> Result<()> {
    let copy = new.disk().open(&new.snaps().db_path(), Access::Create)?;
    let mut chunk = vec![0; CHUNK_BYTES as usize];
    for offset in (0..tx.size_bytes()).step_by(chunk.len()) {
        let len = tx.read_copy_at(&mut chunk, offset)?;
        copy.write_all_at(&chunk[..len], offset)?;
    }
    Ok(copy.sync_data()?)
}

/// Copies the first `bytes` of a file, or all of it, and returns the unsynced copy.
fn copy_file(from: &dyn File, to: Box<dyn File>, bytes: Option<u64>) -> Result<Box<dyn File>> {
    let bytes = match bytes {
        Some(bytes) => bytes,
        None => from.size()?,
    };
    let mut chunk = vec![0; CHUNK_BYTES as usize];
    for offset in (0..bytes).step_by(chunk.len()) {
        let chunk = &mut chunk[..CHUNK_BYTES.min(bytes - offset) as usize];
        from.read_exact_at(chunk, offset)?;
        to.write_all_at(chunk, offset)?;
    }
    Ok(to)
}
