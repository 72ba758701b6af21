//! `member promote --wait`, which waits until a learner has started and caught up, and then promotes it. It
//! ends with success once the member votes, whoever promoted it.

use std::time::{Duration, Instant};

use retcd_client::pb::{self, MemberListResponse};
use retcd_client::{Client, Refusal};

use super::{STATUS_TIMEOUT, is_unstarted_learner, may_pass};
use crate::ctl::Context;
use crate::ctl::member_arg::MemberArg;
use crate::ctl::member_status;
use crate::failure::warn;
use crate::{Exit, Result};

const POLL_PAUSE: Duration = Duration::from_millis(500);

/// Promotes the `wanted` member, or else the only learner. Returns its id, and the members afterwards.
pub(super) async fn when_ready(
    context: &Context,
    client: &Client,
    wanted: Option<&MemberArg>,
) -> Result<(u64, MemberListResponse)> {
    let began = Instant::now();
    let mut listed = client.member_list().await?;
    let wanted = match wanted {
        Some(wanted) => wanted.clone(),
        None => MemberArg::of(only_learner(&listed.members)?),
    };
    let mut reported = String::new();
    loop {
        let member = wanted.find_in(&listed.members)?.cloned();
        // A learner has no name until it has started, so any name may turn out to be its.
        let may_appear = wanted.as_name().is_some() && listed.members.iter().any(is_unstarted_learner);
        let mut obstacle = match member {
            None if !may_appear => return Err(wanted.not_found_in(&listed.members)),
            Some(voter) if !voter.is_learner => return Ok((voter.id, listed)),
            Some(learner) if !learner.name.is_empty() => {
                let promoter = client_of_leader(context).await.unwrap_or_else(|| client.clone());
                match promoter.member_promote(learner.id).await {
                    Ok(promoted) => {
                        let after = MemberListResponse { header: promoted.header, members: promoted.members };
                        return Ok((learner.id, after));
                    }
                    Err(error) if is_worth_waiting(&error) => error.to_string(),
                    Err(error) => return Err(error.into()),
                }
            }
            _ => "the learner has not started and caught up yet".to_owned(),
        };

        tokio::time::sleep(POLL_PAUSE).await;
        match client.member_list().await {
            Ok(newer) => listed = newer,
            Err(error) if may_pass(&error) => obstacle = error.to_string(),
            Err(error) => return Err(error.into()),
        }
        if context.connector.command_timeout.is_some_and(|limit| began.elapsed() >= limit) {
            return Err(Exit::Error.because(format_args!(
                "context deadline exceeded ({obstacle}); check the learner's log, and run this again"
            )));
        }
        if obstacle != reported {
            warn(format_args!("Waiting: {obstacle}"));
            reported = obstacle;
        }
    }
}

fn only_learner(members: &[pb::Member]) -> Result<&pb::Member> {
    let learners = Vec::from_iter(members.iter().filter(|member| member.is_learner));
    match learners[..] {
        [only] => Ok(only),
        [] => Err(Exit::Error.because("the cluster has no learner; `member list` shows its members")),
        _ => {
            Err(Exit::BadArguments
                .because("the cluster has several learners; give the name or the id of one"))
        }
    }
}

/// A client of the leader, if that answers. A member that passes a promotion on to the leader may not pass on
/// who has asked, and with auth on the promotion would then never succeed.
async fn client_of_leader(context: &Context) -> Option<Client> {
    let listed = member_status::ask_all(context, STATUS_TIMEOUT).await.ok()?;
    let leader = listed.into_iter().filter_map(|member| member.answer.ok()).find(|answer| answer.leads())?;
    context.connector.client_at(&leader.endpoint).ok()
}

/// `MemberNotLearner` means that the member has been promoted since the list, as the next list will show.
fn is_worth_waiting(error: &retcd_client::Error) -> bool {
    may_pass(error)
        || matches!(
            error.refusal(),
            Some(Refusal::LearnerNotReady | Refusal::NotEnoughStarted | Refusal::MemberNotLearner)
        )
}
