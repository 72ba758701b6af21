//! The check of healing: which retcd members are fenced or damaged, how their healing goes, and which have
//! healed before.

use super::DoctorRemedy;
use super::examine::ExaminedCluster;
use super::findings::{FindingLevel, TopicFindings};

pub(super) const TOPIC: &str = "healing";

pub(super) fn healing(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let mut summary = "no member is fenced or knows of damage".to_owned();
    for member in &cluster.members {
        let name = member.listed.name();
        let condition = member.condition();
        let heals = condition.heals;
        if let Some(trouble) = condition.trouble() {
            findings.add_on(member, FindingLevel::Fail, format_args!("{name} {trouble}"), condition.remedy());
        } else if condition.kept_dbs > 0 {
            let finding = format!(
                "{name} has had its db replaced, and keeps the evidence (old dbs: {}; heals since its start: {heals})",
                condition.kept_dbs
            );
            findings.add_on(member, FindingLevel::Warn, finding, DoctorRemedy::ReviewHealing);
        } else if heals > 0 {
            summary += &format!("; heals of {name} since its start: {heals}");
        }
    }
    cluster.members.iter().any(|member| member.is_retcd() == Some(true)).then_some(summary)
}
