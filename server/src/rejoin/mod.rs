//! `--rejoin`: a member whose data is lost replaces itself. It removes its old id, adds a learner, sets the
//! old files aside, joins as that learner, and is promoted once it has caught up.
//!
//! It never founds a cluster, never deletes the member's files, and changes nothing until a quorum has shown
//! that it can do without the old id. Each step is recorded before it is taken, so any start can resume.
//!
//! `decision` chooses each step from what `old_dir`, `record` and `survey` know. `replacement` takes the
//! steps up to the join, with `set_aside`, and `promotion` takes the last one.

mod decision;
mod old_dir;
mod promotion;
mod record;
mod replacement;
mod set_aside;
mod survey;

use std::sync::Arc;

use retcd_config::MemberConfig;
use retcd_core::FatalError;
use retcd_peer::PeerClient;

pub use self::old_dir::proves_damage;
use self::record::RejoinRecord;
use self::replacement::SelfReplacement;
use crate::Error;
use crate::bootstrap::{self, OpenedDataDir, Recovered, blocking};
use crate::cluster_client::ClusterClient;
use crate::error::ErrorCause;
use crate::runtime::MemberHandle;

/// The steps of a member's life in which a rejoin has a part. Without `--rejoin` they begin none.
#[derive(Clone)]
pub struct Rejoiner {
    config: Arc<MemberConfig>,
    cluster_client: ClusterClient,
}

/// What a start has found in the data dir.
pub enum DataDirState {
    Usable(Box<OpenedDataDir>),
    /// The member must replace itself, for this reason.
    Lost(String),
}

impl Rejoiner {
    pub fn new(config: &MemberConfig, cluster_client: &ClusterClient) -> Rejoiner {
        Rejoiner { config: Arc::new(config.clone()), cluster_client: cluster_client.clone() }
    }

    /// Reads and checks the data dir, and changes nothing.
    pub async fn open_data_dir(&self) -> Result<DataDirState, Error> {
        if self.config.rejoin && self.is_under_way().await? {
            return Ok(DataDirState::Lost("an earlier start has begun to replace this member".to_owned()));
        }
        match OpenedDataDir::new(&self.config).await {
            Ok(opened) if self.config.rejoin && opened.is_empty() => {
                Ok(DataDirState::Lost("the data dir holds no member".to_owned()))
            }
            Ok(opened) => Ok(DataDirState::Usable(Box::new(opened))),
            Err(error) if self.is_cured_by_rejoin(&error) => Ok(DataDirState::Lost(error.to_string())),
            Err(error) => Err(error),
        }
    }

    /// Recovers the member from its files, or replaces it. That waits, for however long, until the cluster
    /// allows it. `config` has the results of any discovery.
    pub async fn recover(
        &self,
        state: DataDirState,
        config: &MemberConfig,
        queries: &PeerClient,
    ) -> Result<Recovered, Error> {
        let cause = match state {
            DataDirState::Lost(cause) => cause,
            // Some damage shows only once the db is loaded and the log is replayed.
            DataDirState::Usable(opened) => match opened.recover(None, config, queries).await {
                Err(error) if self.is_cured_by_rejoin(&error) => error.to_string(),
                outcome => return outcome,
            },
        };
        tracing::warn!(cause, "this member's data is lost; replacing the member, as --rejoin asks");
        let replacement = SelfReplacement::prepare(config, queries, &self.cluster_client, &cause).await?;
        let origin = Box::pin(replacement.run()).await?;
        let emptied = OpenedDataDir::new(config).await?;
        emptied.recover(Some(origin), config, queries).await
    }

    /// The error with which a running member ends. If its log has lost acknowledged entries, that is
    /// recorded: the files look sound, and another leader would not notice the loss.
    pub fn note_failure(&self, handle: &MemberHandle, fatal: FatalError) -> Error {
        let FatalError::LogWentBack { commit, last, .. } = fatal else { return fatal.into() };
        if !self.config.rejoin {
            return fatal.into();
        }
        match self.record_lost_log(handle) {
            Ok(()) => ErrorCause::MustRejoin { commit, last }.into(),
            Err(error) => {
                tracing::warn!(%error, "cannot record that this member must be replaced");
                fatal.into()
            }
        }
    }

    /// Has a member that has caught up promoted, if a rejoin still owes that, and ends the rejoin. This does
    /// not depend on `--rejoin`, which may have been given for one start only.
    pub async fn finish(self, handle: MemberHandle) {
        if let Err(error) = self.try_finish(&handle).await {
            tracing::warn!(%error, "cannot finish rejoining the cluster; the next start tries again");
        }
    }

    async fn try_finish(&self, handle: &MemberHandle) -> Result<(), Error> {
        let dir = bootstrap::data_dir(&self.config);
        let read_from = dir.clone();
        let Some(record) = blocking(move || RejoinRecord::load(&read_from)).await? else { return Ok(()) };
        let has_rejoined = record.new == Some(handle.id());
        if has_rejoined && record.owes_promotion {
            promotion::become_voter(handle, &self.cluster_client).await;
        }
        blocking(move || RejoinRecord::remove(&dir)).await?;
        if has_rejoined {
            tracing::info!(
                "local-member-id" = %handle.id(),
                "is-learner" = handle.is_learner(),
                "finished rejoining the cluster"
            );
        }
        Ok(())
    }

    fn is_cured_by_rejoin(&self, error: &Error) -> bool {
        self.config.rejoin && error.as_fatal().is_some_and(proves_damage)
    }

    /// Whether a rejoin has given up the files in the data dir, and has not yet made new ones.
    async fn is_under_way(&self) -> Result<bool, Error> {
        let dir = bootstrap::data_dir(&self.config);
        blocking(move || {
            let Some(record) = RejoinRecord::load(&dir)? else { return Ok(false) };
            let logged = old_dir::logged_identity(&dir)?;
            Ok(logged.is_none_or(|logged| record.lost_log == Some(logged.member)))
        })
        .await
    }

    /// Writes on the caller's thread, so that cancelling the caller cannot lose the record.
    fn record_lost_log(&self, handle: &MemberHandle) -> Result<(), FatalError> {
        let dir = bootstrap::data_dir(&self.config);
        let identity = handle.shared.identity;
        let mut record = RejoinRecord::for_log(&dir, Some(identity))?;
        record.other_peer_urls = handle.peers().into_iter().flat_map(|peer| peer.peer_urls).collect();
        record.save(&dir)
    }
}
