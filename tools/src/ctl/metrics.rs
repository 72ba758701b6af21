//! Fetches a member's `/metrics`, and reads the few values from it that `doctor`, `space` and `check` need.

use std::io::{self, Error};

use http::Request;
use retcd_config::Url;
use retcd_net::{Body, SocketOptions};
use retcd_tls::Connector;
use tokio::time::timeout;

use super::Context;
use super::member_status::MemberStatus;

const METRICS_BYTES_MAX: usize = 16 << 20;
/// The fewest samples from which a 99th percentile is taken. With fewer, the slowest hundredth is chance.
const SAMPLES_MIN: f64 = 100.0;

/// A member's metrics, in Prometheus's text format.
#[derive(Clone)]
pub(super) struct Metrics(String);

pub(super) async fn fetch(context: &Context, endpoint: &str) -> Result<Metrics, String> {
    let access = &context.connector.access;
    let endpoint = endpoint.trim();
    let host = if endpoint.starts_with(':') { "localhost" } else { "" };
    let scheme = if endpoint.contains("://") || endpoint.starts_with("unix") {
        ""
    } else if access.asks_for_tls() {
        "https://"
    } else {
        "http://"
    };
    let fetch = async {
        let url: Url = format!("{scheme}{host}{endpoint}").parse().map_err(Error::other)?;
        let tls = url.is_tls().then(|| Connector::for_http1(&access.dialing())).transpose()?;
        let client = retcd_net::HttpClient::new(SocketOptions::default()).with_tls(tls);
        let request = Request::get("/metrics").body(Body::default()).map_err(Error::other)?;
        let (head, body) = client.send(&url, request).await?.into_parts();
        if !head.status.is_success() {
            return Err(Error::other(format!("it answers {}", head.status)));
        }
        io::Result::Ok(Metrics(String::from_utf8_lossy(&body.collect(METRICS_BYTES_MAX).await?).into_owned()))
    };
    let fetched = timeout(context.connector.timeout(), fetch).await;
    fetched.unwrap_or_else(|late| Err(late.into())).map_err(|error| error.to_string())
}

/// The member's quota. The status has it from etcd 3.6 on, and before that only the metrics do.
pub(super) fn quota_bytes(member: &MemberStatus, metrics: Option<&Metrics>) -> Option<u64> {
    let measured = || metrics?.value("etcd_server_quota_backend_bytes").map(|bytes| bytes as i64);
    let quota = Some(member.status.db_size_quota).filter(|quota| *quota != 0).or_else(measured)?;
    u64::try_from(quota).ok().filter(|quota| *quota > 0)
}

impl Metrics {
    pub fn value(&self, name: &str) -> Option<f64> {
        self.series(name).next().map(|(_, value)| value)
    }

    /// The member whose metrics these are.
    pub fn member_id(&self) -> Option<u64> {
        let (id, _) = self.by_label("etcd_server_id", "server_id").next()?;
        u64::from_str_radix(id, 16).ok()
    }

    /// For each series of the metric `name`, the value of its `label` and its sample.
    pub fn by_label(&self, name: &str, label: &str) -> impl Iterator<Item = (&str, f64)> {
        self.series(name).filter_map(move |(labels, value)| {
            let mut pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
            Some((pairs.find(|(name, _)| *name == label)?.1.trim_matches('"'), value))
        })
    }

    /// The bound of the histogram's bucket that holds the 99th percentile.
    pub fn p99(&self, histogram: &str) -> Option<f64> {
        let count = self.value(&format!("{histogram}_count")).filter(|count| *count >= SAMPLES_MIN)?;
        let name = format!("{histogram}_bucket");
        self.by_label(&name, "le").find(|(_, within)| *within >= 0.99 * count)?.0.parse().ok()
    }

    /// The labels, as text without the braces, and the sample of each series of the metric `name`.
    fn series(&self, name: &str) -> impl Iterator<Item = (&str, f64)> {
        self.0.lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let labels =
                if labels.is_empty() { labels } else { labels.strip_prefix('{')?.strip_suffix('}')? };
            Some((labels, value.parse().ok()?))
        })
    }
}

#[test]
fn series_are_found_by_their_whole_name() {
    let text = "# TYPE t\nt_bucket{le=\"0.001\"} 150\nt_bucket{le=\"0.064\"} 199\nt_bucket{le=\"+Inf\"} 200\n\
                t_count 200\nq_bytes 2.147483648e+09\ng{name=\"A\",stage=\"\"} 1\n";
    let metrics = Metrics(text.into());
    assert_eq!(
        (metrics.p99("t"), metrics.value("q_bytes"), metrics.value("q")),
        (Some(0.064), Some(2147483648.0), None)
    );
    assert!(metrics.by_label("g", "name").eq([("A", 1.0)]));
}
