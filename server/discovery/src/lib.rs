//! How the founders of a cluster find each other at their first start. Internal to retcd.
//!
//! With DNS discovery (`srv`), SRV records list the members. With a discovery service, each member registers
//! under a token, and the first N to do so form the cluster. That protocol (`rendezvous`) is the same over
//! etcd's v2 and v3 APIs, which `v2` and `v3` speak. [`V2DiscoveryService`] is the server side of the v2
//! protocol.
//!
//! ```no_run
//! # async fn example(config: &retcd_config::MemberConfig) -> Result<(), retcd_discovery::Error> {
//! for (name, peer_urls) in retcd_discovery::find(config).await?.members {
//!     println!("{name} is at {peer_urls:?}");
//! }
//! # Ok(()) }
//! ```

mod rendezvous;
mod service;
mod srv;
mod v2;
mod v3;

use retcd_config::{MemberConfig, Url};

pub use self::service::V2DiscoveryService;

/// The result of discovery, which takes the place of `--initial-cluster` and `--initial-cluster-token`.
pub struct Founders {
    pub members: Vec<(String, Vec<Url>)>,
    pub token: String,
}

/// Why discovery failed. The text names the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error("discovery failed: {0}")]
pub struct Error(String);

/// Finds the first members by the method that the settings name. With a discovery service, this registers the
/// member and waits for the others.
pub async fn find(config: &MemberConfig) -> Result<Founders, Error> {
    if !config.discovery_srv.is_empty() {
        srv::find(config).await
    } else if !config.discovery_endpoints.is_empty() {
        rendezvous::meet(&v3::V3Registry::new(config)?, &config.discovery_token, config).await
    } else {
        rendezvous::meet(&v2::V2Registry::new(config)?, &config.discovery, config).await
    }
}

/// The prefix of the keys of all tokens, in both the v2 and the v3 API.
const REGISTRY: &str = "/_etcd/registry";
