//! The findings that the checks report, each with its level and remedy, and helpers to group and name the
//! members in them.

use std::collections::BTreeMap;
use std::fmt::Display;

use retcd_client::pb::Member;
use serde::Serialize;

use super::DoctorRemedy;
use super::examine::{ExaminedCluster, ExaminedMember};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum FindingLevel {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
pub(super) struct DoctorFinding {
    pub level: FindingLevel,
    pub topic: &'static str,
    pub finding: String,
    pub remedy: Option<String>,
    remedy_code: Option<DoctorRemedy>,
}

/// The findings on one topic.
pub(super) struct TopicFindings {
    /// Whether a hash that could not be compared, or a link that is unknown, is a failure.
    pub requires_hashes: bool,
    topic: &'static str,
    findings: Vec<DoctorFinding>,
}

/// Members, grouped by a value that they may differ in, such as their version.
pub(super) type Groups<'a, K> = BTreeMap<K, Vec<&'a ExaminedMember>>;

impl DoctorFinding {
    pub fn new(
        level: FindingLevel,
        topic: &'static str,
        finding: String,
        remedy: DoctorRemedy,
        on: Option<&Member>,
    ) -> DoctorFinding {
        DoctorFinding { level, topic, finding, remedy: Some(remedy.text(on)), remedy_code: Some(remedy) }
    }
}

impl TopicFindings {
    pub fn new(topic: &'static str, requires_hashes: bool) -> TopicFindings {
        TopicFindings { requires_hashes, topic, findings: Vec::new() }
    }

    /// The findings that were added. If there are none, the summary becomes a finding of level `Ok`.
    pub fn finish(self, summary: Option<String>) -> Vec<DoctorFinding> {
        match summary {
            Some(finding) if self.findings.is_empty() => {
                vec![DoctorFinding {
                    level: FindingLevel::Ok,
                    topic: self.topic,
                    finding,
                    remedy: None,
                    remedy_code: None,
                }]
            }
            _ => self.findings,
        }
    }

    /// Adds a finding whose remedy names no member.
    pub fn add(&mut self, level: FindingLevel, finding: impl Display, remedy: DoctorRemedy) {
        self.findings.push(DoctorFinding::new(level, self.topic, finding.to_string(), remedy, None));
    }

    /// Adds a finding whose remedy is worded for `member`.
    pub fn add_on(
        &mut self,
        member: &ExaminedMember,
        level: FindingLevel,
        finding: impl Display,
        remedy: DoctorRemedy,
    ) {
        let member = Some(&member.listed.member);
        self.findings.push(DoctorFinding::new(level, self.topic, finding.to_string(), remedy, member));
    }
}

/// Groups the members by `key`, and leaves out those for which it is `None`.
pub(super) fn group<K: Ord>(
    cluster: &ExaminedCluster,
    key: impl Fn(&ExaminedMember) -> Option<K>,
) -> Groups<'_, K> {
    let mut groups = Groups::new();
    for member in &cluster.members {
        if let Some(key) = key(member) {
            groups.entry(key).or_default().push(member);
        }
    }
    groups
}

/// Words the groups as in "3.5 on a, b; 3.6 on c".
pub(super) fn describe(groups: &Groups<impl Display>) -> String {
    let parts = groups.iter().map(|(key, members)| format!("{key} on {}", names(members)));
    parts.collect::<Vec<_>>().join("; ")
}

pub(super) fn names(members: &[&ExaminedMember]) -> String {
    Vec::from_iter(members.iter().map(|member| member.listed.name())).join(", ")
}
