//! Says what is wrong with a data dir, and which versions of etcd will start on it.
//!
//! The files are checked in more depth than at a start, but never less strictly: a dir that retcd refuses to
//! start on is always reported as damaged.

mod db;
mod first_start;
mod healing;
mod log;
mod snaps;
mod starts;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use retcd_bolt::ReadTx;
use retcd_core::{FatalError, Identity, StartFindings};
use retcd_disk::Disk;
use retcd_formats::{EtcdVersion, LogIndex, Revision, Term};
use retcd_mvcc::{KvHash, OfflineStore};
use retcd_snap::{read_snap_file, verify_backup};
use retcd_wal::DamagedLog;

pub use self::healing::DamagedDbStart;
use self::starts::StartForecast;
use crate::base::Base;
use crate::checksums::open_db;
use crate::damaged_pages::DamagedPage;
use crate::dir_contents::SnapFile;
use crate::{BaseOrigin, DirContents, Error, Finding, RepairRoute, Result, Severity, membership};

/// The result of checking a data dir, or one of its files.
#[derive(Default)]
pub struct Verdict {
    /// The findings, with damage before warnings.
    pub findings: Vec<Finding>,
    /// For each version of etcd, why it would not start, or `None` if it would.
    pub refusals: Vec<(EtcdVersion, Option<String>)>,
    /// What retcd does at a start, if the db's pages are damaged and the log is sound.
    pub damaged_db_start: Option<DamagedDbStart>,
    /// What the db's pages were verified against.
    pub checksums: ChecksumCover,
    /// The dbs that retcd has kept as evidence when it healed the member. No start reads them.
    pub kept_dbs: Vec<PathBuf>,
    /// The db's rows from this revision on were compared with the log.
    pub confirmed_since: Option<Revision>,
    /// The member's progress, or `None` if the files lead to no state that it ever had.
    pub progress: Option<MemberProgress>,
}

/// How much the page checksums of a db vouch for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ChecksumCover {
    /// No checksums know the db. That is no fault: etcd keeps none, and retcd makes them again.
    #[default]
    Absent,
    /// retcd computed them from the pages as it found them, so they show only damage since then.
    Rebuilt,
    /// They are as old as the db, or another member's hash has agreed with it since they were rebuilt.
    Confirmed,
}

/// How far a member has got.
pub struct MemberProgress {
    pub identity: Option<Identity>,
    pub members: usize,
    pub term: Term,
    /// Raft prefers the log with the higher last term, and then the higher last index.
    pub last_term: Term,
    pub last_index: LogIndex,
    pub committed: LogIndex,
    /// Set if damage keeps the log from leading further, or may hide later entries. A salvage may do better.
    pub intact_through: Option<LogIndex>,
    /// The store with the committed entries applied, as far as they are intact.
    pub offline_store: OfflineStore,
    pub hash: KvHash,
}

impl Verdict {
    pub fn on(dir_contents: &DirContents) -> Result<Verdict> {
        let start = StartFindings::inspect(&dir_contents.dir, &dir_contents.settings());
        if let Some(verdict) = first_start::verdict(&dir_contents.dir, start.as_ref().ok()) {
            return Ok(verdict);
        }
        let start_refusal = start.err().map(Error::from);

        let verified = dir_contents.db.as_ref().and_then(|db| db.verified.as_ref());
        let mut verdict = Verdict {
            checksums: ChecksumCover::of(verified),
            kept_dbs: dir_contents.dir.snaps().kept_dbs()?,
            ..Verdict::default()
        };
        let route = match RepairRoute::exact(dir_contents) {
            Err(Error::FatalError(
                unknown @ (FatalError::UnknownVersion(_) | FatalError::BadEntry { .. }),
            )) => {
                verdict.findings.push(log::unknown(dir_contents, &unknown));
                None
            }
            other => other?,
        };
        let starts = StartForecast::new(dir_contents, route.as_ref())?;
        let can_replay = verdict.findings.is_empty() && dir_contents.log_summary.first_unknown.is_none();
        verdict.findings.extend(log::findings(dir_contents));
        verdict.findings.extend(db::findings(
            dir_contents,
            route.as_ref(),
            &starts,
            start_refusal.is_some(),
        )?);
        match (&route, dir_contents.sound_db()) {
            (Some(route), _) if *route.origin() == BaseOrigin::Db => {
                verdict.confirmed_since = route.confirmed_since
            }
            (_, Some(base)) if can_replay => {
                let confirmation = crate::verify::confirm(dir_contents, base)?;
                verdict.findings.extend(confirmation.disagreements);
                verdict.confirmed_since = confirmation.since_revision;
            }
            _ => {}
        }
        verdict.findings.extend(snaps::findings(dir_contents, &starts)?);
        verdict.refusals = EtcdVersion::ALL.map(|version| (version, starts.refusal(version))).into();
        verdict.damaged_db_start = healing::forecast(dir_contents, &starts);
        verdict.explain_refusals(dir_contents, &starts, start_refusal)?;
        if can_replay && let Some(route) = &route {
            verdict.progress = Some(MemberProgress::after(dir_contents, route)?);
        }
        verdict.findings.sort_by_key(|finding| finding.severity);
        Ok(verdict)
    }

