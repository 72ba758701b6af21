//! The figures of a run, and the tables that compare them.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

const THREADS: [&str; 5] = ["clients", "raft", "wal-writer", "apply", "backend"];

#[derive(Clone)]
pub enum Sample {
    Rate(Rate),
    /// What is measured, with its unit, and how much. Less is better.
    Cost(String, f64),
}

#[derive(Clone)]
pub struct Rate {
    pub per_sec: f64,
    pub p99_millis: Option<f64>,
    /// CPU time for one operation.
    pub server_micros: f64,
    pub thread_micros: BTreeMap<String, f64>,
    pub load_percent: f64,
}

#[derive(Default)]
pub struct BenchReport {
    /// The name of what retcd is measured against.
    rival: &'static str,
    /// Here and in `costs`, the rival's comes before ours.
    rates: Vec<(String, [Rate; 2])>,
    costs: Vec<(String, String, [f64; 2])>,
    /// Each ceiling's description, the row that it limits, and its rate.
    ceilings: Vec<(String, &'static str, f64)>,
}

impl Sample {
    pub fn value(&self) -> f64 {
        match self {
            Sample::Rate(rate) => rate.per_sec,
            Sample::Cost(_, value) => *value,
        }
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Sample::Rate(rate) => {
                write!(f, "{:.0} a second, {:.1} µs of CPU each", rate.per_sec, rate.server_micros)
            }
            Sample::Cost(what, value) => write!(f, "{what}: {}", rounded(*value)),
        }
    }
}

/// The median of each sample over the runs. Every run must have the same samples, in the same order.
pub fn medians(runs: &[Vec<Sample>]) -> Vec<Sample> {
    let median = |place: usize| {
        let mut samples: Vec<_> = runs.iter().map(|run| &run[place]).collect();
        samples.sort_by(|a, b| a.value().total_cmp(&b.value()));
        samples[samples.len() / 2].clone()
    };
    (0..runs[0].len()).map(median).collect()
}

pub fn p99_millis(mut latencies: Vec<Duration>) -> Option<f64> {
    latencies.sort_unstable();
    latencies.get(latencies.len() * 99 / 100).map(|p99| p99.as_secs_f64() * 1e3)
}

impl BenchReport {
    pub fn against(rival: &'static str) -> BenchReport {
        BenchReport { rival, ..BenchReport::default() }
    }

    /// Takes the rival's runs and ours.
    pub fn add(&mut self, row: &str, [theirs, ours]: &[Vec<Vec<Sample>>; 2]) {
        for pair in medians(theirs).into_iter().zip(medians(ours)) {
            match pair {
                (Sample::Rate(theirs), Sample::Rate(ours)) => self.rates.push((row.into(), [theirs, ours])),
                (Sample::Cost(what, theirs), ours) => {
                    self.costs.push((row.into(), what, [theirs, ours.value()]))
                }
                (Sample::Rate(_), Sample::Cost(..)) => unreachable!("both sides are measured alike"),
            }
        }
    }

    pub fn add_ceiling(&mut self, what: String, row: &'static str, per_sec: f64) {
        self.ceilings.push((what, row, per_sec));
    }

    pub fn ratios(&self) -> Vec<(String, f64)> {
        let rates =
            self.rates.iter().map(|(row, [theirs, ours])| (row.clone(), ours.per_sec / theirs.per_sec));
        let costs =
            self.costs.iter().map(|(row, what, [theirs, ours])| (format!("{row}: {what}"), theirs / ours));
        rates.chain(costs).filter(|(_, ratio)| ratio.is_finite() && *ratio > 0.0).collect()
    }

    pub fn rates_of(&self, row: &str) -> Option<[f64; 2]> {
        self.rates
            .iter()
            .find(|(name, _)| name == row)
            .map(|(_, rates)| rates.each_ref().map(|rate| rate.per_sec))
    }
}

impl fmt::Display for BenchReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rival = self.rival;
        let heading = format!(
            "Row | {rival}, a second | retcd, a second | Ratio | p99, ms | Server CPU, µs each | Load's core"
        );
        let lines = self.rates.iter().map(|(row, [theirs, ours])| {
            let pair = |cell: fn(&Rate) -> String| format!("{} / {}", cell(theirs), cell(ours));
            vec![
                row.clone(),
                rounded(theirs.per_sec),
                rounded(ours.per_sec),
                rounded(ours.per_sec / theirs.per_sec),
                pair(|rate| rate.p99_millis.map_or("-".into(), rounded)),
                pair(|rate| rounded(rate.server_micros)),
                pair(|rate| format!("{:.0}%", rate.load_percent)),
            ]
        });
        table(f, &heading, lines)?;

        let lines = self.costs.iter().map(|(row, what, [theirs, ours])| {
            vec![format!("{row}: {what}"), rounded(*theirs), rounded(*ours), rounded(theirs / ours)]
        });
        table(f, &format!("Row | {rival} | retcd | Ratio"), lines)?;

        let lines = self.ceilings.iter().map(|(what, row, per_sec)| {
            let share = self.rates_of(row).map(|[_, ours]| format!("{row}: {:.0}%", ours / per_sec * 100.0));
            vec![what.clone(), rounded(*per_sec), share.unwrap_or("-".into())]
        });
        table(f, "Ceiling | A second | retcd reaches", lines)?;

        let lines = self.rates.iter().map(|(row, [_, ours])| {
            let micros = THREADS.map(|name| format!("{:.2}", ours.thread_micros.get(name).unwrap_or(&0.0)));
            [row.clone()].into_iter().chain(micros).collect()
        });
        table(f, &format!("retcd's CPU, µs each | {}", THREADS.join(" | ")), lines)
    }
}

fn table(f: &mut fmt::Formatter, heading: &str, lines: impl Iterator<Item = Vec<String>>) -> fmt::Result {
    let mut lines = lines.peekable();
    if lines.peek().is_some() {
        writeln!(f, "\n| {heading} |\n|---|{}", "---:|".repeat(heading.matches('|').count()))?;
    }
    for cells in lines {
        writeln!(f, "| {} |", cells.join(" | "))?;
    }
    Ok(())
}

/// Formats a value with three decimals below 1, two below 10, one below 100, and none from there on.
pub fn rounded(value: f64) -> String {
    let decimals = [1.0, 10.0, 100.0].iter().filter(|&&bound| value.abs() < bound).count();
    format!("{value:.decimals$}")
}
