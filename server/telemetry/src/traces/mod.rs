//! Two ways to see where a member spends its time: OpenTelemetry spans of gRPC calls, and CPU profiles.
//!
//! ```
//! # tokio::runtime::Runtime::new()?.block_on(async {
//! let tracer = retcd_telemetry::traces::Tracer::new(&retcd_config::MemberConfig::default())?;
//! // By default only a call whose caller is tracing it gets a span.
//! assert!(tracer.begin("etcdserverpb.KV", "Range", &http::HeaderMap::new(), None).is_none());
//! tracer.stop().await;
//! # Ok::<(), Box<dyn std::error::Error>>(()) })?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod profile;
mod spans;

pub use profile::cpu_profile;
pub use spans::{CallSpan, Tracer};
