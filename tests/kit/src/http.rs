//! A blocking HTTP/1 client that sends exactly what it is given, over any connection.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::Value;

/// The read timeout is generous, since it only ends a test that has failed anyway.
const PATIENCE: Duration = Duration::from_secs(60);

pub trait Duplex: Read + Write + Send {}
impl<T: Read + Write + Send> Duplex for T {}

pub type Connection = Box<dyn Duplex>;

/// The head of a response. Its body is read on demand.
pub struct Response {
    pub status: u16,
    headers: Vec<(String, String)>,
    body: BufReader<Box<dyn Read + Send>>,
}

/// Reads a body that has the chunked transfer encoding.
struct Dechunked {
    connection: BufReader<Connection>,
    chunk_bytes_left: u64,
    has_ended: bool,
}

pub fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// `target` is like `GET /health`, and each header like `Name: value`.
pub fn send(mut connection: Connection, target: &str, headers: &[&str], body: &str) -> io::Result<Response> {
    let host = (!headers.iter().any(|header| header.starts_with("Host:"))).then_some(&"Host: localhost");
    let headers: String = headers.iter().chain(host).map(|header| format!("{header}\r\n")).collect();
    let request = format!("{target} HTTP/1.1\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    connection.write_all(request.as_bytes())?;
    Response::read(connection)
}

impl Response {
    pub fn read(connection: Connection) -> io::Result<Response> {
        let mut connection = BufReader::new(connection);
        let first = line(&mut connection)?;
        let status = first.split(' ').nth(1).and_then(|status| status.parse().ok());
        let status = status.ok_or_else(|| io::Error::other(format!("not an HTTP answer: {first:?}")))?;
        let mut response =
            Response { status, headers: Vec::new(), body: BufReader::new(Box::new(io::empty())) };
        while let Some((name, value)) = line(&mut connection)?.split_once(": ") {
            response.headers.push((name.to_lowercase(), value.to_owned()));
        }
        response.body =
            BufReader::new(match (response.header("transfer-encoding"), response.header("content-length")) {
                (Some(_), _) => Box::new(Dechunked { connection, chunk_bytes_left: 0, has_ended: false }),
                (None, len) => {
                    Box::new(connection.take(len.and_then(|len| len.parse().ok()).unwrap_or(u64::MAX)))
                }
            });
        Ok(response)
    }

    pub fn header(&self, lower_case_name: &str) -> Option<&str> {
        self.headers.iter().find(|(name, _)| name == lower_case_name).map(|(_, value)| value.as_str())
    }

    pub fn bytes(mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.body.read_to_end(&mut bytes).unwrap();
        bytes
    }

    pub fn text(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.text();
        serde_json::from_str(&text).unwrap_or_else(|cause| panic!("{cause}: {text:?}"))
    }

    /// The next line of a stream, or `None` at its end.
    pub fn json_line(&mut self) -> Option<Value> {
        let line = line(&mut self.body).unwrap();
        (!line.is_empty()).then(|| serde_json::from_str(&line).unwrap())
    }
}

impl Read for Dechunked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk_bytes_left == 0 && !self.has_ended {
            self.chunk_bytes_left =
                u64::from_str_radix(&line(&mut self.connection)?, 16).map_err(io::Error::other)?;
            self.has_ended = self.chunk_bytes_left == 0;
        }
        let len = (&mut self.connection).take(self.chunk_bytes_left).read(buffer)?;
        self.chunk_bytes_left -= len as u64;
        if self.chunk_bytes_left == 0 && !self.has_ended {
            line(&mut self.connection)?;
        }
        Ok(len)
    }
}

fn line(reader: &mut impl BufRead) -> io::Result<String> {
    let mut line = String::new();
    reader.read_line(&mut line)?;
    Ok(line.trim_end().to_owned())
}
