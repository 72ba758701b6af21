//! `member replace`, which removes a member and adds a learner in its place.
//!
//! All that can be checked is checked before the removal. Each attempt goes by the list of members, and takes
//! only the steps that are still missing, so the command can be run again after a failure at any point.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use retcd_client::pb::{self, MemberAddResponse};
use retcd_client::{Client, Refusal};
use retcd_config::Url;

use super::{STATUS_TIMEOUT, is_unstarted_learner, may_pass, show_addition, split};
use crate::ctl::Context;
use crate::ctl::member_arg::MemberArg;
use crate::ctl::member_status::{self, ListedMember, name_of};
use crate::failure::warn;
use crate::{Exit, Failure, Result};

/// How long to keep trying. A member refuses a change until it has been connected to the others for 5 s, and
/// the removal of a leader is followed by an election.
const RETRY_TIME_MAX: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

/// Removes a member, adds a learner in its place, and prints the variables to start that with
#[derive(Args)]
pub(in crate::ctl) struct Replace {
    /// Its name, or its id in hex
    member: MemberArg,
    /// Where the others will reach the learner, separated by commas [default: the old member's]
    #[arg(long, value_name = "LIST")]
    peer_urls: Option<String>,
    /// The name to start the learner with [default: the old member's]
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
}

/// What the cluster should come to.
struct ReplacementPlan {
    /// The member to remove, unless that has been done.
    old: Option<pb::Member>,
    name: String,
    peer_urls: Vec<String>,
}

impl Replace {
    pub async fn run(self, context: &Context, mut client: Client) -> Result {
        let given_urls = self.peer_urls.as_deref().map(parse_urls).transpose()?;
        let members = client.member_list().await?.members;
        let plan = self.plan(given_urls, &members)?;
        match &plan.old {
            Some(old) => {
                client = client_of_survivor(context, old).await?;
                warn(format_args!(
                    "Replacing member {:x}. If this is cut short, run: {}",
                    old.id,
                    plan.command()
                ));
            }
            None => warn(format_args!("There is no old member {} to remove", self.member)),
        }

        let deadline = Instant::now() + RETRY_TIME_MAX;
        let added = loop {
            match plan.attempt(&client).await {
                Ok(added) => break added,
                Err(error) if is_worth_repeating(&error) && Instant::now() < deadline => {}
                Err(error) => return Err(plan.failure(error)),
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        };
        show_addition(context.printer, &added, &plan.name, &plan.peer_urls.join(","))?;
        warn(format_args!(
            "Start it on an empty data dir. To give it a vote, run: retcdctl member promote --wait {}",
            for_shell(&plan.name)
        ));
        Ok(())
    }

    fn plan(&self, given_urls: Option<Vec<String>>, members: &[pb::Member]) -> Result<ReplacementPlan> {
        let found = self.member.find_in(members)?;
        let unstarted = Vec::from_iter(members.iter().filter(|member| is_unstarted_learner(member)));
        let peer_urls = match (given_urls, found, &unstarted[..]) {
            (Some(given), ..) => given,
            (None, Some(old), _) => old.peer_ur_ls.clone(),
            // An earlier run has taken both steps.
            (None, None, [learner]) => learner.peer_ur_ls.clone(),
            (None, None, _) => {
                return Err(Exit::BadArguments.because(format_args!(
                    "no member has the name or the hex id {}; if it has been removed already, give its --peer-urls",
                    self.member
                )));
            }
        };
        let name = match (&self.name, found) {
            (Some(given), _) => given.as_str(),
            (None, Some(old)) => old.name.as_str(),
            (None, None) => self.member.as_name().unwrap_or_default(),
        };
        if name.is_empty() {
            return Err(Exit::BadArguments
                .because(format_args!("the cluster knows no name for member {}; give --name", self.member)));
        }

        let learner = learner_at(members, &peer_urls);
        let old = found.filter(|found| Some(*found) != learner);
        for other in members.iter().filter(|member| Some(*member) != old && Some(*member) != learner) {
            if let Some(url) = other.peer_ur_ls.iter().find(|url| peer_urls.contains(url)) {
                return Err(Exit::BadArguments.because(format_args!(
                    "{url} is a peer URL of member {}; give other --peer-urls",
                    name_of(other)
                )));
            }
            // The limit on learners cannot be asked for, and would show only after the removal.
            if other.is_learner && old.is_some() && learner.is_none() {
                return Err(Exit::Error.because(format_args!(
                    "member {} is a learner, and by default a cluster takes only one; promote or remove it first. If \
                     --max-learners allows more, use `member remove` and `member add --learner`",
                    name_of(other)
                )));
            }
        }
        Ok(ReplacementPlan { old: old.cloned(), name: name.to_owned(), peer_urls })
    }
}

impl ReplacementPlan {
    /// Takes the steps that are still missing.
    async fn attempt(&self, client: &Client) -> retcd_client::Result<MemberAddResponse> {
        let listed = client.member_list().await?;
        let mut members = listed.members;
        if let Some(old) = &self.old
            && members.iter().any(|member| member.id == old.id)
        {
            members = client.member_remove(old.id).await?.members;
            warn(format_args!("Member {:x} removed", old.id));
        }
        let member = learner_at(&members, &self.peer_urls).cloned();
        if member.is_some() {
            return Ok(MemberAddResponse { header: listed.header, member, members });
        }
        let is_learner = true;
        client.member_add(&self.peer_urls, is_learner).await
    }

