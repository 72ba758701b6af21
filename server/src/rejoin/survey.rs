//! Asks the other members about their cluster, for a member that has no state of its own to go by. Nothing
//! here changes anything, and an answer from another cluster never counts. Each error says what is lacking.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use futures_util::stream::FuturesUnordered;
use retcd_client::{Client, pb};
use retcd_formats::{Attributes, ClusterId, Member, MemberId};
use retcd_peer::PeerClient;
use tokio::time::timeout;

use super::decision::ClusterFacts;
use super::record;
use crate::cluster_client::ClusterClient;

/// A peer URL that is silent for this long counts as unreachable.
const PEER_TIMEOUT: Duration = Duration::from_secs(3);

/// The members as one peer knows them, which may be out of date.
pub struct PeerMemberList {
    pub cluster: ClusterId,
    pub members: Vec<Member>,
}

/// A connection to one voter, which has shown that it belongs to the cluster.
pub struct VoterConnection {
    pub client: Client,
    leader: MemberId,
    is_leader: bool,
}

/// Asks at these peer URLs for the members. It returns at least one list, and all are of the same cluster,
/// which is the `expected` one if that is known.
pub async fn ask_peers(
    queries: &PeerClient,
    urls: &[String],
    expected: Option<ClusterId>,
) -> Result<Vec<PeerMemberList>, String> {
    let mut questions = Vec::new();
    for url in urls {
        questions.push(ask_peer(queries, url));
    }
    let mut lists = Vec::new();
    let mut causes = Vec::new();
    for answer in join_all(questions).await {
        match (answer, expected) {
            (Ok(list), Some(expected)) if list.cluster != expected => causes.push(format!(
                "a peer is of cluster {}, and the data dir of cluster {expected}: to join that peer, move `member` \
                 and any `{}` out of the data dir",
                list.cluster,
                record::FILE_NAME
            )),
            (Ok(list), _) => lists.push(list),
            (Err(cause), _) => causes.push(cause),
        }
    }
    let Some(first) = lists.first() else {
        causes.dedup();
        return Err(format!(
            "no other member answers ({}). Start the others. --rejoin never founds a cluster, so start the members \
             of a new one without it",
            causes.join("; ")
        ));
    };
    if let Some(other) = lists.iter().find(|list| list.cluster != first.cluster) {
        return Err(format!(
            "the peers are of different clusters, {} and {}; correct --initial-cluster",
            first.cluster, other.cluster
        ));
    }
    Ok(lists)
}

/// Connects to the leader, or to another voter if the leader's client URLs do not answer. The leader is
/// better, because a member that passes a promotion on to it may not pass on who has asked.
pub async fn connect_to_voter(
    cluster_client: &ClusterClient,
    cluster: ClusterId,
    members: &[Member],
) -> Result<VoterConnection, String> {
    let mut asked = BTreeSet::new();
    let mut attempts = FuturesUnordered::new();
    for member in members {
        if !member.is_learner && !asked.contains(&member.id) {
            asked.insert(member.id);
            attempts.push(connect_to(cluster_client, cluster, member));
        }
    }
    let mut follower = None;
    let mut causes = Vec::new();
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok(voter) if voter.is_leader => return Ok(voter),
            Ok(voter) => follower = Some(voter),
            Err(cause) => causes.push(cause),
        }
    }
    causes.sort();
    follower.ok_or_else(|| format!("no voter can take a change of members: {}", causes.join("; ")))
}

/// Reads the members through a quorum, and then finds out which of them are running.
pub async fn gather_facts(
    voter: &VoterConnection,
    cluster: ClusterId,
    queries: &PeerClient,
) -> Result<ClusterFacts, String> {
    let listed = voter.client.member_list().await.map_err(|error| {
        format!("cannot list the members through a quorum: {}", ClusterClient::explain(&error))
    })?;
    let members: Vec<Member> = listed.members.into_iter().map(member_from).collect();
    let mut asked = Vec::new();
    let mut questions = Vec::new();
    // A member that has never started has no name. It may be this one, whose port is bound but silent.
    for member in &members {
        if member.attributes.name.is_empty() {
            continue;
        }
        for url in &member.peer_urls {
            asked.push(member.id);
            questions.push(ask_peer(queries, url));
        }
    }
    let answers = join_all(questions).await;
    let mut running = BTreeSet::from([voter.leader]);
    for (id, answer) in asked.into_iter().zip(answers) {
        if answer.is_ok_and(|list| list.cluster == cluster) {
            running.insert(id);
        }
    }
    Ok(ClusterFacts { members, running })
}

async fn ask_peer(queries: &PeerClient, url: &str) -> Result<PeerMemberList, String> {
    let urls = [url.to_owned()];
    let answer = timeout(PEER_TIMEOUT, queries.members(&urls)).await;
    match answer {
        Ok(Ok((cluster, members))) => Ok(PeerMemberList { cluster, members }),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(format!("{url}: no answer within {PEER_TIMEOUT:?}")),
    }
}

async fn connect_to(
    cluster_client: &ClusterClient,
    cluster: ClusterId,
    member: &Member,
) -> Result<VoterConnection, String> {
    let about = |cause: &str| format!("member {}: {cause}", member.id);
    let client =
        cluster_client.connect(&member.attributes.client_urls).await.map_err(|cause| about(&cause))?;
    let status = client.status().await.map_err(|error| about(&ClusterClient::explain(&error)))?;
    let header = status.header.unwrap_or_default();
    if header.cluster_id != cluster.0 {
        return Err(about("its client URL leads to another cluster; correct its --advertise-client-urls"));
    }
    if status.leader == 0 {
        return Err(about("it knows no leader, so there is no quorum; start the other members"));
    }
    Ok(VoterConnection {
        client,
        leader: MemberId(status.leader),
        is_leader: status.leader == header.member_id,
    })
}

fn member_from(listed: pb::Member) -> Member {
    Member {
        id: MemberId(listed.id),
        peer_urls: listed.peer_ur_ls,
        is_learner: listed.is_learner,
        attributes: Attributes { name: listed.name, client_urls: listed.client_ur_ls },
    }
}
