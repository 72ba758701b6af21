//! The client side of v2 discovery. The token is a URL at a service that speaks etcd's v2 keys API, such as
//! discovery.etcd.io.

mod fetch;
pub(crate) mod wire;

use std::time::Duration;

use http::{Method, Uri};
use retcd_config::MemberConfig;

use self::fetch::fetch;
use self::wire::{KEY_EXISTS, KEY_NOT_FOUND, V2Error, V2Response};
use crate::Error;
use crate::rendezvous::{self, Registration, RegistryError};

/// The longest wait for a change, so that a connection which died silently is noticed.
const WAIT_MAX: Duration = Duration::from_secs(60);

pub(crate) struct V2Registry {
    url: String,
    proxy: Option<Uri>,
    timeout: Duration,
}

impl V2Registry {
    pub fn new(config: &MemberConfig) -> Result<V2Registry, Error> {
        parse_url("discovery", &config.discovery, &["http", "https"])?;
        let proxy = match config.discovery_proxy.as_str() {
            "" => None,
            url if url.contains("://") => Some(parse_url("discovery-proxy", url, &["http"])?),
            address => Some(parse_url("discovery-proxy", &format!("http://{address}"), &["http"])?),
        };
        let url = config.discovery.trim_end_matches('/').to_owned();
        Ok(V2Registry { url, proxy, timeout: config.discovery_request_timeout })
    }

    /// Sends a request, and returns the response with the service's index. The response is `None` if the
    /// service answers with the error code `expected`.
    async fn ask(
        &self,
        method: Method,
        suffix: &str,
        form: String,
        expected: u32,
    ) -> Result<(Option<V2Response>, u64), RegistryError> {
        let exchange = fetch(method, format!("{}{suffix}", self.url), form, self.proxy.as_ref());
        let exchange =
            tokio::time::timeout(self.timeout, exchange).await.unwrap_or_else(|late| Err(late.into()));
        let response = exchange.map_err(|cause| RegistryError::Transient(cause.to_string()))?;
        let index =
            response.headers().get(wire::INDEX_HEADER).and_then(|index| index.to_str().ok()?.parse().ok());
        let status = response.status();
        let body = response.body();
        match (serde_json::from_slice(body), serde_json::from_slice::<V2Error>(body)) {
            _ if status.is_server_error() => Err(RegistryError::Transient(format!("it answers {status}"))),
            (Ok(answer), _) if status.is_success() => Ok((Some(answer), index.unwrap_or(0))),
            (_, Ok(refusal)) if refusal.error_code == expected => Ok((None, refusal.index)),
            (_, Ok(refusal)) => Err(RegistryError::Permanent(format!(
                "the service says {:?}; check the URL",
                refusal.message
            ))),
            _ => Err(RegistryError::Permanent(format!(
                "the answer ({status}) is not a v2 discovery service's; check the URL"
            ))),
        }
    }
}

/// Parses the value of `--flag`, which must have one of these schemes and no query.
fn parse_url(flag: &str, text: &str, schemes: &[&str]) -> Result<Uri, Error> {
    if let Ok(uri) = text.parse::<Uri>()
        && uri.scheme_str().is_some_and(|scheme| schemes.contains(&scheme))
        && uri.query().is_none()
    {
        return Ok(uri);
    }
    Err(Error(format!("--{flag} must be a URL that begins with {}://", schemes.join(":// or "))))
}

impl rendezvous::TokenRegistry for V2Registry {
    /// Leaves out the login and the path, since whoever knows the path can join the cluster.
    fn location(&self) -> String {
        let (scheme, rest) = self.url.split_once("://").expect("it was checked");
        let authority = rest.split('/').next().unwrap_or_default();
        format!("{scheme}://{}", authority.rsplit('@').next().unwrap_or_default())
    }

    async fn size(&self) -> Result<Option<String>, RegistryError> {
        let (answer, _) = self.ask(Method::GET, "/_config/size", String::new(), KEY_NOT_FOUND).await?;
        Ok(answer.and_then(|answer| answer.node.value))
    }

    async fn list(&self) -> Result<(Vec<Registration>, u64), RegistryError> {
        let (answer, index) = self.ask(Method::GET, "", String::new(), KEY_NOT_FOUND).await?;
        let mut nodes = answer.map(|answer| answer.node.nodes).unwrap_or_default();
        nodes.sort_by_key(|node| node.created_index);
        let listed = nodes.into_iter().filter_map(|node| {
            Some(Registration { id: node.key.rsplit('/').next()?.to_owned(), value: node.value? })
        });
        Ok((listed.collect(), index))
    }

    async fn register(&self, Registration { id, value }: &Registration) -> Result<(), RegistryError> {
        let form = form_urlencoded::Serializer::new(String::new()).append_pair("value", value).finish();
        self.ask(Method::PUT, &format!("/{id}?prevExist=false"), form, KEY_EXISTS).await.map(drop)
    }

    async fn wait_for_change(&self, after_index: u64) -> Result<(), RegistryError> {
        let url =
            format!("{}?recursive=true&wait=true&waitIndex={}", self.url, after_index.saturating_add(1));
        let change = fetch(Method::GET, url, String::new(), self.proxy.as_ref());
        match tokio::time::timeout(WAIT_MAX, change).await {
            Ok(Err(cause)) => Err(RegistryError::Transient(cause.to_string())),
            _ => Ok(()),
        }
    }
}
