//! The URLs that a member listens on and advertises. They are parsed and printed as Go does it, so that retcd
//! and etcd derive the same member ids from them.

use std::ffi::OsString;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::str::FromStr;

/// `http://host:port`, `https://host:port`, `unix:PATH` or `unixs:PATH`.
///
/// It prints and sorts as Go's `url.URL` does, because member ids are hashes of that text. So,
/// unlike in a browser, the host keeps its case and a default port stays.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Url {
    text: String,
    authority: String,
    host: String,
    port: u16,
}

impl Url {
    pub fn is_tls(&self) -> bool {
        matches!(self.scheme(), "https" | "unixs")
    }

    pub fn is_unix(&self) -> bool {
        matches!(self.scheme(), "unix" | "unixs")
    }

    pub fn scheme(&self) -> &str {
        self.text.split(':').next().unwrap_or_default()
    }

    /// The name or address, without brackets.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// 0 for a socket path that has no port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// `host:port`, with brackets around an IPv6 address.
    pub fn authority(&self) -> &str {
        &self.authority
    }

    /// The socket file. `unix://localhost:2379` names the file `localhost:2379`.
    pub fn unix_path(&self) -> PathBuf {
        let rest = &self.text[self.scheme().len() + 1..];
        let path = rest.strip_prefix("//").unwrap_or(rest);
        OsString::from_vec(unescape(path).unwrap_or_default()).into()
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl FromStr for Url {
    type Err = String;

    fn from_str(text: &str) -> Result<Url, String> {
        let text = text.trim();
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        let is_unix = match scheme.as_str() {
            "http" | "https" => false,
            "unix" | "unixs" => true,
            _ => return Err(format!("URL scheme must be http, https, unix, or unixs: {text}")),
        };
        let (slashes, located) = rest.strip_prefix("//").map_or(("", rest), |located| ("//", located));
        let authority_len = if slashes.is_empty() { 0 } else { located.find('/').unwrap_or(located.len()) };
        let (authority, path) = located.split_at(authority_len);
        if located.contains(['?', '#']) || (!is_unix && authority.contains('@')) {
            return Err(format!("a URL here takes no user, query or fragment: {text}"));
        }
        if authority.contains(char::is_whitespace) || unescape(located).is_none() {
            return Err(format!("URL has a space or a bad % escape: {text}"));
        }
        let (host, port) = match split_host_port(authority) {
            _ if is_unix && located.is_empty() => return Err(format!("URL names no socket file: {text}")),
            Some(_) if !is_unix && !path.is_empty() => {
                return Err(format!("URL must not contain a path: {text}"));
            }
            Some(parts) => parts,
            None if is_unix => (authority, 0),
            None => return Err(format!("URL address does not have the form \"host:port\": {text}")),
        };
        Ok(Url {
            text: format!("{scheme}:{slashes}{authority}{}", escape(path)),
            authority: authority.replace("%25", "%"),
            host: host.replace("%25", "%"),
            port,
        })
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

fn split_host_port(authority: &str) -> Option<(&str, u16)> {
    let (host, port) = authority.rsplit_once(':')?;
    let host = match host.strip_prefix('[') {
        Some(bracketed) => bracketed.strip_suffix(']')?,
        None if host.contains([':', ']']) => return None,
        None => host,
    };
    // A template leaves the port out if its variable is unset, and Go takes that for port 0.
    if port.is_empty() {
        return Some((host, 0));
    }
    // Rust's parser would accept a leading plus sign.
    if port.starts_with('+') {
        return None;
    }
    Some((host, port.parse().ok()?))
}

fn escape(path: &str) -> String {
    let mut escaped = String::new();
    for byte in path.bytes() {
        if byte.is_ascii_graphic() && !b"\"<>\\^`{|}".contains(&byte) {
            escaped.push(byte.into());
        } else {
            let _ = write!(escaped, "%{byte:02X}");
        }
    }
    escaped
}

fn unescape(text: &str) -> Option<Vec<u8>> {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next()?);
    for piece in pieces {
        let (code, rest) = piece.split_at_checked(2)?;
        if code.starts_with('+') {
            return None;
        }
        bytes.push(u8::from_str_radix(code, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    Some(bytes)
}
