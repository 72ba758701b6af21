//! Checks the data dir, the version that retcd would act as, and the other members. It follows the same steps
//! as a real start, but only reads.

use std::time::Duration;

use retcd_config::MemberConfig;
use retcd_core::{FatalError, MemberContents, StageSettings, StartFindings, UNDECIDED_VERSION};
use retcd_formats::EtcdVersion;
use retcd_formats::schema::{self, EtcdBucket};
use retcd_peer::PeerClient;

use super::peers::{self, PEERS};
use super::{PreflightReport, calls};
use crate::bootstrap::{self, MemberOrigin};
use crate::listeners::{self, MemberTls};
use crate::rejoin;

const DATA: &str = "data";
const VERSION: &str = "version";

const READ_ATTEMPTS: usize = 5;
const READ_PAUSE: Duration = Duration::from_millis(200);
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);

/// Returns `None` if a failure, which is in the report, has kept the later checks from running. Without
/// `tls`, the peers cannot be asked.
pub async fn check(
    config: &MemberConfig,
    tls: Option<MemberTls>,
    report: &mut PreflightReport,
) -> Option<()> {
    let inspected = inspect(config).await;
    if let Some(warning) = warning_of_rejoin(&inspected, config) {
        report.warn(DATA, warning);
        return Some(());
    }
    let findings = report.expect(DATA, inspected)?;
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
    let queries = PeerClient::new(listeners::peer_client(config, &tls?), QUERY_TIMEOUT);
    let mut origin = None;
    match &findings {
        None => origin = Some(report.expect(PEERS, MemberOrigin::find(config, &queries).await)?),
        Some(findings) if findings.has_never_participated => {
            origin = MemberOrigin::find_again(findings.identity, config, &queries).await;
            if origin.is_some() {
                report.warn(DATA, "the log has nothing in it yet, so this would be a first start");
            } else if !config.force_new_cluster {
                report.warn(DATA, bootstrap::AWAITS_LEADER);
            }
        }
        Some(_) => {}
    }
    if let Some(origin) = origin {
        check_version(origin.version, config, report);
        peers::check(origin.identity, &origin.members, config, &queries, report).await;
        return Some(());
    }

    check_restart(&findings?, config, &queries, report).await;
    Some(())
}

/// The warning for a dir on which a start under `--rejoin` may replace the member.
fn warning_of_rejoin(
    inspected: &Result<Option<StartFindings>, FatalError>,
    config: &MemberConfig,
) -> Option<String> {
    match inspected {
        Ok(None) if config.rejoin => Some(format!(
            "{} holds no member, so under --rejoin a start would replace this one in its cluster",
            config.data_dir.display()
        )),
        Err(error) if config.rejoin && rejoin::proves_damage(error) => Some(format!(
            "{error}. Under --rejoin, a start would replace this member unless healing can mend it"
        )),
        _ => None,
    }
}

/// Checks the version, the peers and the clients' calls for a member that already has data.
async fn check_restart(
    findings: &StartFindings,
    config: &MemberConfig,
    queries: &PeerClient,
    report: &mut PreflightReport,
) {
    let cluster = &findings.final_cluster;
    let assumed = bootstrap::assumed_version(findings, config, queries).await;
    let effective = cluster.version().or(assumed).unwrap_or(cluster.effective_version());
    check_version(effective, config, report);
    let is_older = |version| UNDECIDED_VERSION < version && version < EtcdVersion::OLDEST.version();
    if let Some(older) = cluster.membership.version.filter(|version| is_older(*version)) {
        report.warn(
            VERSION,
            format_args!(
                "a start raises the cluster's version from {older}, and that etcd cannot take the dir back"
            ),
        );
    }
    let members = Vec::from_iter(cluster.membership.members.values().cloned());
    let running = peers::check(findings.identity, &members, config, queries, report).await;
    if !findings.has_never_participated && running.as_ref().is_none_or(|versions| versions.retcd.is_none()) {
        let release = running.and_then(|versions| versions.etcdserver.parse().ok());
        calls::check(release, effective, has_auth(config), report);
    }
}

fn check_version(effective: EtcdVersion, config: &MemberConfig, report: &mut PreflightReport) {
    let acting = config.etcd_version.unwrap_or(effective);
    if acting == effective {
        report.pass(
            VERSION,
            format_args!("retcd would act as etcd {acting}, which can take the data dir back"),
        );
    } else {
        report.warn(
            VERSION,
            format_args!(
                "retcd would act as etcd {acting}; etcd {effective} can take the data dir back only until every \
                 member has moved on"
            ),
        );
    }
}

/// Reads the data dir, and returns `None` if it holds no member. The files of a running member can disagree
/// for a moment, so an error or a torn tail is retried.
async fn inspect(config: &MemberConfig) -> Result<Option<StartFindings>, FatalError> {
    let dir = bootstrap::data_dir(config);
    let settings = bootstrap::settings(config);
    let read =
        || retcd_core::is_initialised(&dir)?.then(|| StartFindings::inspect(&dir, &settings)).transpose();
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

fn describe(findings: &StartFindings, config: &MemberConfig, report: &mut PreflightReport) {
    let identity = findings.identity;
    if report.expect(DATA, bootstrap::check_findings(findings, config)).is_some() {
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
    if findings.final_cluster.v2_data.is_empty() {
        report.pass(DATA, "nothing is stored through the v2 API");
    } else {
        report.warn(DATA, "it has keys of the v2 API, which retcd keeps but does not serve; make sure that no client needs them");
    }
}

/// Whether auth is enabled. A db that is read beside a running member may be caught in the middle of a write.
/// If every attempt fails, auth counts as on.
fn has_auth(config: &MemberConfig) -> bool {
    // Reading hashes the passwords that etcd 3.4 logs. Those hashes are not kept, so the lowest cost will do.
    let settings = StageSettings { bcrypt_cost: 4, ..bootstrap::settings(config) };
    let read = || {
        let reading = MemberContents::of(&bootstrap::data_dir(config), &settings).ok()?;
        let rows = reading.offline_store.table(EtcdBucket::Auth).ok()?;
        Some(rows.get(schema::AUTH_ENABLED.key).is_some_and(|flag| flag == &[1]))
    };
    (0..READ_ATTEMPTS).find_map(|_| read()).unwrap_or(true)
}
