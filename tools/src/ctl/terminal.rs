//! The person at the other end: typed lines, passwords, interrupts and progress.

use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};

use super::print;
use crate::{Exit, Result};

const LINE_BYTES_MAX: usize = 8 << 20;
const REDRAW: Duration = Duration::from_millis(200);
const ERASE_LINE: &str = "\r\x1b[K";

/// A line on standard error that keeps up with long work, if that is a terminal. Dropping it erases it.
pub(super) struct Progress {
    label: &'static str,
    drawn: Instant,
}

impl Progress {
    pub fn new(label: &'static str) -> Progress {
        Progress { label, drawn: Instant::now() }
    }

    pub fn show(&mut self, done: u64, total: u64, detail: impl Display) {
        if self.drawn.elapsed() >= REDRAW && io::stderr().is_terminal() {
            let percent = (u128::from(done) * 100 / u128::from(total.max(1))).min(100);
            _ = write!(io::stderr(), "{ERASE_LINE}{} {percent}% ({detail})", self.label);
            self.drawn = Instant::now();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if io::stderr().is_terminal() {
            _ = write!(io::stderr(), "{ERASE_LINE}");
        }
    }
}

/// With its newline, unless the input ended first.
pub(super) fn read_line(input: &mut impl BufRead, bytes_max: usize) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    match input.take((bytes_max as u64).saturating_add(1)).read_until(b'\n', &mut line)? {
        len if len > bytes_max => Err(io::Error::other(format!("the line is longer than {bytes_max} bytes"))),
        _ => Ok(line),
    }
}

/// A whole line, trimmed. One that is cut short might mean something else, so that is an error.
pub(super) fn typed_line(what: &str) -> Result<Vec<u8>> {
    let cause = match read_line(&mut io::stdin().lock(), LINE_BYTES_MAX) {
        Ok(line) if line.ends_with(b"\n") => return Ok(line.trim_ascii().to_vec()),
        Ok(_) => "EOF".into(),
        Err(cause) => cause.to_string(),
    };
    Err(Exit::InvalidInput.because(format_args!("error reading {what}: {cause}")))
}

pub(super) fn ask_password(prompt: &str) -> Result<String> {
    if io::stdin().is_terminal() {
        return rpassword::prompt_password(prompt).map_err(unreadable_password);
    }
    print::line(prompt)?;
    piped_password()
}

pub(super) fn piped_password() -> Result<String> {
    let line = read_line(&mut io::stdin().lock(), LINE_BYTES_MAX).map_err(unreadable_password)?;
    if line.is_empty() {
        return Err(unreadable_password("standard input has ended"));
    }
    Ok(String::from_utf8(line).map_err(unreadable_password)?.trim_end_matches(['\r', '\n']).into())
}

fn unreadable_password(cause: impl Display) -> crate::Failure {
    Exit::BadArguments.because(format_args!("cannot read the password ({cause}); give it with a flag"))
}

/// From now on SIGINT and SIGTERM complete the result, instead of ending the process.
pub(super) fn catch_interrupt() -> Result<impl Future<Output = ()> + Unpin> {
    let catch = |kind| {
        signal(kind).map_err(|cause| Exit::Error.because(format_args!("cannot catch signals: {cause}")))
    };
    let (mut interrupt, mut terminate) = (catch(SignalKind::interrupt())?, catch(SignalKind::terminate())?);
    Ok(Box::pin(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }))
}
