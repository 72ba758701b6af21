//! The TLS versions, cipher suites and application protocols (ALPN) that are offered in a handshake.

use std::sync::Arc;

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::version::{TLS12, TLS13};
use rustls::{SupportedCipherSuite, SupportedProtocolVersion};

use crate::settings::{TlsSettings, TlsVersion};
use crate::{Error, require};

pub const HTTP1: &[&str] = &["http/1.1"];
pub const HTTP2: &[&str] = &["h2"];
pub const EITHER_HTTP: &[&str] = &["h2", "http/1.1"];

#[derive(Clone)]
pub struct TlsProtocol {
    pub provider: Arc<CryptoProvider>,
    pub versions: Vec<&'static SupportedProtocolVersion>,
    /// The application protocols, with the preferred one first.
    pub applications: Vec<Vec<u8>>,
}

/// Whether the suite with this IANA name is supported. Go knows more: those with CBC, RC4 or 3DES, and those
/// without forward secrecy.
pub fn is_offered(suite: &str) -> bool {
    aws_lc_rs::DEFAULT_CIPHER_SUITES.iter().any(|known| iana_name(known) == suite)
}

impl TlsProtocol {
    pub fn new(applications: &[&str]) -> TlsProtocol {
        TlsProtocol {
            provider: Arc::new(aws_lc_rs::default_provider()),
            versions: vec![&TLS13, &TLS12],
            applications: applications.iter().map(|name| name.as_bytes().to_vec()).collect(),
        }
    }

    /// Keeps only the versions and suites that the settings allow. As in Go, the suites of TLS 1.3 cannot be
    /// chosen.
    pub fn limited_by(mut self, settings: &TlsSettings) -> Result<TlsProtocol, Error> {
        let chosen = &settings.cipher_suites;
        let suites = &mut Arc::make_mut(&mut self.provider).cipher_suites;
        suites.retain(|suite| {
            suite.tls13().is_some() || chosen.is_empty() || chosen.contains(&iana_name(suite))
        });
        self.versions.retain(|version| {
            let ours = if **version == TLS13 { TlsVersion::Tls13 } else { TlsVersion::Tls12 };
            (settings.min_version..=settings.max_version).contains(&ours)
                && suites.iter().any(|suite| suite.version() == *version)
        });
        require!(
            !self.versions.is_empty(),
            "--cipher-suites leaves no suite for TLS 1.2; add one such as TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256"
        );
        Ok(self)
    }
}

fn iana_name(suite: &SupportedCipherSuite) -> String {
    suite.suite().as_str().unwrap_or_default().replace("TLS13_", "TLS_")
}
