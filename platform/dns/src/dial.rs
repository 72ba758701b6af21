//! Connecting to a host that has several addresses, of which some may drop every packet (RFC 8305).

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::net::TcpStream;
use tokio::time::timeout;

/// How long an attempt runs before the next address is tried beside it. Go waits as long for the other family.
const HEAD_START: Duration = Duration::from_millis(300);

/// Connects to `host`, which is a name or an address without brackets. The caller must apply a timeout.
pub async fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    connect_with(host, port, TcpStream::connect).await
}

/// Like [`connect`], but calls `attempt` to connect to each address.
pub async fn connect_with<T, F>(host: &str, port: u16, attempt: impl Fn(SocketAddr) -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    let addresses = tokio::net::lookup_host((host, port)).await?.collect();
    race(alternate_families(addresses), attempt).await
}

/// Keeps the resolver's order within each family, and begins with the family that it prefers.
fn alternate_families(addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let prefers_ipv6 = addresses.first().is_some_and(SocketAddr::is_ipv6);
    let (preferred, others): (Vec<_>, Vec<_>) =
        addresses.into_iter().partition(|address| address.is_ipv6() == prefers_ipv6);
    let mut others = others.into_iter();
    let mut ordered = Vec::new();
    for address in preferred {
        ordered.push(address);
        ordered.extend(others.next());
    }
    ordered.extend(others);
    ordered
}

/// Returns the first connection that is made, or else the error of the last attempt to fail.
async fn race<T, F>(addresses: Vec<SocketAddr>, attempt: impl Fn(SocketAddr) -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::other("its host name has no address");
    for address in addresses {
        attempts.push(attempt(address));
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some(Ok(connection))) => return Ok(connection),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) | Err(_) => {}
        }
    }
    while let Some(outcome) = attempts.next().await {
        match outcome {
            Ok(connection) => return Ok(connection),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}

#[cfg(test)]
mod tests {
    use super::*;

    const DROPS: u16 = 1;
    const REFUSES: u16 = 2;
    const ACCEPTS: u16 = 3;
    const ACCEPTS_LATE: u16 = 4;

    /// No socket is opened: the port says how the address behaves.
    async fn attempt(address: SocketAddr) -> io::Result<SocketAddr> {
        match address.port() {
            DROPS => std::future::pending().await,
            REFUSES => return Err(io::ErrorKind::ConnectionRefused.into()),
            ACCEPTS_LATE => tokio::time::sleep(2 * HEAD_START).await,
            _ => {}
        }
        Ok(address)
    }

    fn v4(port: u16) -> SocketAddr {
        (std::net::Ipv4Addr::LOCALHOST, port).into()
    }

    fn v6(port: u16) -> SocketAddr {
        (std::net::Ipv6Addr::LOCALHOST, port).into()
    }

    #[test]
    fn the_other_family_is_second_however_many_the_first_has() {
        let ordered = alternate_families(vec![v6(1), v6(2), v6(3), v4(4), v4(5)]);
        assert_eq!(ordered, [v6(1), v4(4), v6(2), v4(5), v6(3)]);
    }

    #[tokio::test]
    async fn an_address_that_drops_or_refuses_hides_no_other() {
        for (addresses, winner) in [
            (vec![v6(ACCEPTS), v4(ACCEPTS)], v6(ACCEPTS)),
            (vec![v6(DROPS), v4(ACCEPTS)], v4(ACCEPTS)),
            (vec![v4(DROPS), v4(REFUSES), v4(ACCEPTS)], v4(ACCEPTS)),
            (vec![v6(ACCEPTS_LATE), v4(REFUSES)], v6(ACCEPTS_LATE)),
        ] {
            assert_eq!(race(addresses, attempt).await.unwrap(), winner);
        }
        let refusal = race(vec![v6(REFUSES), v4(REFUSES)], attempt).await.unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::ConnectionRefused);
    }
}
