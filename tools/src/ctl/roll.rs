//! Finding every member of a cluster, also one without a quorum.

use futures_util::future::join_all;
use retcd_client::pb::{Member, MemberListRequest, StatusResponse};

use super::Context;
use crate::{Exit, Result};

pub(super) struct Called {
    pub member: Member,
    /// Or why there is none.
    pub answer: Result<Answer, String>,
}

#[derive(Clone)]
pub(super) struct Answer {
    pub endpoint: String,
    pub status: StatusResponse,
}

/// A member is asked at the endpoint that was given for it, else at those that it advertises.
pub(super) async fn call(context: &Context) -> Result<Vec<Called>> {
    let given = join_all(context.connector.endpoints.iter().map(|endpoint| ask(context, endpoint))).await;
    let voters = given.iter().flatten().filter(|answer| !answer.status.is_learner);
    let Some(best_informed) = voters.max_by_key(|answer| answer.status.raft_applied_index) else {
        let cause = given.into_iter().find_map(Result::err).unwrap_or("it is a learner".into());
        return Err(Exit::COULD_NOT_LOOK.because(format_args!("no endpoint lists the members: {cause}")));
    };
    let lister = context.connector.client_at(&best_informed.endpoint)?;
    let mut members = lister.send(MemberListRequest { linearizable: false }).await?.members;
    members.sort_by(|a, b| (&a.name, a.id).cmp(&(&b.name, b.id)));
    let call_one = async |member: Member| {
        let mut answer =
            given.iter().flatten().find(|answer| answer.id() == member.id).cloned().ok_or_else(|| {
                if member.name.is_empty() { "it has never started" } else { "it has no client URL" }
                    .to_owned()
            });
        for url in &member.client_ur_ls {
            if answer.is_err() {
                answer = ask(context, url).await.and_then(|answer| match answer.id() == member.id {
                    true => Ok(answer),
                    false => Err(format!("{url} is answered by member {:x}", answer.id())),
                });
            }
        }
        Called { member, answer }
    };
    Ok(join_all(members.into_iter().map(call_one)).await)
}

pub(super) async fn ask(context: &Context, endpoint: &str) -> Result<Answer, String> {
    let member = context.connector.client_at(endpoint).map_err(|failure| failure.message)?;
    let status = member.status().await.map_err(|error| error.to_string())?;
    Ok(Answer { endpoint: endpoint.into(), status })
}

impl Called {
    pub fn name(&self) -> String {
        match self.member.name.as_str() {
            "" => format!("{:x}", self.member.id),
            name => name.escape_debug().to_string(),
        }
    }
}

impl Answer {
    pub fn id(&self) -> u64 {
        self.status.header.unwrap_or_default().member_id
    }

    pub fn revision(&self) -> i64 {
        self.status.header.unwrap_or_default().revision
    }

    pub fn leads(&self) -> bool {
        self.status.leader == self.id()
    }
}
