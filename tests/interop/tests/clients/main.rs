//! Tests retcdctl and the Rust client together with etcd's own server, etcdctl and Go client.

#[path = "../../../../client/tests/client/any_server/mod.rs"]
mod client;
mod contenders;
#[path = "../../../../tools/tests/ctl/import.rs"]
mod import;
mod transcript;
mod watch;

use std::path::PathBuf;

use retcd_testkit::program as tool;

/// For the suites that their own crates run against retcd.
fn server() -> PathBuf {
    retcd_testkit::peer("3.7", "etcd")
}
