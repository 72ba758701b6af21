//! Founders from DNS SRV records.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use retcd_config::{Config, Url};
use retcd_dns::{Service, Target};

use crate::{Error, Founders};

pub(crate) async fn find(config: &Config) -> Result<Founders, Error> {
    let (domain, name) = (config.discovery_srv.clone(), config.discovery_srv_name.clone());
    let lookup = tokio::task::spawn_blocking(move || retcd_dns::look_up(Service::Peers, &domain, &name));
    let targets = lookup.await.expect("a lookup does not panic").map_err(Error)?;
    refuse_strangers(&targets, config)?;

    let (mut members, mut own_urls) = (Vec::new(), Vec::new());
    for target in &targets {
        let url: Url = target.url().parse().map_err(|cause| Error(format!("in an SRV record, {cause}")))?;
        match advertised_as(&url, config).await {
            Some(own) if own.scheme() != url.scheme() => {
                return Err(Error(format!(
                    "DNS has this member as {url}, but it advertises {own}; use one scheme"
                )));
            }
            Some(_) => own_urls.push(url),
            // Each publishes its real name once it runs.
            None => members.push((url.to_string(), vec![url])),
        }
    }
    if own_urls.is_empty() {
        let listed = Vec::from_iter(targets.iter().map(Target::url)).join(", ");
        return Err(Error(format!(
            "cannot find local etcd member {:?} in SRV records, which list {listed}; one of them must resolve to \
             the address and port of --initial-advertise-peer-urls",
            config.name
        )));
    }
    members.push((config.name.clone(), own_urls));
    Ok(Founders { members, token: config.initial_cluster_token.clone() })
}

/// Anyone can get a public certificate for a host of their own, and DNS answers can be forged.
fn refuse_strangers(targets: &[Target], config: &Config) -> Result<(), Error> {
    let (tls, domain) = (config.peer_tls(), &config.discovery_srv);
    let trusts_public = tls.trusted_ca_file.is_none() && !tls.auto_tls;
    match targets.iter().find(|target| trusts_public && target.is_tls && !target.is_within(domain)) {
        Some(stranger) => Err(Error(format!(
            "the SRV target {} is outside {domain}; move it there, or give --peer-trusted-ca-file",
            stranger.host
        ))),
        None => Ok(()),
    }
}

/// A member may advertise a name, or the address that it stands for.
async fn advertised_as<'a>(url: &Url, config: &'a Config) -> Option<&'a Url> {
    for own in config.initial_advertise_peer_urls.iter().filter(|own| own.port() == url.port()) {
        if own.host() == url.host() || !addresses(own).await.is_disjoint(&addresses(url).await) {
            return Some(own);
        }
    }
    None
}

async fn addresses(url: &Url) -> BTreeSet<SocketAddr> {
    tokio::net::lookup_host((url.host(), url.port())).await.into_iter().flatten().collect()
}
