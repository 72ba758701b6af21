//! The hosts that are dialed directly: this host, and those in `NO_PROXY`.
//!
//! hyper-util's matcher follows curl. It would send to the proxy some peers that Go dials directly: those on
//! loopback, and those that are listed with a port, as `*.domain`, or as an address under `*`.

use std::net::IpAddr;

use ipnet::IpNet;

#[derive(Default)]
pub(super) struct Exemptions(Vec<Exemption>);

struct Exemption {
    hosts: Hosts,
    /// The one port that is exempt, or `None` if all are.
    port: Option<u16>,
}

enum Hosts {
    All,
    Network(IpNet),
    /// The name itself, and all names under it.
    Domain(String),
    /// Only the names that end in this, which begins with a dot.
    Subdomains(String),
}

impl Exemptions {
    pub fn parse(list: &str) -> Exemptions {
        let list = list.to_ascii_lowercase();
        Exemptions(list.split(',').filter_map(|entry| Exemption::parse(entry.trim())).collect())
    }

    pub fn contains(&self, host: &str, port: u16) -> bool {
        let host = host.to_ascii_lowercase();
        let address = host.parse::<IpAddr>().ok().map(|address| address.to_canonical());
        if host.is_empty() || host == "localhost" || address.is_some_and(|address| address.is_loopback()) {
            return true;
        }
        let mut for_port = self.0.iter().filter(|exemption| exemption.port.is_none_or(|only| only == port));
        for_port.any(|exemption| match (&exemption.hosts, address) {
            (Hosts::All, _) => true,
            (Hosts::Network(network), Some(address)) => network.contains(&address),
            (Hosts::Domain(domain), None) => host == *domain || host.ends_with(&format!(".{domain}")),
            (Hosts::Subdomains(suffix), None) => host.ends_with(suffix),
            _ => false,
        })
    }
}

impl Exemption {
    fn parse(entry: &str) -> Option<Exemption> {
        if entry == "*" {
            return Some(Exemption { hosts: Hosts::All, port: None });
        }
        if let Ok(network) = entry.parse() {
            return Some(Exemption { hosts: Hosts::Network(network), port: None });
        }
        let (host, port) = match entry.rsplit_once(':') {
            Some((host, port)) if entry.parse::<IpAddr>().is_err() => (host, Some(port.parse().ok()?)),
            _ => (entry, None),
        };
        let hosts = if let Ok(address) = host.trim_matches(['[', ']']).parse::<IpAddr>() {
            Hosts::Network(address.into())
        } else if host.starts_with('.') || host.starts_with("*.") {
            Hosts::Subdomains(host.trim_start_matches('*').to_owned())
        } else if host.is_empty() {
            return None;
        } else {
            Hosts::Domain(host.to_owned())
        };
        Some(Exemption { hosts, port })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_exempts_what_it_does_in_go() {
        for (list, exempt, proxied) in [
            ("", &["localhost", "127.0.0.2", "::1"][..], &["a.test", "192.0.2.1"][..]),
            ("*", &["a.test", "192.0.2.1"], &[]),
            (" Etcd.Test ,,", &["etcd.test", "a.ETCD.test"], &["notetcd.test", "a.test."]),
            (".etcd.test", &["a.etcd.test"], &["etcd.test"]),
            ("*.etcd.test", &["a.b.etcd.test"], &["etcd.test"]),
            ("a.test:2380,b.test:2379", &["a.test"], &["b.test"]),
            ("192.0.2.1,192.0.2.2:2380,192.0.2.3:1", &["192.0.2.1", "192.0.2.2"], &["192.0.2.3"]),
            ("192.0.2.7/24,2001:db8::/32", &["192.0.2.200", "2001:db8::5"], &["198.51.100.1"]),
            ("2001:db8::1,[2001:db8::2]:2380", &["2001:db8::1", "2001:db8::2"], &["2001:db8::3"]),
            (".2.1", &[], &["192.0.2.1"]),
        ] {
            let exemptions = Exemptions::parse(list);
            for host in exempt {
                assert!(exemptions.contains(host, 2380), "{host} under {list:?}");
            }
            for host in proxied {
                assert!(!exemptions.contains(host, 2380), "{host} under {list:?}");
            }
        }
    }
}
