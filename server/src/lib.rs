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

// net -> grpc -> api -> runtime -> core stages -> disk
//   \--> http               \-> peer transport      background: what a member does unasked

pub mod embed;

mod api;
mod background;
mod bootstrap;
#[doc(hidden)]
pub mod cli;
mod error;
mod grpc;
mod http;
mod limits;
mod listeners;
mod member;
mod runtime;

use error::Error;
use member::Member;
