//! From what was gathered to findings, each with its remedy.

use std::collections::BTreeMap;
use std::fmt::Display;

use retcd_client::pb::AlarmType;
use retcd_formats::Release;
use serde::Serialize;

use super::examine::{Cluster, Examined};
use crate::ctl::metrics::quota_bytes;
use crate::layout::human_bytes;

const LAG_ENTRIES_MAX: u64 = 10_000;
const RENEWAL_DAYS: i32 = 30;
/// The metric, what it times, and the 99th percentile in seconds above which a disk is too slow.
const DISK_LIMITS: [(&str, &str, f64); 2] = [
    ("etcd_disk_wal_fsync_duration_seconds", "syncs of the log", 0.016),
    ("etcd_disk_backend_commit_duration_seconds", "commits of the db", 0.256),
];
const REPLACE: &str = "remove it, empty its data dir and add it again";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    Ok,
    Warn,
    Fail,
}

#[derive(Serialize)]
pub(super) struct Finding {
    pub level: Level,
    pub topic: &'static str,
    pub finding: String,
    pub remedy: Option<String>,
}

/// The findings on one topic.
struct Notes {
    topic: &'static str,
    findings: Vec<Finding>,
}

/// It notes what is wrong. What it returns is said if nothing is.
type Topic = fn(&Cluster, &mut Notes) -> Option<String>;

pub(super) fn judge(cluster: &Cluster) -> Vec<Finding> {
    let topics: [(&str, Topic); _] = [
        ("quorum", quorum),
        ("members", members),
        ("alarms", alarms),
        ("versions", versions),
        ("gates", gates),
        ("lag", lag),
        ("hashes", hashes),
        ("accounts", accounts),
        ("space", space),
        ("disks", disks),
        ("certificates", certificates),
    ];
    let findings_on = |(topic, judge): (&'static str, Topic)| {
        let mut notes = Notes { topic, findings: Vec::new() };
        let praise = judge(cluster, &mut notes).filter(|_| notes.findings.is_empty());
        notes.findings.extend(praise.map(|finding| Finding {
            level: Level::Ok,
            topic,
            finding,
            remedy: None,
        }));
        notes.findings
    };
    topics.into_iter().flat_map(findings_on).collect()
}

impl Notes {
    fn add(&mut self, level: Level, finding: impl Display, remedy: impl Display) {
        let (topic, finding, remedy) = (self.topic, finding.to_string(), Some(remedy.to_string()));
        self.findings.push(Finding { level, topic, finding, remedy });
    }
}

fn quorum(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let voters = || cluster.members.iter().filter(|member| !member.called.member.is_learner);
    let following = voters().filter(|voter| voter.answer().is_some_and(|answer| answer.status.leader != 0));
    let (size, up) = (voters().count(), following.count());
    let spare = up.saturating_sub(size / 2 + 1);
    let state = format!("{up} of {size} voters have a leader");
    match &cluster.alarms {
        Err(cause) => notes.add(
            Level::Fail,
            format_args!("{state}, and a read through the quorum fails: {cause}"),
            "start or reconnect the members that are down; if most are lost for good, restore from a backup",
        ),
        Ok(_) if spare == 0 && size > 1 => notes.add(
            Level::Warn,
            format_args!("{state}: the cluster can take no more failures"),
            if up < size { "bring the others back before any maintenance" } else { "add a third member" },
        ),
        Ok(_) if size % 2 == 0 => notes.add(
            Level::Warn,
            format_args!("{size} voters can take no more failures than {} could", size - 1),
            "add a member, or remove one",
        ),
        Ok(_) => {}
    }
    Some(format!("{state}: the cluster can take {spare} {}", if spare == 1 { "failure" } else { "failures" }))
}

fn members(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    for member in &cluster.members {
        let name = member.called.name();
        match (&member.called.answer, &member.metrics) {
            (Err(cause), _) => notes.add(
                Level::Fail,
                format_args!("{name} does not answer: {cause}"),
                "read its log; if it will not start, run `retcdutl check` on its data dir",
            ),
            (Ok(answer), _) if answer.status.leader == 0 => notes.add(
                Level::Fail,
                format_args!("{name} knows no leader"),
                "check that it reaches the others' peer URLs, and they its",
            ),
            (_, Some(Err(cause))) => notes.add(
                Level::Warn,
                format_args!("{name} gives no /metrics, so its server, gates and disk are unknown: {cause}"),
                "look at them on its metrics port",
            ),
            _ => {}
        }
    }
    let count =
        |is_retcd| cluster.members.iter().filter(|member| member.is_retcd() == Some(is_retcd)).count();
    Some(format!("all answer: {} retcd, {} etcd", count(true), count(false)))
}

