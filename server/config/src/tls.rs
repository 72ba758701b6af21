//! Gathers the TLS flags into the settings of one side, clients or peers. It also refuses combinations that
//! cannot work, and warns about those that protect less than they seem to.

use retcd_tls::{TlsSettings, TlsVersion, is_offered};

use crate::text::did_you_mean;
use crate::validate::require;
use crate::{MemberConfig, Url};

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

impl MemberConfig {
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
            auto_tls: self.auto_tls && self.cert_file.is_none(),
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
            auto_tls: self.peer_auto_tls && self.peer_cert_file.is_none(),
            skip_client_san_verification: self.peer_skip_client_san_verification,
            // Both sides share `cipher_suites`, `min_version`, `max_version` and
            // `self_signed_validity_years`.
            ..self.client_tls()
        }
    }

    /// The URLs that the client TLS flags apply to.
    pub fn client_side_urls(&self) -> impl Iterator<Item = &Url> {
        self.listen_client_urls.iter().chain(&self.listen_client_http_urls).chain(&self.listen_metrics_urls)
    }

    /// Warns about flags that promise a protection which the other flags do not give.
    pub(crate) fn advise_on_tls(&self, warnings: &mut Vec<String>) {
        // The metrics URLs are left out. They serve only metrics and health checks, and a plain one beside
        // TLS for clients is the usual way to let probes in without a certificate.
        let client_urls = self.listen_client_urls.iter().chain(&self.listen_client_http_urls);
        advise_on_side("", &self.client_tls(), self.auto_tls, client_urls, warnings);
        advise_on_side("peer-", &self.peer_tls(), self.peer_auto_tls, self.listen_peer_urls.iter(), warnings);
        let unused = self.cipher_suites.iter().filter(|name| !is_offered(&iana_name(name)));
        warnings.extend(unused.map(|name| {
            format!("the cipher suite {name} has no effect: only those with ECDHE, and GCM or ChaCha20, are offered")
        }));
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
            let hint = || did_you_mean(name, CIPHER_SUITES.iter().map(|known| known.to_string()));
            require!(
                CIPHER_SUITES.contains(&name.as_str()),
                "unexpected TLS cipher suite {name:?}{}",
                hint()
            );
        }
        let client_urls = self.client_side_urls().cloned().collect();
        for (side, tls, urls) in
            [("", client, client_urls), ("peer-", self.peer_tls(), self.listen_peer_urls.clone())]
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

/// Adds the warnings for clients or for peers. `side` is the prefix of that side's flags.
fn advise_on_side<'a>(
    side: &str,
    tls: &TlsSettings,
    asks_for_auto_tls: bool,
    urls: impl Iterator<Item = &'a Url>,
    warnings: &mut Vec<String>,
) {
    let restricts_certificates =
        tls.crl_file.is_some() || !tls.allowed_cns.is_empty() || !tls.allowed_hostnames.is_empty();
    if asks_for_auto_tls && !tls.auto_tls {
        warnings.push(format!("--{side}auto-tls has no effect: --{side}cert-file is given"));
    }
    if tls.auto_tls && (tls.demands_certificates() || restricts_certificates) {
        warnings.push(format!(
            "as in etcd, --{side}auto-tls voids that side's CA, CRL, allowed names and --{side}client-cert-auth: anyone may connect"
        ));
    }
    if !tls.auto_tls && restricts_certificates && !tls.demands_certificates() {
        warnings.push(format!("a CRL or allowed names keep nobody out without --{side}trusted-ca-file"));
    }
    if !tls.auto_tls && tls.client_cert_auth && tls.trusted_ca_file.is_none() {
        warnings.push(format!(
            "--{side}client-cert-auth without --{side}trusted-ca-file trusts every public authority"
        ));
    }
    let is_configured = tls.cert_file.is_some() || tls.auto_tls || tls.demands_certificates();
    if is_configured {
        for url in urls.filter(|url| !url.is_tls()) {
            warnings.push(format!("{url} is plain, so the TLS flags do not protect it"));
        }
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
