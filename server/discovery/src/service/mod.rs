//! The v2 discovery service. This module maps HTTP requests to the operations of `tokens`, which keeps the
//! tokens in a v3 cluster, and encodes the results and errors as etcd's v2 keys API does.

mod tokens;

use std::collections::HashMap;
use std::time::Duration;

use http::header::HOST;
use http::{Method, Request, Response, StatusCode};
use retcd_client::Client;
use retcd_net::{Body, Handler, Remote, respond};

use self::tokens::{TokenKey, TokenStore, V2Result};
use crate::REGISTRY;
use crate::v2::wire::{self, V2Error, V2Response};

const FORM_BYTES_MAX: usize = 16 << 10;
const FORM_TIMEOUT: Duration = Duration::from_secs(30);
/// The longest wait for a change. After it, an empty response makes the client ask again.
const WAIT_MAX: Duration = Duration::from_secs(300);
const DEFAULT_SIZE: &str = "3";

/// Serves `/new`, and each token at `/TOKEN` and at its place in the v2 keys API.
pub struct V2DiscoveryService {
    tokens: TokenStore,
    public_url: Option<String>,
}

impl V2DiscoveryService {
    /// Without `public_url`, the URL of a new token uses the host that the request was sent to.
    pub fn new(store: Client, token_life: Duration, public_url: Option<String>) -> V2DiscoveryService {
        V2DiscoveryService { tokens: TokenStore::new(store, token_life), public_url }
    }

    /// Removes tokens as they expire. It never returns.
    pub async fn expire_tokens(&self) {
        self.tokens.expire().await;
    }

    async fn route(
        &self,
        method: &Method,
        path: &str,
        fields: &HashMap<String, String>,
        base: &str,
    ) -> V2Result<Response<Body>> {
        let field = |name: &str| fields.get(name).map(String::as_str);
        let full = path.strip_prefix("/v2/keys").and_then(|rest| rest.strip_prefix(REGISTRY));
        let key = match (full.unwrap_or(path), method) {
            ("/health", &Method::GET) if full.is_none() => {
                self.tokens.ping().await?;
                return Ok(respond::ok(respond::TEXT, "OK\n"));
            }
            ("/new", &Method::GET | &Method::PUT | &Method::POST) if full.is_none() => {
                let token = self.tokens.issue(field("size").unwrap_or(DEFAULT_SIZE)).await?;
                return Ok(respond::ok(respond::TEXT, format!("{}/{token}", base.trim_end_matches('/'))));
            }
            (rest, _) => TokenKey::parse(rest)?,
        };
        let (status, (answer, index)) = match *method {
            Method::GET if field("wait") == Some("true") => {
                let from = field("waitIndex")
                    .map(str::parse)
                    .transpose()
                    .map_err(|_| V2Error::invalid("waitIndex is no number"))?;
                let change = self.tokens.wait(&key, from.filter(|from| *from > 0));
                match tokio::time::timeout(WAIT_MAX, change).await {
                    Ok(change) => (StatusCode::OK, change?),
                    Err(_) => return Ok(respond::ok(respond::JSON, "")),
                }
            }
            Method::GET => (StatusCode::OK, self.tokens.get(&key).await?),
            Method::PUT => {
                (StatusCode::CREATED, self.tokens.create(&key, field("value").unwrap_or_default()).await?)
            }
            Method::DELETE => (StatusCode::OK, self.tokens.delete(&key).await?),
            _ => return Ok(respond::only_allows("GET, PUT, DELETE")),
        };
        Ok(json::<V2Response>(status, &answer, index))
    }
}

impl Handler for V2DiscoveryService {
    async fn handle(&self, request: Request<Body>, remote: &Remote) -> Response<Body> {
        let (head, body) = request.into_parts();
        let Ok(Ok(form)) = tokio::time::timeout(FORM_TIMEOUT, body.collect(FORM_BYTES_MAX)).await else {
            return respond::error(StatusCode::BAD_REQUEST, "the body is too large, or was cut off");
        };
        let sources = [head.uri.query().unwrap_or_default().as_bytes(), &form];
        let fields =
            sources.into_iter().flat_map(|source| form_urlencoded::parse(source).into_owned()).collect();
        let host = head.headers.get(HOST).and_then(|host| host.to_str().ok());
        let host = host.or(head.uri.authority().map(|authority| authority.as_str())).unwrap_or("localhost");
        let asked = format!("{}://{host}", if remote.is_tls { "https" } else { "http" });
        let base = self.public_url.as_ref().unwrap_or(&asked);
        let routed = self.route(&head.method, head.uri.path(), &fields, base).await;
        routed.unwrap_or_else(|refusal| {
            let status = match refusal.error_code {
                wire::KEY_NOT_FOUND => StatusCode::NOT_FOUND,
                wire::KEY_EXISTS => StatusCode::PRECONDITION_FAILED,
                wire::INTERNAL => StatusCode::INTERNAL_SERVER_ERROR,
                _ => StatusCode::BAD_REQUEST,
            };
            json(status, &refusal, refusal.index)
        })
    }
}

fn json<T: serde::Serialize>(status: StatusCode, content: &T, index: u64) -> Response<Body> {
    let mut response =
        respond::ok(respond::JSON, serde_json::to_string(content).expect("it has only plain fields") + "\n");
    *response.status_mut() = status;
    response.headers_mut().insert(wire::INDEX_HEADER, index.into());
    response
}
