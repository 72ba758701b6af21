//! Tests the parts of `retcdctl` that are its own. The interop suite compares the rest with etcdctl, and runs
//! `import` on etcd.

mod import;
mod load;
mod members;
mod mistakes;

use std::path::PathBuf;

fn server() -> PathBuf {
    retcd_testkit::program("retcd")
}

fn tool(name: &str) -> PathBuf {
    std::path::Path::new(env!("CARGO_BIN_EXE_retcdctl")).with_file_name(name)
}
