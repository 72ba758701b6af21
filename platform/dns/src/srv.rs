//! Finds a cluster's members in the SRV records that etcd's DNS discovery uses.

use hickory_resolver::proto::rr::{RData, RecordType};

use crate::resolver::{Resolver, host_name};

/// Which of the members' URLs to look up.
#[derive(Clone, Copy)]
pub enum SrvService {
    Clients,
    Peers,
}

/// One SRV record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SrvRecord {
    pub host: String,
    pub port: u16,
    pub is_tls: bool,
    /// Records with a lower number are preferred.
    pub priority: u16,
    pub weight: u16,
}

/// Returns the records for TLS and then the plain ones, each by priority. Finding none is an error. `cluster`
/// is the suffix of the service's name, or empty. It blocks, and must not be called from async code.
pub fn look_up(service: SrvService, domain: &str, cluster: &str) -> Result<Vec<SrvRecord>, String> {
    let resolver = Resolver::of_system()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| format!("cannot ask the DNS: {cause}"))?;
    runtime.block_on(find(&resolver, service, domain, cluster))
}

impl SrvRecord {
    pub fn url(&self) -> String {
        format!("http{}://{}:{}", if self.is_tls { "s" } else { "" }, self.host, self.port)
    }

    /// Whether the host is `domain` or lies under it.
    pub fn is_within(&self, domain: &str) -> bool {
        let dotted = |name: &str| format!(".{}", name.trim_end_matches('.').to_ascii_lowercase());
        dotted(&self.host).ends_with(&dotted(domain))
    }
}

/// As in etcd, the two kinds of record are searched for separately, and one may fail if the other is found. Some
/// servers report a failure for any name that they do not have.
async fn find(
    resolver: &Resolver,
    service: SrvService,
    domain: &str,
    cluster: &str,
) -> Result<Vec<SrvRecord>, String> {
    let side = match service {
        SrvService::Clients => "client",
        SrvService::Peers => "server",
    };
    let suffix = if cluster.is_empty() { String::new() } else { format!("-{cluster}") };
    let secure_name = format!("_etcd-{side}-ssl{suffix}._tcp.{domain}");
    let plain_name = format!("_etcd-{side}{suffix}._tcp.{domain}");
    let (secure, plain) =
        tokio::join!(targets_of(resolver, &secure_name, true), targets_of(resolver, &plain_name, false));

    let mut targets = Vec::new();
    let mut failure = None;
    for outcome in [secure, plain] {
        match outcome {
            Ok(found) => targets.extend(found),
            Err(cause) => failure = Some(cause),
        }
    }
    if targets.is_empty() {
        let none = format!(
            "there is no SRV record {secure_name} or {plain_name}; add one, or list the members instead"
        );
        return Err(failure.unwrap_or(none));
    }
    if let Some(error) = failure {
        tracing::warn!(error, "failed to resolve during SRV discovery");
    }
    Ok(targets)
}

async fn targets_of(resolver: &Resolver, name: &str, is_tls: bool) -> Result<Vec<SrvRecord>, String> {
    let mut targets = Vec::new();
    for record in resolver.search(name, RecordType::SRV).await? {
        let RData::SRV(record) = record else { continue };
        let host = host_name(&record.target);
        // The target "." says that the service is not offered.
        let is_host_name =
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let is_repeated =
            targets.iter().any(|known: &SrvRecord| known.host == host && known.port == record.port);
        if is_host_name && !is_repeated {
            targets.push(SrvRecord {
                host,
                port: record.port,
                is_tls,
                priority: record.priority,
                weight: record.weight,
            });
        }
    }
    targets.sort_by_key(|target| target.priority);
    Ok(targets)
}

#[cfg(test)]
mod tests {
    use retcd_testkit::{Dns, DnsRecord};

    use super::*;

    const SECURE: &str = "_etcd-client-ssl._tcp.etcd.test";
    const PLAIN: &str = "_etcd-client._tcp.etcd.test";

