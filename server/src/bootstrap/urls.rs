//! Compares lists of URLs as etcd does: a host name equals the addresses that it resolves to.

use std::collections::BTreeSet;
use std::time::Duration;

use retcd_config::Url;

/// In a StatefulSet, a pod's name enters the DNS a little after the pod has started.
const RESOLVE_ATTEMPTS: u32 = 30;
const RESOLVE_PAUSE: Duration = Duration::from_secs(1);

/// The URLs as sorted strings.
pub fn texts(urls: &[Url]) -> Vec<String> {
    let mut texts: Vec<_> = urls.iter().map(Url::to_string).collect();
    texts.sort();
    texts
}

pub fn are_spelt_alike(left: &[String], right: &[String]) -> bool {
    BTreeSet::from_iter(left) == BTreeSet::from_iter(right)
}

/// Whether two lists name the same endpoints. Names are resolved only if the texts differ.
pub async fn are_same(left: &[String], right: &[String]) -> bool {
    if are_spelt_alike(left, right) {
        return true;
    }
    let parsed = |texts: &[String]| texts.iter().filter_map(|text| text.parse().ok()).collect::<Vec<Url>>();
    let left = parsed(left);
    let right = parsed(right);
    left.len() == right.len()
        && !left.is_empty()
        && covers(&left, &right).await
        && covers(&right, &left).await
}

/// Whether each URL of `some` has an equivalent in `all`.
async fn covers(all: &[Url], some: &[Url]) -> bool {
    for url in some {
        if !has_equivalent(all, url).await {
            return false;
        }
    }
    true
}

async fn has_equivalent(all: &[Url], url: &Url) -> bool {
    for other in all {
        if other.scheme() != url.scheme() || other.port() != url.port() {
            continue;
        }
        if url == other {
            return true;
        }
        if !url.is_unix() && !resolve(url).await.is_disjoint(&resolve(other).await) {
            return true;
        }
    }
    false
}

/// Looks up a URL's host, with retries. The result is empty if every attempt fails.
async fn resolve(url: &Url) -> BTreeSet<std::net::SocketAddr> {
    for _ in 0..RESOLVE_ATTEMPTS {
        match tokio::net::lookup_host((url.host(), url.port())).await {
            Ok(addresses) => {
                let addresses: BTreeSet<_> = addresses.collect();
                tracing::info!(%url, "resolved-addr" = addresses.first().map(tracing::field::display), "resolved URL Host");
                return addresses;
            }
            Err(error) => {
                tracing::warn!(%url, %error, "retry-interval" = ?RESOLVE_PAUSE, "failed to resolve URL Host")
            }
        }
        tokio::time::sleep(RESOLVE_PAUSE).await;
    }
    BTreeSet::new()
}
