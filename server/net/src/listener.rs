//! Binds TCP and Unix addresses, and accepts connections on them until a [`Shutdown`] stops it. Each
//! connection is served on a task of its own.

use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use retcd_config::Url;
use tokio::io::DuplexStream;
use tokio::net::{TcpListener, UnixListener};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::connection::AcceptedConnection;
use crate::socket::Io;
use crate::{
    Admission, ConnectionGate, ConnectionPermit, Handler, ServeOptions, SocketOptions, TlsOptions, connection,
};

/// The pause after a failed accept. When file descriptors have run out, trying again at once would only spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);
const IN_MEMORY_BUFFER_BYTES: usize = 256 << 10;

/// A bound address. Connections wait in the kernel until [`Listener::serve`].
pub struct Listener {
    url: Url,
    bound: BoundSocket,
    options: SocketOptions,
    tls: Option<TlsOptions>,
    admission: Option<Arc<Admission>>,
    gate: Option<ConnectionGate>,
}

enum BoundSocket {
    Tcp(std::net::TcpListener),
    Unix(std::os::unix::net::UnixListener, SocketFile),
}

enum AcceptingSocket {
    Tcp(TcpListener),
    Unix { listener: UnixListener, _file: SocketFile },
}

/// The path of a Unix socket. The file is removed when this is dropped.
struct SocketFile(PathBuf);

/// Stops a group of listeners and their connections.
#[derive(Clone, Default)]
pub struct Shutdown {
    begun: CancellationToken,
    forced: CancellationToken,
    tasks: TaskTracker,
}

impl Listener {
    pub fn bind(url: &Url, options: &SocketOptions) -> io::Result<Listener> {
        let mut url = url.clone();
        let bound = if url.is_unix() {
            bind_unix(&url.unix_path())?
        } else {
            let listener = options.listen(&url)?;
            if url.port() == 0 {
                let text = url.to_string();
                let chosen = format!("{}{}", text.trim_end_matches('0'), listener.local_addr()?.port());
                url = chosen.parse().map_err(io::Error::other)?;
            }
            BoundSocket::Tcp(listener)
        };
        Ok(Listener { url, bound, options: options.clone(), tls: None, admission: None, gate: None })
    }

    /// A listener whose URL asks for TLS must be given this before it serves.
    pub fn with_tls(self, tls: Option<TlsOptions>) -> Listener {
        Listener { tls: tls.filter(|_| self.url.is_tls()), ..self }
    }

    pub fn with_admission(self, admission: &Arc<Admission>) -> Listener {
        Listener { admission: Some(Arc::clone(admission)), ..self }
    }

    /// The gate must come from the [`Shutdown`] under which the listener will serve.
    pub fn with_gate(self, gate: &ConnectionGate) -> Listener {
        Listener { gate: Some(gate.clone()), ..self }
    }

    /// The listener's URL. If its port was 0, it has the port that the system chose.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Serves on the current runtime, in the background.
    pub fn serve<H: Handler>(
        self,
        handler: Arc<H>,
        options: ServeOptions,
        shutdown: &Shutdown,
    ) -> io::Result<()> {
        if self.url.is_tls() && self.tls.is_none() {
            return Err(io::Error::other(format!("{} has no certificate", self.url)));
        }
        let accepting = match self.bound {
            BoundSocket::Tcp(listener) => AcceptingSocket::Tcp(TcpListener::from_std(listener)?),
            BoundSocket::Unix(listener, _file) => {
                AcceptingSocket::Unix { listener: UnixListener::from_std(listener)?, _file }
            }
        };
        let url = Arc::new(self.url.clone());
        let tasks = &shutdown.tasks;
        let begun = shutdown.begun.clone();
        let shutdown = shutdown.clone();
        let accept_forever = async move {
            loop {
                let (io, address) = match accepting.accept(&self.options).await {
                    Ok(accepted) => accepted,
                    Err(error) => {
                        tracing::warn!(
                            url = %self.url,
                            %error,
                            "cannot accept a connection; raise the limit on open files if that is the cause"
                        );
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                        continue;
                    }
                };
                let admitted = admit(io, self.admission.as_deref(), &url, options.endpoint).await;
                let Some((io, connection_permit)) = admitted else { continue };
                let accepted = AcceptedConnection {
                    io,
                    address,
                    connection_permit,
                    url: Some(Arc::clone(&url)),
                    gate: self.gate.clone(),
                };
                shutdown.serve(accepted, self.tls.clone(), &handler, options);
            }
        };
        tasks.spawn(begun.run_until_cancelled_owned(accept_forever));
        Ok(())
    }
}

