//! The member exports traces and serves profiles when it is asked to.

use std::sync::{Arc, Mutex};

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::ResourceSpans;
use prost::Message;
use retcd_net::{Body, Handler, Listener, Remote, ServeOptions, Shutdown, SocketOptions};
use retcd_testkit::Port;
use serde_json::json;

use crate::like_etcd::{answer, started};

#[derive(Default)]
struct Collector(Mutex<Vec<ResourceSpans>>);

impl Handler for Collector {
    async fn handle(&self, request: http::Request<Body>, _: &Remote) -> http::Response<Body> {
        assert_eq!(request.uri().path(), "/opentelemetry.proto.collector.trace.v1.TraceService/Export");
        let message = request.into_body().collect(1 << 20).await.unwrap().slice(5..);
        self.0.lock().unwrap().extend(ExportTraceServiceRequest::decode(message).unwrap().resource_spans);
        let success = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let response = http::Response::builder().header("content-type", "application/grpc");
        response.body(Body::with_trailers(vec![0; 5].into(), success)).unwrap()
    }
}

/// What a collector gets of three calls: one that its caller samples, one that it does not, and one without a trace.
fn traced(rate: &str) -> ResourceSpans {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let collector = Arc::new(Collector::default());
    let listener = Listener::bind(&"http://127.0.0.1:0".parse().unwrap(), &SocketOptions::default()).unwrap();
    let address = format!("--distributed-tracing-address={}", listener.url().authority());
    runtime
        .block_on(async {
            listener.serve(Arc::clone(&collector), ServeOptions::default(), &Shutdown::default())
        })
        .unwrap();
    let names = ["--distributed-tracing-service-name=store", "--distributed-tracing-instance-id=a"];
    let mut member = started(&["--enable-distributed-tracing", &address, rate, names[0], names[1]]);
    let context = |sampled| format!("Traceparent: 00-{}-{}-{sampled}", "11".repeat(16), "22".repeat(8));
    assert_eq!(member.send("POST /v3/kv/range", &[&context("01")], "{}").status, 400);
    assert_eq!(member.send("POST /v3/kv/txn", &[&context("00")], "{}").status, 200);
    answer(&member, "", "kv/put", json!({"key": "YQ=="}));
    member.stop();
    let batches = std::mem::take(&mut *collector.0.lock().unwrap()).into_iter();
    let merge = |mut all: ResourceSpans, mut batch: ResourceSpans| {
        all.scope_spans[0].spans.append(&mut batch.scope_spans[0].spans);
        all
    };
    batches.reduce(merge).expect("a stop sends what is left")
}

fn attribute(attributes: &[KeyValue], key: &str) -> Value {
    attributes.iter().find(|found| found.key == key).and_then(|found| found.value.clone()?.value).expect(key)
}

#[test]
fn calls_are_traced_as_their_callers_or_the_rate_decide() {
    let batch = traced("--distributed-tracing-sampling-rate=0");
    let resource = batch.resource.unwrap().attributes;
    assert_eq!(attribute(&resource, "service.name"), Value::StringValue("store".into()));
    assert_eq!(attribute(&resource, "service.instance.id"), Value::StringValue("a".into()));
    let [span] = &batch.scope_spans[0].spans[..] else { panic!("{:?}", batch.scope_spans) };
    assert_eq!(
        (&span.name[..], &span.trace_id[..], &span.parent_span_id[..]),
        ("etcdserverpb.KV/Range", &[0x11; 16][..], &[0x22; 8][..])
    );
    assert_eq!(attribute(&span.attributes, "rpc.grpc.status_code"), Value::IntValue(3));

    let batch = traced("--distributed-tracing-sampling-rate=1000000");
    let names = Vec::from_iter(batch.scope_spans[0].spans.iter().map(|span| &span.name));
    assert_eq!(names, ["etcdserverpb.KV/Range", "etcdserverpb.KV/Put"]);
}

#[test]
fn an_absent_collector_holds_up_nothing() {
    let nobody = Port::reserve();
    let address = format!("--distributed-tracing-address={}", nobody.address());
    let mut member =
        started(&["--enable-distributed-tracing", "--distributed-tracing-sampling-rate=1000000", &address]);
    answer(&member, "", "kv/put", json!({"key": "YQ=="}));
    member.stop();
    assert!(member.log().contains("closed etcd server"));
}

#[test]
fn profiles_are_served_only_when_asked_for() {
    assert_eq!(started(&[]).send("GET /debug/pprof/", &[], "").status, 404);
    assert!(
        started(&["--log-level=debug"])
            .send("GET /debug/pprof/", &[], "")
            .text()
            .contains("/debug/pprof/profile")
    );
    let member = started(&["--enable-pprof"]);
    assert_eq!(member.send("GET /debug/pprof/profile?seconds=soon", &[], "").status, 400);
    for _ in 0..2 {
        let profile = member.send("GET /debug/pprof/profile?seconds=1", &[], "").bytes();
        assert_eq!(profile[..2], [0x1f, 0x8b], "it is gzip");
    }
}
