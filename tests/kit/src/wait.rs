//! Polls for a condition, so that a test need not sleep for a guessed time.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

/// The timeout is generous, since it only ends a test that has failed anyway.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `attempt` gives something. Panics after a minute, naming `what` it waited for.
#[track_caller]
pub fn wait_until<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    wait_at_most(PATIENCE, what, attempt)
}

/// Like [`wait_until`], for an event that has a deadline of its own.
#[track_caller]
pub fn wait_at_most<T>(timeout: Duration, what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + timeout;
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The status and body of a plain HTTP/1 GET.
pub fn http_get(address: SocketAddr, path: &str) -> io::Result<(u16, String)> {
    let timeout = Duration::from_secs(3);
    let mut stream = TcpStream::connect_timeout(&address, timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    // Version 1.0, so that the body is never chunked.
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    let parse =
        || Some((answer.split(' ').nth(1)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.to_owned()));
    parse().ok_or_else(|| io::Error::other(format!("not an HTTP answer: {answer:?}")))
}
