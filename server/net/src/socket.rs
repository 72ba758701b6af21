//! Opens listening and outgoing sockets, and sets their TCP options.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use retcd_config::Url;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream, UnixStream};

const BACKLOG: i32 = 4096;
const TCP_KEEPALIVE: Duration = Duration::from_secs(30);

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// An open connection of any kind.
pub type Io = Box<dyn Duplex>;

#[derive(Clone, Debug, Default)]
pub struct SocketOptions {
    pub reuse_port: bool,
    /// A connection ends when sent bytes stay unacknowledged for this long.
    pub write_timeout: Option<Duration>,
    /// The source address of outgoing connections.
    pub local_address: Option<IpAddr>,
}

impl SocketOptions {
    pub(crate) fn listen(&self, url: &Url) -> io::Result<std::net::TcpListener> {
        let ip = match url.host() {
            "localhost" => Ipv4Addr::LOCALHOST.into(),
            "" => Ipv4Addr::UNSPECIFIED.into(),
            host => host.parse::<IpAddr>().map_err(|_| io::Error::other("its host is not an IP address"))?,
        };
        // As in Go, either family's wildcard stands for both where the host has IPv6.
        let open = |ip: IpAddr| {
            let address = SocketAddr::new(ip, url.port());
            Socket::new(Domain::for_address(address), Type::STREAM, None).map(|socket| (socket, address))
        };
        let (socket, address) = if ip.is_unspecified() {
            open(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| open(Ipv4Addr::UNSPECIFIED.into()))?
        } else {
            open(ip)?
        };
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.set_reuse_address(true)?;
        socket.set_reuse_port(self.reuse_port)?;
        socket.bind(&address.into())?;
        socket.listen(BACKLOG)?;
        socket.set_nonblocking(true)?;
        Ok(socket.into())
    }

    pub async fn connect(&self, url: &Url) -> io::Result<Io> {
        if url.is_unix() {
            return Ok(Box::new(UnixStream::connect(url.unix_path()).await?));
        }
        self.connect_tcp(url.host(), url.port()).await
    }

    pub(crate) async fn connect_tcp(&self, host: &str, port: u16) -> io::Result<Io> {
        let stream = retcd_dns::connect_with(host, port, |address| self.connect_to(address)).await?;
        Ok(Box::new(stream))
    }

    /// Sets the TCP options that accepted and dialed connections share.
    pub(crate) fn tune(&self, stream: &TcpStream) -> io::Result<()> {
        let socket = SockRef::from(stream);
        socket.set_tcp_nodelay(true)?;
        socket
            .set_tcp_keepalive(&TcpKeepalive::new().with_time(TCP_KEEPALIVE).with_interval(TCP_KEEPALIVE))?;
        socket.set_tcp_user_timeout(self.write_timeout)
    }

    async fn connect_to(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
        if let Some(local) = self.local_address.filter(|local| local.is_ipv4() == address.is_ipv4()) {
            socket.bind(SocketAddr::new(local, 0))?;
        }
        let stream = socket.connect(address).await?;
        self.tune(&stream)?;
        Ok(stream)
    }
}
