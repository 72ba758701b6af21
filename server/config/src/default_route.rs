//! Finds the address by which other machines most likely reach this one. It is advertised when a member
//! listens on 0.0.0.0 and has the default advertised URLs.

use std::net::IpAddr;

/// The IPv4 address of the interface that has the default route. As in etcd, this works only on Linux.
pub(crate) fn address() -> Option<IpAddr> {
    let routes = std::fs::read_to_string("/proc/net/route").ok()?;
    // The default route is the one whose destination and mask, in the second and eighth columns, are zero.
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
