//! Lists the members of a cluster and asks each for its status. It needs no quorum, since the list is a
//! serializable read from the voter that has applied the most.

use std::time::Duration;

use futures_util::future::join_all;
use retcd_client::pb::{Member, MemberListRequest, StatusResponse};

use super::Context;
use crate::{Exit, Result};

/// A member from the cluster's list.
pub(super) struct ListedMember {
    pub member: Member,
    /// The member's status, or the reason why it gave none.
    pub answer: Result<MemberStatus, String>,
}

/// A member's status, and the endpoint at which it answered.
#[derive(Clone)]
pub(super) struct MemberStatus {
    pub endpoint: String,
    pub status: StatusResponse,
}

/// Lists the members, sorted by name, with the status of each. A member is asked at the endpoint that was
/// given for it, or else at the client URLs that it advertises.
pub(super) async fn ask_all(context: &Context, time_limit: Duration) -> Result<Vec<ListedMember>> {
    let endpoints = &context.connector.endpoints;
    let given = join_all(endpoints.iter().map(|endpoint| ask(context, endpoint, time_limit))).await;
    // A given endpoint has been asked already, so a silent one is not waited for twice.
    let ask_once = async |url: &str| {
        let without_scheme = url.split_once("://").map_or(url, |(_, address)| address);
        match endpoints.iter().position(|endpoint| endpoint == url || endpoint == without_scheme) {
            Some(at) => given[at].clone(),
            None => ask(context, url, time_limit).await,
        }
    };
    let voters = given.iter().flatten().filter(|answer| !answer.status.is_learner);
    let Some(best_informed) = voters.max_by_key(|answer| answer.status.raft_applied_index) else {
        let cause = given.iter().cloned().find_map(Result::err).unwrap_or("it is a learner".into());
        return Err(Exit::COULD_NOT_LOOK.because(format_args!("no endpoint lists the members: {cause}")));
    };
    let lister = context.connector.client_at(&best_informed.endpoint)?;
    let mut members = lister.send(MemberListRequest { linearizable: false }).await?.members;
    members.sort_by(|a, b| (&a.name, a.id).cmp(&(&b.name, b.id)));
    let ask_member = async |member: Member| {
        let own = given.iter().flatten().find(|answer| answer.id() == member.id);
        let mut answer = match own {
            Some(own) => Ok(own.clone()),
            None if member.name.is_empty() => Err("it has never started".to_owned()),
            None => Err("it has no client URL".to_owned()),
        };
        for url in &member.client_ur_ls {
            if answer.is_ok() {
                break;
            }
            answer = match ask_once(url).await {
                Ok(other) if other.id() != member.id => {
                    Err(format!("{url} is answered by member {:x}", other.id()))
                }
                outcome => outcome,
            };
        }
        ListedMember { member, answer }
    };
    Ok(join_all(members.into_iter().map(ask_member)).await)
}

pub(super) async fn ask(
    context: &Context,
    endpoint: &str,
    time_limit: Duration,
) -> Result<MemberStatus, String> {
    let member = context.connector.client_at(endpoint).map_err(|failure| failure.message)?;
    let status = member.with_timeout(time_limit).status().await.map_err(|error| error.to_string())?;
    Ok(MemberStatus { endpoint: endpoint.into(), status })
}

/// The member's name, escaped for a terminal, or its id if it has never started.
pub(super) fn name_of(member: &Member) -> String {
    match member.name.as_str() {
        "" => format!("{:x}", member.id),
        name => name.escape_debug().to_string(),
    }
}

impl ListedMember {
    pub fn name(&self) -> String {
        name_of(&self.member)
    }
}

impl MemberStatus {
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
