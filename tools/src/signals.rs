//! Keeps the signals that do not end etcd's tools from ending these.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGALRM, SIGUSR1, SIGUSR2, SIGXFSZ};

use crate::{Exit, Result};

/// Catches these signals and does nothing with them. A write past the limit on file sizes then fails with an
/// error that names the cause, and a held lock stays held.
pub(crate) fn ignore_harmless() -> Result {
    for signal in [SIGUSR1, SIGUSR2, SIGALRM, SIGXFSZ] {
        signal_hook::flag::register(signal, Arc::new(AtomicBool::new(false)))
            .map_err(|cause| Exit::Error.because(format_args!("cannot catch signals: {cause}")))?;
    }
    Ok(())
}
