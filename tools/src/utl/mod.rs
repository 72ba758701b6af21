//! `retcdutl`: commands that work on a member's files.

mod dump;

use std::ffi::OsString;

use clap::{Parser, Subcommand};

use crate::{Result, flags};

/// Works on the files of an etcd or retcd member.
#[derive(Parser)]
#[command(name = "retcdutl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// simple or json
    #[arg(short, long, global = true, default_value = "simple", value_name = "FORMAT")]
    write_out: String,
}

#[derive(Subcommand)]
enum Command {
    Dump(dump::Dump),
}

/// `args` begins with the program's name.
pub fn run(args: Vec<OsString>) -> Result {
    let cli: Cli = flags::parse(&args)?;
    match cli.command {
        Command::Dump(dump) => dump.run(&cli.write_out),
    }
}
