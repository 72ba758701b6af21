//! Parses an endpoint in the forms that etcd's Go client accepts: `host:port`, an HTTP or HTTPS URL, or the
//! path of a Unix socket.

use std::path::PathBuf;

use http::uri::{Authority, Scheme};

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct ParsedEndpoint {
    /// The endpoint as it was given.
    pub text: String,
    pub socket_file: Option<PathBuf>,
    pub authority: Authority,
    pub is_tls: bool,
}

impl ParsedEndpoint {
    /// With `prefers_tls`, every form but `http://` uses TLS.
    pub fn parse(text: &str, prefers_tls: bool) -> Result<ParsedEndpoint> {
        let malformed =
            || Error::Invalid(format!("the endpoint {text:?} is not host:port, a URL or unix:PATH"));
        let endpoint = |socket_file, authority, is_tls| ParsedEndpoint {
            text: text.into(),
            socket_file,
            authority,
            is_tls,
        };
        let trimmed = text.trim();
        if let Some((scheme @ ("unix" | "unixs"), path)) = trimmed.split_once(':') {
            let path = PathBuf::from(path.strip_prefix("//").unwrap_or(path));
            // By etcd's convention, a socket file is named like the host and port that it stands for.
            let name = path.file_name().ok_or_else(malformed)?.to_string_lossy();
            let authority = name.parse().unwrap_or(Authority::from_static("localhost"));
            return Ok(endpoint(Some(path), authority, prefers_tls || scheme == "unixs"));
        }
        let (is_tls, host_and_port) = match trimmed.split_once("://") {
            None => (prefers_tls, trimmed),
            Some((scheme, rest)) => {
                // As in the Go client, a URL's user, path and query mean nothing.
                let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
                let host_and_port = authority.rsplit('@').next().unwrap_or_default();
                match scheme.to_ascii_lowercase().as_str() {
                    "http" => (false, host_and_port),
                    "https" => (true, host_and_port),
                    _ => return Err(malformed()),
                }
            }
        };
        let host_if_none = if host_and_port.starts_with(':') { "localhost" } else { "" };
        let authority: Authority = format!("{host_if_none}{}", host_and_port.trim_end_matches('/'))
            .parse()
            .map_err(|_| malformed())?;
        if authority.port().is_none() || host_and_port.contains('@') {
            return Err(malformed());
        }
        Ok(endpoint(None, authority, is_tls))
    }

    /// The host, without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    pub fn scheme(&self) -> Scheme {
        if self.is_tls { Scheme::HTTPS } else { Scheme::HTTP }
    }
}

#[cfg(test)]
mod tests {
    use super::ParsedEndpoint;

    #[test]
    fn each_form_names_its_host_file_and_security() {
        for (text, prefers_tls, expected) in [
            (":2379", false, ("localhost", None, false)),
            (" [::1]:2379", true, ("::1", None, true)),
            ("http://a:1/", true, ("a", None, false)),
            ("HTTP://user:password@a:1/v3?x", true, ("a", None, false)),
            ("https://a:1", false, ("a", None, true)),
            ("unix://a:1", false, ("a", Some("a:1"), false)),
            ("unixs:///run/my socket", false, ("localhost", Some("/run/my socket"), true)),
        ] {
            let found = ParsedEndpoint::parse(text, prefers_tls).unwrap();
            let file = found.socket_file.as_ref().and_then(|path| path.to_str());
            assert_eq!((found.host(), file, found.is_tls), expected, "{text}");
        }
        for text in ["", "host", "ftp://a:1", "a:1/path", "a:99999", "user@a:1", "unix://"] {
            assert!(ParsedEndpoint::parse(text, false).is_err(), "{text}");
        }
    }
}
