//! The `member` commands, which list, add, remove, update, promote and replace the cluster's members.

mod promote;
mod replace;

use std::time::Duration;

use clap::Subcommand;
use retcd_client::pb::{self, MemberAddResponse, MemberListRequest, MemberListResponse, ResponseHeader};

use super::Context;
use super::args::is_serializable;
use super::member_arg::MemberArg;
use super::print::{OutputBuffer, PendingOutput, Printer};
use crate::quote::Quoted;
use crate::value::{Record, Value};
use crate::{Exit, Result};

const HEADINGS: [&str; 6] = ["ID", "STATUS", "NAME", "PEER ADDRS", "CLIENT ADDRS", "IS LEARNER"];
/// A member that does not give its status in this time counts as down.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);

/// Lists and changes the cluster's members
#[derive(Subcommand)]
pub(super) enum Member {
    /// Prints each member's id, status, name, peer URLs, client URLs and whether it is a learner
    #[command(arg = retcd_config::surplus_operands())]
    List {
        /// l asks the quorum; s asks only the member, which may be behind
        #[arg(long, default_value = "l")]
        consistency: String,
    },
    /// Announces a member, and prints the variables to start it with
    Add {
        name: String,
        /// Where the others will reach it, separated by commas
        #[arg(long, value_name = "LIST")]
        peer_urls: String,
        /// Give it no vote until it is promoted
        #[arg(long)]
        learner: bool,
    },
    /// Removes a member for good
    // etcdctl has no `replace`, so it takes these prefixes for `remove`.
    #[command(aliases = ["r", "re"])]
    Remove {
        /// Its name, or its id in hex
        member: MemberArg,
    },
    /// Changes where the others reach a member
    Update {
        /// Its name, or its id in hex
        member: MemberArg,
        /// Separated by commas
        #[arg(long, value_name = "LIST")]
        peer_urls: String,
    },
    /// Gives a vote to a learner that has caught up
    Promote {
        /// Its name, or its id in hex. With --wait it may be left out, if there is one learner
        member: Option<MemberArg>,
        /// Wait until it has started and caught up: without a limit, or for --command-timeout
        #[arg(long)]
        wait: bool,
    },
    Replace(replace::Replace),
}

impl Member {
    pub async fn run(self, context: &Context) -> Result {
        let client = context.client()?;
        let printer = context.printer;
        // The responses to remove, update and promote have the same fields as a list, and are printed as one.
        let (id, change, header, members) = match self {
            Member::List { consistency } => {
                let list =
                    client.send(MemberListRequest { linearizable: !is_serializable(&consistency)? }).await?;
                return show_list(printer, &list);
            }
            Member::Add { name, peer_urls, learner } => {
                let added = client.member_add(split(&peer_urls)?, learner).await?;
                return show_addition(printer, &added, &name, &peer_urls);
            }
            Member::Replace(replace) => return replace.run(context, client).await,
            Member::Remove { member } => {
                let id = member.resolve(&client).await?;
                let removed = client.member_remove(id).await?;
                (id, "removed from", removed.header, removed.members)
            }
            Member::Update { member, peer_urls } => {
                let peer_urls = split(&peer_urls)?;
                let id = member.resolve(&client).await?;
                let updated = client.member_update(id, peer_urls).await?;
                (id, "updated in", updated.header, updated.members)
            }
            Member::Promote { member, wait: true } => {
                let (id, after) = promote::when_ready(context, &client, member.as_ref()).await?;
                (id, "promoted in", after.header, after.members)
            }
            Member::Promote { member: None, wait: false } => {
                return Err(Exit::BadArguments.because("expected a member's name or id, or --wait"));
            }
            Member::Promote { member: Some(member), wait: false } => {
                let id = member.resolve(&client).await?;
                let promoted = client.member_promote(id).await?;
                (id, "promoted in", promoted.header, promoted.members)
            }
        };
        // The chained calls are alternatives, of which the output format chooses one. `{:16x}` pads an id
        // with spaces and not with zeros, as etcdctl does.
        begin_output(printer, header, None, &members)
            .line(format_args!(
                "Member {id:16x} {change} cluster {:16x}",
                header.unwrap_or_default().cluster_id
            ))
            .message("etcdserverpb.MemberListResponse", &MemberListResponse { header, members })
            .end()
    }
}

