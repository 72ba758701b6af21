//! The member list that a proxy gives to its clients. It names proxies instead of members, so that a client
//! which takes its endpoints from the list keeps using proxies. With `--resolver-prefix`, each proxy
//! registers itself in the cluster and lists all that have done so.

use std::time::Duration;

use retcd_client::naming::{Instance, Registry};
use retcd_client::pb::{Member, MemberListResponse};
use retcd_client::recipes::Session;
use retcd_client::{Client, Result};
use serde_json::{Value, json};

use super::GrpcProxy;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub(super) struct ProxyMembers {
    client: Client,
    own: Instance,
    /// The registry of proxies, and the time to live of this registration in seconds.
    registry: Option<(Registry, i64)>,
}

impl ProxyMembers {
    pub fn new(client: &Client, flags: &GrpcProxy) -> ProxyMembers {
        let mut own = Instance::new(&flags.advertise_client_url);
        // etcd's proxies expect JSON within a string here.
        own.metadata =
            json!({"name": rustix::system::uname().nodename().to_string_lossy()}).to_string().into();
        let registry = flags.resolver_prefix.as_ref().map(|prefix| Registry::new(client, prefix));
        ProxyMembers { client: client.clone(), own, registry: registry.zip(Some(flags.resolver_ttl)) }
    }

    /// A proxy that advertises no address leaves the member list to the cluster.
    pub fn is_advertised(&self) -> bool {
        !self.own.address.is_empty()
    }

    pub async fn list(&self) -> Result<MemberListResponse> {
        let members = match &self.registry {
            Some((registry, _)) => registry.list().await?.values().map(member).collect(),
            None => vec![member(&self.own)],
        };
        Ok(MemberListResponse { header: Some(Default::default()), members })
    }

    /// Registers this proxy, and does so again whenever its lease expires. Returns at once if there is no
    /// registry.
    pub async fn stay_registered(&self) {
        while let Some((registry, ttl_secs)) = &self.registry {
            let register = async {
                let session = Session::new(&self.client, *ttl_secs).await?;
                registry.add(&self.own.address, &self.own, Some(session.lease())).await?;
                Result::<Session>::Ok(session)
            };
            match register.await {
                Ok(session) => {
                    tracing::info!(address = self.own.address, "registered this proxy");
                    session.expired().await;
                }
                Err(error) => tracing::warn!(%error, "cannot register this proxy; trying again"),
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

fn member(proxy: &Instance) -> Member {
    let metadata: Value =
        serde_json::from_str(proxy.metadata.as_str().unwrap_or_default()).unwrap_or_default();
    let name = metadata["name"].as_str().unwrap_or_default().to_owned();
    Member { name, client_ur_ls: vec![proxy.address.clone()], ..Member::default() }
}
