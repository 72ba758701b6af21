//! Chooses among the remedies for a finding of `check`, and words them with the paths and flags of the files
//! at hand, so that the commands in them can be pasted.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use retcd_repair::{DamagedDbStart, DirContents, Finding, Remedy, Verdict};

use super::input::InputPath;
use super::output::shell_word;
use crate::{Result, template};

/// What is needed to word the remedies for one member or file.
#[derive(Default)]
pub(super) struct Advice {
    /// The remedies that take the place of [`Remedy::Repair`], the best first. They depend on all the files,
    /// not on one finding.
    repairs: Vec<Remedy>,
    input: String,
    wal_flag: String,
    backup_flag: String,
    member_id: Option<String>,
    user: Option<u32>,
}

impl Advice {
    pub fn on_file(path: &Path) -> Advice {
        Advice { repairs: vec![Remedy::CheckWholeDir], input: shell_word(path), ..Advice::default() }
    }

    pub fn on_member(
        input: &InputPath,
        wal_dir: Option<&Path>,
        backup: Option<&Path>,
        dir_contents: &DirContents,
        verdict: &Verdict,
    ) -> Result<Advice> {
        let mut repairs = Vec::new();
        let heals = verdict.damaged_db_start == Some(DamagedDbStart::Heals);
        if heals {
            repairs.push(Remedy::Heal);
        }
        if heals || verdict.progress.as_ref().is_none_or(|progress| progress.members > 1) {
            repairs.push(Remedy::Replace);
        }
        repairs.push(match &verdict.progress {
            Some(progress) if progress.intact_through.is_none() => Remedy::Repair,
            None if !dir_contents.has_db() && backup.is_none() => Remedy::RepairFromBackup,
            _ => Remedy::RepairWithLoss,
        });
        let flag = |name, path: Option<&Path>| {
            path.map(|path| format!(" --{name} {}", shell_word(path))).unwrap_or_default()
        };
        Ok(Advice {
            repairs,
            input: shell_word(input.path()),
            wal_flag: flag("wal-dir", wal_dir),
            backup_flag: flag("backup", backup),
            member_id: dir_contents.identity().map(|identity| identity.member.to_string()),
            user: server_user(&input.member()?),
        })
    }

    /// The remedies for a finding, the best first. Each later one is for the case that the one before it is
    /// not possible.
    pub fn remedies(&self, finding: &Finding) -> Vec<Remedy> {
        match finding.remedy {
            Remedy::Repair => self.repairs.clone(),
            other => vec![other],
        }
    }

    pub fn text(&self, finding: &Finding) -> String {
        let value_of = |word: &str| match word {
            "input" => self.input.clone(),
            "wal-flag" => self.wal_flag.clone(),
            "flags" => format!("{}{}", self.wal_flag, self.backup_flag),
            "id" => self.member_id.clone().unwrap_or("ID".into()),
            "user" => self.user.map_or("USER".into(), |user| user.to_string()),
            "file" => shell_word(&finding.path),
            other => unreachable!("no remedy of `check` has the word {other}"),
        };
        let mut text = String::new();
        for remedy in self.remedies(finding) {
            let next = template::fill(remedy.template(), value_of);
            if text.is_empty() {
                text = next;
            } else if remedy == Remedy::Replace {
                text += &format!(". Failing that, {next}");
            } else if next.starts_with("retcdutl") {
                text += &format!(". If they have no quorum, run `{next}`");
            } else {
                text += &format!(". If they have no quorum, {next}");
            }
        }
        text
    }
}

/// The user that owns the member's dirs. `None` for root, since a server that runs as root opens anything.
pub(super) fn server_user(member: &Path) -> Option<u32> {
    let data_dir = member.ends_with("member").then(|| retcd_disk::parent_dir(member));
    data_dir.into_iter().chain([member]).filter_map(owner_of).find(|user| *user != 0)
}

pub(super) fn owner_of(path: &Path) -> Option<u32> {
    path.metadata().ok().map(|found| found.uid())
}
