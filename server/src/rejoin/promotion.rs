//! The last step of a rejoin: the new learner asks for its own promotion. Only the leader knows whether a
//! learner has enough of the log, so the learner asks until the leader agrees.

use std::time::Duration;

use super::survey;
use crate::cluster_client::ClusterClient;
use crate::runtime::MemberHandle;

const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// Returns once this member has applied its promotion, whoever asked for that.
pub async fn become_voter(handle: &MemberHandle, cluster_client: &ClusterClient) {
    while handle.is_learner() {
        if let Err(cause) = ask_for_promotion(handle, cluster_client).await {
            tracing::warn!(cause, "waiting to be promoted");
            tokio::time::sleep(RETRY_PAUSE).await;
            continue;
        }
        // The promotion is committed, so this member has applied it once it has caught up.
        _ = handle.linearize().await;
    }
}

async fn ask_for_promotion(handle: &MemberHandle, cluster_client: &ClusterClient) -> Result<(), String> {
    let peers = handle.peers();
    let voter = survey::connect_to_voter(cluster_client, handle.shared.identity.cluster, &peers).await?;
    voter.client.member_promote(handle.id().0).await.map_err(|error| ClusterClient::explain(&error))?;
    Ok(())
}
