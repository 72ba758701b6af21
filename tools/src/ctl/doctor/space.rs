//! The checks of the quota and of alarms. Of the remedies that make room, they advise the one that drops the
//! least data.

use retcd_client::pb::AlarmType;

use super::DoctorRemedy;
use super::consistency::do_all_agree;
use super::examine::{ExaminedCluster, is_crowded, with_quota};
use super::findings::{FindingLevel, TopicFindings};
use crate::ctl::forecast::{FULL_PERCENT, Forecast, WARNING_PERCENT, gets_below, percent};
use crate::layout::human_bytes;

pub(super) fn alarms(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let alarms = match cluster.alarms.as_ref()? {
        Ok(alarms) => alarms,
        Err(cause) => {
            findings.add(
                FindingLevel::Fail,
                format_args!("they cannot be listed: {cause}"),
                DoctorRemedy::RunAgain,
            );
            return None;
        }
    };
    for raised in alarms {
        let member = cluster.members.iter().find(|member| member.listed.member.id == raised.member_id);
        let name = member.map_or("the cluster".into(), |member| member.listed.name());
        let remedy = match raised.alarm() {
            AlarmType::Nospace => remedy_to_get_below(cluster, FULL_PERCENT),
            _ if do_all_agree(cluster) => DoctorRemedy::Disarm,
            _ => DoctorRemedy::DisarmOnceEqual,
        };
        // `alarm disarm` lifts every alarm, so it must wait for the members to agree.
        let lifts_too_much = cluster.has_alarm(AlarmType::Corrupt) && !do_all_agree(cluster);
        let remedy = if remedy == DoctorRemedy::Disarm && lifts_too_much {
            DoctorRemedy::DisarmOnceEqual
        } else {
            remedy
        };
        findings.add(
            FindingLevel::Fail,
            format_args!("{} for {name} stops writes", raised.alarm().as_str_name()),
            remedy,
        );
    }
    Some("none is raised".into())
}

pub(super) fn space(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let mut fullest = None;
    for member in &cluster.members {
        let Some((answer, quota)) = with_quota(member) else { continue };
        let size = answer.status.db_size as u64;
        let filled = percent(size, quota);
        fullest = fullest.max(Some(filled));
        if filled < WARNING_PERCENT {
            continue;
        }
        let mut finding = format!(
            "the db of {} takes {} of its {}, with {} in use",
            member.listed.name(),
            human_bytes(size),
            human_bytes(quota),
            human_bytes(answer.status.db_size_in_use as u64)
        );
        if cluster.live_bytes.is_some() {
            let live_bytes = Forecast::of(answer, cluster.live_bytes).bytes_after;
            finding += &format!(", about {} of it by live data", human_bytes(live_bytes));
        }
        let remedy = match remedy_to_get_below(cluster, WARNING_PERCENT) {
            // All voters are small enough, so this is a learner, which cannot be told to defragment.
            DoctorRemedy::Disarm => DoctorRemedy::Replace,
            // Making the cluster take writes again comes first, even if the warning stays.
            DoctorRemedy::MakeRoom => match remedy_to_get_below(cluster, FULL_PERCENT) {
                DoctorRemedy::Disarm => DoctorRemedy::MakeRoom,
                first_aid => first_aid,
            },
            remedy => remedy,
        };
        findings.add_on(
            member,
            if filled >= FULL_PERCENT { FindingLevel::Fail } else { FindingLevel::Warn },
            finding,
            remedy,
        );
    }
    fullest.map(|percent| format!("the fullest db is at {percent}% of its quota"))
}

/// The remedy that brings every voter's db below this share of its quota, or [`DoctorRemedy::Disarm`] if they
/// all are below it already.
fn remedy_to_get_below(cluster: &ExaminedCluster, percent_max: u64) -> DoctorRemedy {
    let mut remedy = DoctorRemedy::Disarm;
    for voter in cluster.voters().filter(|voter| voter.answer().is_some()) {
        let Some((answer, quota)) = with_quota(voter) else {
            remedy = DoctorRemedy::Reclaim;
            continue;
        };
        if percent(answer.status.db_size as u64, quota) < percent_max {
            continue;
        }
        if is_crowded(voter) {
            // If the live data could not be measured here, `space reclaim` does that before it acts.
            let reclaimed = Forecast::of(answer, cluster.live_bytes);
            if cluster.live_bytes.is_some() && !gets_below(reclaimed, quota, percent_max) {
                return DoctorRemedy::MakeRoom;
            }
            let is_enough = gets_below(Forecast::of(answer, None), quota, percent_max);
            if !is_enough || cluster.live_bytes.is_none() || reclaimed.is_history_worthwhile() {
                remedy = DoctorRemedy::Reclaim;
            }
        }
        if remedy == DoctorRemedy::Disarm {
            remedy = DoctorRemedy::Defragment;
        }
    }
    remedy
}
