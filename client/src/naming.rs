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
//! let registry = Registry::new(&client, "services/greeter");
//! let session = Session::new(&client, 10).await?;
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
use tokio::sync::mpsc;
use tonic::transport::channel::Change;
use tonic::transport::{Channel, Endpoint};

use crate::backoff::Backoff;
use crate::pb::{Event, KeyValue, event::EventType};
use crate::{Answers, Client, Delete, Keys, Put, Refusal, Result, Txn, Watch, Watcher};

const CHANGES_QUEUED_MAX: usize = 1024;

/// The instances of one service, each under the key `SERVICE/NAME`.
#[derive(Clone, Debug)]
pub struct Registry {
    /// A client whose namespace is `SERVICE/`.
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
    /// An instance without metadata.
    pub fn new(address: impl Into<String>) -> Instance {
        Instance { address: address.into(), metadata: serde_json::Value::Null }
    }
}

impl Registry {
    /// The registry of one service. The Go client resolves the same service as `etcd:///SERVICE`.
    pub fn new(client: &Client, service: &str) -> Registry {
        Registry { client: client.namespace(format!("{service}/")) }
    }

    /// Registers an instance. If a lease is given, the instance is removed when that ends.
    pub async fn add(&self, name: &str, instance: &Instance, lease: Option<i64>) -> Result<()> {
        self.update([(name, Some(instance))], lease).await
    }

    /// Removes an instance.
    pub async fn remove(&self, name: &str) -> Result<()> {
        self.update([(name, None)], None).await
    }

    /// Adds some instances and removes those given as `None`, atomically.
    pub async fn update<'a>(
        &self,
        changes: impl IntoIterator<Item = (&'a str, Option<&'a Instance>)>,
        lease: Option<i64>,
    ) -> Result<()> {
        let mut txn = Txn::new();
        for (name, instance) in changes {
            txn = match instance {
                Some(Instance { address, metadata }) => {
                    let record = serde_json::json!({"Op": 0, "Addr": address, "Metadata": metadata});
                    txn.then(Put::new(name, record.to_string()).lease(lease.unwrap_or(0)))
                }
                None => txn.then(Delete::new(name)),
            };
        }
        self.client.send(txn).await.map(drop)
    }

    /// The instances now. Keys whose value is not an instance are skipped.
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
                        apply_events(&mut instances, &answer.events);
                        (instances, watcher)
                    }
                    Err(error) if error.refusal() == Some(Refusal::Compacted) => registry.follow().await?,
                    Err(error) => return Err(error),
                },
            };
            Ok(Some((instances.clone(), (registry, Some((instances, watcher))))))
        }))
    }

    /// A tonic channel that balances over the instances as they come and go. `locate` says how to connect to
    /// one, or returns `None` to skip it. While the registry cannot be read, the last list is used.
    pub fn channel(&self, locate: impl Fn(&Instance) -> Option<Endpoint> + Send + Sync + 'static) -> Channel {
        let (channel, changes) = Channel::balance_channel(CHANGES_QUEUED_MAX);
        let registry = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = changes.closed() => {}
                () = registry.send_changes(&locate, &changes) => {}
            }
        });
        channel
    }

    /// Tells a channel's balancer of every change to the instances. It never returns.
    async fn send_changes(
        &self,
        locate: &impl Fn(&Instance) -> Option<Endpoint>,
        changes: &mpsc::Sender<Change<String, Endpoint>>,
    ) {
        let mut known = Instances::new();
        let mut backoff = Backoff::new();
        let mut lists = self.watch();
        loop {
            match lists.message().await {
                Ok(Some(listed)) => {
                    for change in changes_between(&known, &listed, locate) {
                        _ = changes.send(change).await;
                    }
                    known = listed;
                }
                ended => {
                    tracing::warn!(error = ?ended.err(), "cannot follow a service's instances");
                    backoff.pause().await;
                    lists = self.watch();
                }
            }
        }
    }

    /// Lists the instances, and watches for changes from that revision on.
    async fn follow(&self) -> Result<(Instances, Watcher)> {
        let found = self.client.get(Keys::all()).await?;
        let watch = Watch::new(Keys::all()).start_revision(found.header.unwrap_or_default().revision + 1);
        Ok((found.kvs.iter().filter_map(parse).collect(), self.client.watch(watch).await?))
    }
}

fn apply_events(instances: &mut Instances, events: &[Event]) {
    for event in events {
        let Some(pair) = &event.kv else { continue };
        instances.remove(&*String::from_utf8_lossy(&pair.key));
        if event.r#type() == EventType::Put
            && let Some((name, instance)) = parse(pair)
        {
            instances.insert(name, instance);
        }
    }
}

/// The changes that turn `known` into `listed`. An instance that has changed is removed and inserted again.
fn changes_between(
    known: &Instances,
    listed: &Instances,
    locate: &impl Fn(&Instance) -> Option<Endpoint>,
) -> Vec<Change<String, Endpoint>> {
    let mut changes = Vec::new();
    for (name, old) in known {
        if listed.get(name) != Some(old) {
            changes.push(Change::Remove(name.clone()));
        }
    }
    for (name, new) in listed {
        if known.get(name) != Some(new)
            && let Some(endpoint) = locate(new)
        {
            changes.push(Change::Insert(name.clone(), endpoint));
        }
    }
    changes
}

fn parse(pair: &KeyValue) -> Option<(String, Instance)> {
    Some((String::from_utf8_lossy(&pair.key).into_owned(), serde_json::from_slice(&pair.value).ok()?))
}