fn alarms(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    for raised in cluster.alarms.as_ref().ok()? {
        let member = cluster.members.iter().find(|member| member.called.member.id == raised.member_id);
        let name = member.map_or("the cluster".into(), |member| member.called.name());
        let remedy = match raised.alarm() {
            AlarmType::Nospace => "run `retcdctl space reclaim`".into(),
            _ => format!("find the member whose hash differs, {REPLACE}; then run `retcdctl alarm disarm`"),
        };
        notes.add(
            Level::Fail,
            format_args!("{} for {name} stops writes", raised.alarm().as_str_name()),
            remedy,
        );
    }
    Some("none is raised".into())
}

fn versions(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let minor = |version: &str| version.rsplit_once('.').map(|(minor, _)| minor.escape_debug().to_string());
    let groups = group(cluster, |member| minor(&member.answer()?.status.version));
    if groups.len() > 1 {
        let remedy = "finish the upgrade or downgrade; a retcd member follows --etcd-version";
        notes.add(Level::Warn, format_args!("they differ: {}", describe(&groups)), remedy);
    }
    let exact_version = |member: &Examined| Some(member.answer()?.status.version.escape_debug().to_string());
    for member in &cluster.members {
        let Some(release) = exact_version(member).and_then(|version| version.parse::<Release>().ok()) else {
            continue;
        };
        if let Some(oldest) = release.oldest_tested_if_older() {
            let name = member.called.name();
            let finding = format_args!(
                "{name} runs etcd {release}, which is older than {oldest}, the oldest that retcd is tested beside"
            );
            notes.add(Level::Warn, finding, "upgrade it to the newest patch release, or swap it for retcd");
        }
    }
    let exact = describe(&group(cluster, exact_version));
    groups.into_keys().next().map(|version| format!("all act as etcd {version}: {exact}"))
}

fn gates(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let mut by_gate = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
    for (member, metrics) in cluster.members.iter().filter_map(|member| Some((member, member.metrics()?))) {
        for (gate, on) in metrics.by_label("etcd_server_feature_enabled", "name") {
            let state = if on == 0.0 { "off" } else { "on" };
            by_gate.entry(gate).or_default().entry(state).or_default().push(member.called.name());
        }
    }
    for (gate, groups) in by_gate.iter().filter(|(_, groups)| groups.len() > 1) {
        let (level, danger) = match *gate {
            "LeaseCheckpoint" => {
                (Level::Fail, ", so a lease that is being renewed may end after an election")
            }
            _ => (Level::Warn, ""),
        };
        let finding = format_args!("{} is {}{danger}", gate.escape_debug(), describe(groups));
        notes.add(level, finding, "give all members the same --feature-gates");
    }
    if let Some(groups) = by_gate.get("LeaseCheckpoint").filter(|groups| groups.contains_key("on")) {
        let is_silent = |name: &String| !groups.values().any(|names| names.contains(name));
        let answering = cluster.members.iter().filter(|member| member.answer().is_some());
        for name in answering.map(|member| member.called.name()).filter(is_silent) {
            let finding = format_args!("LeaseCheckpoint is on, but {name} does not say whether it has it");
            let remedy =
                "without --experimental-enable-lease-checkpoint there, a lease that is being renewed may end";
            notes.add(Level::Warn, finding, remedy);
        }
    }
    (!by_gate.is_empty()).then(|| "the same on all members that report them".into())
}

fn lag(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let answers = || cluster.members.iter().filter_map(|member| Some((member, member.answer()?)));
    let (newest, mut worst) = (answers().map(|(_, answer)| answer.status.raft_index).max()?, 0);
    for (member, answer) in answers() {
        let behind = newest.saturating_sub(answer.status.raft_applied_index);
        worst = worst.max(behind);
        if behind > LAG_ENTRIES_MAX {
            let remedy = "if it does not catch up, look at its disk, its CPU and its network";
            notes.add(
                Level::Warn,
                format_args!("{} is {behind} entries behind", member.called.name()),
                remedy,
            );
        }
    }
    Some(format!("at most {worst} entries"))
}

