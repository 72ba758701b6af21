//! Prometheus metrics under etcd's names, so that its dashboards and alerts work.
//!
//! The metrics are global to the process, as in etcd. The code that sees an event counts it. Those in
//! [`state`] are set at each scrape.
//!
//! ```
//! retcd_telemetry::metrics::events::LEADER_CHANGES.inc();
//! assert!(retcd_telemetry::metrics::render().contains("\netcd_server_leader_changes_seen_total 1\n"));
//! ```

pub mod calls;
pub mod events;
pub mod peers;
pub mod proxy;
pub mod state;

use prometheus::core::Collector;
pub use prometheus::{Histogram, IntCounter, IntGauge};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Adds one to a gauge for as long as it lives, so that work which is cancelled is not counted for ever.
pub struct InFlight(IntGauge);

impl InFlight {
    pub fn new(gauge: IntGauge) -> InFlight {
        gauge.inc();
        InFlight(gauge)
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.dec();
    }
}

/// Every metric of a member, in the text format.
pub fn render() -> String {
    // Most alerts need a series to exist before its first event.
    calls::register();
    events::register();
    peers::register();
    state::register();
    render_registered()
}

/// The gRPC proxy's metrics, in the text format.
pub fn render_for_proxy() -> String {
    proxy::register();
    render_registered()
}

fn render_registered() -> String {
    let families = prometheus::gather();
    prometheus::TextEncoder::new().encode_to_string(&families).expect("gathered families are well formed")
}

fn registered<M: Collector + Clone + 'static>(metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("its name and labels are valid");
    prometheus::register(Box::new(metric.clone())).expect("its name is unique");
    metric
}

/// Defines a static for each metric, and a `register` function for all of them. Each line gives the metric's
/// kind, name, labels if any, first bucket and number of buckets if it is a histogram, and help text. Each
/// bucket is twice the one before.
macro_rules! define_metrics {
    ($($item:ident: $kind:ident $name:literal $([$($label:literal),*])? $(($first:literal, $count:literal))? $help:literal;)*) => {
        $(
            #[doc = $help]
            pub static $item: std::sync::LazyLock<prometheus::$kind> = std::sync::LazyLock::new(|| {
                let options = prometheus::Opts::new($name, $help);
                $(
                    let buckets = (0..$count).map(|doublings| $first * f64::from(1 << doublings));
                    let options = prometheus::HistogramOpts::from(options).buckets(buckets.collect());
                )?
                super::registered(super::define_metrics!(@new $kind options $([$($label),*])?))
            });
        )*

        pub(crate) fn register() {
            $(std::sync::LazyLock::force(&$item);)*
        }
    };
    (@new $kind:ident $options:ident) => { prometheus::$kind::with_opts($options) };
    (@new $kind:ident $options:ident $labels:tt) => { prometheus::$kind::new($options, &$labels) };
}
use define_metrics;
