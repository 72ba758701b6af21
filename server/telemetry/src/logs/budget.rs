//! A bound on how much each logging statement may write, so that no client or peer can fill a disk, or bury the
//! lines of other statements, by repeating a request.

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
    /// It is negative after a line that was larger than what was left.
    bytes: f64,
    updated: Instant,
    suppressed: u64,
}

impl RateLimiter {
    /// If the statement may write a line, returns how many it has been denied since its last.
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

    /// The statements that have been denied lines since their last, and how many. The counts start anew.
    pub fn take_suppressed(&self) -> Vec<(&'static Metadata<'static>, u64)> {
        let mut budgets = self.0.lock();
        let denied = budgets.values_mut().filter(|budget| budget.suppressed > 0);
        denied.map(|budget| (budget.statement, std::mem::take(&mut budget.suppressed))).collect()
    }

    /// A line is paid for afterwards, so that one which is suppressed is not even formatted.
    pub fn charge(&self, statement: &Identifier, bytes: usize) {
        if let Some(budget) = self.0.lock().get_mut(statement) {
            budget.bytes -= bytes as f64;
        }
    }
}
