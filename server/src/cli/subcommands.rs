//! The subcommands that run something other than a member: the TCP gateway, the gRPC proxy and the discovery
//! service.

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use futures_util::FutureExt;
use retcd_config::{commands_first, in_go_syntax, surplus_warnings};
use retcd_proxy::{Gateway, GrpcProxy};

use super::discovery_service::DiscoveryService;
use super::system::report_ready;

#[derive(Parser)]
#[command(name = "retcd")]
pub enum NonMemberCommand {
    /// A TCP gateway to a cluster
    #[command(subcommand)]
    Gateway(StartCommand<Gateway>),
    /// A gRPC proxy for a cluster
    #[command(subcommand)]
    GrpcProxy(StartCommand<GrpcProxy>),
    DiscoveryService(Box<DiscoveryService>),
}

#[derive(Subcommand)]
pub enum StartCommand<T: Args> {
    /// Runs it
    #[command(arg = retcd_config::surplus_operands())]
    Start(Box<T>),
}

impl NonMemberCommand {
    /// Parses the arguments after the program's name. Returns `None` if they do not begin with a subcommand,
    /// and so are a member's flags.
    pub fn parse(arguments: &[OsString]) -> Option<Result<NonMemberCommand, clap::Error>> {
        let command = in_go_syntax(NonMemberCommand::command())
            .no_binary_name(true)
            .bin_name("retcd")
            .args_override_self(true);
        command.find_subcommand(arguments.first()?)?;
        let (_, arguments) = commands_first(&command, arguments);
        Some(command.try_get_matches_from(arguments).and_then(|matches| {
            for warning in surplus_warnings(&matches) {
                _ = writeln!(io::stderr(), "{warning}");
            }
            NonMemberCommand::from_arg_matches(&matches)
        }))
    }

    pub fn is_verbose(&self) -> bool {
        matches!(self, NonMemberCommand::GrpcProxy(StartCommand::Start(proxy)) if proxy.debug)
    }

    /// Serves until it fails. The future may be dropped at any time without losing anything.
    pub async fn run(self) -> io::Result<()> {
        match self {
            NonMemberCommand::Gateway(StartCommand::Start(gateway)) => gateway.run(report_ready).await,
            NonMemberCommand::GrpcProxy(StartCommand::Start(proxy)) => {
                proxy.run(|uri| crate::http::profile::handle(uri).boxed(), report_ready).await
            }
            NonMemberCommand::DiscoveryService(service) => service.run().await,
        }
    }
}
