//! Input from whoever runs the command: typed lines, passwords and interrupts. Every line has a length limit.

use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Read};

use tokio::signal::unix::{SignalKind, signal};

use super::print;
use crate::{Exit, Result};

const LINE_BYTES_MAX: usize = 8 << 20;

/// Reads one line with its newline, which is missing only if the input ended first.
pub(super) fn read_line(input: &mut impl BufRead, bytes_max: usize) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    match input.take((bytes_max as u64).saturating_add(1)).read_until(b'\n', &mut line)? {
        len if len > bytes_max => Err(io::Error::other(format!("the line is longer than {bytes_max} bytes"))),
        _ => Ok(line),
    }
}

/// Reads a whole line from standard input, and trims it. A line that is cut short might mean something else,
/// so it is an error.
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

/// Returns a future that completes on SIGINT or SIGTERM. From this call on, those no longer end the process.
pub(super) fn catch_interrupt() -> Result<impl Future<Output = ()> + Unpin> {
    let catch = |kind| {
        signal(kind).map_err(|cause| Exit::Error.because(format_args!("cannot catch signals: {cause}")))
    };
    let mut interrupt = catch(SignalKind::interrupt())?;
    let mut terminate = catch(SignalKind::terminate())?;
    Ok(Box::pin(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }))
}
