//! The checks of consistency: whether the members hold the same history of keys, and the same users and
//! roles.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::DoctorRemedy;
use super::examine::{ExaminedCluster, ExaminedMember, HashAnswer};
use super::findings::{FindingLevel, Groups, TopicFindings, describe, group};

pub(super) fn hashes(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let revision = cluster.hashed_revision;
    let level = if findings.requires_hashes { FindingLevel::Fail } else { FindingLevel::Warn };
    for member in &cluster.members {
        let (cause, remedy) = match &member.hash {
            Some(HashAnswer::Denied(cause)) => (cause, DoctorRemedy::RunAsRoot),
            Some(HashAnswer::Failed(cause)) => (cause, DoctorRemedy::RunAgain),
            _ => continue,
        };
        findings.add(level, format_args!("{} gave none: {cause}", member.listed.name()), remedy);
    }
    let groups = group(cluster, history_of);
    if compactions(cluster).len() > 1 {
        findings.add(level, "a compaction came between the members' answers", DoctorRemedy::RunAgain);
    } else if groups.len() > 1 {
        let finding = format_args!("the histories up to revision {revision} differ: {}", describe(&groups));
        blame(cluster, &groups, finding, findings);
    }
    let agreeing = groups.values().next()?.len();
    Some(format!("{agreeing} of them agree, at revision {revision}"))
}

/// Whether every voter has given the same hash.
pub(super) fn do_all_agree(cluster: &ExaminedCluster) -> bool {
    let all_gave_one = cluster.voters().all(|voter| history_of(voter).is_some());
    all_gave_one && compactions(cluster).len() == 1 && group(cluster, history_of).len() == 1
}

/// A label that is equal for members with the same history, or `None` if the member gave no usable answer.
fn history_of(member: &ExaminedMember) -> Option<String> {
    match member.hash.as_ref()? {
        HashAnswer::Given { hash, .. } => Some(hash.to_string()),
        HashAnswer::LacksRevision => Some("no such revision".into()),
        HashAnswer::Denied(_) | HashAnswer::Failed(_) => None,
    }
}

/// The distinct compaction revisions that came with the hashes. Hashes are comparable only if there is one.
fn compactions(cluster: &ExaminedCluster) -> BTreeSet<i64> {
    let compaction = |member: &ExaminedMember| match member.hash {
        Some(HashAnswer::Given { compacted, .. }) => Some(compacted),
        _ => None,
    };
    cluster.members.iter().filter_map(compaction).collect()
}

/// Compares the members' auth revisions. No hash covers users and roles, but every change to one raises that
/// revision.
pub(super) fn accounts(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let groups = group(cluster, |member| member.steady_auth_revision);
    if groups.len() > 1 {
        let finding = format_args!(
            "the members disagree on users or roles, since their auth revisions differ: {}",
            describe(&groups)
        );
        blame(cluster, &groups, finding, findings);
    }
    let (revision, members) = groups.first_key_value()?;
    Some(format!("{} of them agree, at auth revision {revision}", members.len()))
}

/// Reports that members disagree. A member is named as the wrong one only if a majority of the voters agrees
/// against it.
fn blame<K>(
    cluster: &ExaminedCluster,
    groups: &Groups<K>,
    finding: impl Display,
    findings: &mut TopicFindings,
) {
    let is_majority = |members: &&Vec<&ExaminedMember>| members.len() > cluster.voters().count() / 2;
    if !groups.values().any(|members| is_majority(&members)) {
        return findings.add(FindingLevel::Fail, finding, DoctorRemedy::FindWrongMember);
    }
    for odd in groups.values().filter(|members| !is_majority(members)).flatten() {
        findings.add_on(odd, FindingLevel::Fail, &finding, DoctorRemedy::Replace);
    }
}
