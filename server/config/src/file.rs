//! The configuration file.

use std::io::Read;
use std::path::Path;

use crate::Error;
use crate::kind::Syntax;
use crate::names::{self, Entry, Target};
use crate::yaml::{self, Node};

const FILE_BYTES_MAX: u64 = 1 << 20;

/// The keys that etcd nests, each with its flag.
pub(crate) const NESTED: &[(&str, &str)] = &[
    ("client-transport-security.cert-file", "cert-file"),
    ("client-transport-security.key-file", "key-file"),
    ("client-transport-security.client-cert-file", "client-cert-file"),
    ("client-transport-security.client-key-file", "client-key-file"),
    ("client-transport-security.client-cert-auth", "client-cert-auth"),
    ("client-transport-security.trusted-ca-file", "trusted-ca-file"),
    ("client-transport-security.auto-tls", "auto-tls"),
    ("client-transport-security.allowed-hostname", "client-cert-allowed-hostname"),
    ("peer-transport-security.cert-file", "peer-cert-file"),
    ("peer-transport-security.key-file", "peer-key-file"),
    ("peer-transport-security.client-cert-file", "peer-client-cert-file"),
    ("peer-transport-security.client-key-file", "peer-client-key-file"),
    ("peer-transport-security.client-cert-auth", "peer-client-cert-auth"),
    ("peer-transport-security.trusted-ca-file", "peer-trusted-ca-file"),
    ("peer-transport-security.auto-tls", "peer-auto-tls"),
    ("peer-transport-security.allowed-cn", "peer-cert-allowed-cn"),
    ("peer-transport-security.allowed-hostname", "peer-cert-allowed-hostname"),
    ("peer-transport-security.skip-client-san-verification", "peer-skip-client-san-verification"),
    ("socket-options.reuse-port", "socket-reuse-port"),
    ("socket-options.reuse-address", "socket-reuse-address"),
    ("discovery-config.token", "discovery-token"),
    ("discovery-config.client.endpoints", "discovery-endpoints"),
    ("discovery-config.client.dial-timeout", "discovery-dial-timeout"),
    ("discovery-config.client.request-timeout", "discovery-request-timeout"),
    ("discovery-config.client.keepalive-time", "discovery-keepalive-time"),
    ("discovery-config.client.keepalive-timeout", "discovery-keepalive-timeout"),
    ("discovery-config.client.secure.cert", "discovery-cert"),
    ("discovery-config.client.secure.key", "discovery-key"),
    ("discovery-config.client.secure.cacert", "discovery-cacert"),
    ("discovery-config.client.secure.insecure-transport", "discovery-insecure-transport"),
    ("discovery-config.client.secure.insecure-skip-tls-verify", "discovery-insecure-skip-tls-verify"),
    ("discovery-config.client.auth.username", "discovery-user"),
    ("discovery-config.client.auth.password", "discovery-password"),
];

/// The one setting that has no flag.
pub(crate) const CLIENT_ALLOWED_CN: &str = "client-transport-security.allowed-cn";

pub(crate) struct Contents {
    pub entries: Vec<Entry>,
    pub client_allowed_cns: Vec<String>,
}

pub(crate) fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Contents, Error> {
    let contents = Contents { entries: Vec::new(), client_allowed_cns: Vec::new() };
    let mut reader = Reader { path, contents, warnings };
    let outcome = text_of(path).and_then(|text| match yaml::parse(&text)? {
        Node::Null => Ok(()),
        Node::Map(pairs) => reader.map("", &pairs),
        _ => Err("expected lines of the form `key: value`".into()),
    });
    outcome.map_err(|cause| Error::Invalid(format!("configuration file {}: {cause}", path.display())))?;
    Ok(reader.contents)
}

fn text_of(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path);
    file.and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes)).map_err(|e| e.to_string())?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err("larger than 1 MiB; is it the right file?".into());
    }
    String::from_utf8(bytes).map_err(|_| "not UTF-8 text; save it in that encoding".into())
}

struct Reader<'a> {
    path: &'a Path,
    contents: Contents,
    warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    fn map(&mut self, prefix: &str, pairs: &[(String, Node)]) -> Result<(), String> {
        for (key, node) in pairs {
            // Go matches keys without regard to case.
            let key = format!("{prefix}{}", key.to_ascii_lowercase());
            let section = format!("{key}.");
            let is_section = NESTED.iter().any(|(nested, _)| nested.starts_with(&section));
            match node {
                Node::Map(pairs) if is_section => self.map(&section, pairs)?,
                Node::Null if is_section => {}
                _ if is_section => return Err(format!("{key} must hold indented `key: value` lines")),
                _ => self.value(&key, node)?,
            }
        }
        Ok(())
    }

    fn value(&mut self, key: &str, node: &Node) -> Result<(), String> {
        let place = format!("{key} in {}", self.path.display());
        if key == CLIENT_ALLOWED_CN {
            self.contents.client_allowed_cns =
                crate::kind::items(&flatten(key, node)?).map(String::from).collect();
            return Ok(());
        }
        let flag = NESTED.iter().find(|(nested, _)| *nested == key).map_or(key, |(_, flag)| flag);
        let Some(target) = Target::named(flag).filter(|_| !matches!(flag, "version" | "config-file")) else {
            let known = NESTED.iter().map(|(nested, _)| nested.to_string());
            let hint = names::did_you_mean(key, known.chain(names::current().map(Target::name)));
            self.warnings.push(format!("unknown key {place} is ignored{hint}"));
            return Ok(());
        };
        let text = flatten(key, node)?;
        if text.is_empty() {
            return Ok(());
        }
        // etcd's sample file has long said this, and etcd never read it.
        if (key, text.as_str()) == ("discovery-fallback", "proxy") {
            self.warnings.push(format!("{place} has no effect: a member that finds its cluster full exits"));
            return Ok(());
        }
        if let Some((nested, _)) = NESTED.iter().find(|(_, flag)| *flag == key) {
            self.warnings
                .push(format!("{place} is used, but etcd would ignore it; both read it as {nested}"));
        }
        self.contents.entries.push(Entry { target, text, syntax: Syntax::Yaml, place });
        Ok(())
    }
}

/// The node as it would be written after a flag.
fn flatten(key: &str, node: &Node) -> Result<String, String> {
    let join = |parts: Result<Vec<String>, String>| Ok(parts?.join(","));
    match node {
        Node::Null => Ok(String::new()),
        Node::Scalar(text) => Ok(text.trim_end_matches('\n').into()),
        Node::List(items) if takes_many(key) => join(items.iter().map(|item| flatten(key, item)).collect()),
        Node::Map(pairs) if key == "log-rotation-config-json" => {
            let field = |(name, value): &(String, Node)| Ok(format!("{name:?}:{}", flatten(key, value)?));
            Ok(format!("{{{}}}", join(pairs.iter().map(field).collect())?))
        }
        Node::Map(pairs) if matches!(key, "feature-gates" | "initial-cluster") => {
            let mut parts = Vec::new();
            for (name, value) in pairs {
                parts.extend(crate::kind::items(&flatten(key, value)?).map(|item| format!("{name}={item}")));
            }
            Ok(parts.join(","))
        }
        _ => Err(format!("{key} cannot hold a list or a map; put its value in quotes")),
    }
}

fn takes_many(key: &str) -> bool {
    let flag = NESTED.iter().find(|(nested, _)| *nested == key).map_or(key, |(_, flag)| flag);
    match Target::named(flag) {
        Some(Target::Current(setting)) => {
            matches!(setting.placeholder, "LIST" | "URLS") || setting.placeholder.ends_with("...")
        }
        _ => true,
    }
}
