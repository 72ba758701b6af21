//! Finds out why the members could not be listed. The advice for a lost quorum drops members, so it must
//! never be given for a cluster that has only refused this client.

use futures_util::future::join_all;
use retcd_client::pb::{Member, MemberListRequest};
use retcd_client::{Error, Refusal};

use super::condition::ReportedCondition;
use super::examine::{days_left, is_denial, probe_metrics, probe_timeout};
use super::findings::{DoctorFinding, FindingLevel};
use super::healing;
use crate::ctl::{Context, member_status};

/// Why an endpoint did not list the members. If the endpoints differ, the variant that is declared last
/// counts.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum UnlistedCause {
    Silence,
    /// No call can be made with these flags.
    BadSettings,
    /// A member is running there, and nothing says that it lacks a quorum.
    Answered,
    NoLeader {
        endpoint: String,
    },
    /// A member has refused the login, or the lack of one.
    Login,
}

/// Calls each endpoint and reads its `/metrics`. A login needs a quorum and `/metrics` needs no login, so the
/// two together tell a lost quorum from a wrong address.
pub(super) async fn cause(context: &Context, metrics_endpoints: &[String]) -> UnlistedCause {
    let endpoints = &context.connector.endpoints;
    let with_metrics = Vec::from_iter(endpoints.iter().chain(metrics_endpoints));
    let (mut causes, leaders) = tokio::join!(
        join_all(endpoints.iter().map(|endpoint| call(context, endpoint))),
        join_all(with_metrics.iter().map(|endpoint| has_leader(context, endpoint)))
    );
    if leaders.contains(&Some(true)) {
        causes.push(UnlistedCause::Answered);
    } else if let Some(at) = leaders.iter().position(Option::is_some) {
        causes.push(UnlistedCause::NoLeader { endpoint: with_metrics[at].clone() });
    }
    causes.into_iter().max().unwrap_or(UnlistedCause::Silence)
}

/// The finding for the first endpoint whose member is fenced. Such a member logs nobody in, and lists no
/// members if it has started without its db.
pub(super) async fn fence(context: &Context, metrics_endpoints: &[String]) -> Option<DoctorFinding> {
    let endpoints = context.connector.endpoints.iter().chain(metrics_endpoints);
    let findings = join_all(endpoints.map(|endpoint| fence_at(context, endpoint))).await;
    findings.into_iter().flatten().next()
}

async fn fence_at(context: &Context, endpoint: &str) -> Option<DoctorFinding> {
    let (answer, metrics) = tokio::join!(
        member_status::ask(context, endpoint, probe_timeout(context)),
        probe_metrics(context, endpoint)
    );
    let answer = answer.ok();
    let condition = ReportedCondition::of(answer.as_ref().map(|answer| &answer.status), metrics.as_ref());
    condition.fence.as_ref()?;
    let id = match &answer {
        Some(answer) => answer.id(),
        None => metrics?.member_id()?,
    };
    let finding = format!(
        "the member at {endpoint} {}. To examine the others, add one of them to --endpoints",
        condition.trouble()?
    );
    let member = Member { id, ..Member::default() };
    Some(DoctorFinding::new(FindingLevel::Fail, healing::TOPIC, finding, condition.remedy(), Some(&member)))
}

async fn has_leader(context: &Context, endpoint: &str) -> Option<bool> {
    Some(probe_metrics(context, endpoint).await?.value("etcd_server_has_leader")? > 0.0)
}

async fn call(context: &Context, endpoint: &str) -> UnlistedCause {
    let Ok(client) = context.connector.client_at(endpoint) else { return UnlistedCause::BadSettings };
    let client = client.with_timeout(probe_timeout(context));
    let listing = async {
        client.status().await?;
        client.send(MemberListRequest { linearizable: false }).await
    };
    let address = endpoint.split_once("://").map_or(endpoint, |(_, address)| address);
    let tls_url = format!("https://{address}");
    let (listed, certificate) = tokio::join!(listing, days_left(context, &tls_url));
    match listed {
        Err(Error::Invalid(_)) => UnlistedCause::BadSettings,
        Err(error) if is_denial(&error) || error.refusal().is_some_and(blames_login) => UnlistedCause::Login,
        Err(Error::TimedOut) => UnlistedCause::Silence,
        // A member that shows a certificate is running, and only the TLS settings do not fit.
        Err(Error::Unreachable(_) | Error::Disconnected(_)) if certificate.is_none() => {
            UnlistedCause::Silence
        }
        _ => UnlistedCause::Answered,
    }
}

fn blames_login(refusal: Refusal) -> bool {
    refusal.blames_token() || matches!(refusal, Refusal::AuthFailed | Refusal::NoPasswordUser)
}
