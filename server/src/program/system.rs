//! What the process asks of the operating system, and owes its service manager.

use std::io;
use std::process::ExitCode;

use retcd_config::Config;
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::Error;

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn new() -> io::Result<Signals> {
        Ok(Signals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub async fn next(&mut self) -> i32 {
        tokio::select! {
            _ = self.terminate.recv() => SignalKind::terminate().as_raw_value(),
            _ = self.interrupt.recv() => SignalKind::interrupt().as_raw_value(),
        }
    }
}

pub fn prepare(config: &Config) -> Result<(), Error> {
    // Go programs do this too, so unit files written for etcd may count on it.
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    check_memory_lock(config)?;
    if config.memory_mlock {
        mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT)
            .map_err(cannot_lock)?;
    }
    Ok(())
}

/// Under a limit, it would be some later allocation that failed.
pub fn check_memory_lock(config: &Config) -> Result<(), Error> {
    let is_limited = getrlimit(Resource::Memlock).current.is_some() && !rustix::process::geteuid().is_root();
    if config.memory_mlock && is_limited {
        Err(cannot_lock("the db may outgrow what this process may lock"))
    } else {
        Ok(())
    }
}

fn cannot_lock(cause: impl std::fmt::Display) -> Error {
    Error::refused(format_args!(
        "--memory-mlock: {cause}; lift the limit on locked memory (LimitMEMLOCK=infinity)"
    ))
}

/// For units of `Type=notify`.
pub fn report_ready() {
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!(%error, "failed to notify systemd for readiness");
    }
}

/// Dies of the signal, which systemd takes for a clean stop; an exit status of 143 it would not.
/// The first process of a container cannot, and exits with 0.
pub fn exit_by(signal: i32) -> ExitCode {
    if std::process::id() != 1 {
        _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    ExitCode::SUCCESS
}
