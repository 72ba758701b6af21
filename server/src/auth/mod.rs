//! Authentication: finding out who makes a call, by a simple token, a signed token or a client certificate.
//!
//! What that user may do is replicated state, and is decided by the core's [`AuthStore`](retcd_core::AuthStore).

mod authenticator;
mod jwt;
mod tokens;

pub use self::authenticator::{Authenticator, CallCredentials, CallingUser};
pub use self::tokens::TokenProvider;
