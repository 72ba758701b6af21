//! A progress bar for long work. It is drawn on standard error, and only if that is a terminal.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

pub(crate) const REDRAW: Duration = Duration::from_millis(100);
/// Work that is over sooner shows no bar.
const QUIET_START: Duration = Duration::from_millis(500);
const WIDTH: usize = 30;
const ERASE_LINE: &str = "\r\x1b[K";

/// A progress bar, which is erased when it is dropped.
pub(crate) struct Progress<'a> {
    label: &'a str,
    /// The earliest time at which the bar is drawn again.
    due: Instant,
    is_drawn: bool,
}

impl Progress<'_> {
    pub fn new(label: &str) -> Progress<'_> {
        Progress { label, due: Instant::now() + QUIET_START, is_drawn: false }
    }

    pub fn show(&mut self, done: u64, total: u64, detail: impl Display) {
        if Instant::now() >= self.due && io::stderr().is_terminal() {
            _ = write!(io::stderr(), "{ERASE_LINE}{} {} {detail}", self.label, bar(done, total));
            self.due = Instant::now() + REDRAW;
            self.is_drawn = true;
        }
    }
}

impl Drop for Progress<'_> {
    fn drop(&mut self) {
        if self.is_drawn {
            _ = write!(io::stderr(), "{ERASE_LINE}");
        }
    }
}

/// The total may be a guess, so the bar never says that all is done.
fn bar(done: u64, total: u64) -> String {
    let percent = (done.saturating_mul(100) / total.max(1)).min(99) as usize;
    format!("[{:WIDTH$}] {percent:2}%", "=".repeat(WIDTH * percent / 100))
}

#[cfg(test)]
mod tests {
    use super::bar;

    #[test]
    fn the_bar_fills_and_never_overflows() {
        assert_eq!(bar(1, 2), "[===============               ] 50%");
        assert_eq!(bar(u64::MAX, 0), "[============================= ] 99%");
    }
}
