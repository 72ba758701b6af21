//! The protocol of a discovery service, whichever API it has.

use std::time::Duration;

use retcd_config::{Config, Url, parse_members};
use retcd_formats::MemberId;
use tokio::time::{Instant, sleep};

use crate::{Error, Founders};

/// How many request timeouts a member waits for a service that it has never reached.
const REQUEST_TIMEOUTS_MAX: u32 = 3;
const PAUSE_FIRST: Duration = Duration::from_millis(100);
const PAUSE_MAX: Duration = Duration::from_secs(5);

/// One token at a service.
pub(crate) trait TokenRegistry {
    /// For messages, so without any secret.
    fn location(&self) -> String;
    async fn size(&self) -> Result<Option<String>, RegistryError>;
    /// In the order of registration, with the index that the list is as of.
    async fn list(&self) -> Result<(Vec<Registration>, u64), RegistryError>;
    /// Does nothing if the id is there already.
    async fn register(&self, own: &Registration) -> Result<(), RegistryError>;
    /// May return early.
    async fn wait_for_change(&self, after_index: u64) -> Result<(), RegistryError>;
}

#[derive(PartialEq)]
pub(crate) struct Registration {
    /// In hex.
    pub id: String,
    /// `name=url,name=url`
    pub value: String,
}

pub(crate) enum RegistryError {
    Transient(String),
    Permanent(String),
}

pub(crate) async fn meet(
    registry: &impl TokenRegistry,
    token: &str,
    config: &Config,
) -> Result<Founders, Error> {
    let mut urls = Vec::from_iter(config.initial_advertise_peer_urls.iter().map(Url::to_string));
    urls.sort();
    let value = Vec::from_iter(urls.iter().map(|url| format!("{}={url}", config.name))).join(",");
    let own = Registration { id: MemberId::derive(&urls, token).to_string(), value };

    let deadline = Instant::now()
        + config
            .discovery_request_timeout
            .saturating_mul(REQUEST_TIMEOUTS_MAX)
            .min(Duration::from_secs(3600));
    let (mut is_registered, mut pause) = (false, PAUSE_FIRST);
    loop {
        match step(registry, &own, &config.name, &mut is_registered).await {
            Ok(Some(members)) => return Ok(Founders { members, token: token.to_owned() }),
            Ok(None) => pause = PAUSE_FIRST,
            Err(RegistryError::Permanent(cause)) => {
                return Err(Error(format!("at {}, {cause}", registry.location())));
            }
            // Once it has registered, the others count on it.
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
                    "cannot reach the discovery service at {place}: {cause}; check its address, and that it runs"
                )));
            }
        }
        sleep(pause).await;
    }
}

type MemberUrls = Vec<(String, Vec<Url>)>;

/// Looks, and then registers or waits. It looks first so that a mistake does not use up a place.
async fn step(
    registry: &impl TokenRegistry,
    own: &Registration,
    name: &str,
    is_registered: &mut bool,
) -> Result<Option<MemberUrls>, RegistryError> {
    let size = registry.size().await?.ok_or_else(|| {
        RegistryError::Permanent(
            "size key not found: the token is unknown or has expired; make one, with the cluster's size"
                .into(),
        )
    })?;
    let size = size.trim().parse().ok().filter(|size| *size > 0).ok_or_else(|| {
        RegistryError::Permanent(format!(
            "size key is bad: {size:?} is no number of members; make a new token"
        ))
    })?;
    let (mut founders, index) = registry.list().await?;
    founders.truncate(size);
    let members = founders.iter().map(Registration::member).collect::<Result<MemberUrls, _>>()?;

    let position = founders.iter().position(|founder| founder.id == own.id);
    *is_registered |= position.is_some();
    let names =
        Vec::from_iter(members.iter().map(|(name, _)| &**name).chain(position.is_none().then_some(name)));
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
        (None, None) => return registry.register(own).await.map(|()| None),
        (Some(_), None) if founders.len() == size => return Ok(Some(members)),
        (Some(_), None) => {
            tracing::info!(
                "found-peers" = founders.len(),
                "needed-peers" = size,
                "waiting for peers from discovery service"
            );
            return registry.wait_for_change(index).await.map(|()| None);
        }
    };
    Err(RegistryError::Permanent(refusal))
}

impl Registration {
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
