//! Connects to the client ports of other members, for the calls that etcd offers only there: changes of
//! members, and a copy of the db.
//!
//! It needs no setting of its own where one authority signs all of a cluster's certificates, as under
//! kubeadm. The certificates and the login are read anew for each connection, so a renewal takes effect at
//! once.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use retcd_client::{Builder, Client, Refusal, Tls};
use retcd_config::{MemberConfig, RootLogin, Url};

use crate::Error;
use crate::listeners::TlsSide;

/// The time for reaching a member and logging in.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The time for one call, or for a stream to begin.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// Makes clients of the other members, whether those run etcd or retcd.
#[derive(Clone)]
pub struct ClusterClient {
    config: Arc<MemberConfig>,
}

impl ClusterClient {
    /// Fails if `--root-login-file` cannot be used, so that this shows at a start and not in an emergency.
    pub fn new(config: &MemberConfig) -> Result<ClusterClient, Error> {
        config.root_login().map_err(Error::refused)?;
        Ok(ClusterClient { config: Arc::new(config.clone()) })
    }

    /// Connects to the first of these URLs that answers, and logs in if there is a login. Plain URLs are
    /// tried only after those with TLS have failed, since a password may be sent.
    pub async fn connect(&self, client_urls: &[String]) -> Result<Client, String> {
        let config = Arc::clone(&self.config);
        let read_login = tokio::task::spawn_blocking(move || config.root_login());
        let login = read_login.await.map_err(|cause| cause.to_string())??;

        let (secure_urls, plain_urls): (Vec<String>, Vec<String>) =
            client_urls.iter().cloned().partition(|url| url.parse::<Url>().is_ok_and(|url| url.is_tls()));
        let mut secure = Vec::new();
        if !secure_urls.is_empty() {
            for tls in self.tls_choices() {
                secure.push(builder(&secure_urls, login.as_ref()).tls(tls));
            }
        }
        let mut plain = Vec::new();
        if !plain_urls.is_empty() {
            plain.push(builder(&plain_urls, login.as_ref()));
        }

        let mut causes = Vec::new();
        for builders in [secure, plain] {
            let mut attempts = FuturesUnordered::new();
            for builder in builders {
                attempts.push(builder.connect());
            }
            while let Some(outcome) = attempts.next().await {
                match outcome {
                    Ok(client) => return Ok(client.with_timeout(CALL_TIMEOUT)),
                    Err(error) => causes.push(ClusterClient::explain(&error)),
                }
            }
        }
        if causes.is_empty() {
            return Err("it has no client URL".to_owned());
        }
        causes.dedup();
        Err(causes.join("; "))
    }

    /// The text of a call's error, with the next step if the cause is the login.
    pub fn explain(error: &retcd_client::Error) -> String {
        match error.refusal() {
            Some(Refusal::UserEmpty | Refusal::PermissionDenied) => {
                format!("{error}; auth is on, so give --root-login-file a user who has the root role")
            }
            Some(Refusal::AuthFailed | Refusal::NoPasswordUser) => {
                format!("{error}; correct the login in --root-login-file")
            }
            _ => error.to_string(),
        }
    }

    /// The TLS settings to try. Each presents the peer certificate. A client trusts the authorities of one
    /// file, so there are two choices if the client side and the peer side have different files.
    fn tls_choices(&self) -> Vec<Tls> {
        let [clients, peers] = TlsSide::both(&self.config).map(|side| side.settings);
        let mut tls = Tls::new();
        if let (Some(certificate), Some(key)) = peers.dialing_files() {
            tls = tls.identity_files(certificate, key);
        }
        // No authority has signed a self-signed certificate, so there is nothing to verify it by.
        if clients.auto_tls || (peers.auto_tls && clients.trusted_ca_file.is_none()) {
            return vec![tls.insecure_skip_verification()];
        }
        // Without a file for the client side, the system's authorities are trusted.
        let mut ca_files = vec![clients.trusted_ca_file];
        if peers.trusted_ca_file.is_some() && !ca_files.contains(&peers.trusted_ca_file) {
            ca_files.push(peers.trusted_ca_file);
        }
        let trusting = |ca_file: Option<PathBuf>| match ca_file {
            Some(path) => tls.clone().ca_file(path),
            None => tls.clone(),
        };
        ca_files.into_iter().map(trusting).collect()
    }
}

fn builder(urls: &[String], login: Option<&RootLogin>) -> Builder {
    let builder = Client::builder(urls).timeout(CONNECT_TIMEOUT);
    match login {
        Some(login) => builder.user(login.name.as_str(), login.password.as_str()),
        None => builder,
    }
}
