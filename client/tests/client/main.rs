//! Tests of the Rust client against retcd. The interop suite runs `any_server` against etcd too.

mod any_server;
mod embedded;
mod fenced;

fn server() -> std::path::PathBuf {
    retcd_testkit::program("retcd")
}
