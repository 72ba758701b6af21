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

// net -> grpc -> api -> node -> core stages -> disk
//   \--> http            \-> peer transport      duties: what a member does unasked

pub mod embed;

mod api;
mod boot;
mod duties;
mod error;
mod grpc;
mod http;
mod listeners;
mod member;
mod node;
#[doc(hidden)]
pub mod program;
mod resources;

use error::Error;
use member::Member;
