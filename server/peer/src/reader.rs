//! Dials a peer for one of its streams, and hands the messages in it to the host. A stream that ends or falls
//! silent is dialed again, until the link closes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use retcd_formats::raftpb::{Message, MessageType};
use retcd_net::Body;
use retcd_telemetry::metrics::peers as metrics;
use tokio::time::{sleep, timeout};

use crate::link::PeerLink;
use crate::local::{RAFT_TO, program_of, value};
use crate::{StreamDecoder, StreamKind};

const REDIAL_PAUSE: Duration = Duration::from_millis(100);

pub(crate) async fn read_forever(link: Arc<PeerLink>, kind: StreamKind) {
    tracing::info!("stream-reader-type" = kind.name(), "remote-peer-id" = %link.id, "started stream reader with remote peer");
    loop {
        let error = match open(&link, kind).await {
            Ok(body) => follow(&link, kind, body).await,
            Err(error) => error,
        };
        link.mark_inactive(&error);
        sleep(REDIAL_PAUSE).await;
    }
}

async fn open(link: &PeerLink, kind: StreamKind) -> io::Result<Body> {
    let local = &link.local;
    let path = format!("{}{}", kind.path(), local.member);
    let mut request = local.request(Method::GET, &path, Body::default());
    request.headers_mut().insert(RAFT_TO, value(link.id));
    let response = timeout(local.read_timeout, link.exchange(request)).await.map_err(|_| silence(link))??;
    if let Some(program) = program_of(response.headers()) {
        local.host.report_program(link.id, program);
    }
    Ok(response.into_body())
}

/// Reads the stream until it ends, and returns the reason.
async fn follow(link: &PeerLink, kind: StreamKind, body: Body) -> io::Error {
    tracing::info!(
        "stream-reader-type" = kind.name(),
        "local-member-id" = %link.local.member,
        "remote-peer-id" = %link.id,
        "established TCP streaming connection with remote peer"
    );
    let error = match read(link, kind, body).await {
        Ok(()) => io::Error::other("it closed its stream"),
        Err(error) => error,
    };
    link.local.host.report_disconnection(link.id);
    tracing::warn!(
        "stream-reader-type" = kind.name(),
        "local-member-id" = %link.local.member,
        "remote-peer-id" = %link.id,
        %error,
        "lost TCP streaming connection with remote peer"
    );
    error
}

fn silence(link: &PeerLink) -> io::Error {
    io::Error::other(format!("it sent nothing for {:?}", link.local.read_timeout))
}

async fn read(link: &PeerLink, kind: StreamKind, mut body: Body) -> io::Result<()> {
    let local = &link.local;
    let mut decoder = StreamDecoder::new(kind, link.id, local.member);
    while let Some(chunk) = timeout(local.read_timeout, body.chunk()).await.map_err(|_| silence(link))?? {
        link.mark_active();
        link.bytes_received.inc_by(chunk.len() as u64);
        decoder.feed(&chunk);
        match take_messages(&mut decoder) {
            Ok(messages) => local.host.receive(messages),
            Err(error) => {
                metrics::RECEIVE_FAILURES.with_label_values(&[link.id.to_string()]).inc();
                return Err(error);
            }
        }
    }
    Ok(())
}

/// Takes all the messages that have arrived whole.
fn take_messages(decoder: &mut StreamDecoder) -> io::Result<Vec<Message>> {
    let mut messages = Vec::new();
    while let Some(message) = decoder.next_message().map_err(io::Error::other)? {
        messages.push(without_snapshot(message)?);
    }
    Ok(messages)
}

/// Refuses a snapshot message that came without its db. Raft would accept it, and the member would then have
/// no db to install.
pub(crate) fn without_snapshot(message: Message) -> io::Result<Message> {
    match message.r#type() {
        MessageType::MsgSnap => Err(io::Error::other("a snapshot came without its db")),
        _ => Ok(message),
    }
}