fn split(urls: &str) -> Result<impl Iterator<Item = &str>> {
    if urls.is_empty() {
        Err(Exit::BadArguments.because("--peer-urls is empty"))
    } else {
        Ok(urls.split(','))
    }
}

/// A member has no name until it has started and caught up.
fn is_unstarted_learner(member: &pb::Member) -> bool {
    member.is_learner && member.name.is_empty()
}

/// Whether the cause of a failed call may pass by itself, as an election or a restart does.
fn may_pass(error: &retcd_client::Error) -> bool {
    error.is_indefinite() || matches!(error, retcd_client::Error::Unreachable(_))
}

fn show_list(printer: Printer, list: &MemberListResponse) -> Result {
    let row = |member: &pb::Member| {
        vec![
            format!("{:x}", member.id),
            (if member.name.is_empty() { "unstarted" } else { "started" }).into(),
            member.name.clone(),
            member.peer_ur_ls.join(","),
            member.client_ur_ls.join(","),
            member.is_learner.to_string(),
        ]
    };
    let fields = |out: &mut OutputBuffer| {
        out.header(list.header);
        for member in &list.members {
            out.id_field("ID", member.id);
            out.text_field("Name", &member.name);
            for url in &member.peer_ur_ls {
                out.text_field("PeerURL", url);
            }
            for url in &member.client_ur_ls {
                out.text_field("ClientURL", url);
            }
            out.field("IsLearner", member.is_learner);
            out.line("");
        }
    };
    let show = begin_output(printer, list.header, None, &list.members);
    let show = show.rows(&HEADINGS, &Vec::from_iter(list.members.iter().map(row))).fields(fields);
    show.message("etcdserverpb.MemberListResponse", list).end()
}

fn show_addition(printer: Printer, added: &MemberAddResponse, name: &str, peer_urls: &str) -> Result {
    let show = begin_output(printer, added.header, added.member.as_ref(), &added.members);
    let show = show.simple(|out| describe_addition(out, added, name, peer_urls));
    show.message("etcdserverpb.MemberAddResponse", added).end()
}

fn describe_addition(out: &mut OutputBuffer, added: &MemberAddResponse, name: &str, peer_urls: &str) {
    let new = added.member.clone().unwrap_or_default();
    let cluster = added.header.unwrap_or_default().cluster_id;
    let role = if new.is_learner { " as learner" } else { "" };
    out.line(format_args!("Member {:16x} added{role} to cluster {cluster:16x}\n", new.id));
    let peers = added.members.iter().flat_map(|member| {
        let name = if member.id == new.id { name } else { &member.name };
        member.peer_ur_ls.iter().map(move |url| format!("{name}={url}"))
    });
    for (variable, value) in [
        ("NAME", name),
        ("INITIAL_CLUSTER", &Vec::from_iter(peers).join(",")),
        ("INITIAL_ADVERTISE_PEER_URLS", peer_urls),
        ("INITIAL_CLUSTER_STATE", "existing"),
    ] {
        out.line(format_args!("ETCD_{variable}={}", Quoted(value.as_bytes())));
    }
}

/// Begins the output. With `--hex`, its JSON has the ids as hex strings, so that readers which parse numbers
/// as floats do not round them.
fn begin_output(
    printer: Printer,
    header: Option<ResponseHeader>,
    added: Option<&pb::Member>,
    members: &[pb::Member],
) -> PendingOutput {
    if !printer.hex {
        return printer.show();
    }
    let describe = |member: &pb::Member| {
        let rest = super::print::record("etcdserverpb.Member", &pb::Member { id: 0, ..member.clone() });
        Record::default().with("ID", Value::id(member.id)).and(rest)
    };
    let header = header.unwrap_or_default();
    let ids = Record::default()
        .with("cluster_id", Value::id(header.cluster_id))
        .with("member_id", Value::id(header.member_id));
    let rest = super::print::header_record(Some(ResponseHeader { cluster_id: 0, member_id: 0, ..header }));
    let members = Value::List(members.iter().map(|member| describe(member).into()).collect());
    let record = Record::default().with("header", ids.and(rest)).with_some("member", added.map(describe));
    printer.show().json(|| record.with("members", members))
}
