//! The flags with which the gateway and the gRPC proxy find a cluster's client endpoints in DNS SRV records.
//! Records without TLS are used only under `--insecure-discovery`.

use std::io;

use clap::Args;
use retcd_dns::{SrvRecord, SrvService};

/// Finding a cluster in DNS.
#[derive(Args)]
pub(crate) struct SrvFlags {
    /// Take the endpoints from this domain's SRV records
    #[arg(long, value_name = "DOMAIN")]
    pub discovery_srv: Option<String>,
    /// A suffix for the SRV service name
    #[arg(long, default_value = "", value_name = "NAME", hide_default_value = true)]
    discovery_srv_name: String,
    /// Also take records that are not for TLS, and do not check the members' certificates for the domain
    #[arg(long)]
    pub insecure_discovery: bool,
}

impl SrvFlags {
    /// Looks up the endpoints. Returns `None` if no domain is given, in which case `--endpoints` applies.
    pub async fn targets(&self) -> io::Result<Option<Vec<SrvRecord>>> {
        let Some(domain) = self.discovery_srv.clone().filter(|domain| !domain.is_empty()) else {
            return Ok(None);
        };
        let name = self.discovery_srv_name.clone();
        let lookup =
            tokio::task::spawn_blocking(move || retcd_dns::look_up(SrvService::Clients, &domain, &name));
        let mut targets = lookup.await?.map_err(io::Error::other)?;
        for plain in targets.extract_if(.., |target| !target.is_tls && !self.insecure_discovery) {
            tracing::warn!(url = plain.url(), "ignoring discovered insecure endpoint");
        }
        if targets.is_empty() {
            return Err(io::Error::other(
                "no SRV record is for TLS; give --insecure-discovery to take plain ones",
            ));
        }
        Ok(Some(targets))
    }
}
