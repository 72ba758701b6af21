//! The subject alternative names that a certificate holds, and that an authority's constraints limit.

use std::net::IpAddr;

#[derive(Clone, Default)]
pub struct AlternativeNames {
    pub hosts: Vec<String>,
    pub addresses: Vec<IpAddr>,
    pub mailboxes: Vec<String>,
    pub uris: Vec<String>,
}
