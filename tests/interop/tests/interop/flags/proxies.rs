//! Shows that a random command line which starts `etcd gateway` or `etcd grpc-proxy` also starts retcd's, and
//! that both then serve the same member list.

use std::net::TcpStream;
use std::path::Path;

use retcd_interop::{Process, start};
use retcd_testkit::{Member, Port, command, for_seeds, peer, program, wait_until};

use super::help;
use super::spelling::pick;

retcd_testkit::for_each_version!(what_starts_etcds_proxies_starts_ours);

fn what_starts_etcds_proxies_starts_ours(version: &str) {
    let etcd = peer(version, "etcd");
    let mut member = Member::new();
    start(&mut member, &etcd, version, &[]);
    let port = Port::reserve();
    let mut tried = 0;
    let mut compared = 0;
    for_seeds(8, |rng| {
        let front = pick(rng, &["gateway", "grpc-proxy", "grpc-proxy"]);
        let mut flags = Vec::new();
        for flag in help::flags_in(&etcd, &[front, "start", "--help"]) {
            let value = match flag.name.as_str() {
                "endpoints" => help::endpoints(rng, member.client_address()),
                "listen-addr" => port.address().to_string(),
                // The proxy checks its health at this address, so the default port will not do.
                "advertise-client-url" => pick(rng, &[String::new(), port.address().to_string()]),
                _ if rng.bool() => continue,
                "tls-min-version" | "data-dir" => pick(rng, &["", &flag.default]).into(),
                "max-send-bytes" | "max-recv-bytes" | "self-signed-cert-validity" => {
                    pick(rng, &["0", &flag.default]).into()
                }
                _ => flag.default.clone(),
            };
            flags.push(help::spell(rng, &flag, &value));
        }
        let words = pick(rng, &[&["start"][..], &["start", "true"]]);
        let args = [vec![front.to_owned()], help::mix(rng, words, flags)].concat();
        tried += 1;
        let Ok(theirs) = members_through(&etcd, &args, &port, member.scratch()) else { return };
        let ours = members_through(&program("retcd"), &args, &port, member.scratch());
        assert_eq!(ours, Ok(theirs), "{args:?}");
        compared += 1;
    });
    assert!(tried == 1 || compared * 4 >= tried, "only {compared} lines started etcd {version}");
}

/// The member list that a client of the proxy gets, or else the proxy's log.
fn members_through(server: &Path, args: &[String], port: &Port, dir: &Path) -> Result<String, String> {
    let mut proxy = Process::spawn(command(server).args(args).current_dir(dir), &dir.join("proxy.log"));
    wait_until("the proxy listens, or has ended", || {
        (!proxy.is_running() || TcpStream::connect(port.address()).is_ok()).then_some(())
    });
    if !proxy.is_running() {
        return Err(proxy.log());
    }
    let list = command(&peer("3.7", "etcdctl"))
        .args(["--endpoints", &port.url(), "member", "list"])
        .output()
        .unwrap();
    if list.status.success() { Ok(String::from_utf8(list.stdout).unwrap()) } else { Err(proxy.log()) }
}
