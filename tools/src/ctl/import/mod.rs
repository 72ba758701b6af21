//! The `import` command, which writes the keys of a `retcdutl export` into a cluster. It validates the whole
//! input before it writes, and is safe to run again after a failure.

mod input;
mod writer;

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use self::input::{ExportFile, ExportedKey};
use self::writer::{ImportCounts, ImportWriter};
use super::Context;
use super::print::{OutputBuffer, OutputFormat};
use crate::progress::Progress;
use crate::value::Record;
use crate::{Exit, Result};

/// Writes the keys that `retcdutl export` printed into the cluster
///
/// The whole input is checked before anything is written. The keys get new revisions, and arrive in
/// several transactions. An import that was cut off can be run again.
#[derive(Args)]
pub(super) struct Import {
    /// JSON lines, or - for standard input
    file: PathBuf,
    /// Only say what would be written
    #[arg(long)]
    dry_run: bool,
    /// Also replace the keys that exist with another value or lease
    #[arg(long)]
    overwrite: bool,
    /// What becomes of a key whose lease no longer exists
    #[arg(long, default_value = "skip", value_name = "ACTION")]
    lost_leases: LostLeases,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LostLeases {
    /// Leave it out, as it would have expired by now
    Skip,
    /// Grant the lease again, with its id and whole time, if the export has that; else leave it out
    Regrant,
    /// Write it without a lease, so that it stays for good
    Detach,
}

impl Import {
    pub async fn run(self, context: &Context) -> Result {
        if !matches!(context.printer.format, OutputFormat::Simple | OutputFormat::Json) {
            return Err(Exit::Unsupported.because("import prints only simple or json"));
        }
        let mut input = ExportFile::open(&self.file, context.connector.request_bytes_max())?;
        let total = input.check()?;
        let mut writer = ImportWriter::new(context.client()?, &self);
        let outcome = write_all(input.entries()?, total, &mut writer).await;
        let counts = writer.counts;
        outcome.map_err(|failure| match counts.total() {
            0 => failure,
            done => failure.exit.because(format_args!(
                "{}. The first {done} of {total} keys are done; it is safe to run the import again",
                failure.message
            )),
        })?;
        context.printer.show().simple(|out| self.summarise(out, counts)).json(|| self.record(counts)).end()
    }

    fn summarise(&self, out: &mut OutputBuffer, counts: ImportCounts) {
        let verb = if self.dry_run { "Would write" } else { "Wrote" };
        out.line(format_args!("{verb} {} of {} keys.", counts.created + counts.overwritten, counts.total()));
        for (count, meaning) in [
            (counts.created, "new"),
            (counts.overwritten, "overwritten"),
            (counts.unchanged, "already as in the export"),
            (counts.kept, "kept, though they differ; --overwrite replaces them"),
            (counts.skipped, "left out, as their lease is gone; see --lost-leases"),
        ] {
            if count > 0 {
                out.line(format_args!("{count:>9} {meaning}"));
            }
        }
    }

    fn record(&self, counts: ImportCounts) -> Record {
        Record::default()
            .with("dry_run", self.dry_run)
            .with("created", counts.created)
            .with("overwritten", counts.overwritten)
            .with("unchanged", counts.unchanged)
            .with("kept", counts.kept)
            .with("skipped", counts.skipped)
    }
}

/// Writes all `total` entries with a progress bar, and stops at the first failure.
async fn write_all(
    entries: impl Iterator<Item = Result<ExportedKey>>,
    total: u64,
    writer: &mut ImportWriter<'_>,
) -> Result {
    let mut progress = Progress::new("Importing");
    for entry in entries {
        writer.push(entry?).await?;
        let done = writer.counts.total();
        progress.show(done, total, format_args!("{done} keys"));
    }
    writer.flush().await
}
