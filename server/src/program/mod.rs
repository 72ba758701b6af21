//! The `retcd` process: its arguments, log, signals and exit status.

mod preflight;
mod system;

use std::io::Write;
use std::process::ExitCode;

use retcd_config::{Command, Config, Parsed};
use retcd_formats::EtcdVersion;
use retcd_logs::{FATAL, Log};

use self::system::Signals;
use crate::{Error, Member};

pub fn main() -> ExitCode {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let arguments: Vec<_> = std::env::args_os().skip(1).map(text).collect();
    let variables: Vec<_> = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
    let Parsed { command, warnings } = match retcd_config::parse(&arguments, &variables) {
        Ok(parsed) => parsed,
        Err(error) => return complain(&error, error.exit_code()),
    };
    match command {
        Command::Help => print(&retcd_config::help()),
        Command::Version => print(&version(&variables)),
        Command::Preflight(config) => preflight::run(&config, &warnings),
        Command::Serve(config) => serve(*config, &warnings),
    }
}

fn serve(config: Config, warnings: &[String]) -> ExitCode {
    let log = match Log::open(&config) {
        Ok(log) => log,
        Err(cause) => return complain(cause, 1),
    };
    log.install();
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    tracing::info!("retcd-version" = env!("CARGO_PKG_VERSION"), name = config.name, "data-dir" = %config.data_dir.display(), "starting an etcd server");
    let ended = system::prepare(&config).and_then(|()| {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().thread_name("clients").enable_all().build()?;
        let ended = runtime.block_on(run(config));
        runtime.shutdown_background();
        ended
    });
    match &ended {
        Ok(_) => {}
        Err(error) if error.is_removal() => tracing::warn!("{error}"),
        Err(error) => tracing::error!(target: FATAL, %error, "retcd cannot go on"),
    }
    log.flush();
    match ended {
        Ok(signal) => system::exit_by(signal),
        // A service manager must not start it again.
        Err(error) if error.is_removal() => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

/// Returns the signal that stopped the member.
async fn run(config: Config) -> Result<i32, Error> {
    let mut signals = Signals::new()?;
    let mut member = tokio::select! {
        started = Member::start(config) => started?,
        signal = signals.next() => return Ok(signal),
    };
    let serve = async {
        member.ready().await?;
        system::report_ready();
        Err(member.failure().await)
    };
    let ended = tokio::select! {
        failed = serve => failed,
        signal = signals.next() => Ok(signal),
    };
    if ended.is_ok() {
        tracing::info!("received signal; shutting down");
    }
    // Whoever signals twice will not wait, and the log makes that safe.
    tokio::select! {
        stopped = member.stop() => ended.and_then(|signal| stopped.map(|()| signal)).inspect(|_| tracing::info!("closed etcd server")),
        signal = signals.next() => Ok(signal),
    }
}

/// Scripts read the first line as etcd's.
fn version(variables: &[(String, String)]) -> String {
    let pinned = variables
        .iter()
        .find(|(name, _)| name == "RETCD_ETCD_VERSION")
        .and_then(|(_, text)| text.parse().ok());
    format!(
        "etcd Version: {}\nretcd Version: {}\nOS/Arch: {}/{}\n",
        pinned.and_then(EtcdVersion::of).unwrap_or(EtcdVersion::NEWEST).announced(),
        env!("CARGO_PKG_VERSION"),
        std::env::consts::OS,
        std::env::consts::ARCH
    )
}

fn print(text: &str) -> ExitCode {
    // A reader that has closed the pipe has what it wanted.
    _ = std::io::stdout().write_all(text.as_bytes());
    ExitCode::SUCCESS
}

/// For what goes wrong before there is a log.
fn complain(cause: impl std::fmt::Display, exit_code: u8) -> ExitCode {
    _ = writeln!(std::io::stderr(), "{cause}");
    exit_code.into()
}
