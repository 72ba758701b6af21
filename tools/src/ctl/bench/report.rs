//! Prints the result of `bench`, as JSON or as text with percentiles and a histogram.

use serde_json::json;

use crate::Result;
use crate::ctl::load::Measurement;
use crate::ctl::print::{OutputBuffer, Printer};

const PERCENTILES: [f64; 8] = [10.0, 25.0, 50.0, 75.0, 90.0, 95.0, 99.0, 99.9];
const BUCKETS: i32 = 10;
const BAR_WIDTH: u64 = 40;

pub(super) fn show(printer: Printer, measured: &Measurement) -> Result {
    let latency = &measured.latency_micros;
    let json = || {
        let percentiles =
            PERCENTILES.map(|share| (share.to_string(), json!(latency.value_at_percentile(share))));
        json!({
            "count": latency.len(),
            "seconds": measured.elapsed.as_secs_f64(),
            "per_second": measured.per_second(),
            "latency_micros": {
                "min": latency.min(),
                "max": latency.max(),
                "mean": latency.mean(),
                "stddev": latency.stdev(),
                "percentiles": serde_json::Map::from_iter(percentiles),
            },
            "errors": measured.errors,
        })
    };
    printer.show().simple(|out| describe(out, measured)).json(json).end()
}

fn describe(out: &mut OutputBuffer, measured: &Measurement) {
    let latency = &measured.latency_micros;
    let millis = |micros: f64| format!("{:10.3} ms", micros / 1000.0);
    let count = latency.len();
    let seconds = measured.elapsed.as_secs_f64();
    out.line(format_args!("{count} in {seconds:.3} s: {:.0} a second", measured.per_second()));
    if count > 0 {
        out.line("\nLatency:");
        let min = latency.min() as f64;
        let max = latency.max() as f64;
        for (name, micros) in
            [("fastest", min), ("average", latency.mean()), ("stddev", latency.stdev()), ("slowest", max)]
        {
            out.line(format_args!("  {name:>7} {}", millis(micros)));
        }
        out.line("\nPercentiles:");
        for share in PERCENTILES {
            out.line(format_args!("  {share:>6}% {}", millis(latency.value_at_percentile(share) as f64)));
        }
        out.line("\nHistogram:");
        let buckets = buckets(measured);
        let fullest = buckets.iter().fold(1, |fullest, (_, count)| fullest.max(*count));
        for (limit, count) in buckets {
            let bar = "∎".repeat((count * BAR_WIDTH).div_ceil(fullest) as usize);
            out.line(format!("    up to {} {count:>9} {bar}", millis(limit)).trim_end());
        }
    }
    if !measured.errors.is_empty() {
        out.line("\nErrors:");
        for (error, count) in &measured.errors {
            out.line(format_args!("  {count:>7} {error}"));
        }
    }
}

/// The upper limit and the count of each bar of the histogram. The limits grow by a constant factor, so that
/// a long tail does not squeeze the other samples into one bar.
fn buckets(measured: &Measurement) -> Vec<(f64, u64)> {
    let latency = &measured.latency_micros;
    let min = latency.min().max(1) as f64;
    let max = latency.max().max(1) as f64;
    let limit = |step| min * (max / min).powf(f64::from(step) / f64::from(BUCKETS));
    let mut buckets: Vec<_> = (1..=BUCKETS).map(|step| (limit(step), 0)).collect();
    for recorded in latency.iter_recorded() {
        let at = buckets.partition_point(|(limit, _)| *limit < recorded.value_iterated_to() as f64);
        buckets[at.min(BUCKETS as usize - 1)].1 += recorded.count_at_value();
    }
    buckets
}
