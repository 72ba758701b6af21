//! The `repair` command, which makes a data dir that starts out of a damaged one. `retcd_repair` chooses the
//! route that loses least. This module prints its steps and losses, and carries it out. It loses acknowledged
//! writes only with `--accept-data-loss`.

use std::path::PathBuf;

use clap::Args;
use retcd_disk::DiskError;
use retcd_repair::{BaseOrigin, DirContents, RepairRoute, copy_trimmed};
use retcd_wal::DamageKind;
use tempfile::TempDir;

use super::{RewriteSource, require_stopped, texts};
use crate::utl::Globals;
use crate::utl::files::{nearest_existing, require_room};
use crate::utl::input::InputPath;
use crate::utl::new_dir::SCRATCH_PREFIX;
use crate::utl::output::{Output, escape_controls, shell_word, warning};
use crate::utl::progress::with_progress;
use crate::value::{Record, Value};
use crate::{Exit, Result};

/// Makes a data dir that starts out of a damaged one, by the route that loses least
#[derive(Args)]
pub(in crate::utl) struct Repair {
    /// The data dir, which is only read
    path: PathBuf,
    /// The dir to make
    #[arg(long, value_name = "DIR", required_unless_present = "dry_run")]
    output_dir: Option<PathBuf>,
    /// A backup of this cluster, from before the damage
    #[arg(long, value_name = "FILE")]
    backup: Option<PathBuf>,
    /// Print the route and what it loses, and stop
    #[arg(long)]
    dry_run: bool,
    /// Go on although acknowledged writes are lost. The revision is then bumped and marked compacted
    #[arg(long)]
    accept_data_loss: bool,
    /// The end of the log is lost, but the member had stopped cleanly or was idle, so its db lacks nothing
    #[arg(long)]
    trust_db: bool,
    /// How far a loss raises the revision; 0 leaves it. Unless given, it is derived from the time
    #[arg(long, value_name = "COUNT", requires = "accept_data_loss")]
    bump_revision: Option<u64>,
    /// The member's name or id, if the log no longer says who it is
    #[arg(long)]
    name: Option<String>,
}

/// What the repair is going to do, in words for the operator.
struct RepairPlan {
    steps: Vec<String>,
    /// A code and a description for each loss.
    losses: Vec<(&'static str, String)>,
    /// Whether the files are only copied, with a torn tail trimmed.
    keeps_files: bool,
    /// Whether the result gets a new cluster id, because it must not meet the other members again.
    leaves_cluster: bool,
}

impl Repair {
    pub fn run(self, globals: &Globals, out: &mut Output) -> Result {
        out.require_simple_or_json()?;
        let input = InputPath::recognise(&self.path, globals.wal_dir.as_deref())?;
        if self.dry_run {
            input.warn_if_in_use()
        } else {
            require_stopped(&input)?
        }
        let dir_contents = input.dir_contents(self.backup.as_deref())?;
        let mut scratch = None;
        let choose = || {
            RepairRoute::least_lossy(&dir_contents, || {
                Ok(scratch.insert(self.scratch(&input)?).path().to_owned())
            })
        };
        let route = with_progress("Choosing a route", 3 * input.bytes(), choose)?;
        let plan = self.plan(&dir_contents, &route);
        let mut record = plan.record();
        if !out.is_json() {
            let printed = plan.print(out).and_then(|()| out.flush());
            // A real repair goes on even if its plan cannot be printed.
            if self.dry_run {
                printed?;
            }
        }

        let outcome = self.carry_out(
            &RewriteSource { input: &input, dir_contents: &dir_contents, route: &route },
            &plan,
            globals,
        );
        if let Ok(Some((written, remark))) = &outcome {
            record = record.and(written.clone());
            crate::failure::warn(remark);
        }
        let printed = if out.is_json() { out.record(record) } else { Ok(()) };
        outcome.and(printed)
    }

