//! The `lock` and `elect` commands. Each holds its claim through a session, whose lease is revoked when the
//! command ends.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, ExitCode, Stdio};

use clap::Args;
use retcd_client::pb::RangeResponse;
use retcd_client::recipes::{Election, Guard, Mutex, Session};
use retcd_client::{Client, Error, Get};
use retcd_config::parse_integer;

use super::Context;
use super::terminal::catch_interrupt;
use crate::failure::warn;
use crate::{Exit, Failure, Result};

const ELECTION_TTL_SECS: i64 = 60;

/// Waits for a lock, and holds it until interrupted or until a command has run
#[derive(Args)]
pub(super) struct Lock {
    name: OsString,
    /// Run with ETCD_LOCK_KEY and ETCD_LOCK_REV set. Put -- before one that has flags
    command: Vec<OsString>,
    /// The seconds for which the lock outlives this process
    #[arg(long, default_value_t = 10, value_parser = parse_integer::<i64>)]
    ttl: i64,
}

/// Stands in an election and leads until interrupted, or follows its leaders
#[derive(Args)]
pub(super) struct Elect {
    name: OsString,
    /// The value to publish as the leader
    proposal: Option<OsString>,
    /// Only print each leader
    #[arg(short, long)]
    listen: bool,
}

impl Lock {
    pub async fn run(self, context: &Context) -> Result<ExitCode> {
        in_session(context, self.ttl, async |session| {
            let mut interrupted = catch_interrupt()?;
            let mutex = Mutex::new(session, self.name.as_bytes());
            let guard = tokio::select! {
                guard = mutex.lock() => guard?,
                () = &mut interrupted => return Err(gave_up()),
            };
            let held = own_key(context, session.client(), &guard).await?;
            if let Some((program, args)) = self.command.split_first() {
                let mut command = Command::new(program);
                command.args(args).stdin(Stdio::null()).env("ETCD_LOCK_KEY", OsStr::from_bytes(guard.key()));
                command.env("ETCD_LOCK_REV", held.header.unwrap_or_default().revision.to_string());
                return run_holding(session, command).await;
            }
            context.printer.get(&held)?;
            tokio::select! {
                () = interrupted => Ok(ExitCode::SUCCESS),
                () = session.expired() => Err(Exit::Error.because("session expired")),
            }
        })
        .await
    }
}

impl Elect {
    pub async fn run(self, context: &Context) -> Result {
        match (&self.proposal, self.listen) {
            (None, true) => self.observe(context).await,
            (Some(proposal), false) => self.campaign(context, proposal).await,
            _ => Err(Exit::BadArguments.because("give either a proposal or --listen")),
        }
    }

    async fn observe(&self, context: &Context) -> Result {
        let client = context.untimed_client().await?;
        let mut leaders = Election::new(&client, self.name.as_bytes()).observe();
        let mut interrupted = catch_interrupt()?;
        let mut print_next = async || {
            let kvs = Vec::from_iter(leaders.message().await?);
            let header = client.send(Get::new(self.name.as_bytes()).serializable().count_only()).await.ok();
            context.printer.get(&RangeResponse {
                header: header.and_then(|read| read.header),
                kvs,
                ..Default::default()
            })
        };
        loop {
            tokio::select! {
                printed = print_next() => printed?,
                () = &mut interrupted => return Ok(()),
            }
        }
    }

    async fn campaign(&self, context: &Context, proposal: &OsStr) -> Result {
        in_session(context, ELECTION_TTL_SECS, async |session| {
            let election = Election::new(session.client(), self.name.as_bytes());
            let mut interrupted = catch_interrupt()?;
            let leadership = tokio::select! {
                leadership = election.campaign(session, proposal.as_bytes()) => leadership?,
                () = &mut interrupted => return Err(gave_up()),
            };
            let held = own_key(context, session.client(), leadership.guard()).await?;
            context.printer.get(&held)?;
            tokio::select! {
                () = interrupted => Ok(()),
                cause = leadership.lost() => Err(Exit::Error.because(format_args!("elect: no longer the leader: {cause}"))),
            }
        })
        .await
    }
}

/// Runs `work` in a new session, and revokes the lease however `work` ends, so that the next in line need not
/// wait for it to expire.
async fn in_session<T>(
    context: &Context,
    ttl_secs: i64,
    work: impl AsyncFnOnce(&Session) -> Result<T>,
) -> Result<T> {
    let session = Session::new(&context.untimed_client().await?, ttl_secs).await?;
    let outcome = work(&session).await;
    let closed = tokio::time::timeout(context.connector.timeout(), session.close()).await;
    if !matches!(closed, Ok(Ok(()))) {
        warn("Warning: the lease could not be revoked, so others must wait until it expires");
    }
    outcome
}

/// Reads the key that holds the lock or the leadership, and fails if it is gone.
async fn own_key(context: &Context, client: &Client, guard: &Guard) -> Result<RangeResponse> {
    let found = client.with_timeout(context.connector.timeout()).get(guard.key()).await?;
    if found.kvs.is_empty() { Err(Error::ClaimLost.into()) } else { Ok(found) }
}

/// Runs the command, and returns its exit code. The lock is kept through interrupts, for as long as the
/// command runs.
async fn run_holding(session: &Session, mut command: Command) -> Result<ExitCode> {
    let program = command.get_program().to_owned();
    let mut running = tokio::task::spawn_blocking(move || command.status());
    let ended = tokio::select! {
        ended = &mut running => ended,
        () = session.expired() => {
            warn("Warning: the session expired, so the command no longer holds the lock");
            running.await
        }
    };
    let status = ended.map_err(std::io::Error::other).flatten();
    let status =
        status.map_err(|cause| Exit::Error.because(format_args!("cannot run {program:?}: {cause}")))?;
    if !status.success() {
        warn(format_args!("Error: {status}"));
    }
    Ok(status.code().map_or(u8::MAX, |code| code as u8).into())
}

fn gave_up() -> Failure {
    Exit::Error.because("interrupted while waiting")
}
