//! How a command fails: with a message for standard error and one of etcdctl's exit codes.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// etcdctl's exit codes, which scripts test for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// Nothing is wrong, but the command is over: help was shown, or the reader of its output left.
    Early = 0,
    Error = 1,
    BadConnection = 2,
    InvalidInput = 3,
    Unsupported = 4,
    Interrupted = 5,
    Io = 6,
    BadArguments = 128,
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

impl Exit {
    /// Exit code 2, for a command that could not do its check. As with `diff(1)`, such a command uses 1 for a
    /// negative verdict.
    pub(crate) const COULD_NOT_LOOK: Exit = Exit::BadConnection;

    /// A failure without a message, for when the output has already said what is wrong.
    pub(crate) fn silently(self) -> Failure {
        self.because("")
    }

    pub(crate) fn because(self, message: impl Display) -> Failure {
        Failure { exit: self, message: message.to_string() }
    }
}

impl Failure {
    /// A failure to write to standard output. A closed pipe is no error, and only ends the command early.
    pub(crate) fn of_output(cause: io::Error) -> Failure {
        let exit = if cause.kind() == io::ErrorKind::BrokenPipe { Exit::Early } else { Exit::Io };
        exit.because(format_args!("cannot write the output: {cause}"))
    }
}

macro_rules! plain_errors {
    ($($error:ty),*) => {$(
        impl From<$error> for Failure {
            fn from(cause: $error) -> Failure {
                Exit::Error.because(cause)
            }
        }
    )*};
}
plain_errors!(
    retcd_bolt::Error,
    retcd_core::FatalError,
    retcd_disk::DiskError,
    retcd_mvcc::StoreFault,
    retcd_repair::Error,
    retcd_snap::Error,
    retcd_wal::Error
);

impl From<retcd_client::Error> for Failure {
    fn from(error: retcd_client::Error) -> Failure {
        use retcd_client::{Error, Refusal};
        match error {
            // Scripts match on the words of Go's timeout error.
            Error::Unreachable(_) | Error::TimedOut => {
                Exit::Error.because(format_args!("context deadline exceeded ({error})"))
            }
            Error::Refused(Refusal::AuthFailed | Refusal::NoPasswordUser) => {
                Exit::BadConnection.because(error)
            }
            _ => Exit::Error.because(error),
        }
    }
}

/// Reports a failure as etcdctl does, and gives the process's exit code.
pub fn conclude(outcome: Result<(), Failure>) -> ExitCode {
    match outcome {
        Ok(()) | Err(Failure { exit: Exit::Early, .. }) => ExitCode::SUCCESS,
        Err(Failure { exit, message }) => {
            if !message.is_empty() {
                warn(format_args!("Error: {message}"));
            }
            ExitCode::from(exit as u8)
        }
    }
}

/// Prints a line on standard error. Unlike `eprintln!`, this does not panic if that is closed.
pub(crate) fn warn(message: impl Display) {
    let _ = writeln!(io::stderr(), "{message}");
}
