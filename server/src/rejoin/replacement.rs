//! Takes the steps of a rejoin up to the join. Each round asks the cluster anew, and takes at most one step,
//! so a call whose answer was lost needs no handling of its own.
//!
//! The old files are moved last. Until the cluster has taken the new member, they stay where an operator who
//! has to recover the cluster would look for them.

use std::collections::BTreeSet;
use std::time::Duration;

use retcd_client::{Client, Refusal};
use retcd_config::{ClusterState, MemberConfig, Url};
use retcd_core::{DataDir, FatalError, Identity};
use retcd_formats::{ClusterId, Member, MemberId};
use retcd_peer::PeerClient;

use super::decision::{self, LocalFacts, RejoinStep};
use super::record::RejoinRecord;
use super::set_aside::set_aside;
use super::{old_dir, survey};
use crate::Error;
use crate::bootstrap::{self, MemberOrigin, blocking};
use crate::cluster_client::ClusterClient;

/// The pause after a round that had to wait doubles from the first of these to the second.
const PAUSE_MIN: Duration = Duration::from_millis(250);
const PAUSE_MAX: Duration = Duration::from_secs(4);

pub struct SelfReplacement<'a> {
    config: &'a MemberConfig,
    queries: &'a PeerClient,
    cluster_client: &'a ClusterClient,
    dir: DataDir,
    local: LocalFacts,
    /// The peer URLs at which to look for the cluster.
    seeds: Vec<String>,
}

/// Why a round has taken no step.
enum Setback {
    Wait(String),
    Fail(Error),
}

impl<'a> SelfReplacement<'a> {
    /// Reads what the settings and the old files say of the cluster. `cause` is why the member is replaced.
    pub async fn prepare(
        config: &'a MemberConfig,
        queries: &'a PeerClient,
        cluster_client: &'a ClusterClient,
        cause: &str,
    ) -> Result<SelfReplacement<'a>, Error> {
        let dir = bootstrap::data_dir(config);
        let read_from = dir.clone();
        let (record, listed) = blocking(move || {
            let record = RejoinRecord::for_log(&read_from, old_dir::logged_identity(&read_from)?)?;
            Ok((record, old_dir::listed_members(&read_from)))
        })
        .await?;

