//! How the founders of a cluster find each other at their first start. Internal to retcd.
//!
//! DNS simply lists them. At a discovery service each registers under a token, and the first N to do so
//! are the cluster. That protocol is the same over etcd's v2 and v3 APIs. [`Service`] is a v2 one.
//!
//! ```no_run
//! # async fn example(config: &retcd_config::Config) -> Result<(), retcd_discovery::Error> {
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

use retcd_config::{Config, Url};

pub use self::service::Service;

/// What `--initial-cluster` and `--initial-cluster-token` would have said.
pub struct Founders {
    pub members: Vec<(String, Vec<Url>)>,
    pub token: String,
}

/// The text names the cause and the next step.
#[derive(Debug, thiserror::Error)]
#[error("discovery failed: {0}")]
pub struct Error(String);

/// By whichever method the settings name. At a service this registers, and waits for the others.
pub async fn find(config: &Config) -> Result<Founders, Error> {
    if !config.discovery_srv.is_empty() {
        srv::find(config).await
    } else if !config.discovery_endpoints.is_empty() {
        rendezvous::meet(&v3::V3Registry::new(config)?, &config.discovery_token, config).await
    } else {
        rendezvous::meet(&v2::V2Registry::new(config)?, &config.discovery, config).await
    }
}

/// Where the keys of all tokens are, in either version.
const REGISTRY: &str = "/_etcd/registry";
