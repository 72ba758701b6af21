//! The `endpoint` commands: `health`, `status` and `hashkv`. Each member answers for itself, and all are
//! asked at once.

use std::time::Instant;

use clap::{Args, Subcommand};
use futures_util::future::join_all;
use prost::Message;
use retcd_client::pb::{HashKvResponse, StatusResponse};
use retcd_client::{self as client, Client, Refusal};
use retcd_config::parse_integer;

use super::Context;
use super::print::{OutputBuffer, Printer, record};
use crate::failure::warn;
use crate::layout::human_bytes;
use crate::value::{Record, Value};
use crate::{Exit, Failure, Result};

const STATUS_HEADINGS: [&str; 16] = [
    "ENDPOINT",
    "ID",
    "VERSION",
    "STORAGE VERSION",
    "DB SIZE",
    "IN USE",
    "PERCENTAGE NOT IN USE",
    "QUOTA",
    "IS LEADER",
    "IS LEARNER",
    "RAFT TERM",
    "RAFT INDEX",
    "RAFT APPLIED INDEX",
    "ERRORS",
    "DOWNGRADE TARGET VERSION",
    "DOWNGRADE ENABLED",
];

/// Asks each endpoint about itself
#[derive(Args)]
pub(super) struct Endpoint {
    #[command(subcommand)]
    question: EndpointCommand,
    /// Ask every member of the cluster
    #[arg(long, global = true)]
    cluster: bool,
}

#[derive(Subcommand)]
enum EndpointCommand {
    /// Checks that it reaches a quorum, and that no alarm is raised
    #[command(arg = retcd_config::surplus_operands())]
    Health,
    /// Prints its version, sizes and place in the log; -w table names the columns
    #[command(arg = retcd_config::surplus_operands())]
    Status,
    /// Prints a hash of its keys' history, which members agree on
    Hashkv {
        /// Hash up to this revision, instead of the last
        #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
        rev: i64,
    },
}

struct EndpointHealth {
    endpoint: String,
    took: String,
    /// Why the endpoint is unhealthy. It is empty for a healthy one.
    error: String,
}

impl Endpoint {
    pub async fn run(self, context: &Context) -> Result {
        let endpoints = context.connector.targets(self.cluster).await?;
        let printer = context.printer;
        let answered = match self.question {
            EndpointCommand::Health => {
                let probes = endpoints.iter().map(|endpoint| probe(context, endpoint));
                return show_health(printer, &join_all(probes).await);
            }
            EndpointCommand::Status => {
                let answers =
                    ask_each(context, &endpoints, "status", async |member| member.status().await).await;
                show_status(printer, &answers)?;
                answers.len()
            }
            EndpointCommand::Hashkv { rev } => {
                let answers =
                    ask_each(context, &endpoints, "hash", async |member| member.hash_kv(rev).await).await;
                show_hashes(printer, &answers)?;
                answers.len()
            }
        };
        if answered == endpoints.len() { Ok(()) } else { Err(Exit::Error.silently()) }
    }
}

/// Asks all endpoints at once, so that the members that are down cost only one timeout together. An endpoint
/// that fails is reported on standard error, and left out of the result.
pub(super) async fn ask_each<T>(
    context: &Context,
    endpoints: &[String],
    what: &str,
    ask: impl AsyncFn(Client) -> client::Result<T>,
) -> Vec<(String, T)> {
    let ask_one =
        async |endpoint: &String| Ok::<_, Failure>(ask(context.connector.client_at(endpoint)?).await?);
    let mut answers = Vec::new();
    for (endpoint, outcome) in endpoints.iter().zip(join_all(endpoints.iter().map(ask_one)).await) {
        match outcome {
            Ok(answer) => answers.push((endpoint.clone(), answer)),
            Err(failure) => {
                warn(format_args!("Failed to get the {what} of endpoint {endpoint} ({})", failure.message))
            }
        }
    }
    answers
}

async fn probe(context: &Context, endpoint: &str) -> EndpointHealth {
    let began = Instant::now();
    let mut took = String::new();
    let check = async {
        let member = context.connector.client_at(endpoint)?;
        let read = member.get("health").await;
        took = format!("{:?}", began.elapsed());
        // A denied read counts as success, since only a member that has reached its quorum denies one.
        if let Err(error) = read
            && error.refusal() != Some(Refusal::PermissionDenied)
        {
            return Err(error.into());
        }
        let alarms = member.alarm_list().await?.alarms;
        let names: String =
            alarms.iter().map(|raised| format!("{} ", raised.alarm().as_str_name())).collect();
        if alarms.is_empty() {
            Ok(())
        } else {
            Err(Exit::Error.because(format_args!("Active Alarm(s): {names}")))
        }
    };
    let error = check.await.err().map_or(String::new(), |failure: Failure| failure.message);
    EndpointHealth { endpoint: endpoint.into(), took, error }
}

