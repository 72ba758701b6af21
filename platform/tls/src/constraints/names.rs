//! Name constraints: RFC 5280, section 4.2.1.10. As in Go, they bind only alternative names.

use std::net::IpAddr;

use x509_parser::asn1_rs::{Class, Tag};
use x509_parser::extensions::GeneralName;

use super::syntax::{EmailAddress, domain_of, is_domain};
use crate::alternative_names::AlternativeNames;
use crate::encoding::{elements, fields, sequence};

#[derive(Clone, Default)]
pub struct NameConstraints {
    /// If no permitted subtree is of some kind of name, all names of that kind are permitted.
    permitted: Subtrees,
    excluded: Subtrees,
}

#[derive(Clone, Default)]
struct Subtrees {
    hosts: Vec<String>,
    /// Each is an address followed by its mask.
    networks: Vec<Vec<u8>>,
    mailboxes: Vec<EmailAddress>,
    mail_hosts: Vec<String>,
    uri_hosts: Vec<String>,
    has_other_kinds: bool,
}

impl NameConstraints {
    /// Parses the extension's value. Returns `None` if it is malformed or empty.
    pub fn parse(der: &[u8]) -> Option<NameConstraints> {
        let mut constraints = NameConstraints::default();
        let mut is_empty = true;
        let lists = sequence(der)?;
        if !lists.is_sorted_by(|first, second| first.tag().0 < second.tag().0) {
            return None;
        }
        for list in lists {
            let trees = match (list.class(), list.tag()) {
                _ if list.header.is_primitive() => return None,
                (Class::ContextSpecific, Tag(0)) => &mut constraints.permitted,
                (Class::ContextSpecific, Tag(1)) => &mut constraints.excluded,
                _ => return None,
            };
            for tree in elements(list.data)? {
                let base = fields(&tree)?.into_iter().next()?;
                if base.header.is_constructed() {
                    // Host names, mailboxes, URIs and addresses are all primitive.
                    trees.has_other_kinds = true;
                } else {
                    trees.add(base.try_into().ok()?)?;
                }
                is_empty = false;
            }
        }
        (!is_empty).then_some(constraints)
    }

    /// Whether all constraints are on kinds of name that can be checked here.
    pub fn is_understood(&self) -> bool {
        !self.permitted.has_other_kinds && !self.excluded.has_other_kinds
    }

    /// The first of `names` that breaks these constraints. A name that cannot be compared counts as a breach.
    pub fn first_breach(&self, names: &AlternativeNames) -> Option<String> {
        let NameConstraints { permitted, excluded } = self;
        let allows_host = |host: &str| {
            (host.is_empty() || is_domain(host)) && allows_domain(host, &permitted.hosts, &excluded.hosts)
        };
        let allows_mailbox =
            |text: &str| EmailAddress::parse(text).is_some_and(|mailbox| self.allows_mailbox(&mailbox));
        let allows_uri = |uri: &str| {
            domain_of(uri).is_some_and(|host| allows_domain(host, &permitted.uri_hosts, &excluded.uri_hosts))
        };
        let allows_address = |address| {
            let covers = |network: &Vec<u8>| is_in_network(address, network);
            let is_permitted = permitted.networks.is_empty() || permitted.networks.iter().any(covers);
            is_permitted && !excluded.networks.iter().any(covers)
        };
        if let Some(host) = names.hosts.iter().find(|host| !allows_host(host)) {
            return Some(host.clone());
        }
        if let Some(mailbox) = names.mailboxes.iter().find(|mailbox| !allows_mailbox(mailbox)) {
            return Some(mailbox.clone());
        }
        if let Some(uri) = names.uris.iter().find(|uri| !allows_uri(uri)) {
            return Some(uri.clone());
        }
        names.addresses.iter().find(|address| !allows_address(**address)).map(IpAddr::to_string)
    }

