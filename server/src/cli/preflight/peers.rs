//! Asks each member at its peer URLs, and checks that it is up, belongs to this cluster, and runs a version
//! that retcd can work beside.

use futures_util::future::join_all;
use retcd_config::MemberConfig;
use retcd_core::Identity;
use retcd_formats::{ClusterId, EtcdVersion, Member, Release};
use retcd_peer::queries::Versions;
use retcd_peer::{PeerClient, QueryError};

use super::PreflightReport;
use super::links::{self, Presence};

pub const PEERS: &str = "peers";

struct PeerAnswer {
    versions: Versions,
    cluster: ClusterId,
    members: Vec<Member>,
}

/// Returns the versions of the server that is running as this member, if one is.
pub async fn check(
    identity: Identity,
    members: &[Member],
    config: &MemberConfig,
    queries: &PeerClient,
    report: &mut PreflightReport,
) -> Option<Versions> {
    let own = members.iter().find(|member| member.id == identity.member);
    let others = Vec::from_iter(members.iter().filter(|member| member.id != identity.member));
    let answers = join_all(others.iter().map(|member| ask(member, queries))).await;
    let is_of_cluster = |answer: &PeerAnswer| answer.cluster == identity.cluster;

    // The peers' record of this member is preferred. It says where they will call, and a stopped member's
    // files may be out of date.
    let mut listed =
        answers.iter().flatten().filter(|answer| is_of_cluster(answer)).flat_map(|answer| &answer.members);
    let own = listed.find(|member| member.id == identity.member).or(own);
    let own_answer = match own {
        Some(own) => ask(own, queries).await.ok().filter(is_of_cluster),
        None => None,
    };
    let presence = Presence::find(config, own_answer.is_some()).await;

    if own.is_some() && others.is_empty() {
        report.pass(PEERS, "this is the only member");
    }
    for (member, answer) in others.iter().zip(&answers) {
        let peer = format!("{:?} ({}) at {}", member.attributes.name, member.id, member.peer_urls.join(","));
        match answer {
            Ok(answer) if is_of_cluster(answer) => check_version(&peer, &answer.versions, report),
            Ok(stranger) => report.fail(
                PEERS,
                format_args!(
                    "{peer} is answered by a member of cluster {}, not of {}; check its address and its data dir",
                    stranger.cluster, identity.cluster
                ),
            ),
            // Stopping this member beside a voter that is already silent could cost the quorum.
            Err(cause) if presence.is_running() && !member.is_learner => report.fail(
                PEERS,
                format_args!(
                    "{peer} does not answer: {cause}; bring it back before you stop this member. If it is \
                     running, `retcdctl doctor` checks its links"
                ),
            ),
            Err(cause) => report.warn(PEERS, format_args!("{peer} does not answer: {cause}")),
        }
    }
    if let Some(own) = own {
        links::check(own, others.is_empty(), presence, config, report).await;
    }
    own_answer.map(|answer| answer.versions)
}

async fn ask(member: &Member, queries: &PeerClient) -> Result<PeerAnswer, QueryError> {
    let versions = queries.versions(&member.peer_urls).await?;
    let (cluster, members) = queries.members(&member.peer_urls).await?;
    Ok(PeerAnswer { versions, cluster, members })
}

fn check_version(peer: &str, versions: &Versions, report: &mut PreflightReport) {
    let version = versions.etcdserver.escape_debug();
    let oldest_tested = versions.etcdserver.parse().ok().and_then(Release::oldest_tested_if_older);
    if versions.etcdserver.parse().ok().and_then(EtcdVersion::of).is_none() {
        let known = format_args!("{} to {}", EtcdVersion::OLDEST, EtcdVersion::NEWEST);
        report.fail(PEERS, format_args!("{peer} is etcd {version}; retcd can join only {known}"));
    } else if let Some(retcd) = &versions.retcd {
        report.pass(
            PEERS,
            format_args!("{peer} is retcd {}, and answers as etcd {version}", retcd.escape_debug()),
        );
    } else if let Some(oldest) = oldest_tested {
        report.warn(
            PEERS,
            format_args!(
                "{peer} answers as etcd {version}, which is older than {oldest}, the oldest that retcd is tested \
                 beside; upgrade it first"
            ),
        );
    } else {
        report.pass(PEERS, format_args!("{peer} answers as etcd {version}"));
    }
}
