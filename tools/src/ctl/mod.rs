//! `retcdctl`: etcdctl's commands.

mod connection;
mod kv;
mod print;
mod watch;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use self::connection::Connector;
use self::print::Printer;
use crate::{Exit, Result, flags};

/// Reads and writes the keys of an etcd or retcd cluster.
///
/// Each flag listed here is also a variable: --dial-timeout is ETCDCTL_DIAL_TIMEOUT.
#[derive(Parser)]
#[command(name = "retcdctl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// simple, json, fields or protobuf
    #[arg(short, long, global = true, default_value = "simple", value_name = "FORMAT")]
    write_out: String,
    /// Print keys and values (simple) or ids (fields) in hex
    #[arg(long, global = true)]
    hex: bool,
    #[command(flatten)]
    connector: Connector,
}

#[derive(Subcommand)]
enum Command {
    Put(kv::Put),
    Get(kv::Get),
    Del(kv::Del),
    Watch(watch::Watch),
}

/// `args` begins with the program's name.
pub fn run(args: Vec<OsString>) -> Result {
    let cli: Cli = flags::parse_with_variables(args, "ETCDCTL_", &watch::VARIABLES)?;
    let printer = Printer::new(&cli.write_out, cli.hex)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| Exit::Error.because(cause))?;
    let connector = cli.connector.prepare()?;
    let outcome = runtime.block_on(async {
        match cli.command {
            Command::Put(put) => put.run(&connector, printer).await,
            Command::Get(get) => get.run(&connector, printer).await,
            Command::Del(del) => del.run(&connector, printer).await,
            Command::Watch(watch) => watch.run(&connector, printer).await,
        }
    });
    // Dropping it would wait for a name lookup that has outlived its timeout.
    runtime.shutdown_background();
    outcome
}
