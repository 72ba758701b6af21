//! The checks of availability: whether there is a quorum, which members are running, which of them can reach
//! each other, and how far each lags.

use super::Remedy;
use super::examine::{Cluster, Examined};
use super::judge::{Level, Notes, names};

const LAG_ENTRIES_MAX: u64 = 10_000;

pub(super) fn quorum(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let size = cluster.voters().count();
    if !cluster.has_quorum() {
        lost_quorum(cluster, size, notes);
        return None;
    }
    // A voter that this machine cannot reach still counts as up if another member is connected to it.
    let is_up =
        |voter: &Examined| voter.reaches_quorum() || voter.answer().is_none() && cluster.is_running(voter);
    let up = cluster.voters().filter(|voter| is_up(voter)).count();
    let spare = up.saturating_sub(size / 2 + 1);
    let state = format!("{up} of {size} voters have a leader");
    let missing = cluster.voters().find(|voter| !is_up(voter));
    if spare == 0 && size > 1 {
        let finding = format_args!("{state}: the cluster can take no more failures");
        match missing {
            Some(voter) => notes.add_on(voter, Level::Warn, finding, way_back(cluster, voter)),
            None => notes.add(Level::Warn, finding, Remedy::AddVoter),
        }
    } else if size.is_multiple_of(2) {
        let finding = format_args!("{size} voters can take no more failures than {} could", size - 1);
        notes.add(Level::Warn, finding, Remedy::AddVoter);
    }
    Some(format!("{state}: the cluster can take {spare} {}", if spare == 1 { "failure" } else { "failures" }))
}

fn lost_quorum(cluster: &Cluster, size: usize, notes: &mut Notes) {
    let running = cluster.voters().filter(|voter| cluster.is_running(voter)).count();
    let survivors = Vec::from_iter(cluster.members.iter().filter(|member| cluster.is_running(member)));
    if running <= size / 2 {
        let finding = format_args!("it is lost: only {running} of {size} voters can be found running");
        return match survivors[..] {
            [survivor] => notes.add_on(survivor, Level::Fail, finding, Remedy::FoundOnSurvivor),
            _ => notes.add(Level::Fail, finding, Remedy::FoundOnBest),
        };
    }
    let answering = cluster.voters().filter(|voter| voter.answer().is_some());
    if let Some(suspect) = answering.max_by_key(|voter| cluster.cut_off_from(voter).len()) {
        let finding =
            format_args!("{running} of {size} voters are running, but none can read through a quorum");
        notes.add_on(suspect, Level::Fail, finding, way_back(cluster, suspect));
    }
}

/// The remedy for a member that takes no part in the cluster.
fn way_back(cluster: &Cluster, member: &Examined) -> Remedy {
    match member.answer() {
        Some(answer) if answer.status.leader == 0 => Remedy::Reconnect,
        Some(_) => Remedy::Relieve,
        None if member.called.member.name.is_empty() => Remedy::StartOrRemove,
        None if cluster.is_running(member) => Remedy::NameEndpoint,
        None => Remedy::Start,
    }
}

pub(super) fn members(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    for member in &cluster.members {
        let name = member.called.name();
        let trouble = match (&member.called.answer, &member.read) {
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
            notes.add_on(member, Level::Fail, trouble, way_back(cluster, member));
        } else if let Some(Err(cause)) = &member.metrics {
            let finding = format_args!(
                "{name} gives no /metrics, so its server, links, gates and disk are unknown: {cause}"
            );
            notes.add(Level::Warn, finding, Remedy::NameMetrics);
        }
    }
    let count =
        |is_retcd| cluster.members.iter().filter(|member| member.is_retcd() == Some(is_retcd)).count();
    let do_all_answer = cluster.members.iter().all(|member| member.answer().is_some());
    do_all_answer.then(|| format!("all answer: {} retcd, {} etcd", count(true), count(false)))
}

/// Checks that each running member can be called by the others. A member that nobody can call still follows
/// the leader, by calling the others itself. It fails only later: when it needs a snapshot, when it leads, or
/// when a second member is in the same state.
pub(super) fn links(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let mut working = 0;
    for member in &cluster.members {
        working += cluster.members.iter().filter(|other| other.reaches(member) == Some(true)).count();
        let cut_off = cluster.cut_off_from(member);
        if !cut_off.is_empty() {
            let name = member.called.name();
            let urls = member.called.member.peer_ur_ls.join(",");
            let finding = format_args!("{} cannot reach {name} at {}", names(&cut_off), urls.escape_debug());
            notes.add_on(member, Level::Fail, finding, Remedy::Reconnect);
        }
    }
    let is_unknown = |member: &&Examined| {
        let mut others =
            cluster.members.iter().filter(|other| other.called.member.id != member.called.member.id);
        member.answer().is_some() && others.any(|other| member.reaches(other).is_none())
    };
    let unknown = Vec::from_iter(cluster.members.iter().filter(is_unknown));
    if !unknown.is_empty() {
        let level = if notes.requires_hashes { Level::Fail } else { Level::Warn };
        let finding =
            format_args!("those from {} are unknown, since only /metrics tells of them", names(&unknown));
        notes.add(level, finding, Remedy::NameMetrics);
    }
    (working > 0).then(|| format!("all {working} that the running members report are up"))
}

pub(super) fn lag(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let answers = || cluster.members.iter().filter_map(|member| Some((member, member.answer()?)));
    let newest = answers().map(|(_, answer)| answer.status.raft_index).max()?;
    let mut worst = 0;
    for (member, answer) in answers() {
        let behind = newest.saturating_sub(answer.status.raft_applied_index);
        worst = worst.max(behind);
        if behind > LAG_ENTRIES_MAX {
            let finding = format_args!("{} is {behind} entries behind", member.called.name());
            notes.add_on(member, Level::Warn, finding, Remedy::Relieve);
        }
    }
    Some(format!("at most {worst} entries"))
}
