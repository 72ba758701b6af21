//! The limits that an authority sets on all certificates below it.

mod names;
mod policies;
mod syntax;

pub use names::NameConstraints;
pub use policies::{Policies, policies_hold};
pub use syntax::is_uri;
