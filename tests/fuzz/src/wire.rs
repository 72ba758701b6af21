//! Targets for what is read from a socket: the streams between peers, and the gateway's JSON.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use prost::Message;
use retcd_formats::etcdserverpb::request_op::Request as Operation;
use retcd_formats::etcdserverpb::{PutRequest, RequestOp, TxnRequest};
use retcd_formats::logpb::LoggedRequest;
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::{MemberChange, MemberId, Payload, raftpb};
use retcd_gateway::JsonGateway;
use retcd_net::{Body, Handler, Remote};
use retcd_peer::{StreamDecoder, StreamKind};
use tokio::runtime::{Builder, Runtime};

use crate::{FuzzTarget, samples_of};

const KINDS: [StreamKind; 2] = [StreamKind::General, StreamKind::Appends];

pub const PEER: FuzzTarget = FuzzTarget {
    name: "peer",
    samples: sample_streams,
    accepts: |bytes| KINDS.map(|kind| use_stream(kind, bytes)).contains(&true),
};

/// The input is a path under `/v3/`, a space and a body.
pub const GATEWAY: FuzzTarget = FuzzTarget {
    name: "gateway",
    samples: || {
        samples_of(&[
            r#"kv/range {"key":"YQ==","range_end":"Yg","limit":"1e3","sortOrder":"DESCEND","keys_only":true,"x":[{}]}"#,
            r#"kv/txn {"compare":[{"target":2,"mod_revision":-7}],"success":[{"request_txn":{"failure":[{"requestPut":{"lease":null}}]}}]}"#,
            r#"watch {"create_request":{"filters":["NOPUT",1]}} {"progress_request":{}}"#,
            r#"cluster/member/add {"peerURLs":["http://a:1\u00e9"],"isLearner":false}"#,
        ])
    },
    accepts: use_gateway,
};

fn sample_streams() -> Vec<Vec<u8>> {
    let txn =
        |request| TxnRequest { success: vec![RequestOp { request: Some(request) }], ..Default::default() };
    let nested = txn(Operation::RequestTxn(txn(Operation::RequestPut(PutRequest {
        key: "k".into(),
        ..Default::default()
    }))));
    let request = LoggedRequest { store_request: Some(StoreRequest::Txn(nested)), ..Default::default() };
    let change =
        MemberChange::Promote(MemberId(3)).to_conf_change(1, retcd_formats::EtcdVersion::NEWEST.dialect());
    let entry = |kind: raftpb::EntryType, data: Vec<u8>| raftpb::Entry {
        r#type: Some(kind.into()),
        data: Some(data.into()),
        ..Default::default()
    };
    let entries = vec![
        entry(raftpb::EntryType::EntryNormal, request.encode_to_vec()),
        entry(raftpb::EntryType::EntryConfChange, change.encode_to_vec()),
    ];
    let encode = |kind: StreamKind| {
        let mut bytes = Vec::new();
        kind.encode(
            &raftpb::Message { from: Some(1), entries: entries.clone(), ..Default::default() },
            &mut bytes,
        );
        bytes
    };
    KINDS.map(encode).into()
}

/// Decodes the stream whole and in small pieces, which must agree. Returns whether any entry has a valid
/// payload.
fn use_stream(kind: StreamKind, bytes: &[u8]) -> bool {
    let messages = |piece_bytes| {
        let mut decoder = StreamDecoder::new(kind, MemberId(1), MemberId(2));
        let mut messages = Vec::new();
        for piece in bytes.chunks(piece_bytes) {
            decoder.feed(piece);
            while let Some(message) = decoder.next_message().ok()? {
                messages.push(message);
            }
        }
        Some(messages)
    };
    let whole = messages(usize::MAX);
    assert_eq!(messages(3), whole, "it matters how the stream is cut");
    let mut has_valid_entry = false;
    for entry in whole.iter().flatten().flat_map(|message| &message.entries) {
        has_valid_entry |= Payload::decode(entry).is_ok();
    }
    has_valid_entry
}

/// Reads all requests, and answers with one empty message.
struct DrainingBackend;

impl retcd_gateway::GatewayBackend for DrainingBackend {}

impl Handler for DrainingBackend {
    async fn handle(&self, request: Request<Body>, _: &Remote) -> Response<Body> {
        _ = request.into_body().collect(usize::MAX).await;
        let trailers = [("grpc-status".parse().expect("a name"), 0.into())].into_iter().collect();
        Response::new(Body::with_trailers(Bytes::from_static(&[0; 5]), trailers))
    }
}

fn use_gateway(bytes: &[u8]) -> bool {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().enable_time().build().expect("a runtime"));
    let (path, body) = bytes.split_at(bytes.iter().position(|byte| *byte == b' ').unwrap_or(0));
    let chunks = Vec::from_iter(body.chunks(7).map(|chunk| Ok(Bytes::copy_from_slice(chunk))));
    let Ok(request) = Request::post([b"/v3/", path].concat()).body(Body::from_chunks(stream::iter(chunks)))
    else {
        return false;
    };
    let gateway = JsonGateway::new(Arc::new(DrainingBackend), 1 << 16);
    let response = RUNTIME.block_on(gateway.handle(request, &Remote::default()));
    response.status() == 200
}
