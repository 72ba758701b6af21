//! A bar for long work. It follows the bytes that pass through [`Files`], so no library need know of it.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::files::Files;

/// Work that is over sooner shows no bar.
const QUIET_START: Duration = Duration::from_millis(500);
const REDRAW: Duration = Duration::from_millis(100);
const WIDTH: usize = 30;
const ERASE_LINE: &str = "\r\x1b[K";

/// Does `work`, which must print nothing to the terminal, and should move about `expected_bytes`.
pub(super) fn with_progress<T>(label: &str, expected_bytes: u64, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return work();
    }
    let (start, (running, ended)) = (Files::bytes_moved(), mpsc::channel::<()>());
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut pause = QUIET_START;
            while ended.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                _ = write!(
                    io::stderr(),
                    "{ERASE_LINE}{label} {}",
                    bar(Files::bytes_moved() - start, expected_bytes)
                );
                pause = REDRAW;
            }
            if pause == REDRAW {
                _ = write!(io::stderr(), "{ERASE_LINE}");
            }
        });
        let _running = running;
        work()
    })
}

/// For work that prints as it goes. A bar would get in the way of that on a terminal, or in a pager.
pub(super) fn with_progress_beside_output<T>(
    label: &str,
    expected_bytes: u64,
    work: impl FnOnce() -> T,
) -> T {
    let is_redirected_to_file = std::fs::metadata("/dev/stdout").is_ok_and(|target| target.is_file());
    if is_redirected_to_file { with_progress(label, expected_bytes, work) } else { work() }
}

/// The expectation is rough, so the bar never says that all is done.
fn bar(done: u64, expected: u64) -> String {
    let percent = (done.saturating_mul(100) / expected.max(1)).min(99) as usize;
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
