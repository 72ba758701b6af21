//! The client side of v3 discovery. Any etcd cluster can be the service: a token is a key prefix there, with
//! one key for the cluster's size and one for each registered member.

use retcd_client::{Client, Compare, Keys, Put, Tls, Txn, Watch};
use retcd_config::MemberConfig;

use crate::rendezvous::{self, Registration, RegistryError};
use crate::{Error, REGISTRY};

pub(crate) struct V3Registry {
    /// A client whose namespace is the token's key prefix.
    client: Client,
    token: String,
}

pub(crate) const SIZE_KEY: &str = "_config/size";
pub(crate) const MEMBERS_PREFIX: &str = "members/";

impl V3Registry {
    pub fn new(config: &MemberConfig) -> Result<V3Registry, Error> {
        let mut builder = Client::builder(&config.discovery_endpoints)
            .timeout(config.discovery_request_timeout)
            .dial_timeout(config.discovery_dial_timeout)
            .ping(config.discovery_keepalive_time, config.discovery_keepalive_timeout);
        if let Some(tls) = tls(config)? {
            builder = builder.tls(tls);
        }
        let user = config.discovery_user.as_str();
        let password = config.discovery_password.as_str();
        let login = if password.is_empty() { user.split_once(':') } else { Some((user, password)) };
        match login {
            Some((name, password)) if !name.is_empty() => builder = builder.user(name, password),
            None if user.is_empty() => {}
            _ => return Err(Error("--discovery-user and --discovery-password go together".into())),
        }
        let client =
            builder.connect_lazily().map_err(|cause| Error(format!("--discovery-endpoints: {cause}")))?;
        let token = config.discovery_token.clone();
        Ok(V3Registry { client: client.namespace(format!("{REGISTRY}/{token}/")), token })
    }
}

impl rendezvous::TokenRegistry for V3Registry {
    fn location(&self) -> String {
        format!("{} under the token {:?}", self.client.endpoints().join(","), self.token)
    }

    async fn size(&self) -> Result<Option<String>, RegistryError> {
        Ok(self.client.get(SIZE_KEY).await?.kvs.first().map(|pair| text(&pair.value)))
    }

    async fn list(&self) -> Result<(Vec<Registration>, u64), RegistryError> {
        let mut found = self.client.get(Keys::prefix(MEMBERS_PREFIX)).await?;
        found.kvs.sort_by_key(|pair| pair.create_revision);
        let listed = found.kvs.iter().map(|pair| Registration {
            id: text(&pair.key[MEMBERS_PREFIX.len()..]),
            value: text(&pair.value),
        });
        Ok((listed.collect(), found.header.unwrap_or_default().revision as u64))
    }

    async fn register(&self, Registration { id, value }: &Registration) -> Result<(), RegistryError> {
        let key = format!("{MEMBERS_PREFIX}{id}");
        let create = Txn::new().when(Compare::absent(&*key)).then(Put::new(&key, value));
        self.client.send(create).await?;
        Ok(())
    }

    async fn wait_for_change(&self, after_index: u64) -> Result<(), RegistryError> {
        let watch = Watch::new(Keys::all()).start_revision(after_index as i64 + 1);
        let mut watcher = self.client.watch(watch).await?;
        // Any error of the watch counts as transient. If its cause lasts, the next read reports it.
        watcher.message().await.map_err(|cause| RegistryError::Transient(cause.to_string()))?;
        Ok(())
    }
}

impl From<retcd_client::Error> for RegistryError {
    fn from(cause: retcd_client::Error) -> RegistryError {
        if cause.is_indefinite() || matches!(cause, retcd_client::Error::Unreachable(_)) {
            RegistryError::Transient(cause.to_string())
        } else {
            RegistryError::Permanent(format!(
                "{cause}; check --discovery-user and its rights below {REGISTRY}/"
            ))
        }
    }
}

/// The TLS settings for the service, or `None` if no flag asks for TLS.
fn tls(config: &MemberConfig) -> Result<Option<Tls>, Error> {
    let skips_verification = config.discovery_insecure_skip_tls_verify;
    let is_plain =
        config.discovery_cacert.is_none() && config.discovery_insecure_transport && !skips_verification;
    let mut tls = match (&config.discovery_cert, &config.discovery_key) {
        (Some(certificate), Some(key)) => Tls::new().identity_files(certificate, key),
        (None, None) if is_plain => return Ok(None),
        (None, None) => Tls::new(),
        _ => return Err(Error("--discovery-cert and --discovery-key go together".into())),
    };
    if let Some(ca_file) = &config.discovery_cacert {
        tls = tls.ca_file(ca_file);
    }
    if skips_verification {
        tls = tls.insecure_skip_verification();
    }
    Ok(Some(tls))
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
