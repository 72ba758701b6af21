//! Reserves loopback ports. A lock file for each port keeps tests in other processes from taking it.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

/// These lie below the ports that the kernel gives to outgoing connections. Otherwise such a connection could
/// take a member's port while the member restarts.
const PORTS: Range<u16> = 20_000..30_000;

/// A loopback port that no other test, in any process, is given until this is dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    _claim: File,
}

impl Port {
    pub fn reserve() -> Port {
        let user = rustix::process::geteuid().as_raw();
        let claims = std::env::temp_dir().join(format!("retcd-test-ports-{user}"));
        fs::create_dir_all(&claims).unwrap();
        let claim = |number: u16| {
            let file = File::create(claims.join(number.to_string())).ok()?;
            file.try_lock().ok()?;
            TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            Some(Port { number, _claim: file })
        };
        PORTS.into_iter().find_map(claim).expect("a free port")
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.number).into()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }
}
