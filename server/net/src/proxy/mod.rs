//! Reaching peers through the proxies that `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY` name, by Go's rules.

mod exemptions;
mod tunnel;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use retcd_config::Url;

use self::exemptions::Exemptions;

/// The proxies through which peers are dialed. The default is to use none.
#[derive(Default)]
pub struct Proxies {
    for_http: Option<Proxy>,
    for_https: Option<Proxy>,
    exemptions: Exemptions,
}

pub(crate) struct Proxy {
    pub protocol: ProxyProtocol,
    pub host: String,
    pub port: u16,
    login: Option<ProxyLogin>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProxyProtocol {
    Http,
    Https,
    Socks5,
}

struct ProxyLogin {
    user: String,
    password: String,
}

impl Proxies {
    pub fn from_environment() -> Proxies {
        Proxies::from_variables(|name| std::env::var(name).ok())
    }

    /// Reads the settings through `variable`. Each name may also be in lower case. As in Go, a proxy whose
    /// URL is malformed is not used.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Proxies {
        let either_case = |name: &str| {
            let values = [variable(name), variable(&name.to_ascii_lowercase())];
            values.into_iter().flatten().find(|value| !value.is_empty())
        };
        let proxy = |name: &str| {
            let proxy = Proxy::parse(&either_case(name)?);
            if proxy.is_none() {
                // The value is left out, since it may hold a password.
                tracing::warn!("{name} is not an http, https or socks5 URL, so peers are dialed directly");
            }
            proxy
        };
        Proxies {
            for_http: proxy("HTTP_PROXY"),
            for_https: proxy("HTTPS_PROXY"),
            exemptions: Exemptions::parse(&either_case("NO_PROXY").unwrap_or_default()),
        }
    }

    pub(crate) fn for_url(&self, url: &Url) -> Option<&Proxy> {
        let proxy = if url.is_tls() { self.for_https.as_ref()? } else { self.for_http.as_ref()? };
        if url.is_unix() || self.exemptions.contains(url.host(), url.port()) {
            return None;
        }
        Some(proxy)
    }
}

impl Proxy {
    fn parse(text: &str) -> Option<Proxy> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        let (protocol, default_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (ProxyProtocol::Http, 80),
            "https" => (ProxyProtocol::Https, 443),
            "socks5" | "socks5h" => (ProxyProtocol::Socks5, 1080),
            _ => return None,
        };
        let (login, place) = match rest.rsplit_once('@') {
            Some((login, place)) => (Some(ProxyLogin::parse(login)), place),
            None => (None, rest),
        };
        let uri: Uri = format!("http://{place}").parse().ok()?;
        let host = uri.host()?.trim_matches(['[', ']']).to_owned();
        Some(Proxy { protocol, host, port: uri.port_u16().unwrap_or(default_port), login })
    }

    /// Whether a request to `url` is handed to the proxy itself. Otherwise it goes through a tunnel.
    pub fn forwards(&self, url: &Url) -> bool {
        self.protocol != ProxyProtocol::Socks5 && !url.is_tls()
    }

    /// The value of `Proxy-Authorization`.
    pub fn authorization(&self) -> Option<HeaderValue> {
        let ProxyLogin { user, password } = self.login.as_ref()?;
        let encoded = BASE64_STANDARD.encode(format!("{user}:{password}"));
        let mut value = HeaderValue::try_from(format!("Basic {encoded}")).expect("base64 is printable");
        value.set_sensitive(true);
        Some(value)
    }
}

impl ProxyLogin {
    fn parse(text: &str) -> ProxyLogin {
        let (user, password) = text.split_once(':').unwrap_or((text, ""));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        ProxyLogin { user: decode(user), password: decode(password) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let variable =
            |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.to_string());
        let proxies = Proxies::from_variables(variable);
        let proxy = proxies.for_url(&url.parse().unwrap())?;
        Some(format!("{:?} {} {}", proxy.protocol, proxy.host, proxy.port))
    }

    #[test]
    fn the_scheme_chooses_the_variable() {
        let variables =
            [("HTTP_PROXY", ""), ("http_proxy", "plain.test:3128"), ("HTTPS_PROXY", "socks5://[::1]/")];
        assert_eq!(chosen(&variables, "http://a.test:2380").unwrap(), "Http plain.test 3128");
        assert_eq!(chosen(&variables, "https://a.test:2380").unwrap(), "Socks5 ::1 1080");
        assert_eq!(chosen(&variables, "unix://a.test:2380"), None);
        assert_eq!(chosen(&[("HTTP_PROXY", "p.test"), ("ALL_PROXY", "p.test")], "https://a.test:2380"), None);
        assert_eq!(chosen(&[("HTTP_PROXY", "ftp://p.test")], "http://a.test:2380"), None);
    }

    #[test]
    fn a_login_is_decoded() {
        let proxy = Proxy::parse("https://a%20b:p@ss@proxy.test").unwrap();
        assert_eq!((proxy.host.as_str(), proxy.port), ("proxy.test", 443));
        assert_eq!(proxy.authorization().unwrap(), format!("Basic {}", BASE64_STANDARD.encode("a b:p@ss")));
    }
}
