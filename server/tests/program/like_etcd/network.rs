//! What lies between a member and others: proxies, the system's authorities, and resumed sessions.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use retcd_testkit::Member;
use retcd_testkit::tls::{self, Credential, Spec};

use super::{admits, flag, start};

/// `user:secret`
const LOGIN: &str = "Basic dXNlcjpzZWNyZXQ=";

/// A proxy for HTTP, CONNECT and SOCKS 5 that wants a login. To it, every host is this one.
fn start_proxy() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for caller in listener.incoming().flatten() {
            std::thread::spawn(move || relay(caller));
        }
    });
    address
}

fn relay(mut caller: TcpStream) -> io::Result<()> {
    let mut requests = BufReader::new(caller.try_clone()?);
    let mut member = match requests.fill_buf()?.first() {
        Some(5) => open_by_socks(&mut requests, &mut caller)?,
        _ => open_by_http(&mut requests, &mut caller)?,
    };
    let mut answers = member.try_clone()?;
    std::thread::spawn(move || {
        _ = io::copy(&mut answers, &mut caller);
        caller.shutdown(std::net::Shutdown::Both)
    });
    _ = io::copy(&mut requests, &mut member);
    member.shutdown(std::net::Shutdown::Both)
}

fn open_by_http(requests: &mut impl BufRead, caller: &mut TcpStream) -> io::Result<TcpStream> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") && requests.read_line(&mut head)? > 0 {}
    // A request that names only a path has no port here.
    let target = head.split(' ').nth(1).unwrap_or_default();
    let port = target.split_once(".test:").and_then(|(_, rest)| rest.split('/').next()?.parse().ok());
    let port: u16 = port.filter(|_| head.contains(LOGIN)).ok_or(io::ErrorKind::InvalidInput)?;
    let mut member = TcpStream::connect(("127.0.0.1", port))?;
    if head.starts_with("CONNECT") {
        caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
    } else {
        member.write_all(head.as_bytes())?;
    }
    Ok(member)
}

fn open_by_socks(requests: &mut impl Read, caller: &mut TcpStream) -> io::Result<TcpStream> {
    let mut take = |len: u8| {
        let mut bytes = vec![0; len.into()];
        requests.read_exact(&mut bytes).map(|()| bytes)
    };
    let methods = take(2)?[1];
    take(methods)?;
    caller.write_all(b"\x05\x02")?;
    assert_eq!(take(13)?, b"\x01\x04user\x06secret");
    caller.write_all(b"\x01\0")?;
    let name_len = take(5)?[4];
    take(name_len)?;
    let port = take(2)?;
    let member = TcpStream::connect(("127.0.0.1", u16::from_be_bytes([port[0], port[1]])))?;
    caller.write_all(b"\x05\0\0\x01\0\0\0\0\0\0")?;
    Ok(member)
}

#[test]
fn peers_that_only_a_proxy_can_reach_form_a_cluster() {
    let proxy = start_proxy();
    for (scheme, variable, proxy_scheme) in
        [("http", "HTTP_PROXY", "http"), ("https", "HTTPS_PROXY", "http"), ("http", "HTTP_PROXY", "socks5")]
    {
        let mut members = Member::cluster(2);
        let url =
            |member: &Member| format!("{scheme}://{}.test:{}", member.name(), member.peer_address().port());
        let founders =
            Vec::from_iter(members.iter().map(|member| format!("{}={}", member.name(), url(member))));
        for member in &mut members {
            member.set_variable(variable, &format!("{proxy_scheme}://user:secret@{proxy}"));
            member.set_variable("NO_PROXY", "other.test,m0.test:1");
            let flags = [
                &format!("--initial-cluster={}", founders.join(",")),
                &format!("--initial-advertise-peer-urls={}", url(member)),
                &format!("--listen-peer-urls={scheme}://{}", member.peer_address()),
                "--peer-auto-tls",
            ];
            member.spawn(&crate::server(), &flags);
        }
        for member in members.iter_mut() {
            member.wait_ready();
        }
        assert!(!members[0].log().contains("secret"));
    }
}

#[test]
fn without_a_ca_file_the_systems_file_and_directories_are_trusted() {
    let [in_file, in_directory, stranger] =
        ["file", "directory", "stranger"].map(|name| Credential::self_signed(&Spec::authority(name)));
    let mut member = Member::new();
    let directory = member.scratch().join("authorities");
    std::fs::create_dir_all(directory.join("nested")).unwrap();
    std::fs::write(directory.join("README"), "no certificate").unwrap();
    std::os::unix::fs::symlink(&in_directory.cert_file, directory.join("0a1b2c3d.0")).unwrap();
    member.set_variable("SSL_CERT_FILE", in_file.cert_file.to_str().unwrap());
    member.set_variable("SSL_CERT_DIR", &format!("absent:{}", directory.display()));

    let own = in_file.issue(&Spec::leaf("a"));
    let port = retcd_testkit::Port::reserve();
    let urls = format!("--listen-client-urls={},https://{}", member.client_url(), port.address());
    let files = [flag("cert-file", &own.cert_file), flag("key-file", &own.key_file)];
    start(&mut member, &[&urls, &files[0], &files[1], "--client-cert-auth"]);
    let verdicts =
        [in_file, in_directory, stranger].map(|ca| admits(port.address(), Some(&ca.issue(&Spec::leaf("b")))));
    assert_eq!(verdicts, [true, true, false]);
}

#[test]
fn a_session_is_resumed() {
    let ca = Credential::self_signed(&Spec::authority("ca"));
    let mut member = Member::new();
    ca.equip(&mut member);
    start(&mut member, &[]);
    for is_only_tls12 in [false, true] {
        let client =
            tls::Offer { is_only_tls12, ..Default::default() }.client(Some(&ca.issue(&Spec::leaf("a"))));
        let resumed = [(); 3].map(|()| client.get(member.client_address(), "/version").unwrap().is_resumed);
        assert_eq!(resumed, [false, true, true], "only TLS 1.2: {is_only_tls12}");
    }
}
