//! The address by which other machines most likely know this one.

use std::net::IpAddr;

/// The IPv4 address of the interface that holds the default route. Only Linux tells, as for etcd.
pub(crate) fn address() -> Option<IpAddr> {
    let routes = std::fs::read_to_string("/proc/net/route").ok()?;
    let interface =
        routes.lines().find_map(|route| match route.split_whitespace().collect::<Vec<_>>()[..] {
            [interface, "00000000", _, _, _, _, _, "00000000", ..] => Some(interface),
            _ => None,
        })?;
    let addresses = if_addrs::get_if_addrs().ok()?;
    addresses
        .iter()
        .filter(|address| address.name == interface)
        .map(|address| address.ip())
        .find(IpAddr::is_ipv4)
}