    async fn urls(resolver: Resolver, domain: &str) -> Result<Vec<String>, String> {
        let targets = find(&resolver, SrvService::Clients, domain, "").await?;
        Ok(targets.iter().map(SrvRecord::url).collect())
    }

    #[tokio::test]
    async fn both_kinds_are_found_under_a_search_domain_and_over_tcp() {
        let many = (2..40).map(|port| ("_etcd-client-blue._tcp.etcd.test", "a.test", port));
        let dns = Dns::serve(many.chain([("_etcd-client-ssl-blue._tcp.etcd.test", "B.test", 1)]));
        let resolver = Resolver::asking(&[dns.address()], "search test");
        let found = find(&resolver, SrvService::Clients, "etcd", "blue").await.unwrap();
        assert_eq!(found.len(), 39);
        assert_eq!([found[0].url(), found[1].url()], ["https://B.test:1", "http://a.test:2"]);
        assert!(found[0].is_within("TEST.") && !found[0].is_within("est"));
        let refusal = find(&resolver, SrvService::Peers, "etcd", "").await.unwrap_err();
        assert!(refusal.contains("no SRV record _etcd-server-ssl._tcp.etcd or"), "{refusal}");
    }

    #[tokio::test]
    async fn ndots_chooses_between_two_clusters() {
        let dns = Dns::serve([
            (PLAIN, "outer.test", 1),
            ("_etcd-client._tcp.etcd.test.pods.test", "inner.test", 1),
        ]);
        for (ndots, expected) in [(1, "http://outer.test:1"), (5, "http://inner.test:1")] {
            let resolver =
                Resolver::asking(&[dns.address()], &format!("search pods.test\noptions ndots:{ndots}"));
            assert_eq!(urls(resolver, "etcd.test").await.unwrap(), [expected]);
        }
    }

    #[tokio::test]
    async fn a_failure_for_one_kind_or_one_search_domain_is_passed_over() {
        let dns = Dns::with_records([
            (SECURE, DnsRecord::ServerFailure),
            ("_etcd-client._tcp.etcd.test.broken.test", DnsRecord::ServerFailure),
            (PLAIN, DnsRecord::Service("a.test".into(), 1)),
            ("_etcd-client._tcp.down.test", DnsRecord::ServerFailure),
        ]);
        let resolver = || Resolver::asking(&[dns.address()], "search broken.test\noptions ndots:5");
        assert_eq!(urls(resolver(), "etcd.test").await.unwrap(), ["http://a.test:1"]);
        let refusal = urls(resolver(), "down.test").await.unwrap_err();
        assert!(
            refusal.contains("_etcd-client._tcp.down.test") && refusal.contains("check the DNS"),
            "{refusal}"
        );
    }

    #[tokio::test]
    async fn the_first_server_that_answers_is_believed() {
        let silent = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let failing = Dns::with_records([(PLAIN, DnsRecord::ServerFailure)]);
        let refusing = Dns::with_records([(PLAIN, DnsRecord::Refusal)]);
        let first = Dns::serve([(PLAIN, "first.test", 1)]);
        let second = Dns::serve([(PLAIN, "second.test", 1), (SECURE, "second.test", 2)]);
        let servers = [
            silent.local_addr().unwrap(),
            failing.address(),
            refusing.address(),
            first.address(),
            second.address(),
        ];
        let resolver = Resolver::asking(&servers, "options timeout:1");
        assert_eq!(urls(resolver, "etcd.test").await.unwrap(), ["http://first.test:1"]);
    }

    #[tokio::test]
    async fn a_target_that_is_the_root_or_is_repeated_is_left_out() {
        let dns = Dns::serve([(SECURE, "", 0), (PLAIN, "a.test", 1), (PLAIN, "a.test", 1)]);
        let resolver = Resolver::asking(&[dns.address()], "options use-vc");
        assert_eq!(urls(resolver, "etcd.test.").await.unwrap(), ["http://a.test:1"]);
    }
}
