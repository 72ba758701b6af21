//! The versions, suites and application protocols on offer.

use openssl::ssl::{
    AlpnError, SslContext, SslMethod, SslMode, SslOptions, SslSessionCacheMode, SslVersion, cipher_name,
};

use crate::chain::Anchors;
use crate::files::Identity;
use crate::settings::{TlsSettings, TlsVersion};
use crate::{Error, require};

pub const HTTP1: &[&str] = &["http/1.1"];
pub const HTTP2: &[&str] = &["h2"];
pub const EITHER_HTTP: &[&str] = &["h2", "http/1.1"];

/// The ones that Go offers unasked.
const SUITES: &str = "ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES+SHA1";
const SIGNATURES: &str = "ECDSA+SHA256:ECDSA+SHA384:ECDSA+SHA512:ed25519:\
    rsa_pss_rsae_sha256:rsa_pss_rsae_sha384:rsa_pss_rsae_sha512:RSA+SHA256:RSA+SHA384:RSA+SHA512";
/// The names of more authorities than this might not fit in a handshake.
const AUTHORITIES_NAMED_MAX: usize = 64;

pub struct Protocol {
    is_server: bool,
    /// The best first.
    applications: &'static [&'static str],
    min_version: TlsVersion,
    max_version: TlsVersion,
    suites: String,
}

impl Protocol {
    pub fn client(applications: &'static [&'static str]) -> Protocol {
        let (min_version, max_version) = (TlsVersion::Tls12, TlsVersion::Tls13);
        Protocol { is_server: false, applications, min_version, max_version, suites: SUITES.to_owned() }
    }

    pub fn server(applications: &'static [&'static str]) -> Protocol {
        Protocol { is_server: true, ..Protocol::client(applications) }
    }

    pub fn limited_by(mut self, settings: &TlsSettings) -> Result<Protocol, Error> {
        (self.min_version, self.max_version) = (settings.min_version, settings.max_version);
        let chosen: Vec<_> = settings.tls12_suites().map(cipher_name).collect();
        if !chosen.is_empty() {
            self.suites = chosen.join(":");
        } else if !settings.cipher_suites.is_empty() {
            require!(
                self.max_version == TlsVersion::Tls13,
                "--cipher-suites leaves no suite for TLS 1.2; add one such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
            );
            self.min_version = TlsVersion::Tls13;
        }
        Ok(self)
    }

    pub fn context(
        &self,
        identity: Option<&Identity>,
        anchors: Option<&Anchors>,
    ) -> Result<SslContext, Error> {
        let mut context = SslContext::builder(SslMethod::tls())?;
        // Any higher level refuses keys that etcd takes. What it would ban besides is left out by name.
        context.set_security_level(0);
        context.set_min_proto_version(Some(version(self.min_version)))?;
        context.set_max_proto_version(Some(version(self.max_version)))?;
        context.set_cipher_list(&self.suites)?;
        context.set_sigalgs_list(SIGNATURES)?;
        context.set_options(
            SslOptions::NO_TICKET
                | SslOptions::NO_RENEGOTIATION
                | SslOptions::NO_COMPRESSION
                | SslOptions::CIPHER_SERVER_PREFERENCE,
        );
        context.set_session_cache_mode(SslSessionCacheMode::OFF);
        context.set_num_tickets(0)?;
        context.set_mode(
            SslMode::ACCEPT_MOVING_WRITE_BUFFER | SslMode::ENABLE_PARTIAL_WRITE | SslMode::RELEASE_BUFFERS,
        );
        context.set_read_ahead(true);
        if let Some(Identity { leaf, intermediates, key }) = identity {
            context.set_certificate(&leaf.x509)?;
            context.set_private_key(key)?;
            intermediates.iter().try_for_each(|link| context.add_extra_chain_cert(link.x509.clone()))?;
        }
        let ours = self.applications;
        if self.is_server {
            // A client with several certificates chooses by these.
            let named =
                anchors.map(|anchors| &anchors.certificates).filter(|all| all.len() <= AUTHORITIES_NAMED_MAX);
            named.into_iter().flatten().try_for_each(|anchor| context.add_client_ca(&anchor.x509))?;
            context.set_alpn_select_callback(move |_, offered| {
                let agreed =
                    ours.iter().find_map(|name| alpn_names(offered).find(|offer| *offer == name.as_bytes()));
                agreed.ok_or(AlpnError::NOACK)
            });
        } else {
            let offer = ours.iter().flat_map(|name| [name.len() as u8].into_iter().chain(name.bytes()));
            context.set_alpn_protos(&offer.collect::<Vec<_>>())?;
        }
        Ok(context.build())
    }
}

fn version(version: TlsVersion) -> SslVersion {
    match version {
        TlsVersion::Tls12 => SslVersion::TLS1_2,
        TlsVersion::Tls13 => SslVersion::TLS1_3,
    }
}

fn alpn_names(mut list: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = *list.split_off_first()?;
        list.split_off(..usize::from(len))
    })
}