/// Gets the connection a permit. Returns `None` if the connection was refused.
async fn admit(
    io: Io,
    admission: Option<&Admission>,
    url: &Url,
    endpoint: &str,
) -> Option<(Io, ConnectionPermit)> {
    let Some(admission) = admission else { return Some((io, ConnectionPermit::default())) };
    match admission.admit(io, url).await {
        Ok(admitted) => Some(admitted),
        Err(io) => {
            admission.refuse(io, url, endpoint);
            None
        }
    }
}

impl AcceptingSocket {
    async fn accept(&self, options: &SocketOptions) -> io::Result<(Io, Option<SocketAddr>)> {
        match self {
            AcceptingSocket::Tcp(listener) => {
                let (stream, address) = listener.accept().await?;
                // This fails only for a connection that is already gone, which reading will show.
                _ = options.tune(&stream);
                Ok((Box::new(stream), Some(SocketAddr::new(address.ip().to_canonical(), address.port()))))
            }
            AcceptingSocket::Unix { listener, .. } => Ok((Box::new(listener.accept().await?.0), None)),
        }
    }
}

impl Shutdown {
    /// Takes no new connections or requests, gives those under way `grace` to end, then drops them.
    pub async fn run(&self, grace: Duration) {
        self.begun.cancel();
        self.tasks.close();
        _ = tokio::time::timeout(grace, self.tasks.wait()).await;
        self.forced.cancel();
        self.tasks.wait().await;
    }

    /// Drops the listeners and their connections when the result is dropped.
    pub fn when_dropped(&self) -> [DropGuard; 2] {
        [&self.begun, &self.forced].map(|token| token.clone().drop_guard())
    }

    /// A gate for some of the listeners that this stops.
    pub fn new_gate(&self) -> ConnectionGate {
        ConnectionGate::new(self.begun.clone())
    }

    /// A connection to `handler` that never leaves this process. It is served on the current runtime, behind
    /// `gate`.
    pub fn connect_in_memory<H: Handler>(&self, handler: &Arc<H>, gate: &ConnectionGate) -> DuplexStream {
        let (near, far) = tokio::io::duplex(IN_MEMORY_BUFFER_BYTES);
        self.serve(
            AcceptedConnection {
                io: Box::new(far),
                address: None,
                connection_permit: ConnectionPermit::default(),
                url: None,
                gate: Some(gate.clone()),
            },
            None,
            handler,
            ServeOptions::default(),
        );
        near
    }

    fn serve<H: Handler>(
        &self,
        accepted: AcceptedConnection,
        tls: Option<TlsOptions>,
        handler: &Arc<H>,
        options: ServeOptions,
    ) {
        // Each connection gets child tokens, so that polling them takes no lock that connections share.
        let ending = match &accepted.gate {
            Some(gate) => gate.next_closing(),
            None => self.begun.child_token(),
        };
        let forced = self.forced.child_token();
        let served = connection::serve(accepted, tls, Arc::clone(handler), options, ending);
        self.tasks.spawn(forced.run_until_cancelled_owned(served));
    }
}

/// Binds a Unix socket. It replaces the socket file of a server that has died, but not that of a running one,
/// nor any other file.
fn bind_unix(path: &Path) -> io::Result<BoundSocket> {
    let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
    if is_socket && std::os::unix::net::UnixStream::connect(path).is_err() {
        std::fs::remove_file(path)?;
    }
    let listener = std::os::unix::net::UnixListener::bind(path)?;
    listener.set_nonblocking(true)?;
    Ok(BoundSocket::Unix(listener, SocketFile(path.to_owned())))
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = std::fs::remove_file(&self.0);
    }
}
