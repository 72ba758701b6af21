//! Shows that the etcdctl of each version reaches retcd at each kind of endpoint.

use retcd_interop::output_of;
use retcd_testkit::{Member, command, peer, program};

retcd_testkit::for_each_version!(at_each_kind_of_endpoint);

/// To the Unix socket, 3.4 sends its path as the `:authority`.
fn at_each_kind_of_endpoint(version: &str) {
    let mut member = Member::new();
    let dir = tempfile::tempdir().unwrap();
    let url = member.client_url();
    let socket = format!("unix://{}", dir.path().join("e.sock").display());
    member.start(&program("retcd"), &[&format!("--listen-client-urls={url},{socket}")]);
    let port = member.client_address().port();
    for endpoints in [socket, url, format!(":{port}"), format!("127.0.0.1:{port},localhost:{port}")] {
        let mut etcdctl = command(&peer(version, "etcdctl"));
        assert_eq!(output_of(etcdctl.args(["--endpoints", &endpoints, "put", "k", "v"])).trim(), "OK");
    }
}
