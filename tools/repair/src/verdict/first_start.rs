//! Recognises what a failed or killed first start has left. The server's own code decides that, so a check
//! and a start always agree.

use retcd_core::{DataDir, StartFindings};
use retcd_formats::EtcdVersion;

use crate::{Finding, Remedy, Verdict};

/// Returns `None` unless the dir is in such a state. `start` is what a start finds, if the dir has a log that
/// it accepts.
pub(super) fn verdict(dir: &DataDir, start: Option<&StartFindings>) -> Option<Verdict> {
    let (what, meaning, etcd_refusal) = match start {
        None if matches!(retcd_core::is_initialised(dir), Ok(false)) => (
            "there is no log and no data, as after a first start that failed",
            "a start makes a new, empty member. If this one has ever served, its data is not here",
            None,
        ),
        Some(found) if found.has_never_participated && found.identity.is_sole_founder() => (
            "the log has nothing in it, as after a first start that was killed",
            "retcd begins again, as a new, empty member, unless --initial-cluster-state is existing",
            Some("it would wait for ever on a log that has nothing in it"),
        ),
        Some(found) if found.has_never_participated => (
            "the log has nothing in it, as after a first start or a join that was killed",
            "retcd begins again if the member is a founder; otherwise it serves once the leader has called it",
            None,
        ),
        _ => return None,
    };
    let finding = Finding::warning("first-start", dir.root(), what, meaning).remedy(Remedy::StartAgain);
    Some(Verdict {
        findings: vec![finding],
        refusals: EtcdVersion::ALL.map(|version| (version, etcd_refusal.map(str::to_owned))).into(),
        ..Verdict::default()
    })
}
