//! Parsers for the values of flags. Deployment templates write every flag out, so as in etcd, an empty text
//! or zero means "not given".

use std::fmt::Display;
use std::str::FromStr;

use retcd_config::{TlsVersion, parse_integer};

/// An `Option` that clap does not recognise as one. clap would treat `Option<T>` as an optional flag whose
/// parser returns `T`; under this name the parser itself can return `None`.
pub(crate) type UnlessEmpty<T> = Option<T>;

pub(crate) fn unless_empty<T: FromStr<Err: Display>>(text: &str) -> Result<Option<T>, String> {
    if text.is_empty() {
        return Ok(None);
    }
    text.parse().map(Some).map_err(|cause: T::Err| cause.to_string())
}

/// Parses a size in bytes. Zero or a negative number means `default`.
pub(crate) fn size_or(text: &str, default: usize) -> Result<usize, String> {
    let size: i64 = parse_integer(text)?;
    Ok(usize::try_from(size).ok().filter(|size| *size > 0).unwrap_or(default))
}

pub(crate) fn tls_version_or(text: &str, default: TlsVersion) -> Result<TlsVersion, &'static str> {
    match text {
        "" => Ok(default),
        "TLS1.2" => Ok(TlsVersion::Tls12),
        "TLS1.3" => Ok(TlsVersion::Tls13),
        _ => Err("give TLS1.2 or TLS1.3"),
    }
}

/// Removes the path from a network URL, because etcd's proxies use only its host and port.
pub(crate) fn without_path(url: &str) -> &str {
    let host_start = url.find("://").map_or(0, |scheme_len| scheme_len + "://".len());
    match url[host_start..].find('/') {
        Some(host_len) if !url.starts_with("unix") => &url[..host_start + host_len],
        _ => url,
    }
}
