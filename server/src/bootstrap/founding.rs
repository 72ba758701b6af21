//! The first start: works out this member's id, its cluster and the version to act as, from
//! `--initial-cluster` and from what the peers say. Nothing here changes a file, so `--preflight` uses it
//! too.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use retcd_config::{ClusterState, MemberConfig};
use retcd_core::{Identity, UNDECIDED_VERSION};
use retcd_formats::{Attributes, ClusterId, EtcdVersion, Member, MemberId, Version};
use retcd_peer::PeerClient;
use tokio::time::timeout;

use super::urls;
use crate::Error;

/// How long to wait for a peer that may be starting too. It is short, because initial members that start
/// together all accept connections, and none of them answers yet.
const PEER_TIMEOUT: Duration = Duration::from_millis(500);

/// The cluster that a new member creates or joins, and its place in it.
pub struct MemberOrigin {
    pub identity: Identity,
    pub members: Vec<Member>,
    pub version: EtcdVersion,
    pub is_new_cluster: bool,
}

impl MemberOrigin {
    /// Finds the origin of a member with an empty data dir, by asking its peers.
    pub async fn find(config: &MemberConfig, queries: &PeerClient) -> Result<MemberOrigin, Error> {
        let (own, members) = listed_members(config).await?;
        let peers: Vec<_> = members.iter().filter(|member| member.id != own.id).cloned().collect();
        match config.initial_cluster_state {
            ClusterState::New => MemberOrigin::bootstrap(own, members, &peers, config, queries).await,
            ClusterState::Existing => MemberOrigin::join(own, members, &peers, config, queries).await,
        }
    }

    /// Finds the origin of a member whose first start left an empty log. etcd would wait to hear from a
    /// leader, which the only member of a cluster never does. Returns `None` if waiting is right: the member
    /// may have been joining, whatever its flags say now, and must then not create a cluster of its own.
    pub async fn find_again(
        logged: Identity,
        config: &MemberConfig,
        queries: &PeerClient,
    ) -> Option<MemberOrigin> {
        let is_joining = config.initial_cluster_state == ClusterState::Existing || config.rejoin;
        if is_joining || config.needs_discovery() || config.force_new_cluster {
            return None;
        }
        let (own, members) = listed_members(config).await.ok()?;
        let cluster = ClusterId::derive(members.iter().map(|member| member.id));
        let is_same = logged == Identity { cluster, member: own.id };
        if !is_same && !logged.is_sole_founder() {
            return None;
        }
        let peers: Vec<_> = members.iter().filter(|member| member.id != own.id).cloned().collect();
        MemberOrigin::bootstrap(own, members, &peers, config, queries).await.ok()
    }

    /// The origin in a new cluster. It is refused if a peer knows that this member has already served
    /// clients.
    async fn bootstrap(
        own: Member,
        members: Vec<Member>,
        peers: &[Member],
        config: &MemberConfig,
        queries: &PeerClient,
    ) -> Result<MemberOrigin, Error> {
        let ask = |peer: &Member| {
            let urls = peer.peer_urls.clone();
            async move { timeout(PEER_TIMEOUT, queries.members(&urls)).await.ok()?.ok() }
        };
        let (memberships, oldest) =
            tokio::join!(join_all(peers.iter().map(ask)), oldest_peer(peers, queries));
        let has_served = |known: &Member| known.id == own.id && !known.attributes.client_urls.is_empty();
        if memberships.iter().flatten().any(|(_, membership)| membership.iter().any(has_served)) {
            return Err(Error::refused(format_args!(
                "member {0} has already been bootstrapped, and its data is not in {1}. If it is elsewhere, give that \
                 --data-dir. If it is lost, run `etcdctl member remove {0}` and `etcdctl member add`, and start \
                 with --initial-cluster-state=existing",
                own.id,
                config.data_dir.display()
            )));
        }
        let identity =
            Identity { cluster: ClusterId::derive(members.iter().map(|member| member.id)), member: own.id };
        let version =
            config.etcd_version.or(oldest).or(config.new_cluster_version).unwrap_or(EtcdVersion::NEWEST);
        Ok(MemberOrigin { identity, members, version, is_new_cluster: true })
    }

    /// The origin in a running cluster, to which this member must already have been added.
    async fn join(
        own: Member,
        listed: Vec<Member>,
        peers: &[Member],
        config: &MemberConfig,
        queries: &PeerClient,
    ) -> Result<MemberOrigin, Error> {
        let answers = join_all(peers.iter().map(|peer| queries.members(&peer.peer_urls))).await;
        let mut cause = "--initial-cluster names no other member".to_owned();
        let mut joined = None;
        // Every answer is tried, because one peer may not have applied the addition yet while another has.
        for answer in answers {
            match answer {
                Ok((cluster, members)) => match own_entry(&own, &listed, &members).await {
                    Ok(own) => joined = Some((Identity { cluster, member: own }, members)),
                    Err(mismatch) => cause = mismatch,
                },
                // A mismatch from `own_entry` says more than an unreachable peer, so it is not overwritten.
                Err(error) if joined.is_none() && !cause.starts_with("error validating") => {
                    cause = format!("cannot fetch cluster info from peer urls: {error}");
                }
                Err(_) => {}
            }
        }
        let (identity, members) = joined.ok_or_else(|| {
            Error::refused(format_args!(
                "{cause}. To join, run `etcdctl member add` and use the settings that it prints"
            ))
        })?;
        let version = version_to_join(peers, config.etcd_version, queries).await?;
        Ok(MemberOrigin { identity, members, version, is_new_cluster: false })
    }
}

