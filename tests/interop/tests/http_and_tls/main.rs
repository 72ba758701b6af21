//! Compares retcd's HTTP endpoints, TLS and auth tokens with those of real etcd.

mod certificates;
mod chains;
#[path = "../../../../server/tests/program/like_etcd/mod.rs"]
mod like_etcd;
mod operating;
mod server_names;
mod tokens;

use std::path::PathBuf;

/// What `like_etcd` runs on. That they pass here shows that they expect what etcd does.
fn server() -> PathBuf {
    retcd_testkit::peer("3.7", "etcd")
}
