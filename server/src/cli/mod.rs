//! The `retcd` process. This module parses the arguments, opens the log, runs a member or a subcommand until
//! a signal or a failure ends it, and chooses the exit status.

mod discovery_service;
mod preflight;
mod signals;
mod subcommands;
mod system;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use retcd_config::{MemberConfig, ParsedArgs, ProgramAction};
use retcd_formats::EtcdVersion;
use retcd_telemetry::logs::{FATAL, ProcessLog};

use self::signals::Signals;
use self::subcommands::NonMemberCommand;
use crate::{Error, LocalMember};

const SUPPRESSED_LINES_INTERVAL: Duration = Duration::from_secs(10);
/// The advice for a setting that is not UTF-8. Such a setting is refused, because replacing its invalid bytes
/// could name another data dir, on which an empty member would start.
const NOT_UTF8_ADVICE: &str = "if it names a file, rename that or link to it";

pub fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    match NonMemberCommand::parse(&arguments) {
        Some(Ok(subcommand)) => return run_subcommand(subcommand),
        Some(Err(help)) if !help.use_stderr() => return print(&help.to_string()),
        Some(Err(error)) => return print_error(error, 1),
        None => {}
    }
    let arguments = match arguments.into_iter().map(OsString::into_string).collect::<Result<Vec<_>, _>>() {
        Ok(arguments) => arguments,
        Err(argument) => {
            return print_error(format_args!("the argument {argument:?} is not UTF-8; {NOT_UTF8_ADVICE}"), 2);
        }
    };
    let variables = match variables() {
        Ok(variables) => variables,
        Err(name) => {
            return print_error(format_args!("the value of {name} is not UTF-8; {NOT_UTF8_ADVICE}"), 1);
        }
    };
    let ParsedArgs { command, warnings } = match retcd_config::parse(&arguments, &variables) {
        Ok(parsed) => parsed,
        Err(error) => return print_error(&error, error.exit_code()),
    };
    match command {
        ProgramAction::Help => print(&retcd_config::help()),
        ProgramAction::Version => print(&version(&variables)),
        ProgramAction::Preflight(config) => preflight::run(&config, &warnings),
        ProgramAction::Serve(config) => run_logged(&config.clone(), async || {
            for warning in &warnings {
                tracing::warn!("{warning}");
            }
            crate::http::debug::show_command_line();
            run_member(*config).await
        }),
    }
}

/// Returns the environment variables that may hold settings. The error is the name of one that is not UTF-8.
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

fn run_subcommand(subcommand: NonMemberCommand) -> ExitCode {
    let mut config = MemberConfig::default();
    config.log_level = if subcommand.is_verbose() { "debug" } else { "info" }.to_owned();
    run_logged(&config, async || {
        let mut signals = Signals::new()?;
        tokio::select! {
            Err(failure) = subcommand.run() => Err(Error::refused(failure)),
            signal = signals.next() => Ok(signal),
        }
    })
}

/// Sets up the log and the runtime, runs `run`, and turns its result into the exit status. On success `run`
/// returns the signal that stopped it.
fn run_logged(config: &MemberConfig, run: impl AsyncFnOnce() -> Result<i32, Error>) -> ExitCode {
    let log = match ProcessLog::open(config) {
        Ok(log) => log,
        Err(cause) => return print_error(cause, 1),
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
        // A removed member exits with success, so that a service manager does not start it again.
        Err(error) if error.is_removal() => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

async fn report_suppressed_lines(log: ProcessLog) {
    loop {
        tokio::time::sleep(SUPPRESSED_LINES_INTERVAL).await;
        log.report_suppressed();
    }
}

/// Runs a member, and starts it again whenever it has ended in order to rejoin. Returns the signal that
/// stopped it.
async fn run_member(config: MemberConfig) -> Result<i32, Error> {
    let mut signals = Signals::new()?;
    loop {
        match run_member_once(config.clone(), &mut signals).await {
            Err(error) if error.needs_rejoin() => tracing::warn!(%error, "starting the member again"),
            ended => return ended,
        }
    }
}

/// Runs a member until it fails or a signal arrives, and then stops it. Returns the signal.
async fn run_member_once(config: MemberConfig, signals: &mut Signals) -> Result<i32, Error> {
    let mut member = tokio::select! {
        started = LocalMember::start(config) => started?,
        signal = signals.next() => return Ok(signal),
    };
    let serve = async {
        member.ready().await?;
        system::report_ready();
        Err(member.failure().await)
    };
    let ended: Result<i32, Error> = tokio::select! {
        failed = serve => failed,
        signal = signals.next() => Ok(signal),
    };
    if ended.is_ok() {
        tracing::info!("received signal; shutting down");
    }
    // A second signal ends the process without waiting for the stop. The WAL makes that safe.
    let stopped = tokio::select! {
        stopped = member.stop() => stopped,
        signal = signals.next() => return Ok(signal),
    };
    let signal = ended?;
    stopped?;
    tracing::info!("closed etcd server");
    Ok(signal)
}

/// The text of `--version`. Its first line is in etcd's form, because scripts read it.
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
    // A write error is ignored, since a reader that has closed the pipe has what it wanted.
    _ = std::io::stdout().write_all(text.as_bytes());
    ExitCode::SUCCESS
}

/// Reports an error on stderr, for use before the log is open.
fn print_error(cause: impl std::fmt::Display, exit_code: u8) -> ExitCode {
    _ = writeln!(std::io::stderr(), "{cause}");
    exit_code.into()
}
