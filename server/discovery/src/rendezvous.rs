//! The protocol of a discovery service, for both of its APIs. A token states the cluster's size N, and the
//! first N members that register under it form the cluster. A member checks the registrations before it adds
//! its own, so that a wrong setting does not use up a place.

use std::time::Duration;

use retcd_config::{MemberConfig, Url, parse_members};
use retcd_formats::MemberId;
use tokio::time::{Instant, sleep};

use crate::{Error, Founders};

/// How many request timeouts a member waits for a service that it has never reached.
const REQUEST_TIMEOUTS_MAX: u32 = 3;
const PAUSE_FIRST: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(5);

/// The operations on one token at a discovery service.
pub(crate) trait TokenRegistry {
    /// Describes the service for error messages, and so leaves out any secret.
    fn location(&self) -> String;
    /// The text of the token's size key, or `None` if the key does not exist.
    async fn size(&self) -> Result<Option<String>, RegistryError>;
    /// The registrations, oldest first, and the service's index at which they were read.
    async fn list(&self) -> Result<(Vec<Registration>, u64), RegistryError>;
    /// Adds a registration, unless its id is registered already.
    async fn register(&self, own: &Registration) -> Result<(), RegistryError>;
    /// Waits for a change after this index. It may return early, so the caller lists again.
    async fn wait_for_change(&self, after_index: u64) -> Result<(), RegistryError>;
}

#[derive(PartialEq)]
pub(crate) struct Registration {
    /// The member id, in hex.
    pub id: String,
    /// The member's name and peer URLs, as `name=url,name=url`.
    pub value: String,
}

pub(crate) enum RegistryError {
    /// The service could not be reached, or failed. Another attempt may succeed.
    Transient(String),
    /// The settings or the token are wrong, so another attempt would fail too.
    Permanent(String),
}

/// Registers this member and waits until the cluster is complete.
pub(crate) async fn meet(
    registry: &impl TokenRegistry,
    token: &str,
    config: &MemberConfig,
) -> Result<Founders, Error> {
    let mut urls = Vec::from_iter(config.initial_advertise_peer_urls.iter().map(Url::to_string));
    urls.sort();
    let value = Vec::from_iter(urls.iter().map(|url| format!("{}={url}", config.name))).join(",");
    let own = Registration { id: MemberId::derive(&urls, token).to_string(), value };

    let time_max = config.discovery_request_timeout.saturating_mul(REQUEST_TIMEOUTS_MAX);
    let deadline = Instant::now() + time_max.min(Duration::from_secs(3600));
    let mut is_registered = false;
    let mut pause = PAUSE_FIRST;
    loop {
        match step(registry, &own, &config.name, &mut is_registered).await {
            Ok(Some(members)) => return Ok(Founders { members, token: token.to_owned() }),
            Ok(None) => pause = PAUSE_FIRST,
            Err(RegistryError::Permanent(cause)) => {
                return Err(Error(format!("at {}, {cause}", registry.location())));
            }
            // Once this member has registered, the others depend on it, so it retries without a deadline.
            Err(RegistryError::Transient(cause)) if is_registered || Instant::now() + pause < deadline => {
                tracing::warn!(
                    service = registry.location(),
                    cause,
                    "cannot reach the discovery service; trying again"
                );
                pause = PAUSE_MAX.min(pause * 2);
            }
            Err(RegistryError::Transient(cause)) => {
                let location = registry.location();
                return Err(Error(format!(
                    "cannot reach the discovery service at {location}: {cause}; check its address, and that it runs"
                )));
            }
        }
        sleep(pause).await;
    }
}

type MemberUrls = Vec<(String, Vec<Url>)>;

/// Reads the registrations, and then registers this member or waits for a change. Returns the members once
/// the cluster is complete.
async fn step(
    registry: &impl TokenRegistry,
    own: &Registration,
    name: &str,
    is_registered: &mut bool,
) -> Result<Option<MemberUrls>, RegistryError> {
    let size = cluster_size(registry).await?;
    let (mut founders, index) = registry.list().await?;
    founders.truncate(size);
    let members = founders.iter().map(Registration::member).collect::<Result<MemberUrls, _>>()?;

    let position = founders.iter().position(|founder| founder.id == own.id);
    *is_registered |= position.is_some();
    let mut names: Vec<&str> = members.iter().map(|(name, _)| name.as_str()).collect();
    if position.is_none() {
        names.push(name);
    }
    let duplicate = (1..names.len()).find(|&at| names[..at].contains(&names[at])).map(|at| names[at]);
    let refusal = match (position, duplicate) {
        (None, _) if founders.len() == size => {
            format!("the cluster is full, with {size} members; to join it, use `etcdctl member add` instead")
        }
        (Some(at), _) if members[at].0 != name => {
            format!(
                "found duplicate id: {:?} has registered the same peer URLs; give each member its own",
                members[at].0
            )
        }
        (None, Some(name)) => format!("found duplicate name {name:?}; give each member its own --name"),
        (Some(_), Some(name)) => {
            format!("found duplicate name {name:?}; give each its own --name, and use a new token")
        }
        (None, None) => {
            registry.register(own).await?;
            return Ok(None);
        }
        (Some(_), None) if founders.len() == size => return Ok(Some(members)),
        (Some(_), None) => {
            tracing::info!(
                "found-peers" = founders.len(),
                "needed-peers" = size,
                "waiting for peers from discovery service"
            );
            registry.wait_for_change(index).await?;
            return Ok(None);
        }
    };
    Err(RegistryError::Permanent(refusal))
}

async fn cluster_size(registry: &impl TokenRegistry) -> Result<usize, RegistryError> {
    let Some(size) = registry.size().await? else {
        return Err(RegistryError::Permanent(
            "size key not found: the token is unknown or has expired; make one, with the cluster's size"
                .into(),
        ));
    };
    match size.trim().parse::<usize>() {
        Ok(count) if count > 0 => Ok(count),
        _ => Err(RegistryError::Permanent(format!(
            "size key is bad: {size:?} is no number of members; make a new token"
        ))),
    }
}

impl Registration {
    /// Parses the value, which must name exactly one member.
    fn member(&self) -> Result<(String, Vec<Url>), RegistryError> {
        match parse_members(&self.value.replace('&', ",")).map(<[_; 1]>::try_from) {
            Ok(Ok([member])) => Ok(member),
            _ => Err(RegistryError::Permanent(format!(
                "{:?} is registered, and is not like NAME=URL; use a new token",
                self.value
            ))),
        }
    }
}
