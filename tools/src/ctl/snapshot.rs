//! The `snapshot save` command. It downloads to a `.part` file, which gets the final name only after it has
//! been synced and its SHA-256 verified.

use std::ffi::OsString;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Args, Subcommand};
use retcd_snap::{Trailer, verify_backup};

use super::terminal::catch_interrupt;
use super::{Context, print};
use crate::layout::human_bytes;
use crate::progress::Progress;
use crate::{Exit, Failure, Result};

/// Takes backups
#[derive(Subcommand)]
pub(super) enum Snapshot {
    Save(Save),
    /// Deprecated: runs `retcdutl snapshot status`
    Status(Forwarded),
    /// Deprecated: runs `retcdutl snapshot restore`
    Restore(Forwarded),
}

/// Writes one member's state to a file, and verifies it
#[derive(Args)]
pub(super) struct Save {
    file: PathBuf,
}

#[derive(Args)]
#[command(disable_help_flag = true)]
pub(super) struct Forwarded {
    /// As for retcdutl
    #[arg(allow_hyphen_values = true)]
    pub args: Vec<OsString>,
}

impl Save {
    pub async fn run(self, context: &Context) -> Result {
        let endpoints = &context.connector.endpoints;
        if endpoints.len() != 1 {
            return Err(Exit::Interrupted.because(format_args!(
                "snapshot must be requested to one selected node, not multiple {endpoints:?}"
            )));
        }
        // Only a whole and verified file gets the name, so a failure never harms an earlier backup.
        let part = self.file.with_added_extension("part");
        let mut file = claim(&part)?;
        let limit = context.connector.command_timeout.unwrap_or(Duration::MAX);
        let saved = tokio::select! {
            saved = download(context, &mut file, &part) => saved.and_then(|version| {
                publish(&part, &self.file)?;
                Ok(version)
            }),
            () = tokio::time::sleep(limit) => Err(Exit::Error.because("context deadline exceeded; raise --command-timeout")),
            () = catch_interrupt()? => Err(Exit::Error.because("interrupted; nothing was saved")),
        };
        let version = saved.map_err(|failure| {
            _ = fs::remove_file(&part);
            Exit::Interrupted.because(failure.message)
        })?;
        print::line(format_args!("Snapshot saved at {}", self.file.display()))?;
        if !version.is_empty() {
            print::line(format_args!("Server version {version}"))?;
        }
        Ok(())
    }
}

/// Opens `part` empty and locked. Two saves under one name would otherwise cut each other's file short.
fn claim(part: &Path) -> Result<File> {
    let cannot_write = |cause| Exit::Interrupted.because(cannot_write(part)(cause).message);
    let opened = File::options().write(true).create(true).truncate(false).mode(0o600).open(part);
    let file = opened.map_err(cannot_write)?;
    let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    // The other save may have given the file its final name just before the lock was taken.
    let inode = file.metadata().map_err(cannot_write)?.ino();
    let is_still_part = part.metadata().is_ok_and(|named| named.ino() == inode);
    if is_taken || !is_still_part {
        return Err(Exit::Interrupted.because(format_args!(
            "another save is writing {}; wait for it, or give another name",
            part.display()
        )));
    }
    file.set_len(0).map_err(cannot_write)?;
    Ok(file)
}

/// Streams the snapshot into `file` and syncs it. Returns the member's storage version.
async fn download(context: &Context, file: &mut File, part: &Path) -> Result<String> {
    let mut pieces = context.untimed_client().await?.snapshot().await?;
    let mut version = None;
    let mut received = 0;
    let mut progress = Progress::new("Saving");
    while let Some(piece) = pieces.message().await? {
        file.write_all(&piece.blob).map_err(cannot_write(part))?;
        received += piece.blob.len() as u64;
        progress.show(received, received.saturating_add(piece.remaining_bytes), human_bytes(received));
        version.get_or_insert(piece.version);
    }
    file.sync_all().map_err(cannot_write(part))?;
    Ok(version.unwrap_or_default())
}

/// Verifies the download, gives it its final name, and syncs the directory.
fn publish(part: &Path, file: &Path) -> Result {
    if verify_backup(&retcd_disk::OsDisk, part)? != Trailer::Verified {
        return Err(
            Exit::Error.because("the member sent no SHA-256, so the backup may be cut short; try again")
        );
    }
    fs::rename(part, file).map_err(cannot_write(file))?;
    let dir = retcd_disk::parent_dir(file);
    File::open(dir).and_then(|dir| dir.sync_all()).map_err(cannot_write(dir))
}

fn cannot_write(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| Exit::Io.because(format_args!("cannot write {}: {cause}", path.display()))
}
