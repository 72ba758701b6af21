//! The `defrag` command, which rewrites a stopped member's db without its free pages. It holds the member's
//! locks throughout, and first makes sure that the copy will fit on the disk.

use std::path::PathBuf;

use clap::Args;

use super::Globals;
use super::files::require_room;
use super::in_place::{InPlace, warn_of_unsaved_checksums};
use super::output::Output;
use super::progress::with_progress;
use crate::Result;
use crate::layout::human_bytes;
use crate::value::Record;

/// Rewrites a stopped member's db without its free pages
#[derive(Args)]
pub(super) struct Defrag {
    /// A data dir, or a db
    #[arg(long, value_name = "PATH")]
    data_dir: PathBuf,
}

impl Defrag {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        let InPlace { path, mut db, log: _locked } = InPlace::lock(&self.data_dir, globals)?;
        let reader = &db.committed_db().reader;
        let before = reader.size_bytes();
        let in_use = reader.in_use_bytes();
        require_room(&path, in_use)?;
        with_progress("Defragmenting", in_use, || db.defragment())??;
        warn_of_unsaved_checksums(&db.committed_db().reader);

        let after = db.committed_db().reader.size_bytes();
        out.done(
            format_args!(
                "Defragmented {} from {} to {}.",
                path.display(),
                human_bytes(before),
                human_bytes(after)
            ),
            Record::default().with("bytes_before", before).with("bytes_after", after),
        )
    }
}
