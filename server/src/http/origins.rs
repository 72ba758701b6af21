//! Decides which web pages may use the HTTP API, by `--cors` and `--host-whitelist`.

use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN, HOST, ORIGIN,
};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use retcd_config::MemberConfig;
use retcd_net::{Body, Remote, respond};

/// The allowed origins and host names. Each list is `None` if it allows all.
pub struct Origins {
    origins: Option<Vec<String>>,
    hosts: Option<Vec<String>>,
}

impl Origins {
    pub fn new(config: &MemberConfig) -> Origins {
        let limited = |list: &Vec<String>| {
            (!list.is_empty() && !list.iter().any(|item| item == "*")).then(|| list.clone())
        };
        Origins { origins: limited(&config.cors), hosts: limited(&config.host_whitelist) }
    }

    /// Returns the error response if the request names a host that is not allowed. This stops DNS rebinding,
    /// in which a hostile page points its own name at this server. Under TLS the certificate prevents that.
    pub fn refuse_host(&self, request: &Request<Body>, remote: &Remote) -> Option<Response<Body>> {
        if remote.is_tls {
            return None;
        }
        let allowed = self.hosts.as_ref()?;
        let header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
        let authority = request.uri().authority().cloned().or_else(header);
        let host = authority.as_ref().map_or("", |authority| authority.host().trim_matches(['[', ']']));
        if allowed.iter().any(|allowed| allowed == host) {
            return None;
        }
        let cause = format!("the Host header was unrecognized; use TLS, or add {host:?} to --host-whitelist");
        Some(respond::error(StatusCode::MISDIRECTED_REQUEST, cause))
    }

    /// The headers that let a page read the response. There are none if its origin is not allowed.
    pub fn cors_headers(&self, request: &Request<Body>) -> HeaderMap {
        let origin = match &self.origins {
            None => Some(HeaderValue::from_static("*")),
            Some(allowed) => {
                request.headers().get(ORIGIN).filter(|origin| allowed.iter().any(|a| a == *origin)).cloned()
            }
        };
        let mut headers = HeaderMap::new();
        if let Some(origin) = origin {
            headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
            headers.insert(
                ACCESS_CONTROL_ALLOW_METHODS,
                HeaderValue::from_static("POST, GET, OPTIONS, PUT, DELETE"),
            );
            headers.insert(
                ACCESS_CONTROL_ALLOW_HEADERS,
                HeaderValue::from_static("accept, content-type, authorization"),
            );
        }
        headers
    }
}