    /// The command that resumes this plan. It names the old member by its id, since another may share its
    /// name.
    fn command(&self) -> String {
        let member = match &self.old {
            Some(old) => format!("{:x} --name {}", old.id, for_shell(&self.name)),
            None => for_shell(&self.name),
        };
        format!("retcdctl member replace {member} --peer-urls {}", for_shell(&self.peer_urls.join(",")))
    }

    fn failure(&self, error: retcd_client::Error) -> Failure {
        let advice = match error.refusal() {
            Some(Refusal::Unhealthy | Refusal::NotEnoughStarted) => "start the other voters that are down",
            Some(Refusal::TooManyLearners) => "promote or remove another learner",
            _ => "put that right",
        };
        let Failure { exit, message } = error.into();
        exit.because(format_args!("{message}; {advice}, and run: {}", self.command()))
    }
}

/// Checks that the other voters are a quorum without `old`, and returns a client of one of them. The
/// endpoints that were given may lead to `old`, which stops once it is removed.
async fn client_of_survivor(context: &Context, old: &pb::Member) -> Result<Client> {
    let time_limit = context.connector.command_timeout.unwrap_or(STATUS_TIMEOUT);
    let listed = member_status::ask_all(context, time_limit).await?;
    let is_other_voter = |other: &&ListedMember| !other.member.is_learner && other.member.id != old.id;
    let voters = Vec::from_iter(listed.iter().filter(is_other_voter));
    let mut answers = Vec::new();
    let mut silent = Vec::new();
    for voter in &voters {
        match &voter.answer {
            Ok(answer) => answers.push(answer),
            Err(cause) => silent.push(format!("{}: {cause}", voter.name())),
        }
    }
    if voters.is_empty() {
        return Err(Exit::Error.because(format_args!(
            "{} is the only voter, so there is no quorum without it; add and promote another member first",
            name_of(old)
        )));
    }
    if answers.len() <= voters.len() / 2 {
        return Err(Exit::Error.because(format_args!(
            "there would be no quorum without {}: only {} of the {} other voters answer ({}). Nothing was changed. \
             Start the others, or if they run, list them in --endpoints",
            name_of(old),
            answers.len(),
            voters.len(),
            silent.join("; ")
        )));
    }
    let chosen = answers.iter().find(|answer| answer.leads()).unwrap_or(&answers[0]);
    context.connector.client_at(&chosen.endpoint)
}

/// The URLs as the cluster would store them.
fn parse_urls(list: &str) -> Result<Vec<String>> {
    let mut urls = Vec::new();
    for text in split(list)? {
        let url: Url =
            text.parse().map_err(|cause| Exit::BadArguments.because(format_args!("--peer-urls: {cause}")))?;
        urls.push(url.to_string());
    }
    Ok(urls)
}

/// The learner that has exactly these peer URLs, and has never started.
fn learner_at<'a>(members: &'a [pb::Member], peer_urls: &[String]) -> Option<&'a pb::Member> {
    let wanted: BTreeSet<&str> = peer_urls.iter().map(String::as_str).collect();
    let has_urls =
        |member: &pb::Member| BTreeSet::from_iter(member.peer_ur_ls.iter().map(String::as_str)) == wanted;
    members.iter().find(|member| is_unstarted_learner(member) && has_urls(member))
}

/// The two refusals can mean that an earlier attempt, whose answer was lost, has taken effect since the list.
fn is_worth_repeating(error: &retcd_client::Error) -> bool {
    may_pass(error) || matches!(error.refusal(), Some(Refusal::MemberNotFound | Refusal::PeerUrlExists))
}

/// The text as one word of a shell command. Control characters are escaped, since a name comes from the
/// cluster.
fn for_shell(text: &str) -> String {
    match shlex::try_quote(text) {
        Ok(quoted) if !text.contains(char::is_control) => quoted.into_owned(),
        _ => format!("{text:?}"),
    }
}
