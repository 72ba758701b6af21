//! The checks of availability: whether there is a quorum, which members are running, which of them can reach
//! each other, and how far each lags.

use super::DoctorRemedy;
use super::examine::{ExaminedCluster, ExaminedMember};
use super::findings::{FindingLevel, TopicFindings, names};

const LAG_ENTRIES_MAX: u64 = 10_000;

pub(super) fn quorum(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let size = cluster.voters().count();
    if !cluster.has_quorum() {
        lost_quorum(cluster, size, findings);
        return None;
    }
    // A voter that this machine cannot reach still counts as up if another member is connected to it. So does
    // a fenced one that knows a leader, since it goes on voting.
    let is_up = |voter: &ExaminedMember| match voter.answer() {
        None => cluster.is_running(voter),
        Some(answer) if voter.is_fenced() => answer.status.leader != 0,
        Some(_) => voter.reaches_quorum(),
    };
    let up = cluster.voters().filter(|voter| is_up(voter)).count();
    let spare = up.saturating_sub(size / 2 + 1);
    let state = format!("{up} of {size} voters have a leader");
    let missing = cluster.voters().find(|voter| !is_up(voter));
    if spare == 0 && size > 1 {
        let finding = format_args!("{state}: the cluster can take no more failures");
        match missing {
            Some(voter) => {
                findings.add_on(voter, FindingLevel::Warn, finding, remedy_to_rejoin(cluster, voter))
            }
            None => findings.add(FindingLevel::Warn, finding, DoctorRemedy::AddVoter),
        }
    } else if size.is_multiple_of(2) {
        let finding = format_args!("{size} voters can take no more failures than {} could", size - 1);
        findings.add(FindingLevel::Warn, finding, DoctorRemedy::AddVoter);
    }
    Some(format!("{state}: the cluster can take {spare} {}", if spare == 1 { "failure" } else { "failures" }))
}

fn lost_quorum(cluster: &ExaminedCluster, size: usize, findings: &mut TopicFindings) {
    let running = cluster.voters().filter(|voter| cluster.is_running(voter)).count();
    let survivors = Vec::from_iter(cluster.members.iter().filter(|member| cluster.is_running(member)));
    if running <= size / 2 {
        let finding = format_args!("it is lost: only {running} of {size} voters can be found running");
        return match survivors[..] {
            [survivor] => {
                findings.add_on(survivor, FindingLevel::Fail, finding, DoctorRemedy::FoundOnSurvivor)
            }
            _ => findings.add(FindingLevel::Fail, finding, DoctorRemedy::FoundOnBest),
        };
    }
    let answering = cluster.voters().filter(|voter| voter.answer().is_some());
    if let Some(suspect) = answering.max_by_key(|voter| cluster.cut_off_from(voter).len()) {
        let finding =
            format_args!("{running} of {size} voters are running, but none can read through a quorum");
        findings.add_on(suspect, FindingLevel::Fail, finding, remedy_to_rejoin(cluster, suspect));
    }
}

/// The remedy for a member that takes no part in the cluster.
fn remedy_to_rejoin(cluster: &ExaminedCluster, member: &ExaminedMember) -> DoctorRemedy {
    match member.answer() {
        Some(answer) if answer.status.leader == 0 => DoctorRemedy::Reconnect,
        _ if member.is_fenced() => member.condition().remedy(),
        Some(_) => DoctorRemedy::Relieve,
        None if member.listed.member.name.is_empty() => DoctorRemedy::StartOrRemove,
        None if cluster.is_running(member) => DoctorRemedy::NameEndpoint,
        None => DoctorRemedy::Start,
    }
}

pub(super) fn members(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    for member in &cluster.members {
        let name = member.listed.name();
        let trouble = match (&member.listed.answer, &member.read) {
            // The check of healing reports this.
            _ if member.is_fenced() => None,
            // A member that was started without a quorum serves no client until there is one.
            (Err(_), _) if cluster.is_running(member) && !cluster.has_quorum() => None,
            (Err(cause), _) if cluster.is_running(member) => {
                Some(format!("{name} is connected to its peers, but does not answer here: {cause}"))
            }
            (Err(cause), _) => Some(format!("{name} does not answer: {cause}")),
            // Without a quorum no member has a leader, which the quorum check has reported already.
            _ if !cluster.has_quorum() || member.reaches_quorum() => None,
            (Ok(answer), _) if answer.status.leader == 0 => Some(format!("{name} knows no leader")),
            (_, Some(Err(cause))) => Some(format!("{name} cannot read through the quorum: {cause}")),
            _ => None,
        };
        if let Some(trouble) = trouble {
            findings.add_on(member, FindingLevel::Fail, trouble, remedy_to_rejoin(cluster, member));
        } else if let Some(Err(cause)) = &member.metrics {
            let finding = format_args!(
                "{name} gives no /metrics, so its server, links, gates and disk are unknown: {cause}"
            );
            findings.add(FindingLevel::Warn, finding, DoctorRemedy::NameMetrics);
        }
    }
    let count =
        |is_retcd| cluster.members.iter().filter(|member| member.is_retcd() == Some(is_retcd)).count();
    let do_all_answer = cluster.members.iter().all(|member| member.answer().is_some());
    let retcd_count = count(true);
    let etcd_count = count(false);
    do_all_answer.then(|| format!("all answer: {retcd_count} retcd, {etcd_count} etcd"))
}

/// Checks that each running member can be called by the others. A member that nobody can call still follows
/// the leader, by calling the others itself. It fails only later: when it needs a snapshot, when it leads, or
/// when a second member is in the same state.
pub(super) fn links(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let mut working = 0;
    for member in &cluster.members {
        working += cluster.members.iter().filter(|other| other.reaches(member) == Some(true)).count();
        let cut_off = cluster.cut_off_from(member);
        if !cut_off.is_empty() {
            let name = member.listed.name();
            let urls = member.listed.member.peer_ur_ls.join(",");
            let finding = format_args!("{} cannot reach {name} at {}", names(&cut_off), urls.escape_debug());
            findings.add_on(member, FindingLevel::Fail, finding, DoctorRemedy::Reconnect);
        }
    }
    let is_unknown = |member: &&ExaminedMember| {
        let mut others =
            cluster.members.iter().filter(|other| other.listed.member.id != member.listed.member.id);
        member.answer().is_some() && others.any(|other| member.reaches(other).is_none())
    };
    let unknown = Vec::from_iter(cluster.members.iter().filter(is_unknown));
    if !unknown.is_empty() {
        let level = if findings.requires_hashes { FindingLevel::Fail } else { FindingLevel::Warn };
        let finding =
            format_args!("those from {} are unknown, since only /metrics tells of them", names(&unknown));
        findings.add(level, finding, DoctorRemedy::NameMetrics);
    }
    (working > 0).then(|| format!("all {working} that the running members report are up"))
}

pub(super) fn lag(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    // A fenced member applies nothing, and will go on from a peer's db.
    let serving = || cluster.members.iter().filter(|member| !member.is_fenced());
    let answers = || serving().filter_map(|member| Some((member, member.answer()?)));
    let newest = answers().map(|(_, answer)| answer.status.raft_index).max()?;
    let mut worst = 0;
    for (member, answer) in answers() {
        let behind = newest.saturating_sub(answer.status.raft_applied_index);
        worst = worst.max(behind);
        if behind > LAG_ENTRIES_MAX {
            let finding = format_args!("{} is {behind} entries behind", member.listed.name());
            findings.add_on(member, FindingLevel::Warn, finding, DoctorRemedy::Relieve);
        }
    }
    Some(format!("at most {worst} entries"))
}
