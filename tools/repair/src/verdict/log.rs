//! The findings on the log: damaged frames, missing segments, a lost end, and entries that retcd cannot
//! apply.

use retcd_core::FatalError;
use retcd_wal::{Damage, DamageKind};

use crate::{DirContents, Finding, Remedy};

pub(super) fn findings(dir_contents: &DirContents) -> Vec<Finding> {
    let log = &dir_contents.log;
    let dir = dir_contents.dir.wal();
    let Some(last_segment) = log.segments.last() else {
        let meaning = "it may only be elsewhere. Started like this, etcd makes a new log and never serves";
        return vec![Finding::damage("wal-missing", dir, "there is no log", meaning).remedy(Remedy::FindLog)];
    };
    let mut findings = Vec::from_iter(log.damages.iter().map(of_damage));
    let last = log.state.last_index();
    let committed = dir_contents.committed();
    if committed > last || dir_contents.lacks_end_of_log() && !log.state.may_lack_last_entry() {
        let what = if committed > last {
            format!("the log ends with entry {last}, but the member had committed entry {committed}")
        } else {
            format!("the log looks cut after entry {last}, and there is no db to say otherwise")
        };
        let meaning =
            "the log was cut, or its last segment is missing; what came after the db's last commit is lost";
        let finding = Finding::damage("wal-short", &log.path_of(last_segment.name), what, meaning);
        findings.push(finding.at(last_segment.used_bytes));
    }
    let reach = log.state.reach_from(dir_contents.snapshot_index());
    if reach < last && log.damages.is_empty() {
        let what = format!("entry {} is missing, and no snapshot stands in for it", reach + 1);
        let meaning = "a segment was removed, or is another member's; etcd will not start";
        findings.push(Finding::damage("wal-segment-missing", dir, what, meaning));
    }
    if let Some(fatal) = &dir_contents.log_summary.first_unknown {
        findings.push(unknown(dir_contents, fatal));
    }
    findings
}

pub(super) fn of_damage(Damage { segment, offset, what, kind, after_index }: &Damage) -> Finding {
    let what = format_args!("after entry {after_index}, {what}");
    let finding = match kind {
        DamageKind::Repaired => Finding::damage(
            "wal-frame",
            segment,
            what,
            "etcd will not start, but the frame's CRC tells what it held",
        ),
        DamageKind::Torn => {
            let meaning = "a crash leaves this, and nothing shows that the write was synced; a start cuts it off. \
                           If there was no crash, suspect the disk";
            Finding::warning("wal-torn", segment, what, meaning)
        }
        DamageKind::Lost => {
            let meaning =
                "records that had been synced are gone; etcd stops here, or cuts off all that follows";
            Finding::damage("wal-corrupt", segment, what, meaning)
        }
        DamageKind::MissingSegment => {
            Finding::damage("wal-segment-missing", segment, what, "etcd will not start")
        }
    };
    finding.at(*offset)
}

/// The finding for an entry or a cluster version that retcd does not know.
pub(super) fn unknown(dir_contents: &DirContents, fatal: &FatalError) -> Finding {
    let meaning = "retcd cannot apply it, and does not start";
    Finding::damage("unknown-content", dir_contents.dir.root(), fatal, meaning).remedy(Remedy::UseOtherEtcd)
}
