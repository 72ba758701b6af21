//! Targets for text that people type: a member's settings, and the input of `retcdctl txn`.

use crate::{FuzzTarget, samples_of};

/// Lines that are tried as flags, as variables and as a file.
pub const CONFIG: FuzzTarget = FuzzTarget {
    name: "config",
    samples: || {
        samples_of(&[
            "--name=a\n--initial-cluster=a=http://[::1]:2380\n-initial-advertise-peer-urls\nhttp://[::1]:2380\n--max-txn-ops=0x10",
            "--auto-compaction-retention=1h2.5m\n--feature-gates=LeaseCheckpoint=true\n--experimental-max-learners=2",
            "--auth-token=jwt,pub-key=a,sign-method=RS256,ttl=5m\n--log-rotation-config-json={\"maxsize\":1}\n--cors=*",
            "ETCD_LISTEN_PEER_URLS=unix://a:1\nRETCD_ETCD_VERSION=3.5",
            "name: &n a\nlog-outputs: [stderr]\ninitial-cluster-token: *n\nclient-transport-security:\n  auto-tls: yes\nmax-wals: 1e1\n",
        ])
    },
    accepts: use_config,
};

pub const TXN: FuzzTarget = FuzzTarget {
    name: "txn",
    samples: || {
        samples_of(&[
            r#"mod("k\x00\u00e9") > "-1""#,
            r#"lease("k") != "1f""#,
            r#"put 'a b' "\101\n" --lease=1f"#,
            "get --prefix -- k",
            "del a b --prev-kv",
        ])
    },
    accepts: retcd_tools::ctl::is_txn_line,
};

fn use_config(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    // This setting would make the parser read a file of the fuzzer's choice.
    if text.to_lowercase().replace('_', "-").contains("config-file") {
        return false;
    }
    let flags = Vec::from_iter(text.lines().map(String::from));
    let variables = Vec::from_iter(
        text.lines().filter_map(|line| line.split_once('=')).map(|(name, value)| (name.into(), value.into())),
    );
    let file = tempfile::NamedTempFile::new().expect("a temporary file");
    std::fs::write(&file, bytes).expect("a temporary file");
    let as_flags = retcd_config::parse(&flags, &[]).is_ok();
    let as_variables = retcd_config::parse(&[], &variables).is_ok() && text.contains("ETCD_");
    let as_file = retcd_config::parse(&[format!("--config-file={}", file.path().display())], &[]).is_ok();
    as_flags || as_variables || as_file
}
