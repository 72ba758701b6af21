//! Runs the Go tests in `tests/interop/go`, which show that the official Go client and Kubernetes' storage
//! layer work on retcd.

use std::process::Command;

use retcd_interop::output_of;
use retcd_testkit::{program, project_root};

fn go_test(package: &str, has_proxy: bool) {
    let mut go = Command::new("go");
    go.args(["test", "-count=1", package]).current_dir(project_root().join("tests/interop/go"));
    if has_proxy {
        go.env("PROXY", program("retcd"));
    }
    assert!(output_of(go.env("SERVER", program("retcd"))).starts_with("ok"));
}

#[test]
fn the_official_go_client() {
    go_test("./client", false);
}

#[test]
fn the_official_go_client_through_the_proxy() {
    go_test("./client", true);
}

#[test]
fn the_storage_conformance_of_kubernetes() {
    go_test("./storage", false);
}
