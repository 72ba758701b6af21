//! The TLS settings of a client: how it verifies members, and how it identifies itself to them.

use std::path::PathBuf;

use retcd_tls::DialOptions;

/// The authorities to trust, and the certificate to present. The files are read again for each connection.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Tls {
    pub(crate) files: DialOptions,
    pub(crate) server_name: Option<String>,
}

impl Tls {
    /// Trusts the system's authorities, and presents no certificate.
    pub fn new() -> Tls {
        Tls::default()
    }

    /// Trusts only the authorities in this PEM file.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Tls {
        self.files.ca_file = Some(path.into());
        self
    }

    /// Presents this certificate. With `--client-cert-auth`, its common name is the user.
    pub fn identity_files(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Tls {
        self.files.cert_file = Some(certificate.into());
        self.files.key_file = Some(key.into());
        self
    }

    /// Refuses to present a certificate that has a common name, even after the files are replaced. This is
    /// for a program that calls on behalf of others, who would all be treated as that user.
    pub fn nameless(mut self) -> Tls {
        self.files.refuses_common_name = true;
        self
    }

    /// The name that members' certificates must have, in place of each endpoint's host.
    pub fn server_name(self, name: impl Into<String>) -> Tls {
        Tls { server_name: Some(name.into()), ..self }
    }

    /// Accepts any certificate, so that anyone on the way can read and alter the traffic.
    pub fn insecure_skip_verification(mut self) -> Tls {
        self.files.skips_verification = true;
        self
    }
}
