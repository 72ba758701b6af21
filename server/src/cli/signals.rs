//! Signal handling. SIGTERM and SIGINT stop the process. The signals that a Go program survives are ignored,
//! as they are by etcd.

use std::io;
use std::process::ExitCode;

use signal_hook::consts::{SIGALRM, SIGIO, SIGPROF, SIGUSR1, SIGUSR2, SIGVTALRM, SIGXCPU, SIGXFSZ};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// By default each of these kills a process, but not a Go program. Log rotators and limits send them.
const HARMLESS: [i32; 9] =
    [SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF, SIGIO, SIGXCPU, SIGXFSZ, libc::SIGPWR];

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    /// Installs the handlers. From then on, the harmless signals are logged and otherwise ignored.
    pub fn new() -> io::Result<Signals> {
        for number in HARMLESS.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
            let harmless = signal(SignalKind::from_raw(number))?;
            tokio::spawn(ignore(harmless, number));
        }
        Ok(Signals {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    /// Waits for a signal that asks the process to stop, and returns its number.
    pub async fn next(&mut self) -> i32 {
        tokio::select! {
            _ = self.terminate.recv() => SignalKind::terminate().as_raw_value(),
            _ = self.interrupt.recv() => SignalKind::interrupt().as_raw_value(),
        }
    }
}

/// Logs only the first arrival of a signal. Past a limit on file sizes, writing the line raises SIGXFSZ
/// again.
async fn ignore(mut signal: Signal, number: i32) {
    signal.recv().await;
    let name = signal_hook::low_level::signal_name(number).map_or_else(|| number.to_string(), String::from);
    tracing::info!(signal = name, "received a signal that means nothing to retcd; ignoring it from now on");
}

/// Ends the process by raising the signal again. systemd takes that for a clean stop, unlike an exit status
/// of 143. The first process of a container cannot be killed that way, and exits with 0.
pub fn exit_by(signal: i32) -> ExitCode {
    if std::process::id() != 1 {
        _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    ExitCode::SUCCESS
}
