//! Which web pages may use the HTTP API: `--cors` and `--host-whitelist`.

use http::header::{
    ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN, HOST, ORIGIN,
};
use http::uri::Authority;
use http::{HeaderMap, HeaderValue, Request, Response, StatusCode};
use retcd_config::Config;
use retcd_net::{Body, Remote, respond};

/// Each list is `None` if it admits everyone.
pub struct Origins {
    origins: Option<Vec<String>>,
    hosts: Option<Vec<String>>,
}

impl Origins {
    pub fn new(config: &Config) -> Origins {
        let limited = |list: &Vec<String>| {
            (!list.is_empty() && !list.iter().any(|item| item == "*")).then(|| list.clone())
        };
        Origins { origins: limited(&config.cors), hosts: limited(&config.host_whitelist) }
    }

    /// A hostile page can point its own name at this server. Under TLS the certificate prevents that.
    pub fn refuse_host(&self, request: &Request<Body>, remote: &Remote) -> Option<Response<Body>> {
        let allowed = self.hosts.as_ref().filter(|_| !remote.is_tls)?;
        let header = || Authority::try_from(request.headers().get(HOST)?.as_bytes()).ok();
        let authority = request.uri().authority().cloned().or_else(header);
        let host = authority.as_ref().map_or("", |authority| authority.host().trim_matches(['[', ']']));
        (!allowed.iter().any(|allowed| allowed == host)).then(|| {
            let cause =
                format!("the Host header was unrecognized; use TLS, or add {host:?} to --host-whitelist");
            respond::error(StatusCode::MISDIRECTED_REQUEST, cause)
        })
    }

    /// The headers that let a page read the response.
    pub fn allowances(&self, request: &Request<Body>) -> HeaderMap {
        let origin = match &self.origins {
            None => Some(HeaderValue::from_static("*")),
            Some(allowed) => {
                request.headers().get(ORIGIN).filter(|origin| allowed.iter().any(|a| a == *origin)).cloned()
            }
        };
        let headers = origin.into_iter().flat_map(|origin| {
            [
                (ACCESS_CONTROL_ALLOW_ORIGIN, origin),
                (ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("POST, GET, OPTIONS, PUT, DELETE")),
                (
                    ACCESS_CONTROL_ALLOW_HEADERS,
                    HeaderValue::from_static("accept, content-type, authorization"),
                ),
            ]
        });
        headers.collect()
    }
}