    fn allows_mailbox(&self, EmailAddress { user, host }: &EmailAddress) -> bool {
        let NameConstraints { permitted, excluded } = self;
        let is_it = |listed: &EmailAddress| listed.user == *user && listed.host.eq_ignore_ascii_case(host);
        let is_permitted = (permitted.mailboxes.is_empty() && permitted.mail_hosts.is_empty())
            || permitted.mailboxes.iter().any(is_it)
            || permitted.mail_hosts.iter().any(|tree| is_within(host, tree));
        is_permitted && !excluded.mailboxes.iter().any(is_it) && !is_excluded(host, &excluded.mail_hosts)
    }
}

fn allows_domain(host: &str, permitted: &[String], excluded: &[String]) -> bool {
    let is_permitted = permitted.is_empty() || permitted.iter().any(|tree| is_within(host, tree));
    is_permitted && !is_excluded(host, excluded)
}

fn is_excluded(host: &str, trees: &[String]) -> bool {
    trees.iter().any(|tree| is_within(host, tree) || reaches_by_wildcard(host, tree))
}

impl Subtrees {
    /// Records one subtree. Returns `None` if it is malformed.
    fn add(&mut self, base: GeneralName<'_>) -> Option<()> {
        match base {
            GeneralName::DNSName(domain) => self.hosts.push(subtree(domain)?),
            GeneralName::URI(address) if address.parse::<IpAddr>().is_ok() => return None,
            GeneralName::URI(domain) => self.uri_hosts.push(subtree(domain)?),
            GeneralName::RFC822Name(text) if text.contains('@') => {
                self.mailboxes.push(EmailAddress::parse(text)?)
            }
            GeneralName::RFC822Name(domain) => self.mail_hosts.push(subtree(domain)?),
            GeneralName::IPAddress(network) if is_network(network) => self.networks.push(network.into()),
            GeneralName::IPAddress(_) | GeneralName::Invalid(..) => return None,
            _ => self.has_other_kinds = true,
        }
        Some(())
    }
}

fn subtree(text: &str) -> Option<String> {
    (text.is_empty() || is_domain(text.strip_prefix('.').unwrap_or(text))).then(|| text.to_owned())
}

/// Whether these bytes are an address and a mask, whose set bits all come first.
fn is_network(bytes: &[u8]) -> bool {
    let mask = &bytes[bytes.len() / 2..];
    let mut after_prefix = mask.iter().skip_while(|byte| **byte == 0xff);
    let ends_well = after_prefix.next().is_none_or(|byte| byte.leading_ones() + byte.trailing_zeros() == 8);
    matches!(bytes.len(), 8 | 32) && ends_well && after_prefix.all(|byte| *byte == 0)
}

/// Whether `host` lies in the subtree. One with a leading dot leaves out its own root, and an empty one holds
/// every name.
fn is_within(host: &str, tree: &str) -> bool {
    let split = host.len().checked_sub(tree.len()).and_then(|at| host.split_at_checked(at));
    split.is_some_and(|(below, end)| {
        end.eq_ignore_ascii_case(tree)
            && (tree.is_empty() || tree.starts_with('.') || below.is_empty() || below.ends_with('.'))
    })
}

/// Whether a wildcard name could stand for the subtree's root. `*.example.com` is valid for `db.example.com`,
/// though it does not lie within that.
fn reaches_by_wildcard(host: &str, tree: &str) -> bool {
    let parents = host.split_once('.').zip(tree.split_once('.'));
    parents.is_some_and(|((first, ours), (_, theirs))| {
        first.starts_with('*') && ours.eq_ignore_ascii_case(theirs)
    })
}

fn is_in_network(address: IpAddr, network: &[u8]) -> bool {
    let bytes = match address {
        IpAddr::V4(v4) => v4.octets().to_vec(),
        IpAddr::V6(v6) => v6.octets().to_vec(),
    };
    let (base, mask) = network.split_at(network.len() / 2);
    bytes.len() == base.len() && bytes.iter().zip(base).zip(mask).all(|((a, b), mask)| (a ^ b) & mask == 0)
}