    fn plan(&self, dir_contents: &DirContents, route: &RepairRoute) -> RepairPlan {
        let damages = |kind| dir_contents.log.damages.iter().filter(move |damage| damage.kind == kind);
        let place =
            |damage: &retcd_wal::Damage| format!("byte {} of {}", damage.offset, damage.segment.display());
        let mut steps = Vec::from_iter(
            damages(DamageKind::Torn).map(|damage| format!("trim the torn tail at {}", place(damage))),
        );
        if let Some(tail) = dir_contents.log.torn_tail.as_ref().filter(|tail| tail.later_entries > 0) {
            steps.push(format!(
                "drop the {} readable entries after it, as a start would: nothing shows that they were synced",
                tail.later_entries
            ));
        }
        if route.keeps_files(dir_contents) {
            steps.push("copy the files, which need no other change".to_owned());
            return RepairPlan { steps, losses: Vec::new(), keeps_files: true, leaves_cluster: false };
        }
        steps.extend(
            damages(DamageKind::Repaired)
                .map(|damage| format!("mend the frame at {} by its CRC", place(damage))),
        );
        steps.extend(db_steps(route));

        let mut losses = Vec::from_iter(route.losses.iter().map(|loss| (loss.code, loss.what.clone())));
        if dir_contents.lacks_end_of_log() && !(self.trust_db && route.has_whole_db(dir_contents)) {
            let what = format!(
                "whatever came after entry {}: the end of the log is gone",
                dir_contents.highest_known_index()
            );
            losses.push(("log-end", what));
        }
        match self.bump_revision {
            _ if losses.is_empty() => {}
            None => steps.push(
                "raise the revision above any that a client has seen, and mark it compacted".to_owned(),
            ),
            Some(0) => {}
            Some(count) => steps.push(format!("raise the revision by {count}, and mark it compacted")),
        }
        let leaves_cluster = route.cluster.membership.members.len() > 1 && !route.may_rejoin(dir_contents);
        if leaves_cluster {
            steps.push("give it a new cluster id, so that it cannot rejoin the old cluster".to_owned());
        }
        steps
            .push(format!("write a fresh log and .snap around it, with the members {}", route.member_list()));
        RepairPlan { steps, losses, keeps_files: false, leaves_cluster }
    }

    /// Writes the new dir. Returns a record of what was written and a remark on what to do next, or `None`
    /// for a dry run.
    fn carry_out(
        &self,
        source: &RewriteSource,
        plan: &RepairPlan,
        globals: &Globals,
    ) -> Result<Option<(Record, String)>> {
        let RewriteSource { dir_contents, route, .. } = source;
        let identity = route.identity(dir_contents, self.name.as_deref())?;
        if plan.leaves_cluster {
            warning(
                "the result must not rejoin its old cluster, as it has forgotten what it told the other members. If \
                 they have a quorum, do not use it: remove this member and add it again",
            );
        }
        let Some(root) = self.output_dir.as_deref().filter(|_| !self.dry_run) else { return Ok(None) };
        if !plan.losses.is_empty() && !self.accept_data_loss {
            return Err(Exit::Error.because(refusal(dir_contents, route, plan)));
        }
        let record = if plan.keeps_files {
            source.write(root, |dir| Ok(copy_trimmed(dir_contents, dir)?))?;
            Record::default()
        } else {
            let whole_log = !route.may_rejoin(dir_contents);
            let written = source.rewrite(root, identity, whole_log, |draft| {
                if plan.leaves_cluster {
                    draft.leave_cluster();
                }
                if !plan.losses.is_empty() {
                    draft.bump_revision(self.bump_revision)?;
                }
                Ok(())
            });
            written?.record()
        };
        let commands = source.swap_commands(root, globals.wal_dir.as_deref())?;
        let mut remark = format!("Wrote {}. To swap it in:\n  {}", root.display(), commands.join("\n  "));
        if plan.leaves_cluster {
            let dir = shell_word(source.input.path());
            let member = identity.member;
            remark += &format!(
                "\nThen, to found a new cluster on it:\n  retcdutl edit {dir} --keep-members {member} --output-dir NEW"
            );
        }
        Ok(Some((
            record.with("output_dir", root.display().to_string()).with("commands", texts(&commands)),
            remark,
        )))
    }

