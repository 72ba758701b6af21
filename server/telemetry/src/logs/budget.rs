//! Limits how much each logging statement may write, with one token bucket of bytes for each. No client or
//! peer can then fill a disk, or bury the lines of other statements, by repeating a request.

use std::collections::HashMap;
use std::time::Instant;

use parking_lot::Mutex;
use tracing::Metadata;
use tracing::callsite::Identifier;

const BURST_BYTES: f64 = (1 << 20) as f64;
const BYTES_PER_SEC: f64 = (2 << 10) as f64;

#[derive(Default)]
pub struct RateLimiter(Mutex<HashMap<Identifier, StatementBudget>>);

struct StatementBudget {
    statement: &'static Metadata<'static>,
    /// The bytes that the statement may still write. This is negative after a line that was larger than what
    /// was left.
    bytes: f64,
    updated: Instant,
    suppressed: u64,
}

impl RateLimiter {
    /// Returns `None` if the line must be suppressed. Otherwise returns the number of lines that were
    /// suppressed since the statement last wrote one.
    pub fn admit(&self, statement: &'static Metadata<'static>, now: Instant) -> Option<u64> {
        let mut budgets = self.0.lock();
        let budget = budgets.entry(statement.callsite()).or_insert(StatementBudget {
            statement,
            bytes: BURST_BYTES,
            updated: now,
            suppressed: 0,
        });
        let earned = now.saturating_duration_since(budget.updated).as_secs_f64() * BYTES_PER_SEC;
        budget.bytes = BURST_BYTES.min(budget.bytes + earned);
        budget.updated = budget.updated.max(now);
        if budget.bytes <= 0.0 {
            budget.suppressed += 1;
            return None;
        }
        Some(std::mem::take(&mut budget.suppressed))
    }

    /// Returns each statement that has had lines suppressed since it last wrote one, with their number, and
    /// resets those counts.
    pub fn take_suppressed(&self) -> Vec<(&'static Metadata<'static>, u64)> {
        let mut budgets = self.0.lock();
        let mut suppressed = Vec::new();
        for budget in budgets.values_mut() {
            if budget.suppressed > 0 {
                suppressed.push((budget.statement, budget.suppressed));
                budget.suppressed = 0;
            }
        }
        suppressed
    }

    /// Deducts a line that was written. This is separate from `admit`, so that a suppressed line is never
    /// formatted.
    pub fn charge(&self, statement: &Identifier, bytes: usize) {
        if let Some(budget) = self.0.lock().get_mut(statement) {
            budget.bytes -= bytes as f64;
        }
    }
}
