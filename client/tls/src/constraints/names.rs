//! Name constraints: RFC 5280, section 4.2.1.10. As in Go, they bind only alternative names.

use std::net::IpAddr;

use x509_parser::asn1_rs::Tag;
use x509_parser::extensions::GeneralName;

use crate::certificate::AlternativeNames;
use crate::encoding::{elements, sequence};

#[derive(Clone, Default)]
pub struct NameConstraints {
    /// A kind of name that has no entry here is permitted.
    permitted: Subtrees,
    excluded: Subtrees,
}

#[derive(Clone, Default)]
struct Subtrees {
    hosts: Vec<String>,
    /// An address, then its mask.
    networks: Vec<Vec<u8>>,
    mailboxes: Vec<String>,
    uri_hosts: Vec<String>,
    has_other_kinds: bool,
}

impl NameConstraints {
    /// `None` if they are malformed.
    pub fn parse(der: &[u8]) -> Option<NameConstraints> {
        let (mut constraints, mut is_empty) = (NameConstraints::default(), true);
        for list in sequence(der)? {
            let trees = match list.tag() {
                Tag(0) => &mut constraints.permitted,
                Tag(1) => &mut constraints.excluded,
                _ => return None,
            };
            for tree in elements(list.data)? {
                trees.add(elements(tree.data)?.into_iter().next()?.try_into().ok()?)?;
                is_empty = false;
            }
        }
        (!is_empty).then_some(constraints)
    }

    pub fn is_understood(&self) -> bool {
        !self.permitted.has_other_kinds && !self.excluded.has_other_kinds
    }

    /// A name that cannot be compared counts as a breach.
    pub fn first_breach(&self, names: &AlternativeNames) -> Option<String> {
        let allows_host = |host: &str| {
            (host.is_empty() || is_domain(host))
                && self.allows(|trees| &trees.hosts, |tree| is_within(host, tree))
                && !self.excluded.hosts.iter().any(|tree| reaches_by_wildcard(host, tree))
        };
        let allows_mailbox = |mailbox: &str| {
            let Some((user, host)) = mailbox.rsplit_once('@') else { return false };
            let covers = |tree: &String| match tree.rsplit_once('@') {
                Some((only_user, only_host)) => user == only_user && host.eq_ignore_ascii_case(only_host),
                None => is_within(host, tree),
            };
            is_domain(host) && self.allows(|trees| &trees.mailboxes, covers)
        };
        let allows_uri = |uri: &str| {
            host_of(uri)
                .is_some_and(|host| self.allows(|trees| &trees.uri_hosts, |tree| is_within(host, tree)))
        };
        let allows_address =
            |address| self.allows(|trees| &trees.networks, |net| is_in_network(address, net));
        let text = (names.hosts.iter().find(|host| !allows_host(host)))
            .or_else(|| names.mailboxes.iter().find(|mailbox| !allows_mailbox(mailbox)))
            .or_else(|| names.uris.iter().find(|uri| !allows_uri(uri)));
        text.cloned()
            .or_else(|| names.addresses.iter().find(|it| !allows_address(**it)).map(IpAddr::to_string))
    }

    fn allows<T>(&self, kind: fn(&Subtrees) -> &Vec<T>, covers: impl Fn(&T) -> bool) -> bool {
        let (permitted, excluded) = (kind(&self.permitted), kind(&self.excluded));
        (permitted.is_empty() || permitted.iter().any(&covers)) && !excluded.iter().any(&covers)
    }
}

impl Subtrees {
    fn add(&mut self, base: GeneralName<'_>) -> Option<()> {
        match base {
            GeneralName::DNSName(domain) => self.hosts.push(subtree(domain)?),
            GeneralName::URI(domain) => self.uri_hosts.push(subtree(domain)?),
            GeneralName::RFC822Name(mailbox) => self.mailboxes.push(subtree(mailbox)?),
            GeneralName::IPAddress(net) if matches!(net.len(), 8 | 32) => self.networks.push(net.into()),
            GeneralName::IPAddress(_) | GeneralName::Invalid(..) => return None,
            _ => self.has_other_kinds = true,
        }
        Some(())
    }
}

fn subtree(text: &str) -> Option<String> {
    (text.is_empty() || is_domain(text.strip_prefix('.').unwrap_or(text))).then(|| text.to_owned())
}

/// A dot at the end is refused: with it, a name would slip past its exclusion.
fn is_domain(name: &str) -> bool {
    name.split('.').all(|label| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_graphic()))
}

/// A subtree with a leading dot leaves out its own root, and an empty one holds every name.
fn is_within(host: &str, tree: &str) -> bool {
    let split = host.len().checked_sub(tree.len()).and_then(|at| host.split_at_checked(at));
    split.is_some_and(|(below, end)| {
        end.eq_ignore_ascii_case(tree)
            && (tree.is_empty() || tree.starts_with('.') || below.is_empty() || below.ends_with('.'))
    })
}

/// `*.example.com` is good for `db.example.com`, though it does not lie within that.
fn reaches_by_wildcard(host: &str, tree: &str) -> bool {
    let parents = host.split_once('.').zip(tree.split_once('.'));
    parents.is_some_and(|((first, ours), (_, theirs))| {
        first.starts_with('*') && ours.eq_ignore_ascii_case(theirs)
    })
}

/// `None` unless it is a DNS name.
fn host_of(uri: &str) -> Option<&str> {
    let (_, rest) = uri.split_once(':')?;
    let authority = rest.strip_prefix("//")?.split(['/', '?', '#']).next()?;
    let host = authority.rsplit('@').next()?.split(':').next()?;
    let is_address = host.starts_with('[') || host.parse::<IpAddr>().is_ok();
    (is_domain(host) && !is_address && !host.contains('%')).then_some(host)
}

fn is_in_network(address: IpAddr, network: &[u8]) -> bool {
    let bytes = match address {
        IpAddr::V4(v4) => v4.octets().to_vec(),
        IpAddr::V6(v6) => v6.octets().to_vec(),
    };
    let (base, mask) = network.split_at(network.len() / 2);
    bytes.len() == base.len() && bytes.iter().zip(base).zip(mask).all(|((a, b), mask)| (a ^ b) & mask == 0)
}
