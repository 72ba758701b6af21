//! Shows the progress of work on files. It follows the bytes that pass through [`CountingDisk`], so the libraries
//! that do the work need not report any.

use std::io::{self, IsTerminal};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use super::files::CountingDisk;
use crate::progress::{Progress, REDRAW};

/// Does `work`, which must print nothing to the terminal, and should move about `expected_bytes`.
pub(super) fn with_progress<T>(label: &str, expected_bytes: u64, work: impl FnOnce() -> T) -> T {
    if !io::stderr().is_terminal() {
        return work();
    }
    let start = CountingDisk::bytes_moved();
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut progress = Progress::new(label);
            while ended.recv_timeout(REDRAW) == Err(RecvTimeoutError::Timeout) {
                progress.show(CountingDisk::bytes_moved() - start, expected_bytes, "");
            }
        });
        // The sender is dropped when `work` returns, which ends the drawing thread.
        let _running = running;
        work()
    })
}

/// Like [`with_progress`], for work that prints as it goes. The bar is shown only if the output goes to a
/// file, since it would get in the way on a terminal or in a pager.
pub(super) fn with_progress_beside_output<T>(
    label: &str,
    expected_bytes: u64,
    work: impl FnOnce() -> T,
) -> T {
    let is_redirected_to_file = std::fs::metadata("/dev/stdout").is_ok_and(|target| target.is_file());
    if is_redirected_to_file { with_progress(label, expected_bytes, work) } else { work() }
}