fn show_health(printer: Printer, all: &[EndpointHealth]) -> Result {
    let simple = |out: &mut OutputBuffer| {
        for EndpointHealth { endpoint, took, error } in all {
            if error.is_empty() {
                out.line(format_args!(
                    "{endpoint} is healthy: successfully committed proposal: took = {took}"
                ));
            } else {
                warn(format_args!("{endpoint} is unhealthy: failed to commit proposal: {error}"));
            }
        }
    };
    let fields = |out: &mut OutputBuffer| {
        for EndpointHealth { endpoint, took, error } in all {
            out.text_field("Endpoint", endpoint);
            out.field("Health", error.is_empty());
            out.field("Took", took);
            out.field("Error", error);
            out.line("");
        }
    };
    let json = |EndpointHealth { endpoint, took, error }: &EndpointHealth| {
        let record = Record::default()
            .with("endpoint", &**endpoint)
            .with("health", error.is_empty())
            .with("took", &**took);
        record.with_some("error", (!error.is_empty()).then_some(&**error))
    };
    let row = |EndpointHealth { endpoint, took, error }: &EndpointHealth| {
        vec![endpoint.clone(), error.is_empty().to_string(), took.clone(), error.clone()]
    };
    let show = printer.show().simple(simple).fields(fields).json(|| Vec::from_iter(all.iter().map(json)));
    show.rows(&["ENDPOINT", "HEALTH", "TOOK", "ERROR"], &Vec::from_iter(all.iter().map(row))).end()?;
    if all.iter().all(|health| health.error.is_empty()) {
        Ok(())
    } else {
        Err(Exit::Error.because("unhealthy cluster"))
    }
}

fn show_status(printer: Printer, all: &[(String, StatusResponse)]) -> Result {
    let row = |(endpoint, status): &(String, StatusResponse)| {
        let id = status.header.unwrap_or_default().member_id;
        let downgrade = status.downgrade_info.clone().unwrap_or_default();
        let percent_in_use =
            status.db_size_in_use.saturating_mul(100).checked_div(status.db_size).unwrap_or(100);
        vec![
            endpoint.clone(),
            format!("{id:x}"),
            status.version.clone(),
            status.storage_version.clone(),
            human_bytes(status.db_size as u64),
            human_bytes(status.db_size_in_use as u64),
            format!("{}%", 100 - percent_in_use),
            human_bytes(status.db_size_quota as u64),
            (status.leader == id).to_string(),
            status.is_learner.to_string(),
            status.raft_term.to_string(),
            status.raft_index.to_string(),
            status.raft_applied_index.to_string(),
            status.errors.join(", "),
            downgrade.target_version,
            downgrade.enabled.to_string(),
        ]
    };
    let fields = |out: &mut OutputBuffer| {
        for (endpoint, status) in all {
            let downgrade = status.downgrade_info.clone().unwrap_or_default();
            out.header(status.header);
            out.text_field("Version", &status.version);
            out.text_field("StorageVersion", &status.storage_version);
            out.field("DBSize", status.db_size);
            out.field("DBSizeInUse", status.db_size_in_use);
            out.field("DBSizeQuota", status.db_size_quota);
            out.field("Leader", status.leader);
            out.field("IsLearner", status.is_learner);
            out.field("RaftIndex", status.raft_index);
            out.field("RaftAppliedIndex", status.raft_applied_index);
            out.field("Errors", format_args!("[{}]", status.errors.join(" ")));
            out.text_field("Endpoint", endpoint);
            out.text_field("DowngradeTargetVersion", downgrade.target_version);
            out.field("DowngradeEnabled", downgrade.enabled);
            out.line("");
        }
    };
    let show = printer.show().rows(&STATUS_HEADINGS, &Vec::from_iter(all.iter().map(row))).fields(fields);
    show.json(|| by_endpoint(all, "Status", "etcdserverpb.StatusResponse")).end()
}

fn show_hashes(printer: Printer, all: &[(String, HashKvResponse)]) -> Result {
    let row = |(endpoint, answer): &(String, HashKvResponse)| {
        vec![endpoint.clone(), answer.hash.to_string(), answer.hash_revision.to_string()]
    };
    let fields = |out: &mut OutputBuffer| {
        for (endpoint, answer) in all {
            out.header(answer.header);
            out.text_field("Endpoint", endpoint);
            out.field("Hash", answer.hash);
            out.field("HashRevision", answer.hash_revision);
            out.line("");
        }
    };
    let show =
        printer.show().rows(&["ENDPOINT", "HASH", "HASH REVISION"], &Vec::from_iter(all.iter().map(row)));
    show.fields(fields).json(|| by_endpoint(all, "HashKV", "etcdserverpb.HashKVResponse")).end()
}

/// The answers as etcdctl's JSON has them: a list of objects, each with an endpoint and its answer in
/// `field`.
fn by_endpoint(all: &[(String, impl Message)], field: &str, message: &'static str) -> Value {
    let entries = all.iter().map(|(endpoint, answer)| {
        Record::default().with("Endpoint", &**endpoint).with(field, record(message, answer))
    });
    if all.is_empty() { Value::Null } else { Value::List(entries.map(Into::into).collect()) }
}
