//! Counts and times gRPC calls, and logs the slow ones. The metric series of each method are looked up once,
//! not at each call.

use std::net::SocketAddr;
use std::sync::{LazyLock, OnceLock};
use std::time::{Duration, Instant};

use retcd_formats::{GrpcMethod, StreamingKind};
use retcd_telemetry::metrics::{Histogram, IntCounter, calls as metrics};
use retcd_telemetry::traces::CallSpan;
use tonic::Code;

use super::BodyPiece;
use super::failure::go_name;
use super::slow_calls::SlowCall;
use crate::runtime::CallNotes;

/// The client API versions that get their own series. Any other counts as "unknown", or a client could add
/// series without limit.
const CLIENT_VERSIONS: [&str; 7] = ["unknown", "3.3", "3.4", "3.5", "3.6", "3.7", "3.8"];

const CODES: usize = Code::Unauthenticated as usize + 1;

/// The metric series of one method.
pub struct Meter {
    /// The streaming kind, the service and the method's name.
    labels: [&'static str; 3],
    started: IntCounter,
    /// Indexed by status code. Each series exists from the start, or a rate would miss its first failure.
    handled: [IntCounter; CODES],
    received: IntCounter,
    sent: IntCounter,
    by_client_version: [OnceLock<IntCounter>; CLIENT_VERSIONS.len()],
    /// The series for failed calls, then that for successful ones.
    request_seconds: [OnceLock<Histogram>; 2],
    handling_seconds: OnceLock<Histogram>,
}

#[derive(Clone, Copy)]
pub struct MeterOptions {
    /// Whether to keep a histogram of every method's duration, as `--metrics=extensive` asks.
    pub times_handling: bool,
    pub slow_call: Duration,
    pub slow_read: Duration,
}

/// The measurement of one call, which is recorded when it is dropped. `code` starts as `Cancelled`, since a
/// call that is dropped before its end was cancelled by the client.
pub struct CallMeasurement {
    method: GrpcMethod,
    options: MeterOptions,
    remote: Option<SocketAddr>,
    start: Instant,
    code: Code,
    pub span: Option<CallSpan>,
    pub notes: CallNotes,
    response_bytes: usize,
}

impl Meter {
    pub fn of(method: GrpcMethod) -> &'static Meter {
        static METERS: LazyLock<Vec<Meter>> =
            LazyLock::new(|| GrpcMethod::ALL.iter().copied().map(Meter::new).collect());
        &METERS[method as usize]
    }

    fn new(method: GrpcMethod) -> Meter {
        let service = method.service();
        let name = method.name();
        let kind = match method.streaming_kind() {
            StreamingKind::Unary => "unary",
            StreamingKind::ServerStream => "server_stream",
            StreamingKind::BidiStream => "bidi_stream",
        };
        let labels = [kind, service, name];
        Meter {
            labels,
            started: metrics::STARTED.with_label_values(&labels),
            handled: std::array::from_fn(|code| {
                metrics::HANDLED.with_label_values(&[
                    kind,
                    service,
                    name,
                    &go_name(Code::from_i32(code as i32)),
                ])
            }),
            received: metrics::MESSAGES_RECEIVED.with_label_values(&labels),
            sent: metrics::MESSAGES_SENT.with_label_values(&labels),
            by_client_version: Default::default(),
            request_seconds: Default::default(),
            handling_seconds: OnceLock::new(),
        }
    }

    pub fn received(&self, bytes: usize) {
        self.received.inc();
        metrics::BYTES_RECEIVED.inc_by(bytes as u64);
    }
}

impl CallMeasurement {
    pub fn start(
        method: GrpcMethod,
        client_version: &[u8],
        remote: Option<SocketAddr>,
        options: MeterOptions,
    ) -> CallMeasurement {
        let meter = Meter::of(method);
        let version =
            CLIENT_VERSIONS.iter().position(|known| known.as_bytes() == client_version).unwrap_or(0);
        let labels = [if method.is_unary() { "unary" } else { "stream" }, CLIENT_VERSIONS[version]];
        meter.by_client_version[version]
            .get_or_init(|| metrics::BY_CLIENT_VERSION.with_label_values(&labels))
            .inc();
        meter.started.inc();
        CallMeasurement {
            method,
            options,
            remote,
            start: Instant::now(),
            code: Code::Cancelled,
            span: None,
            notes: CallNotes::default(),
            response_bytes: 0,
        }
    }

    /// The time from which this call counts as slow.
    pub fn slow_after(&self) -> Option<Instant> {
        self.start.checked_add(self.options.slow_call)
    }

    pub fn end(mut self, code: Code) {
        self.code = code;
        drop(self);
    }

    pub fn sent(&mut self, piece: &BodyPiece) {
        self.response_bytes += piece.bytes.len();
        Meter::of(self.method).sent.inc_by(piece.messages);
        metrics::BYTES_SENT.inc_by(piece.bytes.len() as u64);
    }
}

impl Drop for CallMeasurement {
    fn drop(&mut self) {
        let meter = Meter::of(self.method);
        let took = self.start.elapsed();
        let succeeded = self.code == Code::Ok;
        if let Some(span) = self.span.take() {
            span.end(self.code.into());
        }
        meter.handled[self.code as usize].inc();
        if self.options.times_handling {
            let series = || metrics::HANDLING_SECONDS.with_label_values(&meter.labels);
            meter.handling_seconds.get_or_init(series).observe(took.as_secs_f64());
        }
        // The duration of a stream, or of a wait for another client, says nothing about this member's speed.
        if !self.method.is_unary() || self.method.waits_for_other_client() {
            return;
        }
        let name = self.method.name();
        let series = || metrics::REQUEST_SECONDS.with_label_values(&[name, &succeeded.to_string()]);
        meter.request_seconds[usize::from(succeeded)].get_or_init(series).observe(took.as_secs_f64());
        let call = SlowCall {
            method: self.method,
            remote: self.remote,
            took,
            code: self.code,
            notes: &self.notes,
            response_bytes: self.response_bytes.saturating_sub(retcd_net::PREFIX_BYTES),
        };
        if self.notes.is_read && took > self.options.slow_read {
            call.log_slow_read(self.options.slow_read);
        }
        if took > self.options.slow_call {
            call.log_stats();
        }
    }
}
