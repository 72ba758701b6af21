//! Judging the other end, within the handshake, so that it is told of a refusal.

use std::pin::Pin;
use std::sync::{Arc, OnceLock};

use openssl::ssl::{Ssl, SslVerifyMode};
use openssl::x509::{X509StoreContextRef, X509VerifyResult};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::certificate::{Certificate, Usage};
use crate::reload::Material;
use crate::settings::TlsSettings;
use crate::{Error, Stream, require};

/// Which of the trusted certificates are let in. An empty list lets in all.
#[derive(Default)]
pub struct Allowed {
    common_names: Vec<String>,
    hostnames: Vec<String>,
}

pub struct Handshake {
    pub material: Arc<Material>,
    pub allowed: Arc<Allowed>,
    /// The host that was dialed. `None` on the side that accepts.
    pub server: Option<String>,
}

impl Allowed {
    pub fn of(settings: &TlsSettings) -> Allowed {
        Allowed { common_names: settings.allowed_cns.clone(), hostnames: settings.allowed_hostnames.clone() }
    }

    pub fn check(&self, leaf: &Certificate) -> Result<(), Error> {
        let Allowed { common_names, hostnames } = self;
        require!(
            common_names.is_empty() || common_names.contains(&leaf.common_name().unwrap_or_default()),
            "{leaf} has none of the allowed CNs {common_names:?}; reissue it with one, or allow its own"
        );
        require!(
            hostnames.is_empty() || hostnames.iter().any(|host| leaf.is_valid_for(host)),
            "{leaf} is valid for {}, and for none of the allowed host names {hostnames:?}; reissue it with one in its subjectAltName",
            leaf.names()
        );
        Ok(())
    }
}

impl Handshake {
    /// With the other end's certificate, if that is verified at all.
    pub async fn run<S: AsyncRead + AsyncWrite + Unpin>(
        self,
        io: S,
    ) -> Result<(Stream<S>, Option<Certificate>), Error> {
        let mut ssl = Ssl::new(&self.material.context)?;
        let (is_client, must_verify) = (self.server.is_some(), self.material.anchors.is_some());
        if let Some(name) = self.server.as_ref().filter(|host| host.parse::<std::net::IpAddr>().is_err()) {
            ssl.set_hostname(name)?;
        }
        let verdict = Arc::new(OnceLock::new());
        if must_verify {
            let verdict = Arc::clone(&verdict);
            // OpenSSL trusts nobody here, and calls with each of its objections. They are overruled.
            ssl.set_verify_callback(
                SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT,
                move |_, shown| {
                    let is_welcome = verdict.get_or_init(|| self.judge(shown)).is_ok();
                    shown.set_error(if is_welcome {
                        X509VerifyResult::OK
                    } else {
                        X509VerifyResult::APPLICATION_VERIFICATION
                    });
                    is_welcome
                },
            );
        }
        let mut stream = Stream::new(ssl, io)?;
        let ended = if is_client {
            Pin::new(&mut stream).connect().await
        } else {
            Pin::new(&mut stream).accept().await
        };
        let verified = verdict.get().cloned().transpose()?;
        ended.map_err(|error| {
            error.ssl_error().map_or_else(|| Error(error.to_string()), |stack| stack.clone().into())
        })?;
        require!(verified.is_some() || !must_verify, "the other end showed no certificate");
        Ok((stream, verified))
    }

    fn judge(&self, shown: &X509StoreContextRef) -> Result<Certificate, Error> {
        let shown = shown.chain().into_iter().flatten().map(|x509| Certificate::new(x509.to_owned()));
        let shown = shown.collect::<Result<Vec<_>, _>>()?;
        let (Some(anchors), [leaf, intermediates @ ..]) = (&self.material.anchors, &shown[..]) else {
            return Err(Error("the other end showed no certificate".into()));
        };
        anchors.verify(
            leaf,
            intermediates,
            if self.server.is_some() { Usage::Server } else { Usage::Client },
        )?;
        if let Some(revocations) = &self.material.revocations {
            shown.iter().try_for_each(|certificate| revocations.check(certificate))?;
        }
        self.server.iter().try_for_each(|host| check_host(leaf, host))?;
        self.allowed.check(leaf).map(|()| leaf.clone())
    }
}

pub fn check_host(leaf: &Certificate, host: &str) -> Result<(), Error> {
    require!(
        leaf.is_valid_for(host),
        "{leaf} is valid for {}, not {host}; reissue it with that in its subjectAltName",
        leaf.names()
    );
    Ok(())
}
