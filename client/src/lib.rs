//! An async client for etcd 3.4 and later, and for retcd. It runs on tokio.
//!
//! ```
//! use retcd_client::{Compare, Get, Keys, Put, Txn, Watch};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let member = retcd_server::embed::Server::temporary().await?;
//! # let endpoint = &member.client_urls()[0];
//! let client = retcd_client::Client::connect([endpoint]).await?;
//! let mut changes = client.watch(Watch::new(Keys::prefix("fruit/"))).await?;
//!
//! client.put("fruit/apple", "red").await?;
//! let swap = Txn::new().when(Compare::value("fruit/apple").equals("red")).then(Put::new("fruit/apple", "green"));
//! assert!(client.send(swap).await?.succeeded);
//!
//! let found = client.send(Get::new(Keys::prefix("fruit/")).limit(10)).await?;
//! assert_eq!(found.kvs[0].value, "green");
//! assert_eq!(changes.message().await?.events[0].kv.as_ref().unwrap().value, "red");
//! # Ok(()) }
//! ```
//!
//! # When members fail
//!
//! A [`Client`] keeps a connection to each endpoint, and spreads calls over those that are up. A fenced
//! member gets calls only while no other serves. It gives its status, and any call that it refuses is sent
//! again.
//!
//! | | After a lost connection or leader |
//! |---|---|
//! | Reads and lease renewals | Are sent again, until the [timeout](Builder::timeout) |
//! | Writes | Are sent again only if they cannot have been applied. Otherwise see [`Error::is_indefinite`] |
//! | [Watches](Watcher) | Go on at another member, with no event lost or repeated |
//!
//! An expired token is replaced by logging in again.
//!
//! [`recipes`] has locks, elections, barriers, queues and transactional memory; [`naming`] has a service
//! registry that tonic can balance over.

#![warn(missing_docs)]

pub mod naming;
pub mod recipes;

mod admin;
mod answers;
mod backoff;
mod builder;
mod client;
mod error;
mod keys;
mod kv;
mod lease;
mod namespace;
mod request;
mod retry;
mod tls;
mod transport;
mod txn;
mod watch;

pub use answers::Answers;
pub use builder::Builder;
pub use client::Client;
pub use error::{Error, Result};
pub use keys::Keys;
pub use kv::{Delete, Get, Put};
pub use request::Request;
pub use retcd_formats::Refusal;
pub use tls::Tls;
pub use transport::Transport;
pub use txn::{Compare, Comparison, Txn};
pub use watch::{Watch, Watcher};

/// etcd's protobuf messages. They gain fields as etcd does, so end a literal with `..Default::default()`.
pub mod pb {
    pub use retcd_formats::authpb::{Permission, UserAddOptions, permission};
    pub use retcd_formats::etcdserverpb::*;
    pub use retcd_formats::mvccpb::{Event, KeyValue, event};
}
