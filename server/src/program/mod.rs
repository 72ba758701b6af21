//! The `retcd` process: its arguments, log, signals and exit status.

mod discovery_service;
mod preflight;
mod subcommands;
mod system;

use std::io::Write;
use std::process::ExitCode;

use retcd_config::{Command, Config, Parsed};
use retcd_formats::EtcdVersion;
use retcd_logs::{FATAL, Log};

use self::subcommands::Other;
use self::system::Signals;
use crate::{Error, Member};

pub fn main() -> ExitCode {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let arguments: Vec<_> = std::env::args_os().skip(1).map(text).collect();
    match Other::parse(&arguments) {
        Some(Ok(other)) => return run_other(other),
        Some(Err(help)) if !help.use_stderr() => return print(&help.to_string()),
        Some(Err(error)) => return complain(error, 1),
        None => {}
    }
    let variables: Vec<_> = std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
    let Parsed { command, warnings } = match retcd_config::parse(&arguments, &variables) {
        Ok(parsed) => parsed,
        Err(error) => return complain(&error, error.exit_code()),
    };
    match command {
        Command::Help => print(&retcd_config::help()),
        Command::Version => print(&version(&variables)),
        Command::Preflight(config) => preflight::run(&config, &warnings),
        Command::Serve(config) => run_logged(&config.clone(), async || {
            warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
            crate::http::debug::show_command_line();
            tracing::info!("retcd-version" = env!("CARGO_PKG_VERSION"), name = config.name, "data-dir" = %config.data_dir.display(), "starting an etcd server");
            run_member(*config).await
        }),
    }
}

fn run_other(other: Other) -> ExitCode {
    let mut config = Config::default();
    config.log_level = if other.is_verbose() { "debug" } else { "info" }.to_owned();
    run_logged(&config, async || {
        let mut signals = Signals::new()?;
        tokio::select! {
            Err(failure) = other.run() => Err(Error::refused(failure)),
            signal = signals.next() => Ok(signal),
        }
    })
}

/// `run` returns the signal that stopped it.
fn run_logged(config: &Config, run: impl AsyncFnOnce() -> Result<i32, Error>) -> ExitCode {
    let log = match Log::open(config) {
        Ok(log) => log,
        Err(cause) => return complain(cause, 1),
    };
    log.install();
    let ended = system::prepare(config).and_then(|()| {
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(crate::resources::threads(config)).thread_name("clients");
        let runtime = runtime.enable_all().build()?;
        let ended = runtime.block_on(run());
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

async fn run_member(config: Config) -> Result<i32, Error> {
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
    let given =
        |wanted| variables.iter().find(|(name, _)| name == wanted).and_then(|(_, text)| text.parse().ok());
    let pinned = given("RETCD_ETCD_VERSION").or(given("RETCD_NEW_CLUSTER_VERSION"));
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
