//! Makes an OpenTelemetry span for each sampled gRPC call, and sends it to a collector over OTLP. A caller's
//! own trace context decides whether its call is sampled. Other calls are sampled at the configured rate.

use std::net::SocketAddr;
use std::time::Duration;

use http::HeaderMap;
use opentelemetry::propagation::{Extractor, TextMapPropagator};
use opentelemetry::trace::{Span as _, SpanKind, Status, Tracer as _, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracer, SdkTracerProvider, Span};
use retcd_config::MemberConfig;

const STOP_TIME_MAX: Duration = Duration::from_secs(2);
/// The gRPC codes that OpenTelemetry counts as the server's fault.
const SERVER_FAULTS: [i32; 6] = [2, 4, 12, 13, 14, 15];

/// The source of spans. Finished spans wait in a bounded queue for a thread of their own, so a slow collector
/// only causes some to be lost.
#[derive(Clone)]
pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
    /// Whether a call without a trace context can be sampled.
    samples_unasked: bool,
}

/// The span of one call. It ends when it is dropped.
pub struct CallSpan(Box<Span>);

struct HeaderExtractor<'a>(&'a HeaderMap);

impl Tracer {
    /// Does not wait for the collector. The connection is made later, on the current runtime.
    pub fn new(config: &MemberConfig) -> Result<Tracer, String> {
        let address = &config.distributed_tracing_address;
        let exporter =
            SpanExporter::builder().with_tonic().with_endpoint(format!("http://{address}")).build();
        let exporter = exporter.map_err(|cause| {
            format!("--distributed-tracing-address {address:?} is not host:port: {cause}")
        })?;
        let instance = Some(&config.distributed_tracing_instance_id).filter(|id| !id.is_empty());
        let resource = Resource::builder()
            .with_service_name(config.distributed_tracing_service_name.clone())
            .with_attributes(instance.map(|id| KeyValue::new("service.instance.id", id.clone())));
        let share = config.distributed_tracing_sampling_rate as f64 / 1e6;
        let provider = SdkTracerProvider::builder()
            .with_batch_exporter(exporter)
            .with_resource(resource.build())
            .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(share))))
            .build();
        Ok(Tracer { tracer: provider.tracer("retcd"), provider, samples_unasked: share > 0.0 })
    }

    /// Begins a span, or returns `None` if the call is not sampled. If it has a W3C trace context, that
    /// decides.
    pub fn begin(
        &self,
        service: &'static str,
        method: &'static str,
        headers: &HeaderMap,
        remote: Option<SocketAddr>,
    ) -> Option<CallSpan> {
        if !self.samples_unasked && !headers.contains_key("traceparent") {
            return None;
        }
        let parent =
            TraceContextPropagator::new().extract_with_context(&Context::new(), &HeaderExtractor(headers));
        let span = self.tracer.span_builder(format!("{service}/{method}")).with_kind(SpanKind::Server);
        let mut span = span.start_with_context(&self.tracer, &parent);
        if !span.is_recording() {
            return None;
        }
        span.set_attributes(
            [("rpc.system", "grpc"), ("rpc.service", service), ("rpc.method", method)]
                .map(|(key, value)| KeyValue::new(key, value)),
        );
        span.set_attributes(remote.map(|remote| KeyValue::new("client.address", remote.ip().to_string())));
        Some(CallSpan(Box::new(span)))
    }

    /// Sends the remaining spans, waiting for at most two seconds.
    pub async fn stop(self) {
        _ = tokio::task::spawn_blocking(move || self.provider.shutdown_with_timeout(STOP_TIME_MAX)).await;
    }
}

impl CallSpan {
    pub fn end(mut self, grpc_code: i32) {
        self.0.set_attribute(KeyValue::new("rpc.grpc.status_code", i64::from(grpc_code)));
        if SERVER_FAULTS.contains(&grpc_code) {
            self.0.set_status(Status::error(""));
        }
    }
}

impl Extractor for HeaderExtractor<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.to_str().ok()
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|name| name.as_str()).collect()
    }
}
