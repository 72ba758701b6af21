//! Shows that the gRPC proxy never presents a certificate with a common name to the members, which would log
//! all its callers in as that user.

use std::fs;

use retcd_testkit::tls::{Credential, Spec};
use retcd_testkit::{Member, Port, command, program, wait_until};

use crate::Front;

fn proxy_line(member: &Member, authority: &Credential, own: &Credential) -> String {
    let [ca, cert, key] = [&authority.cert_file, &own.cert_file, &own.key_file].map(|path| path.display());
    let url = member.client_url();
    format!(
        "grpc-proxy start --listen-addr ADDRESS --endpoints {url} --cacert {ca} --cert {cert} --key {key}"
    )
}

#[test]
fn the_proxy_never_lends_its_callers_a_common_name() {
    let authority = Credential::self_signed(&Spec::authority("ca"));
    let mut member = Member::new();
    let nameless = authority.issue(&Spec::leaf(""));
    let root = authority.issue(&Spec::leaf("root"));
    authority.equip(&mut member);
    member.start(&program("retcd"), &["--bcrypt-cost=4"]);

    let port = Port::reserve();
    let line = proxy_line(&member, &authority, &root).replace("ADDRESS", &port.address().to_string());
    let refused = command(&program("retcd")).args(line.split_whitespace()).output().unwrap();
    let cause = String::from_utf8_lossy(&refused.stderr);
    assert!(!refused.status.success() && cause.contains(r#"has the common name \"root\""#), "{cause}");

    let proxy = Front::start(&proxy_line(&member, &authority, &nameless));
    let ask = |line: &str| {
        let mut ctl = command(&program("retcdctl"));
        ctl.args(["--endpoints", &proxy.port.url()]).args(line.split_whitespace()).output().unwrap()
    };
    for line in ["user add root:secret", "auth enable"] {
        assert!(ask(line).status.success(), "{line}");
    }

    fs::copy(&root.cert_file, &nameless.cert_file).unwrap();
    fs::copy(&root.key_file, &nameless.key_file).unwrap();
    // So that the proxy dials again.
    member.kill();
    member.start(&program("retcd"), &[]);
    wait_until("the proxy is back", || ask("--user root:secret put k v").status.success().then_some(()));
    assert!(String::from_utf8_lossy(&ask("put k v").stderr).contains("permission denied"));
    assert!(fs::read_to_string(proxy.dir.path().join("log")).unwrap().contains("has the common name"));
}
