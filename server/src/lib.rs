//! The retcd server: the drivers, services and listeners around [`retcd_core`].
//!
//! ```text
//! net -> grpc -> api -> node -> core stages -> disk
//!   \--> http            \-> peer transport      duties: what a member does unasked
//! ```
//!
//! [`embed`] runs a member inside another program. All else is internal to retcd.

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

pub use error::Error;
use member::Member;
