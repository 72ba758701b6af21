//! The health endpoints: `/health`, which gives one verdict, and `/livez` and `/readyz`, which run named
//! checks. A single check can be asked for by its path, as in `/readyz/linearizable_read`.
//!
//! A member that is fenced or damaged is alive, since a restart would only interrupt its healing and its
//! voting. No check reads a row of the db, and no report names a key.

use http::request::Parts;
use http::{Method, Response, StatusCode};
use retcd_formats::etcdserverpb::{AlarmType, RangeRequest};
use retcd_net::{Body, respond};
use retcd_telemetry::metrics::calls as metrics;

use crate::healing::report::{DAMAGED, why_not_serving};
use crate::runtime::MemberHandle;

#[derive(Clone, Copy)]
enum HealthCheck {
    DataCorruption,
    SerializableRead,
    LinearizableRead,
    NonLearner,
}

/// What the verbose report says of a damaged member that passes.
const SERVES_WHAT_IT_CAN: &str =
    "but its db is damaged and cannot be healed for now, so it serves what it can";

const LIVE: &[(&str, HealthCheck)] = &[("serializable_read", HealthCheck::SerializableRead)];
const READY: &[(&str, HealthCheck)] = &[
    ("data_corruption", HealthCheck::DataCorruption),
    ("serializable_read", HealthCheck::SerializableRead),
    ("linearizable_read", HealthCheck::LinearizableRead),
    ("non_learner", HealthCheck::NonLearner),
];

pub async fn handle(member: &MemberHandle, request: &Parts) -> Response<Body> {
    let path = request.uri.path().strip_prefix('/').unwrap_or_default();
    let (kind, only) = match path.split_once('/') {
        Some((kind, check)) => (kind, Some(check)),
        None => (path, None),
    };
    let checks = match (kind, only) {
        ("health", None) => &[],
        ("livez", _) => LIVE,
        ("readyz", _) => READY,
        _ => return respond::not_found(),
    };
    if only.is_some_and(|only| checks.iter().all(|(name, _)| *name != only)) {
        return respond::not_found();
    }
    if request.method != Method::GET {
        return respond::only_allows("GET");
    }
    let query: Vec<_> = form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes()).collect();
    let has = |key: &str, value: &str| query.iter().any(|pair| pair.0 == key && pair.1 == value);
    if kind == "health" {
        let problem = find_problem(member, has("serializable", "true"), |alarm| has("exclude", alarm)).await;
        return health_response(problem);
    }

    let mut report = String::new();
    let mut is_healthy = true;
    for &(name, check) in checks {
        let is_wanted = match only {
            Some(only) => only == name,
            None => !has("exclude", name),
        };
        if !is_wanted {
            continue;
        }
        let outcome = run(member, check).await;
        metrics::HEALTH_CHECK.with_label_values(&[kind, name]).set(outcome.is_ok().into());
        metrics::HEALTH_CHECKS
            .with_label_values(&[kind, name, if outcome.is_ok() { "success" } else { "error" }])
            .inc();
        match outcome {
            Ok(()) if matches!(check, HealthCheck::DataCorruption) && member.shared.damage().is_some() => {
                report += &format!("[+]{name} ok, {SERVES_WHAT_IT_CAN}\n")
            }
            Ok(()) => report += &format!("[+]{name} ok\n"),
            Err(cause) => {
                is_healthy = false;
                report += &format!("[-]{name} failed: {cause}\n");
            }
        }
    }
    if !is_healthy {
        tracing::warn!(path = request.uri.path(), reason = report, "Health check error");
        return respond::error(StatusCode::SERVICE_UNAVAILABLE, report);
    }
    let is_verbose = query.iter().any(|(key, _)| key == "verbose");
    respond::ok(respond::TEXT, if is_verbose { report + "ok\n" } else { "ok\n".to_owned() })
}

fn health_response(problem: Option<String>) -> Response<Body> {
    let Some(reason) = problem else {
        metrics::HEALTH_SUCCESSES.inc();
        return respond::ok(respond::TEXT, r#"{"health":"true","reason":""}"#);
    };
    metrics::HEALTH_FAILURES.inc();
    let output = format!(r#"{{"health":"false","reason":{}}}"#, serde_json::Value::String(reason));
    tracing::warn!(output, "status-code" = StatusCode::SERVICE_UNAVAILABLE.as_u16(), "/health error");
    respond::error(StatusCode::SERVICE_UNAVAILABLE, output)
}

/// Returns the reason for `/health` to fail, if there is one.
async fn find_problem(
    member: &MemberHandle,
    serializable: bool,
    is_excluded: impl Fn(&str) -> bool,
) -> Option<String> {
    let is_fenced = member.gate.is_closed();
    if is_fenced && !serializable {
        return Some(format!("FENCED: {}", why_not_serving(&member.shared)));
    }
    // The serializable form is the liveness probe of older kubeadm manifests. So on a fenced member it checks
    // only what `/livez` does, and no alarm leads to a restart that would interrupt the heal.
    let alarms = if is_fenced { Vec::new() } else { member.state().alarms.list(0) };
    if let Some(alarm) =
        alarms.iter().map(|raised| raised.alarm().as_str_name()).find(|alarm| !is_excluded(alarm))
    {
        tracing::warn!(alarm, "serving /health false due to an alarm");
        return Some(format!("ALARM {alarm}"));
    }
    if !serializable && member.shared.leader().is_none() {
        tracing::warn!("serving /health false; no leader");
        return Some("RAFT NO LEADER".to_owned());
    }
    let read = if serializable { HealthCheck::SerializableRead } else { HealthCheck::LinearizableRead };
    let error = run(member, read).await.err()?;
    tracing::warn!(error, "serving /health false; Range fails");
    Some(format!("RANGE ERROR:{error}"))
}

async fn run(member: &MemberHandle, check: HealthCheck) -> Result<(), String> {
    match check {
        HealthCheck::DataCorruption | HealthCheck::LinearizableRead if member.gate.is_closed() => {
            Err(why_not_serving(&member.shared))
        }
        // Clients are better off with another member until this one has healed.
        HealthCheck::DataCorruption
            if member.shared.damage().is_some() && member.shared.expects_healing() =>
        {
            Err(format!("{DAMAGED}, and it is being healed"))
        }
        HealthCheck::DataCorruption if member.state().alarms.has(AlarmType::Corrupt) => {
            Err("alarm activated: CORRUPT".into())
        }
        HealthCheck::NonLearner if member.is_learner() => Err("not supported for learner".into()),
        HealthCheck::DataCorruption | HealthCheck::NonLearner => Ok(()),
        HealthCheck::SerializableRead => count_keys(member),
        HealthCheck::LinearizableRead => {
            member.linearize().await.map_err(|refusal| refusal.to_string())?;
            count_keys(member)
        }
    }
}

/// A read that the index answers alone, and at once.
fn count_keys(member: &MemberHandle) -> Result<(), String> {
    let all =
        RangeRequest { key: "\0".into(), range_end: "\0".into(), count_only: true, ..Default::default() };
    member
        .state()
        .view
        .range(&all, member.shared.header_fields(), &mut Vec::new())
        .map_err(|error| error.to_string())
}
