//! The `snapshot` commands, which verify and restore the backups that `etcdctl snapshot save` writes.

mod founders;
mod restore;
mod status;

use clap::Subcommand;

use super::Globals;
use super::output::Output;
use crate::Result;

/// Verifies and restores backups
#[derive(Subcommand)]
pub(super) enum Snapshot {
    Status(status::SnapshotStatus),
    Restore(restore::Restore),
}

impl Snapshot {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        match self {
            Snapshot::Status(command) => command.run(globals, out),
            Snapshot::Restore(command) => command.run(globals, out),
        }
    }
}
