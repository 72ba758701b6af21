//! Checks that a peer's certificate belongs to the address that it calls from. The certificate must list that
//! address, or a host name that matches it in a forward or a reverse lookup.

use std::net::IpAddr;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::Error;
use crate::certificate::Certificate;

/// A certificate that lists no address and no host name is accepted from anywhere.
pub async fn check(leaf: &Certificate, from: IpAddr) -> Result<(), Error> {
    let addresses = &leaf.names.addresses;
    let names = &leaf.names.hosts;
    if addresses.contains(&from) || (addresses.is_empty() && names.is_empty()) {
        return Ok(());
    }
    let mut found = String::new();
    if !names.is_empty() {
        // Both lookups run at once, so that a reverse zone that never answers delays nobody.
        let mut lookups = FuturesUnordered::new();
        lookups.push(futures_util::future::Either::Left(check_reverse(names, from)));
        lookups.push(futures_util::future::Either::Right(check_forward(names, from)));
        while let Some(outcome) = lookups.next().await {
            match outcome {
                Ok(()) => return Ok(()),
                Err(remark) => found.push_str(&remark),
            }
        }
    }
    Err(Error(format!(
        "{leaf} is valid for {}, which does not match {from}, where it calls from{found}; reissue it with that in its \
         subjectAltName, or set --peer-skip-client-san-verification",
        leaf.names
    )))
}

/// Succeeds if one of `names` covers a reverse name of `from`. The error is a remark to add to the refusal.
async fn check_reverse(names: &[String], from: IpAddr) -> Result<(), String> {
    let reverse_names = retcd_dns::names_of(from).await.map_err(|cause| format!(" ({cause})"))?;
    if reverse_names.iter().any(|found| names.iter().any(|name| covers(name, found))) {
        return Ok(());
    }
    Err(format!(" (its reverse names are {reverse_names:?})"))
}

/// Succeeds if one of `names` resolves to `from`.
async fn check_forward(names: &[String], from: IpAddr) -> Result<(), String> {
    for name in names.iter().filter(|name| !name.starts_with("*.")) {
        let Ok(mut found) = tokio::net::lookup_host((name.as_str(), 0)).await else { continue };
        if found.any(|address| address.ip() == from) {
            return Ok(());
        }
    }
    Err(String::new())
}

/// Whether a certificate's name matches a reverse name. Here a wildcard stands for any number of labels.
fn covers(name: &str, reverse_name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let reverse_name = reverse_name.to_ascii_lowercase();
    match name.strip_prefix('*') {
        Some(domain) if domain.starts_with('.') => reverse_name.ends_with(domain),
        _ => reverse_name == name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_covers_whole_labels() {
        assert!(covers("A.etcd.test", "a.etcd.test"));
        assert!(covers("*.etcd.test", "pod.a.etcd.test"));
        assert!(!covers("*.etcd.test", "notetcd.test"));
        assert!(!covers("*etcd.test", "notetcd.test"));
        assert!(!covers("b.etcd.test", "a.etcd.test"));
    }
}
