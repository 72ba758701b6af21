//! Findings on the `.snap` files, and on what else lies about.

use retcd_formats::EtcdVersion;
use retcd_snap::SnapName;

use super::starts::Starts;
use crate::{Evidence, Finding, Remedy, Result};

pub(super) fn findings(evidence: &Evidence, starts: &Starts) -> Result<Vec<Finding>> {
    let (snaps, mut findings) = (evidence.dir.snaps(), Vec::new());
    let newest = evidence.log.state.newest_snapshot().filter(|record| record.index() > 0);
    let newest = newest.map(|record| SnapName { term: record.term(), index: record.index() });
    let consequence = match starts.has_usable_snap() {
        true => "etcd starts from an older one, or from the log's beginning",
        false => "etcd 3.6 and older will not start",
    };
    for (name, flaw) in evidence.snaps.iter().filter_map(|(name, file)| Some((name, file.as_ref().err()?))) {
        let finding = match newest == Some(*name) {
            true => Finding::damage(
                flaw.code,
                &flaw.path,
                &flaw.what,
                format_args!("{consequence}; retcd refuses it"),
            ),
            false => Finding::warning(flaw.code, &flaw.path, &flaw.what, "no start needs this one"),
        };
        findings.push(finding.at(flaw.offset));
    }
    if let Some(name) = newest.filter(|newest| evidence.snaps.iter().all(|(name, _)| name != newest)) {
        let (path, what) = (snaps.snap_path(name), "the file of the newest snapshot is missing");
        findings.push(match starts.has_usable_snap() || starts.own_version() == EtcdVersion::V3_7 {
            true => Finding {
                remedy: Remedy::Repair,
                ..Finding::warning("snap-missing", &path, what, consequence)
            },
            false => Finding::damage("snap-missing", &path, what, consequence),
        });
    }

    let disk = evidence.dir.disk();
    for dir in [snaps.path(), evidence.dir.wal()] {
        let names = if disk.stat(dir)?.is_some() { disk.list(dir)? } else { Vec::new() };
        for name in names.iter().filter(|name| name.ends_with(".broken") || name.starts_with("db.tmp")) {
            let what = match name.ends_with(".broken") {
                true => "an earlier start found damage, and kept this copy",
                false => "a defragmentation was interrupted",
            };
            let finding = Finding::warning("leftover", &dir.join(name), what, "it only takes space");
            findings.push(finding.remedy(Remedy::RemoveLeftover));
        }
    }
    Ok(findings)
}
