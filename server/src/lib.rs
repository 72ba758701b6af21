//! The retcd server: the drivers, services and listeners around [`retcd_core`].
//!
//! ```text
//! net -> grpc -> api -> node -> core stages -> disk
//!   \--> http            \-> peer transport      duties: what a member does unasked
//! ```
//!
//! Its items serve the `retcd` program, and are not yet an API to build on.
//!
//! ```no_run
//! # async fn example() -> Result<(), retcd_server::Error> {
//! let mut member = retcd_server::Member::start(retcd_config::Config::default()).await?;
//! member.ready().await?;
//! member.stop().await
//! # }
//! ```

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

pub use error::Error;
pub use member::Member;
