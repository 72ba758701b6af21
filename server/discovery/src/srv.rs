//! Finds the first members of a cluster in DNS SRV records. A zone can have two kinds of record, for TLS and
//! for plain peer URLs, and may list one member under both. This module groups the records into members, and
//! finds the local member among them.

use std::collections::BTreeSet;
use std::net::IpAddr;

use retcd_config::{MemberConfig, Url};
use retcd_dns::{SrvRecord, SrvService};

use crate::{Error, Founders};

/// A URL from a record or from this member's flags, with the addresses that its host stands for.
struct ResolvedUrl {
    url: Url,
    addresses: BTreeSet<IpAddr>,
}

pub(crate) async fn find(config: &MemberConfig) -> Result<Founders, Error> {
    let domain = config.discovery_srv.clone();
    let name = config.discovery_srv_name.clone();
    let lookup = tokio::task::spawn_blocking(move || retcd_dns::look_up(SrvService::Peers, &domain, &name));
    let targets = lookup.await.expect("a lookup does not panic").map_err(Error)?;

    let mut records = Vec::new();
    for target in &targets {
        let url = target.url().parse().map_err(|cause| Error(format!("in an SRV record, {cause}")))?;
        records.push(ResolvedUrl::of(url).await);
    }
    let mut advertised = Vec::new();
    for url in &config.initial_advertise_peer_urls {
        advertised.push(ResolvedUrl::of(url.clone()).await);
    }
    let members = group_into_members(&records, &advertised, &config.name);
    let is_plain = |(_, urls): &(String, Vec<Url>)| !urls.iter().any(Url::is_tls);
    if !members.as_ref().is_ok_and(|members| members.iter().all(is_plain)) {
        refuse_targets_outside_domain(&targets, config)?;
    }
    let members = members?;
    for (name, urls) in &members {
        for url in urls {
            tracing::info!(node = format!("{name}={url}"), "got bootstrap from DNS for etcd-server");
        }
    }
    Ok(Founders { members, token: config.initial_cluster_token.clone() })
}

/// Groups the records into members. Every founder must arrive at the same members with the same URLs, since
/// the cluster's id is their hash.
fn group_into_members(
    records: &[ResolvedUrl],
    advertised: &[ResolvedUrl],
    own_name: &str,
) -> Result<Vec<(String, Vec<Url>)>, Error> {
    let is_own = |record: &&ResolvedUrl| advertised.iter().any(|own| own.is_same_url(record));
    let own_urls: Vec<Url> = records.iter().filter(is_own).map(|record| record.url.clone()).collect();
    if own_urls.is_empty() {
        return Err(explain_absence(records, advertised, own_name));
    }
    let uses_scheme = |url: &Url| own_urls.iter().any(|own| own.is_tls() == url.is_tls());
    let lists_hosts_twice = lists_each_host_under_both_kinds(records);

    let mut others: Vec<Vec<&ResolvedUrl>> = Vec::new();
    let mut sorted: Vec<&ResolvedUrl> = records.iter().filter(|record| !is_own(record)).collect();
    sorted.sort_by_key(|record| (!record.url.is_tls(), record.url.port()));
    for record in sorted {
        // A zone may describe one cluster under both kinds, of which its members use only one.
        let has_twin = records.iter().any(|other| other.is_other_kind(record) && other.is_same_port(record));
        if !uses_scheme(&record.url) && (has_twin || lists_hosts_twice || record.addresses.is_empty()) {
            tracing::warn!(url = %record.url, "ignoring an SRV record whose scheme this member does not advertise");
            continue;
        }
        if record.addresses.is_empty() {
            tracing::warn!(url = %record.url, "an SRV target has no address yet; it counts as a member all the same");
        }
        // If this member has a URL of each kind, so do the others. Their two records then form one member.
        let partner = others.iter_mut().find(|member| match member[..] {
            [only] => uses_scheme(&only.url) && only.is_other_kind(record) && only.is_same_host(record),
            _ => false,
        });
        match partner {
            Some(member) if uses_scheme(&record.url) => member.push(record),
            _ => others.push(vec![record]),
        }
    }

    let mut members = Vec::new();
    for member in others {
        // The URL stands in for the name, which each member publishes once it runs.
        members.push((member[0].url.to_string(), member.iter().map(|record| record.url.clone()).collect()));
    }
    members.push((own_name.to_owned(), own_urls));
    Ok(members)
}

/// Whether every host has exactly one record of each kind. A zone with a single such host does not count,
/// because its two records may be two members.
fn lists_each_host_under_both_kinds(records: &[ResolvedUrl]) -> bool {
    let has_one_twin = |record: &ResolvedUrl| {
        let on_host: Vec<_> = records.iter().filter(|other| other.is_same_host(record)).collect();
        matches!(on_host[..], [first, second] if first.is_other_kind(second))
    };
    records.len() > 2 && records.iter().all(has_one_twin)
}

