//! The `check` command, which gives one verdict on a member's files or on a single file. The `retcd_repair`
//! crate finds the damage. This module adds a check of the files' owners, and prints the findings with their
//! remedies.

use std::fs;
use std::path::{Path, PathBuf};

use clap::Args;
use retcd_core::{DataDir, Fence};
use retcd_formats::Revision;
use retcd_repair::{
    ChecksumCover, DamagedDbStart, DirContents, Finding, MemberProgress, Remedy, Severity, Verdict,
};

use super::Globals;
use super::advice::{Advice, owner_of, server_user};
use super::files::CountingDisk;
use super::input::{InputKind, InputPath};
use super::output::{Output, escape_controls};
use super::progress::with_progress;
use crate::value::{Record, Value};
use crate::{Exit, Failure, Result};

/// In text, further findings of one kind are only counted.
const SHOWN_PER_CODE: usize = 5;

/// Says whether a member will start with nothing lost, and if not, why and what to run
///
/// Exits with 0 if it will, also with warnings; with 1 for damage; and with 2 if it could not look.
#[derive(Args)]
pub(super) struct FileCheck {
    /// A data dir, or one db, backup, segment or .snap file
    path: PathBuf,
    /// A backup of this cluster, to replay the log from if that no longer goes back to the start
    #[arg(long, value_name = "FILE")]
    backup: Option<PathBuf>,
}

/// A verdict, with what it takes to word its remedies.
pub(super) struct Examination {
    pub verdict: Verdict,
    /// What was read from the member's files. It is `None` if a single file was checked.
    pub dir_contents: Option<DirContents>,
    advice: Advice,
    /// The fence for divergence with which retcd would start.
    fence: Option<Fence>,
}

impl FileCheck {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let examination = InputPath::recognise(&self.path, globals.wal_dir.as_deref())
            .and_then(|input| Examination::of(&input, globals, self.backup.as_deref()))
            .map_err(|failure| Failure { exit: Exit::COULD_NOT_LOOK, ..failure })?;
        let printed = if out.is_json() { out.record(examination.record()) } else { examination.print(out) };
        // Damage decides the exit code, even if the output could not be written.
        if examination.verdict.is_damaged() { Err(Exit::Error.silently()) } else { printed }
    }
}

impl Examination {
    /// Examines the input. If a member is running on it, a damaged result is tried again.
    pub fn of(input: &InputPath, globals: &Globals, backup: Option<&Path>) -> Result<Examination> {
        input.retry_while_in_use(
            || Examination::once(input, globals, backup),
            |found| !found.verdict.is_damaged(),
        )
    }

    fn once(input: &InputPath, globals: &Globals, backup: Option<&Path>) -> Result<Examination> {
        let disk = CountingDisk::for_reading();
        let path = input.path();
        let on_file = match input.kind() {
            InputKind::Member(_) | InputKind::Folder => {
                return Examination::of_member(input, globals, backup);
            }
            InputKind::Segment => Verdict::on_segment,
            InputKind::Snap => Verdict::on_snap,
            // A file whose start is damaged can be recognised only by its extension.
            InputKind::Unknown if path.extension().is_some_and(|end| end == "wal") => Verdict::on_segment,
            InputKind::Unknown if path.extension().is_some_and(|end| end == "snap") => Verdict::on_snap,
            InputKind::Db | InputKind::Unknown => Verdict::on_db,
        };
        input.refuse_wal_dir()?;
        if backup.is_some() {
            return Err(Exit::BadArguments.because("--backup goes with a data dir"));
        }
        let verdict = with_progress("Checking", 6 * input.bytes(), || on_file(&disk, path))?;
        Ok(Examination { verdict, dir_contents: None, advice: Advice::on_file(path), fence: None })
    }

    pub fn remedy(&self, finding: &Finding) -> String {
        self.advice.text(finding)
    }

