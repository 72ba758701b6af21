//! The flags that describe the cluster which a restore founds. They are checked against each other, and give
//! the ids of the cluster and its members.

use std::collections::BTreeSet;
use std::net::{SocketAddr, ToSocketAddrs};

use clap::Args;
use retcd_config::{Url, parse_members};
use retcd_core::Identity;
use retcd_formats::{Attributes, ClusterId, Member, MemberId};

use crate::{Exit, Result};

#[derive(Args)]
pub(super) struct InitialClusterFlags {
    /// This member's name in --initial-cluster
    #[arg(long, default_value = "default")]
    pub name: String,
    /// Every member of the new cluster
    #[arg(long, default_value = "default=http://localhost:2380", value_name = "NAME=URL,...")]
    initial_cluster: String,
    /// Mixed into the new ids, to tell the cluster from others
    #[arg(long, default_value = "etcd-cluster", value_name = "TOKEN")]
    initial_cluster_token: String,
    /// This member's URLs in --initial-cluster
    #[arg(long, default_value = "http://localhost:2380", value_name = "URLS")]
    initial_advertise_peer_urls: String,
}

impl InitialClusterFlags {
    /// Returns this member's identity, and all the members.
    pub fn resolve(&self) -> Result<(Identity, Vec<Member>)> {
        let refuse = |message: String| Exit::Error.because(message);
        let listed = parse_members(&self.initial_cluster)
            .map_err(|cause| refuse(format!("--initial-cluster: {cause}")))?;
        let advertised =
            self.initial_advertise_peer_urls.split(',').map(str::parse).collect::<Result<Vec<Url>, _>>();
        let advertised =
            advertised.map_err(|cause| refuse(format!("--initial-advertise-peer-urls: {cause}")))?;

        let name = &self.name;
        let own = listed.iter().position(|(listed, _)| listed == name).ok_or_else(|| {
            refuse(format!(
                "couldn't find local name {name:?} in the initial cluster configuration; --name must be one of \
                 the names in --initial-cluster"
            ))
        })?;
        let mut seen = BTreeSet::new();
        for url in listed.iter().flat_map(|(_, urls)| urls) {
            if !seen.insert(url) {
                return Err(refuse(format!(
                    "--initial-cluster has duplicate url {url}; give each member its own"
                )));
            }
        }
        let members: Vec<_> = listed.iter().map(|(name, urls)| self.member(name, urls)).collect();
        if !are_same(&advertised, &listed[own].1) {
            return Err(refuse(format!(
                "--initial-cluster has {name}={}, but --initial-advertise-peer-urls is {}; they must be the same",
                members[own].peer_urls.join(","),
                self.initial_advertise_peer_urls
            )));
        }
        let cluster = ClusterId::derive(members.iter().map(|member| member.id));
        Ok((Identity { cluster, member: members[own].id }, members))
    }

    fn member(&self, name: &str, urls: &[Url]) -> Member {
        let peer_urls: Vec<_> = urls.iter().map(Url::to_string).collect();
        let attributes = Attributes { name: name.to_owned(), client_urls: Vec::new() };
        Member {
            id: MemberId::derive(&peer_urls, &self.initial_cluster_token),
            peer_urls,
            is_learner: false,
            attributes,
        }
    }
}

/// Whether two lists have the same URLs. As in etcd, a host name equals an address that it resolves to.
fn are_same(left: &[Url], right: &[Url]) -> bool {
    let addresses = |url: &Url| -> BTreeSet<SocketAddr> {
        (url.host(), url.port()).to_socket_addrs().into_iter().flatten().collect()
    };
    let is_alias = |a: &Url, b: &Url| {
        (a.scheme(), a.port()) == (b.scheme(), b.port())
            && !a.is_unix()
            && !addresses(a).is_disjoint(&addresses(b))
    };
    let covers = |all: &[Url], some: &[Url]| {
        some.iter().all(|a| all.contains(a) || all.iter().any(|b| is_alias(a, b)))
    };
    left.len() == right.len() && covers(left, right) && covers(right, left)
}
