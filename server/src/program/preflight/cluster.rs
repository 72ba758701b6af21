//! What the data dir holds, and what the other members say.

use std::time::Duration;

use futures_util::future::join_all;
use retcd_config::Config;
use retcd_core::{Findings, Halt};
use retcd_formats::{EtcdVersion, Member, MemberId, Release};
use retcd_peer::Queries;
use retcd_peer::queries::Versions;

use super::Report;
use crate::boot::{self, Origin};
use crate::listeners::{self, Tls};

const DATA: &str = "data";
const PEERS: &str = "peers";
const VERSION: &str = "version";

const READ_ATTEMPTS: usize = 5;
const READ_PAUSE: Duration = Duration::from_millis(200);
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);

/// Without `tls`, the peers cannot be asked.
pub async fn check(config: &Config, tls: Option<Tls>, report: &mut Report) -> Option<()> {
    let findings = report.expect(DATA, inspect(config).await)?;
    match &findings {
        Some(findings) => describe(findings, config, report),
        None => {
            report.warn(
                DATA,
                format_args!("{} holds no member, so this would be a first start", config.data_dir.display()),
            );
            if config.needs_discovery() {
                report.warn(
                    PEERS,
                    "the other members are found by discovery, which only a real start takes part in",
                );
                return Some(());
            }
        }
    }
    let queries = Queries::new(listeners::peer_client(config, &tls?), QUERY_TIMEOUT);
    let (own, members, rules) = match findings {
        Some(findings) => {
            let (cluster, assumed) =
                (&findings.final_cluster, boot::assumed_version(&findings, config, &queries).await);
            let rules = cluster.version().or(assumed).unwrap_or(cluster.rules());
            (findings.identity.member, cluster.roster.members.values().cloned().collect(), rules)
        }
        None => {
            let origin = report.expect(PEERS, Origin::find(config, &queries).await)?;
            (origin.identity.member, origin.members, origin.version)
        }
    };
    match config.etcd_version.unwrap_or(rules) {
        acting if acting == rules => report.pass(VERSION, format_args!("retcd would act as etcd {acting}, which can take the data dir back")),
        acting => report.warn(
            VERSION,
            format_args!("retcd would act as etcd {acting}; etcd {rules} can take the data dir back only until every member has moved on"),
        ),
    }
    check_peers(own, &members, &queries, report).await;
    Some(())
}

/// `None` if there is no member. Files that are being written can disagree for a moment.
async fn inspect(config: &Config) -> Result<Option<Findings>, Halt> {
    let (dir, settings) = (boot::data_dir(config), boot::settings(config));
    let read = || retcd_core::is_initialised(&dir)?.then(|| Findings::inspect(&dir, &settings)).transpose();
    for _ in 1..READ_ATTEMPTS {
        match read() {
            Ok(Some(findings)) if findings.torn_tail.is_some() => {}
            Ok(found) => return Ok(found),
            Err(_) => {}
        }
        tokio::time::sleep(READ_PAUSE).await;
    }
    read()
}

fn describe(findings: &Findings, config: &Config, report: &mut Report) {
    let identity = findings.identity;
    if report.expect(DATA, boot::check_findings(findings, config)).is_some() {
        report.pass(
            DATA,
            format_args!(
                "the db and the log of member {} of cluster {} agree",
                identity.member, identity.cluster
            ),
        );
    }
    if findings.torn_tail.is_some() {
        report.warn(DATA, "the log ends in an incomplete write, which a start would trim");
    }
    match findings.final_cluster.v2_data.is_empty() {
        true => report.pass(DATA, "nothing is stored through the v2 API"),
        false => report.warn(DATA, "it has keys of the v2 API, which retcd keeps but does not serve; make sure that no client needs them"),
    }
}

/// While this member runs, stopping it beside a voter that is already silent could cost the quorum.
async fn check_peers(own: MemberId, members: &[Member], queries: &Queries, report: &mut Report) {
    let answers = join_all(members.iter().map(|member| queries.versions(&member.peer_urls))).await;
    let is_running = members.iter().zip(&answers).any(|(member, answer)| member.id == own && answer.is_ok());
    if members.len() == 1 {
        report.pass(PEERS, "this is the only member");
    }
    for (member, answer) in members.iter().zip(answers).filter(|(member, _)| member.id != own) {
        let peer =
            format_args!("{:?} ({}) at {}", member.attributes.name, member.id, member.peer_urls.join(","));
        match answer {
            Ok(versions) => check_version(&peer.to_string(), &versions, report),
            Err(cause) if is_running && !member.is_learner => {
                report.fail(
                    PEERS,
                    format_args!(
                        "{peer} does not answer: {cause}; bring it back before you stop this member"
                    ),
                );
            }
            Err(cause) => report.warn(PEERS, format_args!("{peer} does not answer: {cause}")),
        }
    }
}

fn check_version(peer: &str, versions: &Versions, report: &mut Report) {
    let version = versions.etcdserver.escape_debug();
    let oldest_tested = versions.etcdserver.parse().ok().and_then(Release::oldest_tested_if_older);
    if versions.etcdserver.parse().ok().and_then(EtcdVersion::of).is_none() {
        let known = format_args!("{} to {}", EtcdVersion::OLDEST, EtcdVersion::NEWEST);
        report.fail(PEERS, format_args!("{peer} is etcd {version}; retcd can join only {known}"));
    } else if let Some(retcd) = &versions.retcd {
        report.pass(
            PEERS,
            format_args!("{peer} is retcd {}, and answers as etcd {version}", retcd.escape_debug()),
        );
    } else if let Some(oldest) = oldest_tested {
        report.warn(
            PEERS,
            format_args!(
                "{peer} answers as etcd {version}, which is older than {oldest}, the oldest that retcd is tested \
                 beside; upgrade it first"
            ),
        );
    } else {
        report.pass(PEERS, format_args!("{peer} answers as etcd {version}"));
    }
}
