//! The checks of routine upkeep: versions, feature gates, disk latency and the expiry of certificates.

use std::collections::BTreeMap;

use retcd_formats::Release;

use super::DoctorRemedy;
use super::examine::{ExaminedCluster, ExaminedMember};
use super::findings::{FindingLevel, Groups, TopicFindings, describe, group};

const RENEWAL_DAYS: i32 = 30;
const CHECKPOINT_GATE: &str = "LeaseCheckpoint";
/// The metric, what it times, and the 99th percentile in seconds above which a disk is too slow.
const DISK_LIMITS: [(&str, &str, f64); 2] = [
    ("etcd_disk_wal_fsync_duration_seconds", "syncs of the log", 0.016),
    ("etcd_disk_backend_commit_duration_seconds", "commits of the db", 0.256),
];

pub(super) fn versions(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let minor = |version: &str| version.rsplit_once('.').map(|(minor, _)| minor.escape_debug().to_string());
    let groups = group(cluster, |member| minor(&member.answer()?.status.version));
    if groups.len() > 1 {
        findings.add(
            FindingLevel::Warn,
            format_args!("they differ: {}", describe(&groups)),
            DoctorRemedy::AlignVersions,
        );
    }
    let exact_version =
        |member: &ExaminedMember| Some(member.answer()?.status.version.escape_debug().to_string());
    for member in &cluster.members {
        let Some(release) = exact_version(member).and_then(|version| version.parse::<Release>().ok()) else {
            continue;
        };
        if let Some(oldest) = release.oldest_tested_if_older() {
            let name = member.listed.name();
            let finding = format_args!(
                "{name} runs etcd {release}, which is older than {oldest}, the oldest that retcd is tested beside"
            );
            findings.add_on(member, FindingLevel::Warn, finding, DoctorRemedy::UpgradePatch);
        }
    }
    let exact = describe(&group(cluster, exact_version));
    groups.into_keys().next().map(|version| format!("all act as etcd {version}: {exact}"))
}

pub(super) fn gates(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let mut by_gate = BTreeMap::<&str, Groups<&str>>::new();
    for (member, metrics) in cluster.members.iter().filter_map(|member| Some((member, member.metrics()?))) {
        for (gate, on) in metrics.by_label("etcd_server_feature_enabled", "name") {
            let state = if on == 0.0 { "off" } else { "on" };
            by_gate.entry(gate).or_default().entry(state).or_default().push(member);
        }
    }
    for (gate, groups) in by_gate.iter().filter(|(_, groups)| groups.len() > 1) {
        let (level, danger) = match *gate {
            CHECKPOINT_GATE => {
                (FindingLevel::Fail, ", so a lease that is being renewed may end after an election")
            }
            _ => (FindingLevel::Warn, ""),
        };
        findings.add(
            level,
            format_args!("{} is {}{danger}", gate.escape_debug(), describe(groups)),
            DoctorRemedy::AlignGates,
        );
    }
    if let Some(groups) = by_gate.get(CHECKPOINT_GATE).filter(|groups| groups.contains_key("on")) {
        let has_said =
            |member: &ExaminedMember| groups.values().flatten().any(|other| std::ptr::eq(*other, member));
        for silent in cluster.members.iter().filter(|member| member.metrics().is_some() && !has_said(member))
        {
            let finding = format_args!(
                "{CHECKPOINT_GATE} is on, but {} does not say whether it has it; without it, a lease that is being \
                 renewed may end",
                silent.listed.name()
            );
            findings.add_on(silent, FindingLevel::Warn, finding, DoctorRemedy::TurnOffCheckpoints);
        }
    }
    (!by_gate.is_empty()).then(|| "the same on all members that report them".into())
}

pub(super) fn disks(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let mut slowest_sync = None::<f64>;
    for (member, metrics) in cluster.members.iter().filter_map(|member| Some((member, member.metrics()?))) {
        let name = member.listed.name();
        for (histogram, what, limit) in DISK_LIMITS {
            if let Some(p99) = metrics.p99(histogram).filter(|p99| *p99 > limit) {
                let finding =
                    format_args!("since {name} started, 1% of {what} took over {} ms", p99.min(16.0) * 500.0);
                findings.add_on(member, FindingLevel::Warn, finding, DoctorRemedy::MoveToFasterDisk);
            }
        }
        if let Some(problems) = metrics.value("retcd_scrub_problems").filter(|problems| *problems > 0.0) {
            let finding = format_args!("a scrub found {problems} damaged places in the db of {name}");
            findings.add_on(member, FindingLevel::Fail, finding, DoctorRemedy::CheckFiles);
        }
        let (sync_histogram, ..) = DISK_LIMITS[0];
        if let Some(p99) = metrics.p99(sync_histogram) {
            slowest_sync = Some(slowest_sync.map_or(p99, |slowest| slowest.max(p99)));
        }
    }
    Some(slowest_sync.map_or("too few writes yet to judge".into(), |p99| {
        format!("99% of the log's syncs take under {} ms", p99 * 1e3)
    }))
}

pub(super) fn certificates(cluster: &ExaminedCluster, findings: &mut TopicFindings) -> Option<String> {
    let all = || cluster.members.iter().flat_map(|member| &member.certificates);
    for (url, days) in all() {
        let url = url.escape_debug();
        match days {
            ..0 => findings.add(
                FindingLevel::Fail,
                format_args!("that of {url} has expired"),
                DoctorRemedy::RenewCertificate,
            ),
            0..RENEWAL_DAYS => findings.add(
                FindingLevel::Warn,
                format_args!("that of {url} expires in {days} days"),
                DoctorRemedy::RenewCertificate,
            ),
            _ => {}
        }
    }
    all().map(|(_, days)| days).min().map(|days| format!("valid for at least {days} more days"))
}
