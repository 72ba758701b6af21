//! The `doctor` command, which gives one verdict on a live cluster and changes nothing in it. `examine`
//! gathers the facts. Then one check for each topic turns them into findings, each with a [`DoctorRemedy`].

mod availability;
mod condition;
mod consistency;
mod examine;
mod findings;
mod healing;
mod remedy;
mod space;
mod unlisted;
mod upkeep;

use clap::Args;
use serde::Serialize;

use self::examine::{ExaminedCluster, ExaminedMember, examine};
use self::findings::{DoctorFinding, FindingLevel, TopicFindings};
pub use self::remedy::DoctorRemedy;
use self::unlisted::UnlistedCause;
use super::Context;
use super::print::OutputBuffer;
use crate::layout::{self, human_bytes};
use crate::{Exit, Failure, Result};

const HEADINGS: [&str; 8] = ["MEMBER", "ID", "ROLE", "SERVER", "VERSION", "APPLIED", "DB SIZE", "IN USE"];
const NOBODY_ANSWERS: &str = "Check the endpoints and the credentials. A member that was started without a quorum \
    serves no client, and its log says that it has no leader. In that case:";
const LOGIN_REFUSED: &str = "A member is running, and asks for a valid login. Run `retcdctl doctor --user root` \
    with root's password, or give root's certificate with --cert and --key";
const MEMBER_ANSWERS: &str = "A member is running. Check that --endpoints has a voter's client URL with the right \
    scheme, and check --cacert, --cert and --key";

/// Examines every member, and says what is wrong and what to do. Exits with 1 if something is, and with 2 if no member answers
#[derive(Args)]
pub(super) struct Doctor {
    /// Fail, and not only warn, if a voter's hash could not be compared or a member's links are unknown
    #[arg(long)]
    require_hashes: bool,
    /// Where members serve /metrics, if not at their client URLs
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    metrics_endpoints: Vec<String>,
}

#[derive(Serialize)]
struct DoctorReport {
    verdict: FindingLevel,
    members: Vec<MemberRow>,
    findings: Vec<DoctorFinding>,
}

/// One row of the table of members. What a member did not tell is `None`.
#[derive(Serialize)]
struct MemberRow {
    name: String,
    id: String,
    role: &'static str,
    server: Option<&'static str>,
    version: Option<String>,
    applied_index: Option<u64>,
    db_bytes: Option<u64>,
    db_bytes_in_use: Option<u64>,
}

impl Doctor {
    pub async fn run(self, context: &Context) -> Result {
        let (members, findings) = match examine(context, &self.metrics_endpoints).await {
            Ok(cluster) => (
                cluster.members.iter().map(MemberRow::of).collect(),
                run_checks(&cluster, self.require_hashes),
            ),
            Err(failure) => (Vec::new(), vec![self.explain_unlisted(context, failure).await?]),
        };
        let verdict = findings.iter().map(|finding| finding.level).max().unwrap_or(FindingLevel::Ok);
        let report = DoctorReport { verdict, members, findings };
        context.printer.show().simple(|out| report.write(out)).json(|| &report).end()?;
        if verdict == FindingLevel::Fail { Err(Exit::Error.silently()) } else { Ok(()) }
    }

    /// Works out why the members could not be listed. A lost quorum or a fence is a finding, and any other
    /// cause an error.
    async fn explain_unlisted(&self, context: &Context, failure: Failure) -> Result<DoctorFinding> {
        let give_up = |next_step: &str| {
            Err(Exit::COULD_NOT_LOOK.because(format_args!("{}\n{next_step}", failure.message)))
        };
        let (cause, fence) = tokio::join!(
            unlisted::cause(context, &self.metrics_endpoints),
            unlisted::fence(context, &self.metrics_endpoints)
        );
        if let Some(finding) = fence
            && cause != UnlistedCause::Login
        {
            return Ok(finding);
        }
        let endpoint = match cause {
            UnlistedCause::NoLeader { endpoint } => endpoint,
            UnlistedCause::Login => return give_up(LOGIN_REFUSED),
            UnlistedCause::Answered => return give_up(MEMBER_ANSWERS),
            UnlistedCause::BadSettings => return Err(failure),
            UnlistedCause::Silence => {
                return give_up(&format!("{NOBODY_ANSWERS} {}", DoctorRemedy::FoundOnBest.text(None)));
            }
        };
        let finding = format!("the member at {endpoint} knows no leader, and {}", failure.message);
        Ok(DoctorFinding::new(FindingLevel::Fail, "quorum", finding, DoctorRemedy::FoundOnBest, None))
    }
}

