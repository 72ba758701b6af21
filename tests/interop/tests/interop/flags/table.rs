//! Reads a member's flags from the reference page that retcd generates, and lists values to try for each.

use std::collections::BTreeMap;

use super::spelling::ValueKind;

#[derive(Clone, Debug)]
pub struct Flag {
    pub name: String,
    /// The name that etcd 3.7 has for it. For one that became a gate, that is `feature-gates`.
    pub current_name: String,
    pub is_old: bool,
    pub kind: ValueKind,
    /// Where a file has it, if not at the top.
    pub nested_key: Option<String>,
    /// What templates and people write, whether or not any etcd takes it.
    pub values: Vec<String>,
}

pub fn flags() -> BTreeMap<String, Flag> {
    let page = retcd_config::reference_page();
    let mut flags = BTreeMap::<String, Flag>::new();
    for section in page.split("\n## ") {
        let title = section.lines().next().unwrap();
        let rows = section.lines().filter(|line| line.starts_with("| `"));
        for cells in
            rows.map(|row| Vec::from_iter(row.split('|').skip(1).map(|cell| cell.trim().trim_matches('`'))))
        {
            match (title, cells[0].strip_prefix("--")) {
                ("Only in retcd", _) => {}
                ("Nested keys", _) => {
                    if let Some(flag) = cells[1].strip_prefix("--").and_then(|name| flags.get_mut(name)) {
                        flag.nested_key.get_or_insert(cells[0].into());
                    }
                }
                ("Old flags", Some(name)) => {
                    let flag = old(name, cells[1], &flags);
                    flags.insert(name.into(), flag);
                }
                (_, Some(usage)) => {
                    let flag = current(usage, cells[1]);
                    flags.insert(flag.name.clone(), flag);
                }
                (_, None) => {}
            }
        }
    }
    // These flags are not settings of a member.
    flags.retain(|name, _| !matches!(name.as_str(), "version" | "config-file"));
    assert!(flags.len() > 150, "{} flags were found", flags.len());
    flags
}

fn current(usage: &str, default: &str) -> Flag {
    let (name, placeholder) = usage.split_once(' ').unwrap_or((usage, ""));
    let kind = match placeholder {
        "" => ValueKind::Switch,
        "N" | "MS" | "SECONDS" => ValueKind::Number,
        "TIME" => ValueKind::Time,
        "LIST" if !matches!(name, "cors" | "host-whitelist") => ValueKind::Sequence,
        "LIST" | "URLS" => ValueKind::Commas,
        _ => ValueKind::Text,
    };
    let mut values = Vec::from_iter(values_for(name, kind).iter().map(|value| value.to_string()));
    // The default ports may be someone else's, and the default timeouts make a start slow.
    if !name.starts_with("listen-") && placeholder != "MS" {
        values.push(default.into());
    }
    Flag { name: name.into(), current_name: name.into(), is_old: false, kind, nested_key: None, values }
}

fn old(name: &str, fate: &str, flags: &BTreeMap<String, Flag>) -> Flag {
    if let Some(renamed) = fate.strip_prefix("--").and_then(|new| flags.get(new)) {
        return Flag { name: name.into(), is_old: true, nested_key: None, ..renamed.clone() };
    }
    let kind = match name {
        "proxy" | "experimental-enable-v2v3" | "log-package-levels" => ValueKind::Text,
        _ if name.starts_with("proxy-") => ValueKind::Number,
        _ => ValueKind::Switch,
    };
    let current_name = if fate.starts_with("The gate") { "feature-gates" } else { name };
    let values = values_for(name, kind).iter().map(|value| value.to_string()).collect();
    Flag {
        name: name.into(),
        current_name: current_name.into(),
        is_old: true,
        kind,
        nested_key: None,
        values,
    }
}

/// No value makes a member connect to anything. The files are those that `Settings::prepare` writes.
fn values_for(name: &str, kind: ValueKind) -> &'static [&'static str] {
    let without_side = name.trim_start_matches("peer-").trim_start_matches("client-");
    match (name, kind) {
        ("enable-distributed-tracing", _) => &["false"],
        ("proxy", _) => &["off"],
        ("heartbeat-interval", _) => &["10", "20"],
        ("election-timeout", _) => &["100", "140"],
        ("name", _) => &["a", "etcd-0", "Node.1"],
        ("data-dir" | "wal-dir", _) => &["", "some dir", "deep/er"],
        ("advertise-client-urls", _) => {
            &["", "http://a.test:1, https://b.test:2", "HTTP://[::1]:1", "http://a.test:"]
        }
        ("initial-advertise-peer-urls", _) => {
            &["", "http://127.0.0.1:1", "http://127.0.0.1:2, http://127.0.0.1:1"]
        }
        ("initial-cluster-token", _) => &["", "other"],
        ("initial-cluster-state", _) => &[""],
        ("auto-compaction-mode", _) => &["", "revision"],
        ("auto-compaction-retention", _) => &["", "1", "30m", "1000"],
        ("discovery-fallback", _) => &["", "proxy"],
        ("v2-deprecation", _) => &["", "not-yet", "gone"],
        ("backend-bbolt-freelist-type", _) => &["", "array"],
        ("feature-gates", _) => {
            &["InitialCorruptCheck=true", "LeaseCheckpoint=true, LeaseCheckpointPersist=1,"]
        }
        ("cipher-suites", _) => &["TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,TLS_RSA_WITH_AES_128_CBC_SHA"],
        ("tls-min-version" | "tls-max-version", _) => &["", "TLS1.2", "TLS1.3"],
        ("cors", _) => &["http://a.test:1", "http://a.test:1,http://b.test:2"],
        ("host-whitelist", _) => &["127.0.0.1", "a.test,localhost"],
        ("auth-token", _) => &["", "jwt,priv-key=key.pem,sign-method=ES256,ttl=1h"],
        ("logger", _) => &["capnslog"],
        ("log-outputs", _) => &["stderr", "stdout", "stderr,a.log"],
        ("log-level", _) => &["", "debug", "INFO", "warn"],
        ("log-format", _) => &["", "console"],
        ("log-rotation-config-json", _) => &["", r#"{"maxage": -1}"#],
        ("log-package-levels", _) => &["", "etcdserver=WARNING"],
        ("experimental-enable-v2v3", _) => &["", "/v2"],
        ("metrics", _) => &["", "extensive"],
        ("quota-backend-bytes", _) => &["0", "-1", "8589934592"],
        ("max-request-bytes", _) => &["4096", "10485760"],
        (_, ValueKind::Switch) => &["true", "false"],
        (_, ValueKind::Number) => &["0", "1", "9", "5000", "-1"],
        (_, ValueKind::Time) => &["0", "0s", "250ms", "1m30s", "1.5h", "-1s"],
        _ if without_side == "cert-file" => &["cert.pem", "absent.pem"],
        _ if without_side == "key-file" => &["key.pem", "absent.pem"],
        _ if without_side == "trusted-ca-file" => &["ca.pem", "absent.pem"],
        _ => &[""],
    }
}
