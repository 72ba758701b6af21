//! The last step of a start: the member publishes its name and client URLs through the Raft log.
//!
//! Once it has applied that entry, it has caught up with its cluster and may serve clients.

use retcd_config::MemberConfig;
use retcd_core::LoggedChange;
use retcd_formats::logpb::SetMemberAttributes;
use retcd_formats::logpb::logged_request::AdminRequest;
use retcd_formats::{Attributes, Refusal};

use super::MemberHandle;

/// Proposes this member's name and client URLs, again and again, until they are applied. A fenced member
/// first waits to be healed. A member without peers also waits for the cluster to have a version.
pub async fn publish(handle: &MemberHandle, config: &MemberConfig) -> Result<(), Refusal> {
    let mut client_urls: Vec<_> = config.advertise_client_urls.iter().map(ToString::to_string).collect();
    client_urls.sort();
    let attributes = Some(Attributes { name: config.name.clone(), client_urls: client_urls.clone() }.into());
    let request =
        AdminRequest::MemberAttributesSet(SetMemberAttributes { member_id: handle.id().0, attributes });
    let is_published = |state: &retcd_core::AppliedState| state.cluster.member(handle.id()).is_some();
    loop {
        handle.wait_until_unfenced().await?;
        // A forwarded proposal is lost if the leader fails, so this does not wait for the whole request
        // timeout.
        let proposal = handle.propose_as_root(LoggedChange::Admin(request.clone()));
        match tokio::time::timeout(2 * handle.election_timeout, proposal).await {
            Ok(Ok(_)) if is_published(&handle.state()) => break,
            Ok(Err(Refusal::Stopped)) => return Err(Refusal::Stopped),
            _ if handle.shared.leader().is_none() => {
                tracing::warn!(
                    "local-member-id" = %handle.id(),
                    error = "no leader yet; a majority of the members must be running",
                    "failed to publish local member to cluster through raft"
                );
                _ = handle.wait_for_leader().await;
            }
            _ => {
                // The member is catching up, and more entries would only delay that. So it waits until it
                // has.
                _ = handle.linearize().await;
            }
        }
    }
    tracing::info!(
        "local-member-id" = %handle.id(),
        "local-member-attributes" = format!("{{Name:{} ClientURLs:[{}]}}", config.name, client_urls.join(" ")),
        "cluster-id" = %handle.shared.identity.cluster,
        "published local member to cluster through raft"
    );
    if handle.peers().is_empty() {
        handle.wait_until(|state| state.cluster.membership.version.is_some()).await?;
    }
    Ok(())
}