/// The check of one topic. It adds a finding for each thing that is wrong, and returns the summary to show if
/// it added none.
type TopicCheck = fn(&ExaminedCluster, &mut TopicFindings) -> Option<String>;

fn run_checks(cluster: &ExaminedCluster, requires_hashes: bool) -> Vec<DoctorFinding> {
    let topics: [(&str, TopicCheck); _] = [
        ("quorum", availability::quorum),
        ("members", availability::members),
        (healing::TOPIC, healing::healing),
        ("links", availability::links),
        ("alarms", space::alarms),
        ("versions", upkeep::versions),
        ("gates", upkeep::gates),
        ("lag", availability::lag),
        ("hashes", consistency::hashes),
        ("accounts", consistency::accounts),
        ("space", space::space),
        ("disks", upkeep::disks),
        ("certificates", upkeep::certificates),
    ];
    let mut all = Vec::new();
    for (topic, check) in topics {
        let mut findings = TopicFindings::new(topic, requires_hashes);
        let summary = check(cluster, &mut findings);
        all.extend(findings.finish(summary));
    }
    all
}

impl DoctorReport {
    fn write(&self, out: &mut OutputBuffer) {
        out.line(layout::table(&HEADINGS, &Vec::from_iter(self.members.iter().map(MemberRow::cells))));
        for DoctorFinding { level, topic, finding, remedy, .. } in &self.findings {
            let level = match level {
                FindingLevel::Ok => "ok",
                FindingLevel::Warn => "warn",
                FindingLevel::Fail => "FAIL",
            };
            out.line(format_args!("{level:<5} {topic:<13} {finding}"));
            if let Some(remedy) = remedy {
                out.line(format_args!("{:<19} -> {remedy}", ""));
            }
        }
        out.line(match self.verdict {
            FindingLevel::Ok => "\nThe cluster is healthy.",
            FindingLevel::Warn => "\nThe cluster works, but heed the warnings.",
            FindingLevel::Fail => "\nThe cluster needs attention now.",
        });
    }
}

impl MemberRow {
    fn of(member: &ExaminedMember) -> MemberRow {
        let status = member.answer().map(|answer| &answer.status);
        MemberRow {
            name: member.listed.name(),
            id: format!("{:x}", member.listed.member.id),
            role: match member.answer() {
                _ if member.is_fenced() => "fenced",
                None => "down",
                Some(_) if member.listed.member.is_learner => "learner",
                Some(answer) if answer.leads() => "leader",
                Some(_) => "follower",
            },
            server: member.is_retcd().map(|is_retcd| if is_retcd { "retcd" } else { "etcd" }),
            version: status.map(|status| status.version.escape_debug().to_string()),
            applied_index: status.map(|status| status.raft_applied_index),
            db_bytes: status.map(|status| status.db_size as u64),
            db_bytes_in_use: status.map(|status| status.db_size_in_use as u64),
        }
    }

    fn cells(&self) -> Vec<String> {
        let known = [self.name.clone(), self.id.clone(), self.role.into()];
        let asked = [
            self.server.map(Into::into),
            self.version.clone(),
            self.applied_index.map(|index| index.to_string()),
            self.db_bytes.map(human_bytes),
            self.db_bytes_in_use.map(human_bytes),
        ];
        known.into_iter().chain(asked.map(|cell| cell.unwrap_or("?".into()))).collect()
    }
}