    /// The closing sentences: which servers will start, what the db was compared with, which dbs retcd has
    /// kept, and last the verdict.
    pub fn conclusions(&self) -> Vec<String> {
        let Verdict { findings, refusals, damaged_db_start, checksums, kept_dbs, confirmed_since, .. } =
            &self.verdict;
        let mut lines = Vec::new();
        for versions in refusals.chunk_by(|(_, a), (_, b)| a == b) {
            let names = Vec::from_iter(versions.iter().map(|(version, _)| version.to_string())).join(", ");
            lines.push(match &versions[0].1 {
                None => format!("etcd {names} will start."),
                Some(why) => format!("etcd {names} will not start: {why}."),
            });
        }
        lines.extend(damaged_db_start.map(|start| match start {
            DamagedDbStart::Heals => {
                "retcd will start, fenced, and heal the db from another member.".to_owned()
            }
            DamagedDbStart::Refused(why) => format!("retcd will not start: {why}."),
        }));
        if *checksums != ChecksumCover::Absent || self.dir_contents.as_ref().is_some_and(DirContents::has_db)
        {
            lines.push(sentence_on(*checksums).to_owned());
        }
        if self.dir_contents.is_some() {
            lines.push(match confirmed_since {
                Some(Revision::FIRST) => "The db was compared with a replay of the log.".to_owned(),
                Some(since) => format!("The db's rows from revision {since} on were compared with the log."),
                None => "The db's values could not be compared with the log.".to_owned(),
            });
        }
        if let Some(fence) = &self.fence {
            lines.push(escape_controls(format_args!(
                "retcd has fenced this member, and serves no clients until it has healed, because {fence}."
            )));
        }
        for path in kept_dbs {
            lines.push(escape_controls(format_args!(
                "retcd has kept an earlier db as {}, for evidence. No start reads it.",
                path.display()
            )));
        }
        let damage = findings.iter().filter(|finding| finding.severity == Severity::Damage).count();
        lines.push(match (damage, findings.len() - damage) {
            (0, 0) => "Verdict: sound.".to_owned(),
            (0, warnings) if self.verdict.has_alarm() => {
                format!("Verdict: the files are sound, but an alarm stops all writes. Warnings: {warnings}.")
            }
            (0, warnings) => format!("Verdict: sound. Warnings: {warnings}."),
            (damage, warnings) => format!("Verdict: DAMAGED. Findings: {damage}. Warnings: {warnings}."),
        });
        lines
    }

    fn of_member(input: &InputPath, globals: &Globals, backup: Option<&Path>) -> Result<Examination> {
        let dir_contents = input.dir_contents(backup)?;
        let mut verdict = with_progress("Checking", 4 * input.bytes(), || Verdict::on(&dir_contents))?;
        verdict.findings.extend(wrong_owners(&input.member()?, globals.wal_dir.as_deref()));

        let advice = Advice::on_member(input, globals.wal_dir.as_deref(), backup, &dir_contents, &verdict)?;
        let dir =
            DataDir::of_member(CountingDisk::for_reading(), &input.member()?, globals.wal_dir.as_deref());
        let fence = Fence::standing_in(&dir)?;
        Ok(Examination { verdict, dir_contents: Some(dir_contents), advice, fence })
    }

    fn print(&self, out: &mut Output) -> Result {
        for alike in self.verdict.findings.chunk_by(|a, b| a.code == b.code) {
            for finding in alike.iter().take(SHOWN_PER_CODE) {
                let Finding { severity, code, what, meaning, .. } = finding;
                out.line(escape_controls(format_args!(
                    "{} {code}: {}\n  What:  {what}\n  Means: {meaning}\n  Do:    {}\n",
                    name_of(*severity).to_uppercase(),
                    place_of(finding),
                    self.remedy(finding)
                )))?;
            }
            let more = alike.len().saturating_sub(SHOWN_PER_CODE);
            if more > 0 {
                out.line(format_args!(
                    "There are {more} more of {}; -w json lists them all.\n",
                    alike[0].code
                ))?;
            }
        }
        if let Some(progress) = &self.verdict.progress {
            out.line(progress_record(progress))?;
        }
        for line in self.conclusions() {
            out.line(line)?;
        }
        Ok(())
    }

