//! The keys of the configuration file whose names differ from those of their flags. Every other key is the
//! name of its flag.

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

/// etcd also fills the fields of its Go structs from keys of their names. Where it has no proper key
/// for a setting, people use these.
pub(crate) const GO_FIELDS: &[(&str, &str)] = &[
    ("ClientTLSInfo.CRLFile", "client-crl-file"),
    ("PeerTLSInfo.CRLFile", "peer-crl-file"),
    ("PeerTLSInfo.AllowedCN", "peer-cert-allowed-cn"),
    ("PeerTLSInfo.SkipClientSANVerify", "peer-skip-client-san-verification"),
    ("SnapshotCatchUpEntries", "snapshot-catchup-entries"),
];

/// The flag that a key stands for. The key is in lower case, with dots between its levels.
pub(crate) fn flag_of(key: &str) -> &str {
    let known = NESTED.iter().chain(GO_FIELDS).find(|(known, _)| known.eq_ignore_ascii_case(key));
    known.map_or(key, |(_, flag)| flag)
}

/// Whether other keys are nested under this one.
pub(crate) fn is_section(key: &str) -> bool {
    let prefix = format!("{key}.");
    NESTED.iter().chain(GO_FIELDS).any(|(known, _)| known.to_ascii_lowercase().starts_with(&prefix))
}

/// Where etcd looks for a setting that the file has at the top, under its flag's name.
pub(crate) fn proper_place(key: &str) -> Option<&'static str> {
    NESTED.iter().find(|(_, flag)| *flag == key).map(|(nested, _)| *nested)
}
