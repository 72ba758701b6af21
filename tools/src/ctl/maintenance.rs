//! The commands of etcd's maintenance API: `alarm`, `defrag`, `move-leader` and `downgrade`.

use std::ffi::OsString;
use std::time::Instant;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Subcommand};
use retcd_client::Refusal;
use retcd_client::pb::AlarmResponse;
use retcd_client::pb::downgrade_request::DowngradeAction;

use super::Context;
use super::endpoint::ask_each;
use super::member_arg::MemberArg;
use super::print::{self, OutputBuffer};
use crate::failure::warn;
use crate::{Exit, Failure, Result};

const UNDO_ADVICE: &str = "if one has finished, restart the members as the higher version to undo it";

/// Lists and lifts alarms, which stop writes
#[derive(Subcommand)]
pub(super) enum Alarm {
    /// Prints the alarms that are raised
    List,
    /// Lifts all alarms, and prints them
    Disarm,
}

/// Shrinks each endpoint's db, one after another
#[derive(Args)]
pub(super) struct Defrag {
    /// Take every member of the cluster
    #[arg(long)]
    cluster: bool,
    /// Deprecated: runs `retcdutl defrag` on a stopped member
    #[arg(long, value_name = "PATH", conflicts_with = "cluster")]
    pub data_dir: Option<OsString>,
}

/// Has the leader, which must be among the endpoints, hand over to another member
#[derive(Args)]
pub(super) struct MoveLeader {
    /// Its name, or its id in hex
    member: MemberArg,
}

/// Takes the cluster back to the previous etcd version
#[derive(Subcommand)]
pub(super) enum Downgrade {
    /// Checks that the cluster can go to this version, such as 3.6
    Validate {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        target: String,
    },
    /// Lets members of this version, such as 3.6, take over
    Enable {
        #[arg(value_parser = NonEmptyStringValueParser::new())]
        target: String,
    },
    /// Gives up a downgrade that is under way
    Cancel,
}

impl Alarm {
    pub async fn run(self, context: &Context) -> Result {
        let client = context.client()?;
        let mut answer = client.alarm_list().await?;
        if let Alarm::Disarm = self {
            // The output lists the alarms that were lifted, in place of those that were raised.
            let listed = std::mem::take(&mut answer);
            for raised in listed.alarms {
                let lifted = client.alarm_disarm(raised).await?;
                answer.alarms.extend(lifted.alarms);
            }
        }
        let AlarmResponse { header, ref alarms } = answer;
        let simple = |out: &mut OutputBuffer| {
            for raised in alarms {
                let member = if raised.member_id == 0 {
                    String::new()
                } else {
                    format!("memberID:{} ", raised.member_id)
                };
                out.line(format_args!("{member}alarm:{}", raised.alarm().as_str_name()));
            }
        };
        let fields = |out: &mut OutputBuffer| {
            out.header(header);
            for raised in alarms {
                out.id_field("MemberID", raised.member_id);
                out.field("AlarmType", raised.alarm().as_str_name());
                out.line("");
            }
        };
        context
            .printer
            .show()
            .simple(simple)
            .fields(fields)
            .message("etcdserverpb.AlarmResponse", &answer)
            .end()
    }
}

impl Defrag {
    pub async fn run(self, context: &Context) -> Result {
        let mut outcome = Ok(());
        for endpoint in context.connector.targets(self.cluster).await? {
            let began = Instant::now();
            let member = context.connector.client_at(&endpoint)?;
            let defragmented = member.defragment().await.map_err(Failure::from);
            let took = began.elapsed();
            match defragmented {
                Ok(_) => print::line(format_args!(
                    "Finished defragmenting etcd member[{endpoint}]. took {took:?}"
                ))?,
                Err(Failure { message, .. }) => {
                    warn(format_args!(
                        "Failed to defragment etcd member[{endpoint}]. took {took:?}. ({message})"
                    ));
                    outcome = Err(Exit::Error.silently());
                }
            }
        }
        outcome
    }
}

impl MoveLeader {
    pub async fn run(self, context: &Context) -> Result {
        let endpoints = &context.connector.endpoints;
        let id = self.member.resolve(&context.client()?).await?;
        let answers = ask_each(context, endpoints, "status", async |member| member.status().await).await;
        let leading =
            answers.iter().find(|(_, status)| status.header.unwrap_or_default().member_id == status.leader);
        let Some((endpoint, status)) = leading else {
            let exit = if answers.len() == endpoints.len() { Exit::BadArguments } else { Exit::Error };
            return Err(exit.because(format_args!(
                "no leader endpoint given at [{}]; `endpoint status --cluster` shows the leader",
                endpoints.join(" ")
            )));
        };
        let moved = context.connector.client_at(endpoint)?.move_leader(id).await?;
        let show = context
            .printer
            .show()
            .line(format_args!("Leadership transferred from {:x} to {id:x}", status.leader));
        show.message("etcdserverpb.MoveLeaderResponse", &moved).end()
    }
}

impl Downgrade {
    pub async fn run(self, context: &Context) -> Result {
        let (action, verb, target) = match &self {
            Downgrade::Validate { target } => (DowngradeAction::Validate, "validate", &**target),
            Downgrade::Enable { target } => (DowngradeAction::Enable, "enable", &**target),
            Downgrade::Cancel => (DowngradeAction::Cancel, "cancel", ""),
        };
        let client = context.client()?;
        if let Downgrade::Cancel = self {
            // etcd answers that it has cancelled a downgrade even if there was none.
            let under_way = client.status().await?.downgrade_info;
            if under_way.is_some_and(|downgrade| !downgrade.enabled) {
                return Err(
                    Exit::Error.because(format_args!("{}; {UNDO_ADVICE}", Refusal::NoDowngradeInProgress))
                );
            }
        }
        let answer = match client.downgrade(action, target).await {
            Err(error) if error.refusal() == Some(Refusal::NoDowngradeInProgress) => {
                return Err(Exit::Error.because(format_args!("{error}; {UNDO_ADVICE}")));
            }
            answer => answer?,
        };
        let show = context
            .printer
            .show()
            .line(format_args!("Downgrade {verb} success, cluster version {}", answer.version));
        show.message("etcdserverpb.DowngradeResponse", &answer).end()
    }
}
