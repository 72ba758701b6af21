//! Manages the cluster's version. The leader keeps it at the version of the oldest member, lowers it for a
//! downgrade, and logs the end of a downgrade once every member has followed.

use std::time::Duration;

use futures_util::future::join_all;
use retcd_core::{Cluster, LoggedChange, UNDECIDED_VERSION};
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::logpb::{SetDowngrade, SetVersion};
use retcd_formats::{EtcdVersion, Term, Version};
use retcd_peer::PeerClient;

use super::next_turn_as_leader;
use crate::runtime::MemberHandle;

const INTERVAL: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct VersionMonitor {
    pub handle: MemberHandle,
    pub queries: PeerClient,
}

impl VersionMonitor {
    /// Updates the cluster's version while this member leads, periodically and after each change of leader.
    pub async fn decide(self) {
        let mut leader = self.handle.leader_changes();
        loop {
            // A new leader may not yet have applied the last decision.
            if let Some(term) = self.handle.shared.leading_term()
                && self.handle.linearize().await.is_ok()
            {
                self.update_cluster_version(term).await;
            }
            if let Ok(Err(_stopped)) = tokio::time::timeout(INTERVAL, leader.changed()).await {
                return;
            }
        }
    }

    async fn update_cluster_version(&self, term: Term) {
        let cluster = self.handle.state().cluster.clone();
        let own = self.handle.announced_version().version();
        let oldest = self.peer_versions().await.map(|peers| peers.into_iter().fold(own, Version::min));
        let Some(next) = next_version(&cluster, oldest) else { return };
        match cluster.membership.version {
            None => {
                tracing::info!("cluster-version" = %next, "setting up initial cluster version using v3 API")
            }
            Some(from) => tracing::info!(%from, to = %next, "updating cluster version using v3 API"),
        }
        let request = AdminRequest::ClusterVersionSet(SetVersion { version: next.to_string() });
        let is_applied = self.propose(request, term).await;
        if is_applied {
            tracing::info!("cluster-version" = %next, "cluster version is updated");
        }
    }

    /// While this member leads, ends a downgrade once every member announces the target version.
    pub async fn end_downgrades(self, interval: Duration) {
        loop {
            let term = next_turn_as_leader(&self.handle, interval).await;
            let Some(target) = self.handle.state().cluster.downgrade_target() else { continue };
            let is_done = self.handle.announced_version().version() == target
                && self
                    .peer_versions()
                    .await
                    .is_some_and(|peers| peers.iter().all(|version| *version == target));
            if is_done {
                tracing::info!("cluster-version" = %target, "the cluster has been downgraded");
                self.propose(AdminRequest::DowngradeSet(SetDowngrade::default()), term).await;
            }
        }
    }

    /// Warns, once for each newer version, when this member acts as an older etcd than one of its peers.
    pub async fn warn_if_holding_back(self) {
        let mut warned_of = None;
        loop {
            let own = self.handle.announced_version();
            let newest = self
                .peer_versions()
                .await
                .and_then(|peers| peers.into_iter().max())
                .and_then(EtcdVersion::of);
            let is_downgrading = self.handle.state().cluster.downgrade_target().is_some();
            if let Some(newer) = newest
                && newer > own
                && warned_of != Some(newer)
                && !is_downgrading
            {
                warned_of = Some(newer);
                tracing::warn!(
                    "this member acts as etcd {own}, and so keeps the cluster from moving to {newer}; to let it, \
                     restart with --etcd-version={newer}, after which etcd {own} cannot take this data dir back"
                );
            }
            let pause = if self.handle.shared.leader().is_some() { 15 * INTERVAL } else { INTERVAL };
            tokio::time::sleep(pause).await;
        }
    }

    /// Asks the peers for their versions. Returns `None` unless every peer answers.
    async fn peer_versions(&self) -> Option<Vec<Version>> {
        let peers = self.handle.peers();
        let answers = join_all(peers.iter().map(|peer| self.queries.versions(&peer.peer_urls))).await;
        for (peer, answer) in peers.iter().zip(&answers) {
            if let Err(error) = answer {
                tracing::warn!("remote-member-id" = %peer.id, %error, "failed to get version");
            }
        }
        answers.into_iter().map(|answer| answer.ok()?.etcdserver.parse().ok()).collect()
    }

    /// Proposes a request as the leader of `term`, and returns whether it was applied. If not, a later round
    /// tries again.
    async fn propose(&self, request: AdminRequest, term: Term) -> bool {
        let outcome = self.handle.propose_as_leader(LoggedChange::Admin(request), term).await;
        if let Err(error) = &outcome {
            tracing::warn!(%error, "failed to update cluster version");
        }
        outcome.is_ok()
    }
}

/// The version that the leader should set for the cluster, if any. `oldest` is the version of the oldest
/// member, or `None` unless all have answered.
fn next_version(cluster: &Cluster, oldest: Option<Version>) -> Option<Version> {
    // No member could go on with a version that it does not know.
    let known = |version: &Version| EtcdVersion::of(*version).is_some();
    match (cluster.membership.version, cluster.downgrade_target()) {
        (None, _) => Some(oldest.filter(known).unwrap_or(UNDECIDED_VERSION)),
        (Some(_), Some(target)) => {
            let allowed = cluster.version().and_then(EtcdVersion::downgrade_target).map(EtcdVersion::version);
            oldest.and(allowed).filter(|allowed| *allowed == target)
        }
        (Some(current), None) => oldest.filter(|oldest| *oldest > current && known(oldest)),
    }
}
