//! The `doctor` command, which gives one verdict on a live cluster and changes nothing in it. `examine`
//! gathers the facts. Then one check for each topic turns them into findings, each with a [`Remedy`].

mod availability;
mod consistency;
mod examine;
mod judge;
mod remedy;
mod space;
mod unlisted;
mod upkeep;

use clap::Args;
use serde::Serialize;

use self::examine::{Cluster, Examined, examine};
use self::judge::{Finding, Level, Notes};
pub use self::remedy::Remedy;
use self::unlisted::Cause;
use super::Context;
use super::print::Out;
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
struct Report {
    verdict: Level,
    members: Vec<Line>,
    findings: Vec<Finding>,
}

/// One row of the table of members. What a member did not tell is `None`.
#[derive(Serialize)]
struct Line {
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
            Ok(cluster) => {
                (cluster.members.iter().map(Line::of).collect(), run_checks(&cluster, self.require_hashes))
            }
            Err(failure) => (Vec::new(), vec![self.explain_unlisted(context, failure).await?]),
        };
        let verdict = findings.iter().map(|finding| finding.level).max().unwrap_or(Level::Ok);
        let report = Report { verdict, members, findings };
        context.printer.show().simple(|out| report.write(out)).json(|| &report).end()?;
        if verdict == Level::Fail { Err(Exit::Error.silently()) } else { Ok(()) }
    }

    /// Works out why the members could not be listed. A lost quorum is a finding, and any other cause an error.
    async fn explain_unlisted(&self, context: &Context, failure: Failure) -> Result<Finding> {
        let give_up = |next_step: &str| {
            Err(Exit::COULD_NOT_LOOK.because(format_args!("{}\n{next_step}", failure.message)))
        };
        let endpoint = match unlisted::cause(context, &self.metrics_endpoints).await {
            Cause::NoLeader { endpoint } => endpoint,
            Cause::Login => return give_up(LOGIN_REFUSED),
            Cause::Answered => return give_up(MEMBER_ANSWERS),
            Cause::BadSettings => return Err(failure),
            Cause::Silence => {
                return give_up(&format!("{NOBODY_ANSWERS} {}", Remedy::FoundOnBest.text(None)));
            }
        };
        let finding = format!("the member at {endpoint} knows no leader, and {}", failure.message);
        Ok(Finding::new(Level::Fail, "quorum", finding, Remedy::FoundOnBest, None))
    }
}

/// The check of one topic. It adds a finding for each thing that is wrong, and returns the summary to show if
/// it added none.
type Topic = fn(&Cluster, &mut Notes) -> Option<String>;

fn run_checks(cluster: &Cluster, requires_hashes: bool) -> Vec<Finding> {
    let topics: [(&str, Topic); _] = [
        ("quorum", availability::quorum),
        ("members", availability::members),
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
        let mut notes = Notes::new(topic, requires_hashes);
        let summary = check(cluster, &mut notes);
        all.extend(notes.finish(summary));
    }
    all
}

impl Report {
    fn write(&self, out: &mut Out) {
        out.line(layout::table(&HEADINGS, &Vec::from_iter(self.members.iter().map(Line::cells))));
        for Finding { level, topic, finding, remedy, .. } in &self.findings {
            let level = match level {
                Level::Ok => "ok",
                Level::Warn => "warn",
                Level::Fail => "FAIL",
            };
            out.line(format_args!("{level:<5} {topic:<13} {finding}"));
            if let Some(remedy) = remedy {
                out.line(format_args!("{:<19} -> {remedy}", ""));
            }
        }
        out.line(match self.verdict {
            Level::Ok => "\nThe cluster is healthy.",
            Level::Warn => "\nThe cluster works, but heed the warnings.",
            Level::Fail => "\nThe cluster needs attention now.",
        });
    }
}

impl Line {
    fn of(member: &Examined) -> Line {
        let status = member.answer().map(|answer| &answer.status);
        Line {
            name: member.called.name(),
            id: format!("{:x}", member.called.member.id),
            role: match member.answer() {
                None => "down",
                Some(_) if member.called.member.is_learner => "learner",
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
