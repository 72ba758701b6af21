//! `retcdctl`, which has etcdctl's commands and adds `doctor`, `space`, `import` and `bench`. This module
//! parses the command line, starts a runtime, and hands each command a `Context` with the connection settings
//! and the printer.

// What the commands share.
mod args;
mod connection;
mod forecast;
mod load;
mod log;
mod member_arg;
mod member_status;
mod metrics;
mod print;
mod terminal;

mod about;
mod accounts;
mod bench;
mod check;
mod doctor;
mod endpoint;
mod import;
mod kv;
mod lease;
mod lock;
mod maintenance;
mod member;
mod mirror;
mod offline;
mod snapshot;
mod space;
mod txn;
mod watch;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use retcd_client::Client;
use tokio::runtime;

use self::connection::ConnectionFlags;
pub use self::doctor::DoctorRemedy;
use self::print::Printer;
pub use self::txn::is_txn_line;
use crate::{Exit, Result, conclude, flags};

/// Talks to an etcd or retcd cluster.
///
/// Each flag listed here is also a variable: --dial-timeout is ETCDCTL_DIAL_TIMEOUT.
#[derive(Parser)]
#[command(name = "retcdctl", version)]
struct CtlCli {
    #[command(subcommand)]
    command: CtlCommand,
    /// simple, json, fields, protobuf or table
    #[arg(short, long, global = true, default_value = "simple", value_name = "FORMAT")]
    write_out: String,
    /// Print keys and values (simple) or ids (fields, and json of members) in hex
    #[arg(long, global = true)]
    hex: bool,
    /// Report connections and retries on standard error
    #[arg(long, global = true)]
    debug: bool,
    #[command(flatten)]
    connector: ConnectionFlags,
}

#[derive(Subcommand)]
enum CtlCommand {
    Put(kv::Put),
    Get(kv::Get),
    Del(kv::Del),
    Txn(txn::Txn),
    Watch(watch::Watch),
    Compaction(kv::Compaction),
    #[command(subcommand)]
    Lease(lease::Lease),
    Lock(lock::Lock),
    Elect(lock::Elect),
    #[command(subcommand)]
    Member(member::Member),
    Endpoint(endpoint::Endpoint),
    #[command(subcommand)]
    Alarm(maintenance::Alarm),
    Defrag(maintenance::Defrag),
    #[command(subcommand)]
    Space(space::Space),
    Doctor(doctor::Doctor),
    MoveLeader(maintenance::MoveLeader),
    #[command(subcommand)]
    Downgrade(maintenance::Downgrade),
    #[command(subcommand)]
    Snapshot(snapshot::Snapshot),
    #[command(subcommand)]
    Auth(accounts::Auth),
    #[command(subcommand)]
    User(accounts::User),
    #[command(subcommand)]
    Role(accounts::Role),
    MakeMirror(mirror::MakeMirror),
    Import(import::Import),
    #[command(subcommand)]
    Check(check::LoadCheck),
    Bench(bench::Bench),
    #[command(flatten)]
    About(about::About),
}

/// What the global flags give each command.
struct Context {
    connector: ConnectionFlags,
    printer: Printer,
}

impl Context {
    /// A client with connections of its own, whose calls end with the command timeout.
    fn client(&self) -> Result<Client> {
        self.connector.client()
    }

    /// A client for a command that runs until it is stopped. Connecting can time out, but its calls cannot.
    async fn untimed_client(&self) -> Result<Client> {
        let connected = self.connector.builder().connect().await;
        Ok(connected?.with_timeout(None))
    }
}

/// Runs `retcdctl`, and reports any failure on standard error. `args` begins with the program's name.
pub fn main(args: Vec<OsString>) -> ExitCode {
    run(args).unwrap_or_else(|failure| conclude(Err(failure)))
}

fn run(args: Vec<OsString>) -> Result<ExitCode> {
    crate::signals::ignore_harmless()?;
    let program = args.first().cloned().unwrap_or_default();
    let CtlCli { command, write_out, hex, debug, connector } =
        flags::parse_with_variables(&args, "ETCDCTL_", &watch::VARIABLES, CtlCli::needs_cluster)?;
    if let CtlCommand::About(about) = command {
        return about.run(program.as_ref()).map(|()| ExitCode::SUCCESS);
    }
    if let Some(args) = offline::utl_args(&command, &write_out) {
        return offline::run(args).map(|()| ExitCode::SUCCESS);
    }
    log::install(debug);
    let context = Context { printer: Printer::new(&write_out, hex)?, connector: connector.prepare()? };
    let mut runtime = match command {
        CtlCommand::Bench(_) | CtlCommand::Check(_) => runtime::Builder::new_multi_thread(),
        _ => runtime::Builder::new_current_thread(),
    };
    let runtime = runtime.enable_all().build().map_err(|cause| Exit::Error.because(cause))?;
    let outcome = runtime.block_on(command.run(&context));
    // Dropping the runtime would wait for a name lookup that has outlived its timeout.
    runtime.shutdown_background();
    outcome
}

impl CtlCli {
    /// Whether the command talks to a cluster. As in etcdctl, only such a command reads the `ETCDCTL_`
    /// variables, which scripts export for all commands.
    fn needs_cluster(&self) -> bool {
        !matches!(self.command, CtlCommand::About(_))
            && offline::utl_args(&self.command, &self.write_out).is_none()
    }
}

impl CtlCommand {
    async fn run(self, context: &Context) -> Result<ExitCode> {
        match self {
            CtlCommand::Lock(command) => return command.run(context).await,
            CtlCommand::Put(command) => command.run(context).await,
            CtlCommand::Get(command) => command.run(context).await,
            CtlCommand::Del(command) => command.run(context).await,
            CtlCommand::Txn(command) => command.run(context).await,
            CtlCommand::Watch(command) => command.run(context).await,
            CtlCommand::Compaction(command) => command.run(context).await,
            CtlCommand::Lease(command) => command.run(context).await,
            CtlCommand::Elect(command) => command.run(context).await,
            CtlCommand::Member(command) => command.run(context).await,
            CtlCommand::Endpoint(command) => command.run(context).await,
            CtlCommand::Alarm(command) => command.run(context).await,
            CtlCommand::Defrag(command) => command.run(context).await,
            CtlCommand::Space(command) => command.run(context).await,
            CtlCommand::Doctor(command) => command.run(context).await,
            CtlCommand::MoveLeader(command) => command.run(context).await,
            CtlCommand::Downgrade(command) => command.run(context).await,
            CtlCommand::Snapshot(snapshot::Snapshot::Save(command)) => command.run(context).await,
            CtlCommand::Auth(command) => command.run(context).await,
            CtlCommand::User(command) => command.run(context).await,
            CtlCommand::Role(command) => command.run(context).await,
            CtlCommand::MakeMirror(command) => command.run(context).await,
            CtlCommand::Import(command) => command.run(context).await,
            CtlCommand::Check(command) => command.run(context).await,
            CtlCommand::Bench(command) => command.run(context).await,
            CtlCommand::About(_) | CtlCommand::Snapshot(_) => {
                unreachable!("these need no cluster, and have run")
            }
        }
        .map(|()| ExitCode::SUCCESS)
    }
}