    fn record(&self) -> Record {
        let Verdict { findings, refusals, damaged_db_start, checksums, kept_dbs, confirmed_since, progress } =
            &self.verdict;
        let finding = |finding: &Finding| {
            let record =
                Record::default().with("severity", name_of(finding.severity)).with("code", finding.code);
            let record =
                record.with("path", finding.path.display().to_string()).with_some("offset", finding.offset);
            let record = record.with("what", &*finding.what).with("meaning", &*finding.meaning);
            let codes = self.advice.remedies(finding).into_iter().map(|remedy| remedy.code().into());
            record
                .with("remedy", self.remedy(finding))
                .with("remedy_codes", Value::List(codes.collect()))
                .into()
        };
        let starting = refusals.iter().filter(|(_, why)| why.is_none());
        let starting = Value::List(starting.map(|(version, _)| version.to_string().into()).collect());
        let checksums = match checksums {
            ChecksumCover::Absent => "absent",
            ChecksumCover::Rebuilt => "rebuilt",
            ChecksumCover::Confirmed => "confirmed",
        };
        let kept_dbs = Value::List(kept_dbs.iter().map(|path| path.display().to_string().into()).collect());
        Record::default()
            .with("verdict", if self.verdict.is_damaged() { "damaged" } else { "sound" })
            .with("findings", Value::List(findings.iter().map(finding).collect()))
            .with_some("starts_on", self.dir_contents.as_ref().map(|_| starting))
            .with_some("retcd_heals", damaged_db_start.map(|start| start == DamagedDbStart::Heals))
            .with_some("fence", self.fence.as_ref().map(Fence::to_string))
            .with("page_checksums", checksums)
            .with_some("kept_dbs", self.dir_contents.as_ref().map(|_| kept_dbs))
            .with_some("compared_since_revision", confirmed_since.map(|since| since.0))
            .with_some("standing", progress.as_ref().map(progress_record))
    }
}

fn sentence_on(checksums: ChecksumCover) -> &'static str {
    match checksums {
        ChecksumCover::Absent => {
            "There are no page checksums for this db, as is normal if etcd ran on it last."
        }
        ChecksumCover::Rebuilt => {
            "The db was compared with its page checksums, which show damage only since retcd rebuilt them."
        }
        ChecksumCover::Confirmed => "The db was compared with its page checksums.",
    }
}

pub(super) fn name_of(severity: Severity) -> &'static str {
    if severity == Severity::Damage { "damage" } else { "warning" }
}

pub(super) fn place_of(Finding { path, offset, .. }: &Finding) -> String {
    format!("{}{}", path.display(), offset.map(|offset| format!(", at byte {offset}")).unwrap_or_default())
}

/// How far this member's log and db have got. After a lost quorum, an operator compares the surviving members
/// by this line.
pub(super) fn progress_record(progress: &MemberProgress) -> Record {
    Record::default()
        .with_some("cluster", progress.identity.map(|identity| Value::id(identity.cluster.0)))
        .with_some("member", progress.identity.map(|identity| Value::id(identity.member.0)))
        .with("term", progress.term.0)
        .with("last_term", progress.last_term.0)
        .with("last_index", progress.last_index.0)
        .with("committed", progress.committed.0)
        .with("revision", progress.hash.revision.0)
        .with("compacted", progress.hash.compact_revision.0)
        .with("hash", progress.hash.hash)
        .with_some("intact_through", progress.intact_through.map(|index| index.0))
}

/// A warning for each of the member's files and folders that belongs to another user than the data dir does.
fn wrong_owners(member: &Path, wal_dir: Option<&Path>) -> Vec<Finding> {
    let Some(user) = server_user(member) else { return Vec::new() };
    let dir = DataDir::of_member(CountingDisk::for_reading(), member, wal_dir);
    let dirs = [dir.snaps().path().to_owned(), dir.wal().to_owned(), dir.own_dir()];
    let files = dirs.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let paths = [member.to_owned()].into_iter().chain(dirs.clone()).chain(files);
    let mut findings = Vec::new();
    for path in paths.filter(|path| !path.ends_with("lost+found")) {
        if let Some(owner) = owner_of(&path)
            && owner != user
        {
            let what = format!("it belongs to user {owner}, and the data dir to user {user}");
            let meaning = "a server that runs as that user may be unable to open it";
            findings.push(Finding::warning("owner", &path, what, meaning).remedy(Remedy::Chown));
        }
    }
    findings
}
