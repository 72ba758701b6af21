//! Turns hyper's errors into I/O errors that name their cause.

use std::io;

/// Joins an error's text with those of its causes. hyper's own text says only at which step it failed.
pub(crate) fn with_causes(error: impl std::error::Error + 'static) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    io::Error::other(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}
