//! Sets up TLS towards clients and peers, from the files that the flags name or from self-signed certificates
//! in the data dir.

use retcd_config::{MemberConfig, TlsSettings, Url};
use retcd_tls::{Acceptor, Connector, FileStatus, RemoteKind, SelfSigned};

use crate::Error;

/// The member's TLS contexts. Each is `None` if it is not needed, or if its self-signed certificate is yet to
/// be made.
#[derive(Clone)]
pub struct MemberTls {
    pub clients: Option<Acceptor>,
    pub peers: Option<Acceptor>,
    pub to_peers: Option<Connector>,
}

/// The TLS settings and the URLs for one kind of remote: clients or peers.
pub struct TlsSide<'a> {
    pub remote_kind: RemoteKind,
    pub settings: TlsSettings,
    pub listened: Vec<&'a Url>,
    pub advertised: &'a [Url],
    self_signed: Option<SelfSigned>,
}

impl MemberTls {
    /// Loads the TLS files that exist, and writes nothing. [`MemberTls::complete`] makes the missing
    /// self-signed ones.
    pub fn load(config: &MemberConfig) -> Result<MemberTls, Error> {
        let [clients, peers] = TlsSide::both(config);
        let mut listed = config.initial_cluster.iter().flat_map(|(_, urls)| urls);
        let TlsSettings { cert_file, trusted_ca_file, auto_tls, .. } = &peers.settings;
        let lists_tls_url = listed.any(Url::is_tls);
        let has_tls_url =
            lists_tls_url || peers.listens_with_tls() || peers.advertised.iter().any(Url::is_tls);
        let dials = cert_file.is_some() || trusted_ca_file.is_some() || *auto_tls || lists_tls_url;
        let to_peers = match dials.then(|| Connector::to_peers(&peers.settings)).transpose() {
            Ok(connector) => connector,
            // Deployment templates give placeholder files to a cluster that has no TLS.
            Err(error) if !has_tls_url => {
                tracing::warn!(%error, "the peer TLS files cannot be used, so only plain peer URLs can be reached");
                None
            }
            Err(error) => return Err(Error::refused(error)),
        };
        Ok(MemberTls { clients: clients.acceptor()?, peers: peers.acceptor()?, to_peers })
    }

    /// The status of each TLS file, for the metrics. A file that serves several purposes is listed for each.
    pub async fn files(&self) -> Vec<FileStatus> {
        let mut files = Vec::new();
        for acceptor in self.clients.iter().chain(&self.peers) {
            files.extend(acceptor.files().await);
        }
        if let Some(connector) = &self.to_peers {
            files.extend(connector.files().await);
        }
        files
    }

    /// Makes the self-signed certificates that are missing. The data dir must be this member's by now.
    pub fn complete(self, config: &MemberConfig) -> Result<MemberTls, Error> {
        let mut has_new_files = false;
        for side in TlsSide::both(config) {
            if let Some(files) = side.self_signed.filter(|files| !files.exists()) {
                let hosts: Vec<_> = side.listened.iter().map(|url| url.host()).collect();
                files
                    .create(&hosts, side.settings.self_signed_validity_years, side.remote_kind)
                    .map_err(Error::refused)?;
                has_new_files = true;
            }
        }
        if has_new_files { MemberTls::load(config) } else { Ok(self) }
    }
}

impl<'a> TlsSide<'a> {
    /// Returns the client side, then the peer side.
    pub fn both(config: &'a MemberConfig) -> [TlsSide<'a>; 2] {
        let side = |remote_kind, dir, settings: TlsSettings, listened, advertised| {
            let self_signed =
                settings.auto_tls.then(|| SelfSigned::in_dir(&config.data_dir.join("fixtures").join(dir)));
            let settings = match &self_signed {
                Some(files) => files.replacing(settings),
                None => settings,
            };
            TlsSide { remote_kind, settings, listened, advertised, self_signed }
        };
        let for_peers = config.listen_peer_urls.iter().collect();
        [
            side(
                RemoteKind::Clients,
                "client",
                config.client_tls(),
                config.client_side_urls().collect(),
                &config.advertise_client_urls[..],
            ),
            side(
                RemoteKind::Peers,
                "peer",
                config.peer_tls(),
                for_peers,
                &config.initial_advertise_peer_urls,
            ),
        ]
    }

    pub fn listens_with_tls(&self) -> bool {
        self.listened.iter().any(|url| url.is_tls())
    }

    fn acceptor(&self) -> Result<Option<Acceptor>, Error> {
        if !self.listens_with_tls() || self.settings.cert_file.is_none() {
            return Ok(None);
        }
        let acceptor = Acceptor::new(&self.settings, self.remote_kind).map_err(Error::refused)?;
        Ok(Some(acceptor))
    }
}
