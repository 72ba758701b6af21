//! The commands that make a new data dir out of an old one: `repair`, `edit` and `clone`. None of them
//! changes the old files. This module has what they share: writing the new dir, and the shell commands that
//! swap it in.

mod clone;
mod edit;
mod repair;

use std::path::{Path, PathBuf};

use retcd_core::{DataDir, Identity};
use retcd_disk::parent_dir;
use retcd_formats::{EtcdVersion, Revision, Term};
use retcd_repair::{DirContents, DirDraft, RepairRoute};

pub(super) use self::clone::CloneCommand;
pub(super) use self::edit::Edit;
pub(super) use self::repair::Repair;
use super::files::Ownership;
use super::input::InputPath;
use super::new_dir;
use super::output::shell_word;
use super::progress::with_progress;
use crate::value::{Record, Value};
use crate::{Exit, Result};

/// What a new dir holds.
struct NewDirSummary {
    identity: Identity,
    version: EtcdVersion,
    revision: Revision,
    term: Term,
}

impl NewDirSummary {
    fn record(&self) -> Record {
        let ids = Record::default().with("cluster_id", Value::id(self.identity.cluster.0));
        let record =
            ids.with("member_id", Value::id(self.identity.member.0)).with("revision", self.revision.0);
        record.with("term", self.term.0).with("etcd_version", self.version.to_string())
    }
}

/// The files that a new dir is made from.
struct RewriteSource<'a> {
    input: &'a InputPath,
    dir_contents: &'a DirContents,
    route: &'a RepairRoute,
}

impl RewriteSource<'_> {
    /// Creates the dir at `root`, has `fill` write its files, and finishes it. `fill` must sync all that it
    /// writes.
    fn write<T>(&self, root: &Path, fill: impl FnOnce(&DataDir) -> Result<T>) -> Result<T> {
        let member = self.input.member().unwrap_or(self.input.path().to_owned());
        let log = &self.dir_contents.log;
        refuse_inside(root, &member)?;
        let ownership = Ownership::suggested_by(&member, &self.input.db().unwrap_or_default())?;
        let bytes =
            self.route.db_bytes() + log.segments.iter().map(|segment| segment.used_bytes).sum::<u64>();
        let new = new_dir::begin(root, None, ownership, bytes)?;
        let written = with_progress("Writing", 4 * bytes, || fill(new.dir()))?;
        new.finish()?;
        Ok(written)
    }

    /// Writes a new dir from the route's state, with `change` applied to it. See [`DirDraft::new`] for
    /// `whole_log`.
    fn rewrite(
        &self,
        root: &Path,
        identity: Identity,
        whole_log: bool,
        change: impl FnOnce(&mut DirDraft) -> Result,
    ) -> Result<NewDirSummary> {
        self.write(root, |dir| {
            let mut draft = DirDraft::new(self.dir_contents, self.route, identity, dir, whole_log)?;
            change(&mut draft)?;
            let DirDraft { identity, revision, term, .. } = draft;
            let written =
                NewDirSummary { identity, version: draft.cluster.effective_version(), revision, term };
            draft.finish()?;
            Ok(written)
        })
    }

    /// Shell commands that put the new files in the place of the old, and keep those.
    fn swap_commands(&self, root: &Path, wal_dir: Option<&Path>) -> Result<Vec<String>> {
        let old = self.input.member()?;
        let new = root.join("member");
        let mv = |from: &Path, to: &Path| format!("mv {} {}", shell_word(from), shell_word(to));
        let mut commands = Vec::new();
        // A separate WAL dir may be a mount point, so only its files move.
        if let Some(dir) = wal_dir {
            let aside = shell_word(&unused_name(&dir.join("old")));
            let dir = shell_word(dir);
            if !self.dir_contents.log.segments.is_empty() {
                commands.push(format!("mkdir {aside} && mv {dir}/*.wal {aside}"));
            }
            let log = shell_word(&new.join("wal"));
            commands.push(format!("mkdir -p {dir} && mv {log}/*.wal {dir} && rmdir {log}"));
        }
        let beside =
            parent_dir(&old).join(format!("{}.old", old.file_name().unwrap_or("member".as_ref()).display()));
        commands.extend([mv(&old, &unused_name(&beside)), mv(&new, &old)]);
        Ok(commands)
    }
}

/// The route to the state of a dir that has lost nothing. It is an error if the dir has lost data or its log.
fn whole_route(input: &InputPath, dir_contents: &DirContents) -> Result<RepairRoute> {
    let route = with_progress("Checking", 2 * input.bytes(), || RepairRoute::exact(dir_contents))?;
    route.filter(|route| route.may_rejoin(dir_contents)).ok_or_else(|| {
        let path = shell_word(input.path());
        Exit::Error.because(format_args!("this member has lost data or its log; run `retcdutl check {path}`"))
    })
}

/// Fails if a member is running on the input, since a copy would lack its next writes.
fn require_stopped(input: &InputPath) -> Result {
    let path = input.path().display();
    if input.is_in_use() {
        Err(Exit::Error.because(format_args!("{path} is in use; stop its member first")))
    } else {
        Ok(())
    }
}

fn refuse_inside(root: &Path, member: &Path) -> Result {
    let real = |path: &Path| super::files::nearest_existing(path).canonicalize().ok();
    match real(root).zip(real(member)) {
        Some((root, member)) if root.starts_with(&member) => {
            Err(Exit::BadArguments.because(format_args!("the new dir must lie outside {}", member.display())))
        }
        _ => Ok(()),
    }
}

/// `wanted`, or if that exists, the first of `wanted-2`, `wanted-3` and so on that does not.
fn unused_name(wanted: &Path) -> PathBuf {
    let numbered = (2..).map(|number| PathBuf::from(format!("{}-{number}", wanted.display())));
    [wanted.to_owned()].into_iter().chain(numbered).find(|path| !path.exists()).expect("the names never end")
}

fn texts(lines: &[String]) -> Value {
    Value::List(lines.iter().map(|line| line.as_str().into()).collect())
}
