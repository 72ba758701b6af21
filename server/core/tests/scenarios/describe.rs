//! How responses, messages and members are written in a recording.

use prost::Message as _;
use retcd_core::SharedState;
use retcd_formats::etcdserverpb::response_op::Response;
use retcd_formats::etcdserverpb::{
    CompactionResponse, DeleteRangeResponse, RangeResponse, ResponseHeader, TxnResponse, WatchResponse,
};
use retcd_formats::logpb::logged_request::StoreRequest;
use retcd_formats::mvccpb::event::EventType;
use retcd_formats::mvccpb::{Event, KeyValue};
use retcd_formats::raftpb::{Message, MessageType};

pub fn write_response(request: &StoreRequest, response: &[u8]) -> String {
    // Every response begins with a header, which is all that a compaction's has.
    let revision = revision(&CompactionResponse::decode(response).unwrap().header);
    match request {
        StoreRequest::DeleteRange(_) => {
            format!("rev={revision} deleted={}", DeleteRangeResponse::decode(response).unwrap().deleted)
        }
        StoreRequest::Txn(_) => match &TxnResponse::decode(response).unwrap().responses[0].response {
            Some(Response::ResponseRange(found)) => {
                format!("rev={revision} failed, found {}", key_values(&found.kvs))
            }
            _ => format!("rev={revision} succeeded"),
        },
        _ => format!("rev={revision}"),
    }
}

pub fn range(response: &RangeResponse) -> String {
    let more = if response.more { format!(", {} in all", response.count) } else { String::new() };
    format!("rev={} {}{more}", revision(&response.header), key_values(&response.kvs))
}

pub fn watch_response(response: &WatchResponse) -> String {
    let revision = revision(&response.header);
    if response.canceled {
        format!("cancelled, compacted at {}", response.compact_revision)
    } else if response.created {
        format!("created at rev={revision}")
    } else if response.events.is_empty() {
        format!("nothing more up to rev={revision}")
    } else {
        response.events.iter().map(event).collect::<Vec<_>>().join(", ")
    }
}

pub fn status(shared: &SharedState) -> String {
    let role = match shared.leader() {
        _ if shared.is_leader() => "leads".to_owned(),
        Some(leader) => format!("follows m{}", leader.0),
        None => "has no leader".to_owned(),
    };
    let state = shared.state();
    let in_db = state.view.committed_db().applied.index;
    let fenced = if shared.is_fenced() { ", fenced" } else { "" };
    format!(
        "{role} in term {}, commit={} applied={} db={in_db}{fenced}",
        shared.term(),
        shared.commit(),
        state.applied
    )
}

/// `None` for a heartbeat, or the answer to one, that confirms no read.
pub fn message(message: &Message) -> Option<String> {
    let detail = match message.r#type() {
        MessageType::MsgHeartbeat | MessageType::MsgHeartbeatResp if message.context().is_empty() => {
            return None;
        }
        MessageType::MsgApp => {
            let indexes: Vec<_> = message.entries.iter().map(|entry| entry.index()).collect();
            format!(" entries={indexes:?} commit={}", message.commit())
        }
        MessageType::MsgAppResp if message.reject() => format!(" rejects={}", message.index()),
        MessageType::MsgAppResp | MessageType::MsgReadIndexResp => format!(" index={}", message.index()),
        _ => String::new(),
    };
    Some(format!("m{} -> m{} {}{detail}", message.from(), message.to(), message.r#type().as_str_name()))
}

fn revision(header: &Option<ResponseHeader>) -> i64 {
    header.as_ref().unwrap().revision
}

fn key_values(kvs: &[KeyValue]) -> String {
    let describe = |kv: &KeyValue| {
        let lease = if kv.lease == 0 { String::new() } else { format!(" lease={}", kv.lease) };
        let KeyValue { key, value, create_revision, mod_revision, version, .. } = kv;
        let key = key.escape_ascii();
        let value = value.escape_ascii();
        format!("{key}={value} (create={create_revision} mod={mod_revision} version={version}{lease})")
    };
    format!("[{}]", kvs.iter().map(describe).collect::<Vec<_>>().join(", "))
}

fn event(event: &Event) -> String {
    let kv = event.kv.as_ref().unwrap();
    match event.r#type() {
        EventType::Put => {
            format!("put {}={} @{}", kv.key.escape_ascii(), kv.value.escape_ascii(), kv.mod_revision)
        }
        EventType::Delete => format!("delete {} @{}", kv.key.escape_ascii(), kv.mod_revision),
    }
}
