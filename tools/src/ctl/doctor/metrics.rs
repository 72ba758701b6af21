//! The few things that are read from a member's `/metrics`.

pub(in crate::ctl) struct Metrics(pub String);

/// With fewer, the slowest hundredth is chance.
const SAMPLES_MIN: f64 = 100.0;

impl Metrics {
    pub fn value(&self, name: &str) -> Option<f64> {
        self.series(name).next().map(|(_, value)| value)
    }

    /// Each series' value of one label, and its own value.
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
