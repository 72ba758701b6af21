//! Shows that retcd, like etcd, accepts a TLS server name (SNI) that is not a valid host name. rustls cannot
//! send such names, so the client is OpenSSL's.

use std::io::Write;
use std::process::{Command, Stdio};

use retcd_testkit::tls::{Credential, Spec};
use retcd_testkit::{Member, peer, program};

#[test]
fn any_server_name_is_admitted() {
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let caller = ca.issue(&Spec::leaf("caller"));
    let long_hello = format!("-max_send_frag 512 -alpn {}http/1.1", "unknown-protocol,".repeat(80));
    for server in [peer("3.7", "etcd"), program("retcd")] {
        let mut member = Member::new();
        ca.equip(&mut member);
        member.start(&server, &[]);
        for name in
            ["member.1", "127.0.0.1:2379", "[::1]", "*.etcd.test", "/run/etcd.sock", "-a..b", "localhost"]
        {
            // With X448 first, the server asks for another key share, and so there is a second hello.
            for options in ["-tls1_3", "-tls1_2", "-groups X448:P-256", &long_hello] {
                let mut openssl = Command::new("openssl");
                openssl.args(["s_client", "-quiet", "-servername", name]).args(options.split(' '));
                openssl.args(["-connect", &member.client_address().to_string()]);
                openssl.arg("-cert").arg(&caller.cert_file).arg("-key").arg(&caller.key_file);
                let mut child = openssl
                    .stdin(Stdio::piped())
                    .stdout(Stdio::piped())
                    .stderr(Stdio::piped())
                    .spawn()
                    .unwrap();
                child
                    .stdin
                    .take()
                    .unwrap()
                    .write_all(b"GET /version HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
                    .unwrap();
                let output = child.wait_with_output().unwrap();
                let [answer, errors] =
                    [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
                assert!(answer.contains("etcdserver"), "{server:?} with {name} {options}: {errors}");
            }
        }
    }
}
