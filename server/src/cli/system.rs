//! The process's dealings with the operating system: its limit on open files, locking its memory, and telling
//! systemd that it is ready.

use retcd_config::MemberConfig;
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the soft limit on open files to the hard one. Go programs do this too, so unit files written for
/// etcd may count on it.
pub fn raise_open_files_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Does what `--memory-mlock` asks, or returns a warning that says why it cannot.
///
/// Under a limit, some later allocation would fail and end the process, so then nothing is locked.
/// Whether the limit binds this process depends on its capabilities and its user namespace. The
/// kernel is asked by lowering the limit to zero, with which only an exempt process may still lock.
pub fn lock_memory(config: &MemberConfig) -> Result<(), String> {
    if !config.memory_mlock {
        return Ok(());
    }
    let maximum = getrlimit(Resource::Memlock).maximum;
    let current = if maximum.is_some() { Some(0) } else { None };
    setrlimit(Resource::Memlock, Rlimit { current, maximum })
        .and_then(|()| mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT))
        .map_err(|cause| {
            format!(
                "--memory-mlock has no effect: this process may not lock all that it will need ({cause}); give it \
                 CAP_IPC_LOCK, or lift the limit on locked memory (LimitMEMLOCK=infinity)"
            )
        })
}

/// Tells systemd that the process is ready, for units of `Type=notify`.
pub fn report_ready() {
    tracing::info!("notifying init daemon");
    match sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        Ok(()) => tracing::info!("successfully notified init daemon"),
        Err(error) => tracing::warn!(%error, "failed to notify systemd for readiness"),
    }
}