    /// Makes the scratch dir for a salvage, which needs room for the db twice over.
    fn scratch(&self, input: &InputPath) -> retcd_repair::Result<TempDir> {
        let parent = self
            .output_dir
            .as_deref()
            .map_or_else(std::env::temp_dir, |root| nearest_existing(root).to_owned());
        let db_bytes = input.db().ok().and_then(|db| db.metadata().ok()).map_or(0, |db| db.len());
        require_room(&parent, 2 * db_bytes).map_err(|full| retcd_repair::Error::Impossible(full.message))?;
        let made = tempfile::Builder::new().prefix(SCRATCH_PREFIX).tempdir_in(&parent);
        Ok(made.map_err(|cause| DiskError::io("make a scratch dir in", &parent, cause))?)
    }
}

impl RepairPlan {
    fn print(&self, out: &mut Output) -> Result {
        out.line("Route:")?;
        for (number, step) in (1..).zip(&self.steps) {
            out.line(escape_controls(format_args!("  {number}. {step}")))?;
        }
        out.line(if self.losses.is_empty() { "Nothing is lost." } else { "Lost:" })?;
        for (_, what) in &self.losses {
            out.line(escape_controls(format_args!("  - {what}")))?;
        }
        Ok(())
    }

    fn record(&self) -> Record {
        let loss = |(code, what): &(&str, String)| {
            Record::default().with("code", *code).with("what", &**what).into()
        };
        let record = Record::default().with("route", texts(&self.steps));
        record
            .with("losses", Value::List(self.losses.iter().map(loss).collect()))
            .with("may_rejoin", !self.leaves_cluster)
    }
}

/// The steps by which the route arrives at a db.
fn db_steps(route: &RepairRoute) -> Vec<String> {
    let applied = route.applied();
    let origin = match route.origin() {
        BaseOrigin::Db => format!("take the db, which is sound and has applied entry {applied}"),
        BaseOrigin::OlderMeta => {
            format!("fall back to the db's older meta page, which has applied entry {applied}")
        }
        BaseOrigin::RootPage(page) => {
            format!("take the db's tree from its root page {page}, which has applied entry {applied}")
        }
        BaseOrigin::Received(path) | BaseOrigin::Backup(path) => {
            format!("take {}, which has applied entry {applied}", path.display())
        }
        BaseOrigin::Nothing => "rebuild the db from the cluster's first entry".to_owned(),
        BaseOrigin::Salvage => {
            format!("salvage the readable leaves of the db, which has applied entry {applied}")
        }
    };
    let mut steps = vec![origin];
    steps.extend(route.recoveries.iter().map(|rows| format!("recover {rows}")));
    if route.reach > applied {
        steps.push(format!("roll it forward with entries {} to {}", applied + 1, route.reach));
    }
    steps.extend(route.stale_members.iter().map(|mistake| format!("mend the membership: {mistake}")));
    steps
}

/// The error message for a plan with losses that the operator has not accepted.
fn refusal(dir_contents: &DirContents, route: &RepairRoute, plan: &RepairPlan) -> String {
    let elsewhere = if dir_contents.log.segments.is_empty() {
        "there is no log, and it may only be elsewhere: mount its disk, or give --wal-dir. If it is lost, "
    } else {
        ""
    };
    match plan.losses[..] {
        [("log-end", _)] if route.has_whole_db(dir_contents) => format!(
            "{elsewhere}the last writes before a crash may be gone; give --accept-data-loss, or --trust-db if the \
             member had stopped cleanly or was idle"
        ),
        _ => format!(
            "{elsewhere}this would lose acknowledged writes; look for a better member or a --backup, or give \
             --accept-data-loss"
        ),
    }
}
