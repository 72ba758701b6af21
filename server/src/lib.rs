//! The retcd server. [`embed`] runs a member inside your own program; all else is internal to retcd.
//!
//! ```
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let server = retcd_server::embed::Server::temporary().await?;
//! let client = server.client();
//! client.put("greeting", "hello").await?;
//! # assert_eq!(client.get("greeting").await?.count, 1);
//! # Ok(()) }
//! ```

// How the modules fit:
//
// - `member` starts and stops everything else, on behalf of `cli` (the program) or `embed` (the library).
// - `bootstrap` recovers or creates the data dir, and `listeners` binds the ports.
// - `rejoin` replaces a member whose data is lost, and `cluster_client` reaches other members' client ports.
// - `runtime` drives the core's stages, which reach the disk and the peer transport.
// - A client's request arrives in `http`, which answers plain HTTP itself and passes gRPC calls to `api`,
//   where etcd's services are implemented on top of `runtime`. Both use `grpc` for messages and statuses.
// - `auth` finds out who makes a call.
// - `healing` lets the core compare the member with its peers, and fetch a db from one.
// - `background` holds the periodic jobs, and `limits` shares out memory and cores.

pub mod embed;

mod api;
mod auth;
mod background;
mod bootstrap;
#[doc(hidden)]
pub mod cli;
mod cluster_client;
mod error;
mod grpc;
mod healing;
mod http;
mod limits;
mod listeners;
mod member;
mod rejoin;
mod runtime;

use error::Error;
use member::LocalMember;