    /// Adds a finding if etcd or retcd would not start, and no damage has been found that explains it.
    fn explain_refusals(
        &mut self,
        dir_contents: &DirContents,
        starts: &StartForecast,
        start_refusal: Option<Error>,
    ) -> Result<()> {
        if self.is_damaged() {
            return Ok(());
        }
        let root = dir_contents.dir.root();
        let version = starts.own_version();
        if let Some(why) = starts.refusal(version) {
            let what = format_args!("etcd {version} will not start: {why}");
            self.findings.push(Finding::damage(
                "will-not-start",
                root,
                what,
                "the files do not fit together",
            ));
            return Ok(());
        }
        let finding = match start_refusal {
            None => return Ok(()),
            Some(refusal) if refusal.is_of_disk() => return Err(refusal),
            Some(Error::FatalError(unknown @ FatalError::UnknownVersion(_))) => {
                log::unknown(dir_contents, &unknown)
            }
            Some(other) => Finding::damage("will-not-start", root, other, "retcd refuses it"),
        };
        self.findings.push(finding);
        Ok(())
    }

    /// Checks a db or a backup by itself. The db of a data dir is verified against that dir's checksums.
    pub fn on_db(disk: &Arc<dyn Disk>, path: &Path) -> Result<Verdict> {
        let opened = open_db(disk, path);
        let tx = opened.as_ref().ok().cloned();
        let mut verdict = Verdict { checksums: ChecksumCover::of(tx.as_ref()), ..Verdict::default() };
        match verify_backup(&**disk, path) {
            Ok(_) | Err(retcd_snap::Error::Db(_)) => {}
            Err(error) => verdict.findings.push(Finding::of_error(path, error)?),
        }
        match Base::of_opened(BaseOrigin::Db, opened, path)? {
            Ok(base) => {
                verdict.findings.extend(db::warnings(&base)?);
                verdict.progress = Some(MemberProgress::of_db(&base)?);
            }
            Err(flaws) => verdict.findings.extend(flaws),
        }
        if let Some(tx) = &tx {
            DamagedPage::describe_in(&DamagedPage::found_in(&**disk, path, tx)?, &mut verdict.findings);
        }
        Ok(verdict)
    }

    pub fn on_segment(disk: &Arc<dyn Disk>, path: &Path) -> Result<Verdict> {
        let findings = DamagedLog::damage_in_segment(&**disk, path)?.iter().map(log::of_damage).collect();
        Ok(Verdict { findings, ..Verdict::default() })
    }

    pub fn on_snap(disk: &Arc<dyn Disk>, path: &Path) -> Result<Verdict> {
        let findings = SnapFile::of(read_snap_file(&**disk, path), path)?.err().into_iter().collect();
        Ok(Verdict { findings, ..Verdict::default() })
    }

    /// Whether the cluster refuses writes, however sound the files are.
    pub fn has_alarm(&self) -> bool {
        self.findings.iter().any(|finding| finding.code == db::ALARM)
    }

    pub fn is_damaged(&self) -> bool {
        self.findings.iter().any(|finding| finding.severity == Severity::Damage)
    }
}

impl ChecksumCover {
    fn of(tx: Option<&ReadTx>) -> ChecksumCover {
        match tx.and_then(ReadTx::checksums) {
            None => ChecksumCover::Absent,
            Some(checksums) if checksums.is_confirmed() => ChecksumCover::Confirmed,
            Some(_) => ChecksumCover::Rebuilt,
        }
    }
}

impl MemberProgress {
    fn after(dir_contents: &DirContents, route: &RepairRoute) -> Result<MemberProgress> {
        let offline_store = if route.decided > route.applied() {
            let (replayed, _) = dir_contents.replay(&route.base, route.decided)?.finish()?;
            replayed
        } else {
            route.base.offline_store()?
        };
        let last_index = dir_contents.highest_known_index().max(route.reach);
        Ok(MemberProgress {
            identity: dir_contents.identity(),
            members: route.cluster.membership.members.len(),
            term: dir_contents.term(),
            last_term: dir_contents
                .log
                .state
                .term(last_index)
                .or(route.base.db.applied.term)
                .unwrap_or_default(),
            last_index,
            committed: route.decided.max(dir_contents.committed()),
            hash: offline_store.hash_kv(offline_store.revision())?,
            intact_through: (route.reach < last_index || dir_contents.lacks_end_of_log())
                .then_some(route.reach),
            offline_store,
        })
    }

    fn of_db(base: &Base) -> Result<MemberProgress> {
        let offline_store = base.offline_store()?;
        let term = base.db.applied.term.unwrap_or_default();
        Ok(MemberProgress {
            identity: None,
            members: membership::stored(&base.db)?.members.len(),
            term,
            last_term: term,
            last_index: base.applied(),
            committed: base.applied(),
            hash: offline_store.hash_kv(offline_store.revision())?,
            intact_through: None,
            offline_store,
        })
    }
}
