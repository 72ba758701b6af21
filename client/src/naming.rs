//! A registry of the instances of a service, in the format of the Go client's `naming` package.
//!
//! ```
//! use retcd_client::naming::{Instance, Registry};
//! use retcd_client::recipes::Session;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let member = retcd_server::embed::Server::temporary().await?;
//! # let client = member.client();
//! // A server is listed for as long as it lives.
//! let (registry, session) = (Registry::new(&client, "services/greeter"), Session::new(&client, 10).await?);
//! registry.add("a", &Instance::new("127.0.0.1:50051"), Some(session.lease())).await?;
//! assert_eq!(registry.list().await?["a"].address, "127.0.0.1:50051");
//!
//! // Its callers give this to a tonic client.
//! let channel = registry.channel(|instance| format!("http://{}", instance.address).parse().ok());
//! # Ok(()) }
//! ```

use std::collections::BTreeMap;

use futures_util::stream;
use serde::{Deserialize, Serialize};
use tonic::transport::channel::Change;
use tonic::transport::{Channel, Endpoint};

use crate::pb::{KeyValue, event::EventType};
use crate::retry::Backoff;
use crate::{Answers, Client, Delete, Keys, Put, Refusal, Result, Txn, Watch, Watcher};

const CHANGES_QUEUED_MAX: usize = 1024;

/// The instances of one service, each under the key `SERVICE/NAME`.
#[derive(Clone, Debug)]
pub struct Registry {
    /// In the service's namespace.
    client: Client,
}

/// Where one instance of a service is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Instance {
    /// Usually `host:port`.
    #[serde(rename = "Addr")]
    pub address: String,
    /// Anything that helps to choose among instances.
    #[serde(rename = "Metadata", default)]
    pub metadata: serde_json::Value,
}

/// Instances by name.
pub type Instances = BTreeMap<String, Instance>;

impl Instance {
    /// One without metadata.
    pub fn new(address: impl Into<String>) -> Instance {
        Instance { address: address.into(), metadata: serde_json::Value::Null }
    }
}

impl Registry {
    /// The Go client resolves the same service as `etcd:///SERVICE`.
    pub fn new(client: &Client, service: &str) -> Registry {
        Registry { client: client.namespace(format!("{service}/")) }
    }

    /// Lists an instance, until the lease ends if one is given.
    pub async fn add(&self, name: &str, instance: &Instance, lease: Option<i64>) -> Result<()> {
        self.update([(name, Some(instance))], lease).await
    }

    /// Takes an instance off the list.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.update([(name, None)], None).await
    }

    /// Adds some instances and removes those given as `None`, atomically.
    pub async fn update<'a>(
        &self,
        changes: impl IntoIterator<Item = (&'a str, Option<&'a Instance>)>,
        lease: Option<i64>,
    ) -> Result<()> {
        let txn = changes.into_iter().fold(Txn::new(), |txn, (name, instance)| match instance {
            Some(Instance { address, metadata }) => {
                let record = serde_json::json!({"Op": 0, "Addr": address, "Metadata": metadata});
                txn.then(Put::new(name, record.to_string()).lease(lease.unwrap_or(0)))
            }
            None => txn.then(Delete::new(name)),
        });
        self.client.send(txn).await.map(drop)
    }

    /// The instances now. Keys whose value is not an instance are passed over.
    pub async fn list(&self) -> Result<Instances> {
        Ok(self.client.get(Keys::all()).await?.kvs.iter().filter_map(parse).collect())
    }

    /// The instances now, and after each change.
    pub fn watch(&self) -> Answers<Instances> {
        let start = (self.clone(), None::<(Instances, Watcher)>);
        Answers::new(stream::try_unfold(start, |(registry, following)| async move {
            let (instances, watcher) = match following {
                None => registry.follow().await?,
                Some((mut instances, mut watcher)) => match watcher.message().await {
                    Ok(answer) => {
                        for event in &answer.events {
                            let Some(pair) = &event.kv else { continue };
                            instances.remove(&*String::from_utf8_lossy(&pair.key));
                            instances
                                .extend((event.r#type() == EventType::Put).then(|| parse(pair)).flatten());
                        }
                        (instances, watcher)
                    }
                    Err(error) if error.refusal() == Some(Refusal::Compacted) => registry.follow().await?,
                    Err(error) => return Err(error),
                },
            };
            Ok(Some((instances.clone(), (registry, Some((instances, watcher))))))
        }))
    }

    /// A tonic channel that balances over the instances as they come and go. `locate` says how to
    /// connect to one, or passes it over. While the registry cannot be read, the last list is used.
    pub fn channel(&self, locate: impl Fn(&Instance) -> Option<Endpoint> + Send + Sync + 'static) -> Channel {
        let (channel, changes) = Channel::balance_channel(CHANGES_QUEUED_MAX);
        let registry = self.clone();
        tokio::spawn(async move {
            let resolve =
                async {
                    let (mut known, mut backoff, mut lists) =
                        (Instances::new(), Backoff::new(), registry.watch());
                    loop {
                        match lists.message().await {
                            Ok(Some(listed)) => {
                                let gone = known.iter().filter(|(name, old)| listed.get(*name) != Some(old));
                                let mut batch: Vec<_> =
                                    gone.map(|(name, _)| Change::Remove(name.clone())).collect();
                                let come = listed.iter().filter(|(name, new)| known.get(*name) != Some(new));
                                batch.extend(come.filter_map(|(name, new)| {
                                    Some(Change::Insert(name.clone(), locate(new)?))
                                }));
                                for change in batch {
                                    _ = changes.send(change).await;
                                }
                                known = listed;
                            }
                            ended => {
                                tracing::warn!(error = ?ended.err(), "cannot follow a service's instances");
                                backoff.pause().await;
                                lists = registry.watch();
                            }
                        }
                    }
                };
            tokio::select! {
                () = changes.closed() => {}
                () = resolve => {}
            }
        });
        channel
    }

    async fn follow(&self) -> Result<(Instances, Watcher)> {
        let found = self.client.get(Keys::all()).await?;
        let watch = Watch::new(Keys::all()).start_revision(found.header.unwrap_or_default().revision + 1);
        Ok((found.kvs.iter().filter_map(parse).collect(), self.client.watch(watch).await?))
    }
}

fn parse(pair: &KeyValue) -> Option<(String, Instance)> {
    Some((String::from_utf8_lossy(&pair.key).into_owned(), serde_json::from_slice(&pair.value).ok()?))
}
