//! The limits that an authority sets on all certificates below it.

mod names;
mod policies;
mod syntax;

pub use names::NameConstraints;
pub use policies::Policies;
pub use syntax::is_uri;

use crate::certificate::Certificate;
use crate::{Error, require};

/// Checks the name and policy constraints of a whole chain. `path` goes from the leaf up to the certificate
/// that `anchor` signed.
pub fn check(path: &[&Certificate], anchor: &Certificate) -> Result<(), Error> {
    for (height, authority) in path.iter().chain([&anchor]).enumerate() {
        let Some(constraints) = &authority.as_issuer.name_constraints else { continue };
        for below in &path[..height] {
            if let Some(name) = constraints.first_breach(&below.names) {
                return Err(Error(format!(
                    "{below} has the name {name:?}, which breaks a name constraint of {authority}; reissue it without"
                )));
            }
        }
    }
    let downwards = path.iter().rev().map(|link| (&link.policies, link.subject.der == link.issuer.der));
    require!(
        policies::hold(downwards),
        "{} breaks a policy constraint of its authorities; reissue it with one of their certificatePolicies",
        path[0]
    );
    Ok(())
}