/// The oldest version among those peers that answer at once.
pub async fn oldest_peer<'a>(
    peers: impl IntoIterator<Item = &'a Member>,
    queries: &PeerClient,
) -> Option<EtcdVersion> {
    let asked: Vec<_> =
        peers.into_iter().map(|peer| timeout(PEER_TIMEOUT, queries.versions(&peer.peer_urls))).collect();
    let answers = join_all(asked).await.into_iter().flatten().flatten();
    answers.filter_map(|versions| EtcdVersion::of(versions.etcdserver.parse().ok()?)).min()
}

/// Returns this member and all members of `--initial-cluster`, with the ids that they would have in a new
/// cluster.
async fn listed_members(config: &MemberConfig) -> Result<(Member, Vec<Member>), Error> {
    let member = |(name, peer_urls): &(String, Vec<_>)| {
        let peer_urls = urls::texts(peer_urls);
        let attributes = Attributes { name: name.clone(), client_urls: Vec::new() };
        Member {
            id: MemberId::derive(&peer_urls, &config.initial_cluster_token),
            peer_urls,
            is_learner: false,
            attributes,
        }
    };
    config.check_initial_cluster().map_err(Error::refused)?;
    let members: Vec<_> = config.initial_cluster.iter().map(member).collect();
    let mut seen = BTreeSet::new();
    for url in members.iter().flat_map(|member| &member.peer_urls) {
        let is_new = seen.insert(url);
        if !is_new {
            return Err(Error::refused(format_args!(
                "--initial-cluster has duplicate url {url}; give each member its own"
            )));
        }
    }
    let own = members.iter().find(|member| member.attributes.name == config.name).cloned().ok_or_else(|| {
        Error::refused(format_args!(
            "couldn't find local name {:?} in the initial cluster configuration; --name must be one of the names in \
             --initial-cluster",
            config.name
        ))
    })?;
    let advertised = urls::texts(&config.initial_advertise_peer_urls);
    if config.initial_cluster_state == ClusterState::New && !urls::are_same(&advertised, &own.peer_urls).await
    {
        return Err(Error::refused(format_args!(
            "--initial-cluster has {}={}, but --initial-advertise-peer-urls is {}; they must be the same",
            config.name,
            own.peer_urls.join(","),
            advertised.join(",")
        )));
    }
    Ok((own, members))
}

/// This member's id in a running cluster, if `--initial-cluster` describes that cluster.
async fn own_entry(own: &Member, listed: &[Member], actual: &[Member]) -> Result<MemberId, String> {
    let mismatch = |what: &str| {
        let urls: Vec<_> = actual.iter().flat_map(|member| member.peer_urls.clone()).collect();
        format!("error validating peerURLs: {what}; the cluster's members are at {}", urls.join(", "))
    };
    if listed.len() != actual.len() {
        return Err(mismatch("member count is unequal"));
    }
    let mut own_id = None;
    for member in listed {
        let Some(found) = member_at(actual, &member.peer_urls).await else {
            return Err(mismatch(&format!("no member is at {}", member.peer_urls.join(","))));
        };
        if own_id.is_none() && member.id == own.id {
            own_id = Some(found.id);
        }
    }
    own_id.ok_or_else(|| mismatch("this member is not among them"))
}

/// Finds the member with these peer URLs. The texts are compared first, since resolving names can be slow.
async fn member_at<'a>(members: &'a [Member], peer_urls: &[String]) -> Option<&'a Member> {
    if let Some(member) = members.iter().find(|member| urls::are_spelt_alike(&member.peer_urls, peer_urls)) {
        return Some(member);
    }
    for member in members {
        if urls::are_same(&member.peer_urls, peer_urls).await {
            return Some(member);
        }
    }
    None
}

/// The version to act as when joining: the cluster's, if it has decided on one.
pub async fn version_to_join(
    peers: &[Member],
    pinned: Option<EtcdVersion>,
    queries: &PeerClient,
) -> Result<EtcdVersion, Error> {
    let answers = join_all(peers.iter().map(|peer| queries.versions(&peer.peer_urls))).await;
    let answers: Vec<_> = answers.into_iter().flatten().collect();
    let decided = answers.iter().filter_map(|versions| versions.etcdcluster.parse::<Version>().ok()).max();
    let Some(decided) = decided.filter(|version| *version != UNDECIDED_VERSION) else {
        return Ok(pinned.or(oldest_peer(peers, queries).await).unwrap_or(EtcdVersion::NEWEST));
    };
    let current = EtcdVersion::of(decided).ok_or(retcd_core::FatalError::UnknownVersion(decided))?;
    match pinned.filter(|pinned| *pinned < current) {
        None => Ok(current),
        Some(pinned) => Err(Error::refused(format_args!(
            "incompatible with current running cluster: its version is {current}, and --etcd-version is {pinned}; \
             start without the flag"
        ))),
    }
}
