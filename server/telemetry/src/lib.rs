//! The log, the metrics and the traces of a retcd process, with etcd's names and formats. Internal to retcd.
//!
//! [`logs`] writes `tracing` events as lines, [`metrics`] defines the Prometheus metrics, and [`traces`]
//! makes OpenTelemetry spans and CPU profiles. None of them waits for its reader, so a stalled log or
//! collector never holds up a member.

pub mod logs;
pub mod metrics;
pub mod traces;
