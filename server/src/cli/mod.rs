//! The `retcd` process: its arguments, log, signals and exit status.

mod discovery_service;
mod preflight;
mod signals;
mod subcommands;
mod system;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use retcd_config::{Command, Config, Parsed};
use retcd_formats::EtcdVersion;
use retcd_telemetry::logs::{FATAL, Log};

use self::signals::Signals;
use self::subcommands::Other;
use crate::{Error, Member};

const SUPPRESSED_LINES_INTERVAL: Duration = Duration::from_secs(10);
/// Replacing such bytes would name another data dir, on which an empty member would start.
const RENAME: &str = "if it names a file, rename that or link to it";

pub fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    match Other::parse(&arguments) {
        Some(Ok(other)) => return run_other(other),
        Some(Err(help)) if !help.use_stderr() => return print(&help.to_string()),
        Some(Err(error)) => return complain(error, 1),
        None => {}
    }
    let arguments = match arguments.into_iter().map(OsString::into_string).collect::<Result<Vec<_>, _>>() {
        Ok(arguments) => arguments,
        Err(argument) => {
            return complain(format_args!("the argument {argument:?} is not UTF-8; {RENAME}"), 2);
        }
    };
    let variables = match variables() {
        Ok(variables) => variables,
        Err(name) => return complain(format_args!("the value of {name} is not UTF-8; {RENAME}"), 1),
    };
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
            run_member(*config).await
        }),
    }
}

/// The variables that may hold settings, or the name of one that is not text.
fn variables() -> Result<Vec<(String, String)>, String> {
    let mut variables = Vec::new();
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy().into_owned();
        if name.starts_with("ETCD_") || name.starts_with("RETCD_") {
            let Ok(value) = value.into_string() else { return Err(name) };
            variables.push((name, value));
        }
    }
    Ok(variables)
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
    system::raise_open_files_limit();
    if let Err(warning) = system::lock_memory(config) {
        tracing::warn!("{warning}");
    }
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(crate::limits::threads(config)).thread_name("clients").enable_all();
    let ended = builder.build().map_err(Error::from).and_then(|runtime| {
        runtime.spawn(report_suppressed_lines(log.clone()));
        let ended = runtime.block_on(run());
        runtime.shutdown_background();
        ended
    });
    match &ended {
        Ok(_) => {}
        Err(error) if error.is_removal() => tracing::warn!("{error}"),
        Err(error) => tracing::error!(target: FATAL, %error, "retcd cannot go on"),
    }
    log.report_suppressed();
    log.flush();
    match ended {
        Ok(signal) => signals::exit_by(signal),
        // A service manager must not start it again.
        Err(error) if error.is_removal() => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

async fn report_suppressed_lines(log: Log) {
    loop {
        tokio::time::sleep(SUPPRESSED_LINES_INTERVAL).await;
        log.report_suppressed();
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