fn hashes(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let hash_of = |member: &Examined| {
        let hashed = member.hash.as_ref()?.as_ref().ok()?;
        Some((hashed.compact_revision, hashed.hash))
    };
    let (groups, revision) = (group(cluster, hash_of), cluster.hashed_revision);
    let retry = "run this again, with a longer --command-timeout if the db is large";
    for member in &cluster.members {
        if let Some(Err(cause)) = &member.hash {
            notes.add(Level::Warn, format_args!("{} gave none: {cause}", member.called.name()), retry);
        }
    }
    let ((compacted, _), _) = groups.first_key_value()?;
    if groups.keys().any(|(other, _)| other != compacted) {
        notes.add(Level::Warn, "a compaction came between the members' answers", retry);
    } else if groups.len() > 1 {
        let groups = groups.iter().map(|((_, hash), names)| (hash, names.clone())).collect();
        notes.add(
            Level::Fail,
            format_args!("the histories up to revision {revision} differ: {}", describe(&groups)),
            format_args!("compare backups of them with `retcdutl diff`; for the odd one out, {REPLACE}"),
        );
    }
    Some(format!("{} of them agree, at revision {revision}", groups.values().flatten().count()))
}

/// Every change to a user or a role raises the auth revision, and no hash covers those.
fn accounts(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let groups = group(cluster, |member| member.steady_auth_revision);
    if groups.len() > 1 {
        let finding = format_args!("the members' auth revisions differ: {}", describe(&groups));
        notes.add(
            Level::Fail,
            finding,
            format_args!("they disagree on users or roles; for the odd one out, {REPLACE}"),
        );
    }
    let (revision, names) = groups.first_key_value()?;
    Some(format!("{} of them agree, at auth revision {revision}", names.len()))
}

fn space(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let mut fullest = None;
    for member in &cluster.members {
        let Some(answer) = member.answer() else { continue };
        let Some(quota) = quota_bytes(answer, member.metrics()) else { continue };
        let [size, in_use] = [answer.status.db_size, answer.status.db_size_in_use].map(|bytes| bytes as u64);
        let percent = (size as f64 / quota as f64 * 100.0) as u64;
        fullest = fullest.max(Some(percent));
        if percent >= 80 {
            let ([size, in_use, quota], name) =
                ([size, in_use, quota].map(human_bytes), member.called.name());
            notes.add(
                if percent >= 95 { Level::Fail } else { Level::Warn },
                format_args!("the db of {name} takes {size} of its {quota}, with {in_use} in use"),
                "run `retcdctl space reclaim`; `retcdutl du` on a backup shows what takes the room",
            );
        }
    }
    fullest.map(|percent| format!("the fullest db is at {percent}% of its quota"))
}

fn disks(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let mut slowest_sync = None::<f64>;
    for (member, metrics) in cluster.members.iter().filter_map(|member| Some((member, member.metrics()?))) {
        let name = member.called.name();
        for (histogram, what, limit) in DISK_LIMITS {
            if let Some(p99) = metrics.p99(histogram).filter(|p99| *p99 > limit) {
                let finding =
                    format_args!("since {name} started, 1% of {what} took over {} ms", p99.min(16.0) * 500.0);
                notes.add(Level::Warn, finding, "give it a faster disk, or one of its own (--wal-dir)");
            }
        }
        if let Some(problems) = metrics.value("retcd_scrub_problems").filter(|problems| *problems > 0.0) {
            notes.add(
                Level::Fail,
                format_args!("a scrub found {problems} damaged places in the db of {name}"),
                REPLACE,
            );
        }
        slowest_sync = slowest_sync.into_iter().chain(metrics.p99(DISK_LIMITS[0].0)).reduce(f64::max);
    }
    Some(slowest_sync.map_or("too few writes yet to judge".into(), |p99| {
        format!("99% of the log's syncs take under {} ms", p99 * 1e3)
    }))
}

fn certificates(cluster: &Cluster, notes: &mut Notes) -> Option<String> {
    let all = || cluster.members.iter().flat_map(|member| &member.certificates);
    for (url, days) in all() {
        let (url, remedy) =
            (url.escape_debug(), "replace its files; new connections use them without a restart");
        match days {
            ..0 => notes.add(Level::Fail, format_args!("that of {url} has expired"), remedy),
            0..RENEWAL_DAYS => {
                notes.add(Level::Warn, format_args!("that of {url} expires in {days} days"), remedy)
            }
            _ => {}
        }
    }
    all().map(|(_, days)| days).min().map(|days| format!("valid for at least {days} more days"))
}

/// The members' names, by what `key` says of them.
fn group<K: Ord>(cluster: &Cluster, key: impl Fn(&Examined) -> Option<K>) -> BTreeMap<K, Vec<String>> {
    let mut groups = BTreeMap::<K, Vec<String>>::new();
    for member in &cluster.members {
        if let Some(key) = key(member) {
            groups.entry(key).or_default().push(member.called.name());
        }
    }
    groups
}

fn describe(groups: &BTreeMap<impl Display, Vec<String>>) -> String {
    let parts = groups.iter().map(|(key, names)| format!("{key} on {}", names.join(", ")));
    parts.collect::<Vec<_>>().join("; ")
}
