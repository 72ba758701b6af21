//! Reverse lookups, which find the names of an address in the hosts file or the DNS.

use std::net::IpAddr;

use hickory_resolver::Hosts;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RData, RecordType};

use crate::resolver::{Resolver, host_name};

const HOSTS_FILE: &str = "/etc/hosts";

/// All the names that the hosts file has for `address` or, if it has none, all that the DNS has. The C library gives
/// only one, and a pod has one for each of its services.
pub async fn names_of(address: IpAddr) -> Result<Vec<String>, String> {
    let read = tokio::task::spawn_blocking(move || {
        let hosts = std::fs::read(HOSTS_FILE).unwrap_or_default();
        (names_in_hosts_file(&hosts, address), Resolver::of_system())
    });
    let (listed, resolver) = read.await.map_err(|cause| cause.to_string())?;
    if !listed.is_empty() {
        return Ok(listed);
    }
    names_in_dns(&resolver?, address).await
}

fn names_in_hosts_file(file: &[u8], address: IpAddr) -> Vec<String> {
    let mut hosts = Hosts::default();
    // A comment in another encoding must not hide the lines after it.
    let text = String::from_utf8_lossy(file);
    hosts.read_hosts_conf(text.as_bytes()).expect("text in memory can be read");
    let Some(found) = hosts.lookup_static_host(&Query::query(Name::from(address), RecordType::PTR)) else {
        return Vec::new();
    };
    found.answers().iter().filter_map(|record| name_in(&record.data)).collect()
}

async fn names_in_dns(resolver: &Resolver, address: IpAddr) -> Result<Vec<String>, String> {
    let records = resolver.query(&Name::from(address), RecordType::PTR).await?;
    Ok(records.iter().filter_map(name_in).collect())
}

fn name_in(record: &RData) -> Option<String> {
    match record {
        RData::PTR(pointer) => Some(host_name(&pointer.0)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use retcd_testkit::{Dns, DnsRecord};

    use super::*;

    #[test]
    fn the_hosts_file_gives_every_alias_on_every_line() {
        let file =
            b"# caf\xe9\n192.0.2.1 a a.one.test\n192.0.2.2 b\n192.0.2.1\ta.two.test # c\n2001:db8::1 six\n";
        let names = |address: &str| {
            let mut names = names_in_hosts_file(file, address.parse().unwrap());
            names.sort();
            names
        };
        assert_eq!(names("192.0.2.1"), ["a", "a.one.test", "a.two.test"]);
        assert_eq!(names("2001:db8::1"), ["six"]);
        assert!(names("192.0.2.3").is_empty());
    }

    #[tokio::test]
    async fn the_dns_gives_every_name_also_for_a_loopback_address() {
        let names = ["a.one.test", "a.two.test"];
        let dns =
            Dns::with_records(names.map(|name| ("9.0.0.127.in-addr.arpa", DnsRecord::Pointer(name.into()))));
        let resolver = Resolver::asking(&[dns.address()], "");
        assert_eq!(names_in_dns(&resolver, [127, 0, 0, 9].into()).await.unwrap(), names);
        assert!(names_in_dns(&resolver, [127, 0, 0, 8].into()).await.unwrap().is_empty());
    }
}