/// The error for when no record matches a URL that this member advertises.
fn explain_absence(records: &[ResolvedUrl], advertised: &[ResolvedUrl], own_name: &str) -> Error {
    for own in advertised {
        if let Some(record) = records.iter().find(|record| record.is_same_port(own)) {
            return Error(format!(
                "DNS has this member as {}, but it advertises {}; use one scheme",
                record.url, own.url
            ));
        }
    }
    let listed = Vec::from_iter(records.iter().map(|record| record.url.as_str())).join(", ");
    Error(format!(
        "cannot find local etcd member {own_name:?} in SRV records, which list {listed}; one of them must resolve to \
         the address and port of --initial-advertise-peer-urls"
    ))
}

/// Refuses TLS targets outside the domain, unless peers have their own CA or use auto TLS. DNS answers can be
/// forged, and anyone can get a public certificate for a host of their own.
fn refuse_targets_outside_domain(targets: &[SrvRecord], config: &MemberConfig) -> Result<(), Error> {
    let tls = config.peer_tls();
    let domain = &config.discovery_srv;
    if tls.trusted_ca_file.is_some() || tls.auto_tls {
        return Ok(());
    }
    match targets.iter().find(|target| target.is_tls && !target.is_within(domain)) {
        Some(outside) => Err(Error(format!(
            "the SRV target {} is outside {domain}; move it there, or give --peer-trusted-ca-file",
            outside.host
        ))),
        None => Ok(()),
    }
}

impl ResolvedUrl {
    async fn of(url: Url) -> ResolvedUrl {
        let found = tokio::net::lookup_host((url.host(), url.port())).await;
        let addresses = found.into_iter().flatten().map(|address| address.ip()).collect();
        ResolvedUrl { url, addresses }
    }

    /// A member may advertise a name, or the address that it stands for.
    fn is_same_host(&self, other: &ResolvedUrl) -> bool {
        self.url.host().eq_ignore_ascii_case(other.url.host())
            || !self.addresses.is_disjoint(&other.addresses)
    }

    fn is_same_port(&self, other: &ResolvedUrl) -> bool {
        self.url.port() == other.url.port() && self.is_same_host(other)
    }

    fn is_same_url(&self, other: &ResolvedUrl) -> bool {
        self.url.scheme() == other.url.scheme() && self.is_same_port(other)
    }

    fn is_other_kind(&self, other: &ResolvedUrl) -> bool {
        self.url.is_tls() != other.url.is_tls()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host is a letter with an address of its own, but for `x`, which has none.
    fn resolved(urls: &str) -> Vec<ResolvedUrl> {
        let resolve = |text: &str| {
            let url: Url = text.parse().unwrap();
            let letter = url.host().as_bytes()[0];
            let addresses =
                if letter == b'x' { [].into() } else { [IpAddr::from([192, 0, 2, letter])].into() };
            ResolvedUrl { url, addresses }
        };
        urls.split(' ').map(resolve).collect()
    }

    fn members(records: &str, advertised: &str) -> Result<Vec<String>, String> {
        let members =
            group_into_members(&resolved(records), &resolved(advertised), "own").map_err(|error| error.0)?;
        let join = |urls: &[Url]| Vec::from_iter(urls.iter().map(Url::as_str)).join("+");
        let mut members: Vec<_> = members.iter().map(|(_, urls)| join(urls)).collect();
        members.sort();
        Ok(members)
    }

    #[test]
    fn every_founder_reads_the_same_cluster_from_a_zone_with_both_kinds() {
        let one_port = "https://a:1 https://b:1 http://b:1 http://a:1";
        let two_ports = "https://a:1 https://b:1 http://b:2 http://a:2";
        for (records, founders) in [
            (one_port, &["https://a:1", "https://b:1"][..]),
            (one_port, &["http://a:1", "http://b:1"]),
            (two_ports, &["https://a:1", "https://b:1"]),
            (two_ports, &["https://a:1+http://a:2", "https://b:1+http://b:2"]),
            ("https://a:1 http://a:1", &["http://a:1"]),
            ("https://x:1 http://a:1", &["http://a:1"]),
            ("https://a:1 https://b:1 http://c:1", &["http://c:1", "https://a:1", "https://b:1"]),
            ("https://a:1 https://a:2 http://a:3", &["http://a:3", "https://a:1", "https://a:2"]),
        ] {
            for founder in founders {
                assert_eq!(
                    members(records, &founder.replace('+', " ")).unwrap(),
                    founders,
                    "{founder} in {records}"
                );
            }
        }
    }

    #[test]
    fn a_target_without_an_address_is_a_member() {
        assert_eq!(members("http://a:1 http://x:1", "http://a:1").unwrap(), ["http://a:1", "http://x:1"]);
    }

    #[test]
    fn a_member_that_is_listed_only_under_the_other_scheme_is_told_so() {
        assert!(members("https://a:1 http://b:1", "http://a:1").unwrap_err().contains("use one scheme"));
    }
}
