//! The output of `--preflight`: one line for each finding, and then the verdict.

use std::fmt::{self, Display, Write};

#[derive(Default)]
pub struct PreflightReport {
    lines: String,
    warnings: usize,
    failures: usize,
}

impl PreflightReport {
    pub fn pass(&mut self, topic: &str, finding: impl Display) {
        self.add("ok", topic, finding);
    }

    /// Adds a finding that does not prevent a start.
    pub fn warn(&mut self, topic: &str, finding: impl Display) {
        self.warnings += 1;
        self.add("warn", topic, finding);
    }

    pub fn fail(&mut self, topic: &str, finding: impl Display) {
        self.failures += 1;
        self.add("FAIL", topic, finding);
    }

    /// Returns the value of `outcome`, or else reports its error as a failure.
    pub fn expect<T>(&mut self, topic: &str, outcome: Result<T, impl Display>) -> Option<T> {
        match outcome {
            Ok(value) => Some(value),
            Err(cause) => {
                self.fail(topic, cause);
                None
            }
        }
    }

    pub fn has_passed(&self) -> bool {
        self.failures == 0
    }

    fn add(&mut self, verdict: &str, topic: &str, finding: impl Display) {
        _ = writeln!(self.lines, "{verdict:<5} {topic:<12} {finding}");
    }
}

impl Display for PreflightReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PreflightReport { lines, warnings, failures } = self;
        let verdict = if self.has_passed() { "passed" } else { "failed" };
        writeln!(
            f,
            "{lines}\npreflight {verdict} (failures: {failures}, warnings: {warnings}); nothing was changed"
        )
    }
}
