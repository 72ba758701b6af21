//! A member's TLS settings for one side: clients or peers.

use std::path::PathBuf;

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
    /// Whether a self-signed certificate is used. It is off if a certificate is given.
    pub auto_tls: bool,
    pub skip_client_san_verification: bool,
    /// IANA names; empty leaves the choice to the TLS library.
    pub cipher_suites: Vec<String>,
    pub min_version: TlsVersion,
    pub max_version: TlsVersion,
    pub self_signed_validity_years: u64,
}

impl Default for TlsSettings {
    fn default() -> TlsSettings {
        TlsSettings {
            cert_file: None,
            key_file: None,
            client_cert_file: None,
            client_key_file: None,
            trusted_ca_file: None,
            client_cert_auth: false,
            crl_file: None,
            allowed_cns: Vec::new(),
            allowed_hostnames: Vec::new(),
            auto_tls: false,
            skip_client_san_verification: false,
            cipher_suites: Vec::new(),
            min_version: TlsVersion::Tls12,
            max_version: TlsVersion::Tls13,
            self_signed_validity_years: 1,
        }
    }
}

impl TlsSettings {
    pub fn demands_certificates(&self) -> bool {
        self.client_cert_auth || self.trusted_ca_file.is_some()
    }

    /// The certificate and the key to show when connecting.
    pub fn dialing_files(&self) -> (Option<PathBuf>, Option<PathBuf>) {
        match &self.client_cert_file {
            Some(_) => (self.client_cert_file.clone(), self.client_key_file.clone()),
            None => (self.cert_file.clone(), self.key_file.clone()),
        }
    }
}
