//! The log lines about a slow call: who asked for what, how large it was, and where the time went.

use std::net::SocketAddr;
use std::time::Duration;

use jiff::Timestamp;
use retcd_core::request_text;
use retcd_formats::GrpcMethod;
use tonic::Code;

use super::failure::go_name;
use crate::runtime::{CallNotes, Waits};

pub(super) struct SlowCall<'a> {
    pub method: GrpcMethod,
    pub remote: Option<SocketAddr>,
    pub took: Duration,
    pub code: Code,
    pub notes: &'a CallNotes,
    pub response_bytes: usize,
}

impl SlowCall<'_> {
    /// Logs the line that etcd calls "request stats", with the time divided by what the call waited for.
    pub fn log_stats(&self) {
        let SlowCall { took, notes, .. } = *self;
        let service = self.method.service();
        let name = self.method.name();
        let Waits { disk, network, apply } = notes.waits;
        tracing::warn!(
            "start time" = %format_args!("{:.6}", Timestamp::now() - took),
            "time spent" = ?took,
            queue = ?took.saturating_sub(disk + network + apply),
            ?disk,
            ?network,
            ?apply,
            remote = self.remote.map(tracing::field::display),
            user = notes.user.as_deref().map(request_text::of_name),
            "response type" = %format_args!("/{service}/{name}"),
            code = go_name(self.code),
            "request size" = notes.request_bytes,
            "response count" = notes.response_count,
            "response size" = self.response_bytes,
            "request content" = notes.request,
            "request stats"
        );
    }

    /// etcd logs a slow read under the same message as a slow write, and that is the line people search for.
    pub fn log_slow_read(&self, expected: Duration) {
        let SlowCall { took, notes, response_bytes, .. } = *self;
        let count =
            notes.response_count.map(|count| format!("range_response_count:{count} ")).unwrap_or_default();
        tracing::warn!(
            ?took,
            "expected-duration" = ?expected,
            prefix = "read-only range ",
            request = notes.request,
            response = %format_args!("{count}size:{response_bytes}"),
            remote = self.remote.map(tracing::field::display),
            user = notes.user.as_deref().map(request_text::of_name),
            error = (self.code != Code::Ok).then(|| go_name(self.code)),
            "apply request took too long"
        );
    }
}
