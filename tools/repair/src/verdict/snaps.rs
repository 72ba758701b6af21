//! The findings on the `.snap` files, and on files that an earlier run has left behind.

use retcd_formats::{EtcdVersion, LogIndex};
use retcd_snap::SnapName;

use super::starts::StartForecast;
use crate::{DirContents, Finding, Remedy, Result};

pub(super) fn findings(dir_contents: &DirContents, starts: &StartForecast) -> Result<Vec<Finding>> {
    let snaps = dir_contents.dir.snaps();
    let mut findings = Vec::new();
    let newest =
        dir_contents.log.state.newest_snapshot().filter(|record| record.log_index() > LogIndex::ZERO);
    let newest = newest.map(|record| SnapName { term: record.raft_term(), index: record.log_index() });
    let consequence = if starts.has_usable_snap() {
        "etcd starts from an older one, or from the log's beginning"
    } else {
        "etcd 3.6 and older will not start"
    };
    for (name, file) in &dir_contents.snaps {
        let Err(flaw) = file else { continue };
        let finding = if newest == Some(*name) {
            Finding::damage(flaw.code, &flaw.path, &flaw.what, format!("{consequence}; retcd refuses it"))
        } else {
            Finding::warning(flaw.code, &flaw.path, &flaw.what, "no start needs this one")
        };
        findings.push(finding.at(flaw.offset));
    }
    if let Some(name) = newest.filter(|newest| dir_contents.snaps.iter().all(|(name, _)| name != newest)) {
        let path = snaps.snap_path(name);
        let what = "the file of the newest snapshot is missing";
        let finding = if starts.has_usable_snap() || starts.own_version() == EtcdVersion::V3_7 {
            Finding::warning("snap-missing", &path, what, consequence).remedy(Remedy::Repair)
        } else {
            Finding::damage("snap-missing", &path, what, consequence)
        };
        findings.push(finding);
    }

    let disk = dir_contents.dir.disk();
    for dir in [snaps.path(), dir_contents.dir.wal()] {
        let names = if disk.stat(dir)?.is_some() { disk.list(dir)? } else { Vec::new() };
        for name in names.iter().filter(|name| name.ends_with(".broken") || name.starts_with("db.tmp")) {
            let what = if name.ends_with(".broken") {
                "an earlier start found damage, and kept this copy"
            } else if name.ends_with(".healing") {
                "the fetch of another member's db was interrupted"
            } else {
                "a defragmentation was interrupted"
            };
            let finding = Finding::warning("leftover", &dir.join(name), what, "it only takes space");
            findings.push(finding.remedy(Remedy::RemoveLeftover));
        }
    }
    Ok(findings)
}
