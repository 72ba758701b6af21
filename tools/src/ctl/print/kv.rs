//! Prints the responses that hold keys, in each of etcdctl's formats: those of put, get, del, txn and watch.

use retcd_client::pb::response_op::Response;
use retcd_client::pb::*;

use super::{OutputBuffer, Printer, header_record, record};
use crate::Result;
use crate::value::{Record, Value};

const PUT: &str = "etcdserverpb.PutResponse";
const RANGE: &str = "etcdserverpb.RangeResponse";
const DELETE: &str = "etcdserverpb.DeleteRangeResponse";

impl Printer {
    pub fn put(self, put: &PutResponse) -> Result {
        self.show().simple(|out| out.put(put)).fields(|out| out.put_fields(put)).message(PUT, put).end()
    }

    pub fn get(self, range: &RangeResponse) -> Result {
        self.show()
            .simple(|out| out.pairs(&range.kvs))
            .fields(|out| out.get_fields(range))
            .message(RANGE, range)
            .end()
    }

    pub fn del(self, delete: &DeleteRangeResponse) -> Result {
        self.show()
            .simple(|out| out.del(delete))
            .fields(|out| out.del_fields(delete))
            .message(DELETE, delete)
            .end()
    }

    /// Prints a transaction's response. The `txn` command cannot nest transactions, so nested ones are
    /// skipped.
    pub fn txn(self, txn: &TxnResponse) -> Result {
        let steps = || txn.responses.iter().flat_map(|step| &step.response);
        let simple = |out: &mut OutputBuffer| {
            out.line(if txn.succeeded { "SUCCESS" } else { "FAILURE" });
            for step in steps() {
                out.line("");
                match step {
                    Response::ResponsePut(put) => out.put(put),
                    Response::ResponseRange(range) => out.pairs(&range.kvs),
                    Response::ResponseDeleteRange(delete) => out.del(delete),
                    Response::ResponseTxn(_) => {}
                }
            }
        };
        let fields = |out: &mut OutputBuffer| {
            out.header(txn.header);
            out.field("Succeeded", txn.succeeded);
            for step in steps() {
                match step {
                    Response::ResponsePut(put) => out.put_fields(put),
                    Response::ResponseRange(range) => out.get_fields(range),
                    Response::ResponseDeleteRange(delete) => out.del_fields(delete),
                    Response::ResponseTxn(_) => {}
                }
            }
        };
        let json = || {
            let wrap =
                |step| Record::default().with("Response", record("etcdserverpb.ResponseOp", step)).into();
            let steps =
                (!txn.responses.is_empty()).then(|| Value::List(txn.responses.iter().map(wrap).collect()));
            let header = Record::default().with("header", header_record(txn.header));
            header.with_some("succeeded", txn.succeeded.then_some(true)).with_some("responses", steps)
        };
        self.show().simple(simple).fields(fields).json(json).protobuf(txn).end()
    }

    pub fn watch(self, answer: &WatchResponse) -> Result {
        if answer.events.is_empty() && !answer.canceled {
            super::line(format_args!("progress notify: {}", answer.header.unwrap_or_default().revision))?;
        }
        let simple = |out: &mut OutputBuffer| {
            for event in &answer.events {
                out.line(event.r#type().as_str_name());
                out.pairs(event.prev_kv.iter().chain(&event.kv));
            }
        };
        let fields = |out: &mut OutputBuffer| {
            out.header(answer.header);
            for event in &answer.events {
                out.field("Type", event.r#type().as_str_name());
                out.pair_fields("Prev", &event.prev_kv);
                out.pair_fields("", &event.kv);
            }
        };
        let message = WatchResponse { watch_id: 0, ..answer.clone() };
        self.show().simple(simple).fields(fields).json(|| watch_record(answer)).protobuf(&message).end()
    }
}

impl OutputBuffer {
    fn put(&mut self, put: &PutResponse) {
        self.line("OK");
        self.pairs(&put.prev_kv);
    }

    fn del(&mut self, delete: &DeleteRangeResponse) {
        self.line(delete.deleted);
        self.pairs(&delete.prev_kvs);
    }

    fn pairs<'a>(&mut self, pairs: impl IntoIterator<Item = &'a KeyValue>) {
        for pair in pairs {
            if !self.printer.values_only {
                self.key_or_value(&pair.key);
            }
            self.key_or_value(&pair.value);
        }
    }

    /// Writes the bytes on a line of their own, escaped if `--hex` was given.
    fn key_or_value(&mut self, bytes: &[u8]) {
        if self.printer.hex {
            self.line(std::fmt::from_fn(|f| bytes.iter().try_for_each(|byte| write!(f, "\\x{byte:02x}"))));
        } else {
            self.raw_line(&[bytes]);
        }
    }

    fn put_fields(&mut self, put: &PutResponse) {
        self.header(put.header);
        self.pair_fields("Prev", &put.prev_kv);
    }

    fn get_fields(&mut self, range: &RangeResponse) {
        self.header(range.header);
        self.pair_fields("", &range.kvs);
        self.field("More", range.more);
        self.field("Count", range.count);
    }

    fn del_fields(&mut self, delete: &DeleteRangeResponse) {
        self.header(delete.header);
        self.field("Deleted", delete.deleted);
        self.pair_fields("Prev", &delete.prev_kvs);
    }

    fn pair_fields<'a>(&mut self, prefix: &str, pairs: impl IntoIterator<Item = &'a KeyValue>) {
        for pair in pairs {
            self.text_field(format_args!("{prefix}Key"), &pair.key);
            self.field(format_args!("{prefix}CreateRevision"), pair.create_revision);
            self.field(format_args!("{prefix}ModRevision"), pair.mod_revision);
            self.field(format_args!("{prefix}Version"), pair.version);
            self.text_field(format_args!("{prefix}Value"), &pair.value);
            self.lease_field(format_args!("{prefix}Lease"), pair.lease);
        }
    }
}

/// A watch response as JSON. etcdctl prints the Go client's own struct here, not the API's message.
fn watch_record(answer: &WatchResponse) -> Record {
    let events = answer.events.iter().map(|event| record("mvccpb.Event", event).into()).collect();
    Record::default()
        .with("Header", header_record(answer.header))
        .with("Events", if answer.events.is_empty() { Value::Null } else { Value::List(events) })
        .with("CompactRevision", answer.compact_revision)
        .with("Canceled", answer.canceled)
        .with("Created", answer.created)
        .with("CancelReason", answer.cancel_reason.as_str())
}
