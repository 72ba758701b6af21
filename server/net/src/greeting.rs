//! The start of an accepted connection: the TLS handshake, if there is one, and reading the first bytes,
//! which tell HTTP/1 from HTTP/2.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use retcd_tls::Acceptor;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use crate::Remote;
use crate::peeked::Peeked;
use crate::socket::Io;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The first byte of a TLS connection.
const HANDSHAKE_RECORD: u8 = 22;
const USE_HTTPS: &[u8] = b"HTTP/1.0 400 Bad Request\r\n\r\nClient sent an HTTP request to an HTTPS server.\n";

/// How a listener speaks TLS.
#[derive(Clone)]
pub struct TlsOptions {
    pub acceptor: Acceptor,
    /// Whether the same port takes plain connections too.
    pub admits_plain: bool,
    /// The runtime on which handshakes run. Each costs milliseconds, and any unauthenticated client can start
    /// one.
    pub handshakes: Handle,
}

impl TlsOptions {
    /// The options for a port that takes only TLS. Handshakes run on the current runtime.
    pub fn only(acceptor: Acceptor) -> TlsOptions {
        TlsOptions { acceptor, admits_plain: false, handshakes: Handle::current() }
    }
}

/// Returns the connection, ready for HTTP, and what is known of its other end.
pub(crate) async fn greet(
    io: Io,
    address: Option<SocketAddr>,
    tls: Option<TlsOptions>,
    log_rejection: impl FnOnce(&io::Error),
) -> io::Result<(Peeked, Remote)> {
    let plain = Remote { address, ..Remote::default() };
    let Some(tls) = tls else { return Ok((Peeked::new(io).await?, plain)) };
    let mut io = if tls.admits_plain {
        Peeked::new(io).await?
    } else {
        timeout(HANDSHAKE_TIMEOUT, Peeked::new(io)).await??
    };
    let secured = match io.start().first() {
        // The client has only checked that the port is open, which is not logged as a rejection.
        None => return Err(io::ErrorKind::UnexpectedEof.into()),
        Some(&HANDSHAKE_RECORD) => shake_hands(io, address, tls).await,
        Some(_) if tls.admits_plain => return Ok((io, plain)),
        Some(_) => {
            _ = io.write_all(USE_HTTPS).await;
            _ = io.shutdown().await;
            // Closing with bytes unread would reset the connection, and lose the answer.
            _ = timeout(Duration::from_secs(1), tokio::io::copy(&mut io, &mut tokio::io::sink())).await;
            Err(io::Error::other("it does not speak TLS; use an https URL"))
        }
    };
    let (io, remote) = secured.inspect_err(log_rejection)?;
    Ok((Peeked::new(io).await?, remote))
}

async fn shake_hands(io: Peeked, address: Option<SocketAddr>, tls: TlsOptions) -> io::Result<(Io, Remote)> {
    let TlsOptions { acceptor, handshakes, .. } = tls;
    let handshake =
        handshakes.spawn(async move { acceptor.accept(io, address.map(|address| address.ip())).await });
    let ended = timeout(HANDSHAKE_TIMEOUT, AbortOnDropHandle::new(handshake)).await;
    let joined = ended.map_err(|_| io::Error::other("the TLS handshake timed out"))?;
    let accepted = joined??;
    Ok((
        Box::new(accepted.stream),
        Remote {
            address,
            is_tls: true,
            common_name: accepted.common_name.map(Into::into),
            ..Remote::default()
        },
    ))
}
