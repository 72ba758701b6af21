//! The parts of mailboxes and URIs that name constraints apply to. One name can be spelt in several ways,
//! and none of them may slip past an exclusion.

use std::net::{IpAddr, Ipv6Addr};

/// A mailbox as in RFC 5321, section 4.1.2.
#[derive(Clone)]
pub struct EmailAddress {
    /// The local part, without quotes and escapes.
    pub user: String,
    pub host: String,
}

impl EmailAddress {
    pub fn parse(text: &str) -> Option<EmailAddress> {
        let (user, rest) = match text.strip_prefix('"') {
            Some(quoted) => quoted_user(quoted)?,
            None => plain_user(text)?,
        };
        let host = rest.strip_prefix('@').filter(|host| is_domain(host))?;
        Some(EmailAddress { user, host: host.to_owned() })
    }
}

/// Takes the text after the opening quote. Returns the user, and the text after the closing one.
fn quoted_user(text: &str) -> Option<(String, &str)> {
    let mut user = String::new();
    let mut letters = text.chars();
    loop {
        let letter = match letters.next()? {
            '"' => return Some((user, letters.as_str())),
            '\\' => letters.next()?,
            letter => letter,
        };
        if letter.is_ascii_control() {
            return None;
        }
        user.push(letter);
    }
}

/// Returns the user, and the text from the `@` on.
fn plain_user(text: &str) -> Option<(String, &str)> {
    let mut user = String::new();
    let mut letters = text.chars();
    while !letters.as_str().starts_with('@') {
        match letters.next()? {
            '\\' => user.push(letters.next()?),
            letter if letter.is_ascii_graphic() && !"\"(),:;<>[]".contains(letter) => user.push(letter),
            _ => return None,
        }
    }
    let has_empty_part = user.split('.').any(str::is_empty);
    (!has_empty_part).then_some((user, letters.as_str()))
}

/// Whether this is a well-formed domain. A final dot is refused, since with it a name would evade its
/// exclusion.
pub fn is_domain(name: &str) -> bool {
    name.split('.').all(|label| !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_graphic()))
}

/// Whether a certificate may hold this URI. It need not have a host, but one that it has must be well formed.
pub fn is_uri(uri: &str) -> bool {
    let has_sound_host = authority_of(uri).is_none_or(|authority| host_in(authority).is_some());
    // As in Go, the query is taken as it comes.
    let (before_fragment, fragment) = uri.split_once('#').unwrap_or((uri, ""));
    let before_query = before_fragment.split('?').next().unwrap_or_default();
    let is_escaped = has_whole_escapes(before_query) && has_whole_escapes(fragment);
    has_sound_host && is_escaped && !uri.bytes().any(|byte| byte.is_ascii_control())
}

fn has_whole_escapes(text: &str) -> bool {
    let is_hex_pair = |digits: &[u8; 2]| digits.iter().all(u8::is_ascii_hexdigit);
    text.split('%').skip(1).all(|rest| rest.as_bytes().first_chunk().is_some_and(is_hex_pair))
}

/// The host of a URI, if that is a DNS name.
pub fn domain_of(uri: &str) -> Option<&str> {
    let host = host_in(authority_of(uri)?)?;
    let is_address = host.starts_with('[') || host.parse::<IpAddr>().is_ok();
    (!host.is_empty() && !is_address).then_some(host)
}

fn authority_of(uri: &str) -> Option<&str> {
    let (scheme, rest) = uri.split_once(':')?;
    let is_scheme = scheme.starts_with(|first: char| first.is_ascii_alphabetic())
        && scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter));
    let rest = rest.strip_prefix("//").filter(|_| is_scheme)?;
    rest.split(['/', '?', '#']).next()
}

/// The host in a URI's authority, or `None` if that is malformed by RFC 3986, section 3.2.
fn host_in(authority: &str) -> Option<&str> {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-._~!$&'()*+,;=".contains(letter);
    let (user, place) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (host, port) = match place.rsplit_once(':') {
        Some((host, port)) if !port.ends_with(']') => (host, port),
        _ => (place, ""),
    };
    let is_host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => host.is_empty() || (is_domain(host) && host.chars().all(is_plain)),
    };
    let is_user = user.chars().all(|letter| is_plain(letter) || "%:@".contains(letter));
    (is_host && is_user && port.bytes().all(|digit| digit.is_ascii_digit())).then_some(host)
}
