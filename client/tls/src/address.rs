//! Whether a member's certificate belongs to the address that it calls from.

use std::net::IpAddr;

use crate::certificate::Certificate;
use crate::{Error, require};

/// A certificate without names is good from anywhere.
pub async fn check(leaf: &Certificate, from: IpAddr) -> Result<(), Error> {
    let (addresses, names) = (&leaf.names.addresses, leaf.names.hosts.clone());
    if addresses.contains(&from) || (addresses.is_empty() && names.is_empty()) {
        return Ok(());
    }
    let look_up = move || {
        let forward = |name: &str| dns_lookup::lookup_host(name).into_iter().flatten().collect();
        !names.is_empty() && is_named(from, &names, dns_lookup::lookup_addr(&from).ok(), forward)
    };
    require!(
        tokio::task::spawn_blocking(look_up).await.unwrap_or(false),
        "{leaf} is valid for {}, which does not match {from}, where it calls from; reissue it with that in its \
         subjectAltName, or set --peer-skip-client-san-verification",
        leaf.names
    );
    Ok(())
}

/// Here a wildcard stands for any number of labels, and only the reverse record can match it.
fn is_named(
    from: IpAddr,
    names: &[String],
    reverse: Option<String>,
    forward: impl Fn(&str) -> Vec<IpAddr>,
) -> bool {
    let reverse = reverse.as_ref().map(|name| name.trim_end_matches('.'));
    let covers = |name: &String, found: &str| match name.starts_with("*.") {
        true => found.ends_with(&name[1..]),
        false => found == name,
    };
    names.iter().any(|name| reverse.is_some_and(|found| covers(name, found)))
        || names.iter().any(|name| !name.starts_with("*.") && forward(name).contains(&from))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn either_direction_of_dns_can_vouch_for_an_address() {
        let from = IpAddr::from([192, 0, 2, 1]);
        let forward =
            |name: &str| vec![if name == "alias.test" { from } else { IpAddr::from([192, 0, 2, 2]) }];
        let named = |name: &str, reverse: Option<&str>| {
            is_named(from, &[name.into()], reverse.map(Into::into), forward)
        };
        assert!(named("a.etcd.test", Some("a.etcd.test.")));
        assert!(named("*.etcd.test", Some("pod.a.etcd.test")));
        assert!(named("alias.test", None));
        assert!(!named("*.etcd.test", Some("notetcd.test")));
        assert!(!named("*.etcd.test", None));
        assert!(!named("b.etcd.test", Some("a.etcd.test")));
    }
}
