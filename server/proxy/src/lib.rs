//! The TCP gateway and the gRPC proxy, which stand between clients and a cluster. Internal to retcd.
//!
//! The [`Gateway`] forwards TCP connections without reading them. The [`GrpcProxy`] is itself a client of the
//! cluster, so it can share watches and lease renewals among its own clients, cache reads and add a
//! namespace. Neither keeps any state on disk. Each type holds the flags of its subcommand, and its `run`
//! future serves until it is dropped.
//!
//! ```no_run
//! #[derive(clap::Parser)]
//! struct Program {
//!     #[command(flatten)]
//!     gateway: retcd_proxy::Gateway,
//! }
//! # async fn example() -> std::io::Result<()> {
//! let Program { gateway } = clap::Parser::parse_from(["gateway", "--endpoints=10.0.0.1:2379"]);
//! gateway.run(|| println!("listening")).await
//! # }
//! ```

mod gateway;
mod grpc;
mod srv;
mod values;

pub use gateway::Gateway;
pub use grpc::{GrpcProxy, PprofHandler};