        let peer_urls: Vec<String> = config.initial_advertise_peer_urls.iter().map(Url::to_string).collect();
        let mut seeds = BTreeSet::from_iter(configured_peer_urls(config).await?);
        seeds.extend(record.other_peer_urls.iter().cloned());
        for member in listed {
            if Some(member.id) != record.lost_log {
                seeds.extend(member.peer_urls);
            }
        }
        seeds.retain(|url| !peer_urls.contains(url));
        if seeds.is_empty() {
            return Err(Error::refused(format_args!(
                "{cause}. --rejoin knows of no other member, and never founds a cluster. If there are others, list \
                 them in --initial-cluster. If there are none, start without --rejoin"
            )));
        }
        let local = LocalFacts {
            name: config.name.clone(),
            peer_urls,
            learners_max: config.max_learners as usize,
            record,
        };
        Ok(SelfReplacement { config, queries, cluster_client, dir, local, seeds: Vec::from_iter(seeds) })
    }

    /// Goes on, for however long, until the cluster has a place for this member and the data dir is empty.
    pub async fn run(mut self) -> Result<MemberOrigin, Error> {
        let mut pause = PAUSE_MIN;
        loop {
            match self.take_step().await {
                Ok(Some(origin)) => return Ok(origin),
                Ok(None) => pause = PAUSE_MIN,
                Err(Setback::Fail(error)) => return Err(error),
                Err(Setback::Wait(cause)) => {
                    tracing::warn!(cause, "waiting to rejoin the cluster");
                    tokio::time::sleep(pause).await;
                    pause = PAUSE_MAX.min(2 * pause);
                }
            }
        }
    }

    /// One round. It returns the new member's origin after the last step.
    async fn take_step(&mut self) -> Result<Option<MemberOrigin>, Setback> {
        let expected = self.local.record.cluster.map(ClusterId);
        let lists = survey::ask_peers(self.queries, &self.seeds, expected).await.map_err(Setback::Wait)?;
        let cluster = lists[0].cluster;
        if self.config.initial_cluster_state == ClusterState::Existing
            && let Some(member) = self.local.first_start_as(&lists[0].members)
            && lists.iter().all(|list| self.local.first_start_as(&list.members) == Some(member))
            && self.all_voters_confirm_first_start(Identity { cluster, member }, &lists[0].members).await
        {
            let owes_promotion = false;
            let origin =
                self.join(Identity { cluster, member }, lists[0].members.clone(), owes_promotion).await?;
            return Ok(Some(origin));
        }

        let mut known = Vec::new();
        for list in lists {
            known.extend(list.members);
        }
        let voter =
            survey::connect_to_voter(self.cluster_client, cluster, &known).await.map_err(Setback::Wait)?;
        let facts = survey::gather_facts(&voter, cluster, self.queries).await.map_err(Setback::Wait)?;
        match decision::next_step(&self.local, &facts) {
            RejoinStep::Remove { old, peer_urls, owes_promotion } => {
                let others = members_except(&facts.members, old);
                // A member that could not act as the cluster's version must find that out while it has an id.
                bootstrap::version_to_join(&others, self.config.etcd_version, self.queries).await?;
                let record = RejoinRecord {
                    cluster: Some(cluster.0),
                    lost_log: self.local.record.lost_log,
                    removed: Some(old),
                    new: None,
                    owes_promotion,
                    own_peer_urls: peer_urls,
                    other_peer_urls: peer_urls_of(&others),
                };
                self.remove(&voter.client, old, record).await?;
                Ok(None)
            }
            RejoinStep::AddLearner => {
                self.add_learner(&voter.client).await?;
                Ok(None)
            }
            RejoinStep::Join { id, owes_promotion } => {
                let origin =
                    self.join(Identity { cluster, member: id }, facts.members, owes_promotion).await?;
                Ok(Some(origin))
            }
            RejoinStep::Wait(cause) => Err(Setback::Wait(cause)),
            RejoinStep::Refuse(cause) => Err(Error::refused(cause).into()),
        }
    }

    /// Whether every other voter answers, and lists this member as one that has never run. A single list may
    /// be from before the member ran, and its id must then not be used on an empty log.
    async fn all_voters_confirm_first_start(&self, own: Identity, members: &[Member]) -> bool {
        for voter in members {
            if voter.is_learner || voter.id == own.member {
                continue;
            }
            let Ok(lists) = survey::ask_peers(self.queries, &voter.peer_urls, Some(own.cluster)).await else {
                return false;
            };
            if lists.iter().any(|list| self.local.first_start_as(&list.members) != Some(own.member)) {
                return false;
            }
        }
        true
    }

    /// Removes the old member, after saving `record`, which says that this rejoin has asked for that.
    async fn remove(&mut self, client: &Client, old: MemberId, record: RejoinRecord) -> Result<(), Setback> {
        let stored_before = RejoinRecord::load(&self.dir)?;
        record.save(&self.dir)?;
        let Err(error) = client.member_remove(old.0).await else {
            tracing::info!("removed-member-id" = %old, "removed this member's old id from the cluster");
            self.local.record = record;
            return Ok(());
        };
        if error.is_indefinite() && error.refusal() != Some(Refusal::Unhealthy) {
            self.local.record = record;
        } else {
            // Nothing was removed. If the member is gone later, an operator has removed it, and it must stay
            // out.
            match stored_before {
                Some(before) => before.save(&self.dir)?,
                None => RejoinRecord::remove(&self.dir)?,
            }
        }
        Err(Setback::Wait(format!("cannot remove member {old}: {}", explain(&error))))
    }

    async fn add_learner(&mut self, client: &Client) -> Result<(), Setback> {
        let is_learner = true;
        let added = client.member_add(self.local.record.own_peer_urls.clone(), is_learner).await;
        let added =
            added.map_err(|error| Setback::Wait(format!("cannot add a learner: {}", explain(&error))))?;
        let id = MemberId(added.member.unwrap_or_default().id);
        tracing::info!("added-member-id" = %id, "added a learner in this member's place");
        self.local.record.new = Some(id);
        Ok(self.local.record.save(&self.dir)?)
    }

    /// Empties the data dir for the new member.
    async fn join(
        &mut self,
        identity: Identity,
        members: Vec<Member>,
        owes_promotion: bool,
    ) -> Result<MemberOrigin, Error> {
        let others = members_except(&members, identity.member);
        let version = bootstrap::version_to_join(&others, self.config.etcd_version, self.queries).await?;
        let record = &mut self.local.record;
        record.cluster = Some(identity.cluster.0);
        record.new = Some(identity.member);
        record.owes_promotion = owes_promotion;
        record.other_peer_urls = peer_urls_of(&others);
        record.save(&self.dir)?;

        let label = record.lost_log.or(record.removed).map_or("unknown".to_owned(), |id| id.to_string());
        let dir = self.dir.clone();
        blocking(move || set_aside(&dir, &label)).await?;
        tracing::info!(
            "local-member-id" = %identity.member,
            "will-be-promoted" = owes_promotion,
            "joining the cluster under a new id"
        );
        Ok(MemberOrigin { identity, members, version, is_new_cluster: false })
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Setback {
        Setback::Fail(error)
    }
}

impl From<FatalError> for Setback {
    fn from(fatal: FatalError) -> Setback {
        Setback::Fail(fatal.into())
    }
}

/// The peer URLs of the other members in `--initial-cluster`, or in the DNS. A discovery service is not
/// asked, because that would register this member as a founder.
async fn configured_peer_urls(config: &MemberConfig) -> Result<Vec<String>, Error> {
    let founders = if config.discovery_srv.is_empty() {
        config.initial_cluster.clone()
    } else {
        retcd_discovery::find(config).await.map_err(Error::refused)?.members
    };
    let others = founders.into_iter().filter(|(name, _)| *name != config.name);
    Ok(others.flat_map(|(_, urls)| urls).map(|url| url.to_string()).collect())
}

fn members_except(members: &[Member], id: MemberId) -> Vec<Member> {
    members.iter().filter(|member| member.id != id).cloned().collect()
}

fn peer_urls_of(members: &[Member]) -> Vec<String> {
    members.iter().flat_map(|member| member.peer_urls.clone()).collect()
}

/// The text of a refused change of members, with the next step.
fn explain(error: &retcd_client::Error) -> String {
    match error.refusal() {
        Some(Refusal::Unhealthy | Refusal::NotEnoughStarted) => {
            format!("{error}; the other voters must have been connected for 5 s, so start any that is down")
        }
        Some(Refusal::TooManyLearners) => format!("{error}; promote or remove another learner"),
        _ => ClusterClient::explain(error),
    }
}
