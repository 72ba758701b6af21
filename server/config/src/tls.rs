//! The TLS flags, gathered for one side: clients or peers.

use std::path::PathBuf;

use crate::validate::require;
use crate::{Config, names};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TlsVersion {
    Tls12,
    Tls13,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsSettings {
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub client_cert_file: Option<PathBuf>,
    pub client_key_file: Option<PathBuf>,
    pub trusted_ca_file: Option<PathBuf>,
    pub client_cert_auth: bool,
    pub crl_file: Option<PathBuf>,
    pub allowed_cns: Vec<String>,
    pub allowed_hostnames: Vec<String>,
    pub auto_tls: bool,
    pub skip_client_san_verification: bool,
    /// IANA names; empty leaves the choice to the TLS library.
    pub cipher_suites: Vec<String>,
    pub min_version: TlsVersion,
    pub max_version: TlsVersion,
    pub self_signed_validity_years: u64,
}

/// The suites that Go knows. Whether one is still offered is for the TLS library to say.
const CIPHER_SUITES: &[&str] = &[
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_ECDSA_WITH_RC4_128_SHA",
    "TLS_ECDHE_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_256_CBC_SHA",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256",
    "TLS_ECDHE_RSA_WITH_RC4_128_SHA",
    "TLS_RSA_WITH_3DES_EDE_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA",
    "TLS_RSA_WITH_AES_128_CBC_SHA256",
    "TLS_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_RSA_WITH_AES_256_CBC_SHA",
    "TLS_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_RSA_WITH_RC4_128_SHA",
];

impl Config {
    pub fn client_tls(&self) -> TlsSettings {
        TlsSettings {
            cert_file: self.cert_file.clone(),
            key_file: self.key_file.clone(),
            client_cert_file: self.client_cert_file.clone(),
            client_key_file: self.client_key_file.clone(),
            trusted_ca_file: self.trusted_ca_file.clone(),
            client_cert_auth: self.client_cert_auth,
            crl_file: self.client_crl_file.clone(),
            allowed_cns: self.client_allowed_cns.clone(),
            allowed_hostnames: self.client_cert_allowed_hostname.clone(),
            auto_tls: self.auto_tls,
            skip_client_san_verification: false,
            cipher_suites: self.cipher_suites.iter().map(|name| iana_name(name)).collect(),
            min_version: version(&self.tls_min_version).unwrap_or(TlsVersion::Tls12),
            max_version: version(&self.tls_max_version).unwrap_or(TlsVersion::Tls13),
            self_signed_validity_years: self.self_signed_cert_validity,
        }
    }

    pub fn peer_tls(&self) -> TlsSettings {
        TlsSettings {
            cert_file: self.peer_cert_file.clone(),
            key_file: self.peer_key_file.clone(),
            client_cert_file: self.peer_client_cert_file.clone(),
            client_key_file: self.peer_client_key_file.clone(),
            trusted_ca_file: self.peer_trusted_ca_file.clone(),
            client_cert_auth: self.peer_client_cert_auth,
            crl_file: self.peer_crl_file.clone(),
            allowed_cns: self.peer_cert_allowed_cn.clone(),
            allowed_hostnames: self.peer_cert_allowed_hostname.clone(),
            auto_tls: self.peer_auto_tls,
            skip_client_san_verification: self.peer_skip_client_san_verification,
            ..self.client_tls()
        }
    }

    pub(crate) fn check_tls(&self) -> Result<(), String> {
        for (flag, text) in [("min", &self.tls_min_version), ("max", &self.tls_max_version)] {
            require!(
                text.is_empty() || version(text).is_some(),
                "unknown --tls-{flag}-version {text:?}; use TLS1.2 or TLS1.3"
            );
        }
        let client = self.client_tls();
        require!(
            client.min_version <= client.max_version,
            "--tls-min-version is newer than --tls-max-version"
        );
        require!(
            client.min_version == TlsVersion::Tls12 || client.cipher_suites.is_empty(),
            "cipher suites cannot be configured when only TLS1.3 is enabled; remove --cipher-suites"
        );
        for name in &client.cipher_suites {
            let hint = || names::did_you_mean(name, CIPHER_SUITES.iter().map(|known| known.to_string()));
            require!(
                CIPHER_SUITES.contains(&name.as_str()),
                "unexpected TLS cipher suite {name:?}{}",
                hint()
            );
        }
        let client_urls =
            [&self.listen_client_urls[..], &self.listen_client_http_urls, &self.listen_metrics_urls];
        for (side, tls, urls) in
            [("", client, client_urls.concat()), ("peer-", self.peer_tls(), self.listen_peer_urls.clone())]
        {
            let Some(url) = urls.iter().find(|url| url.is_tls()) else { continue };
            let files = (tls.cert_file.is_some(), tls.key_file.is_some());
            require!(
                files == (true, true) || (tls.auto_tls && files == (false, false)),
                "listening on {url} needs both --{side}cert-file and --{side}key-file, or --{side}auto-tls"
            );
            require!(
                tls.client_cert_file.is_some() == tls.client_key_file.is_some(),
                "--{side}client-cert-file and --{side}client-key-file must be given together"
            );
            require!(
                tls.allowed_cns.is_empty() || tls.allowed_hostnames.is_empty(),
                "allowed CNs and allowed host names exclude each other; keep one of the lists for {url}"
            );
        }
        Ok(())
    }
}

fn version(text: &str) -> Option<TlsVersion> {
    match text {
        "TLS1.2" => Some(TlsVersion::Tls12),
        "TLS1.3" => Some(TlsVersion::Tls13),
        _ => None,
    }
}

/// Go once named the ChaCha20 suites without their hash.
fn iana_name(name: &str) -> String {
    if name.ends_with("_WITH_CHACHA20_POLY1305") { format!("{name}_SHA256") } else { name.into() }
}
