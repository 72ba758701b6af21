//! The `watch` command. In interactive mode it reads `watch` and `progress` lines from standard input, and
//! follows all the watches at once.

use std::ffi::OsString;
use std::process::{Command, Stdio};

use clap::{Args, Parser};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use retcd_client::pb::{Event, WatchResponse};
use retcd_client::{self as client, Client, Error, Watcher};
use retcd_config::parse_integer;
use tokio::sync::{mpsc, watch};

use super::print::Printer;
use super::terminal::typed_line;
use super::{Context, args};
use crate::failure::warn;
use crate::quote::{Quoted, words};
use crate::{Exit, Result, flags};

/// The variables that can give the key and the end of the range, in place of arguments.
pub(super) const VARIABLES: [&str; 2] = ["ETCDCTL_WATCH_KEY", "ETCDCTL_WATCH_RANGE_END"];

/// Prints the changes to a key, or to a range of keys, as they happen
#[derive(Args)]
pub(super) struct Watch {
    /// Read `watch ...` and `progress` lines from standard input
    #[arg(short, long, conflicts_with = "WatchArgs")]
    interactive: bool,
    #[command(flatten)]
    target: WatchArgs,
}

#[derive(Parser)]
#[command(name = "watch")]
struct WatchArgs {
    /// A key, or the start and the (excluded) end of a range
    #[arg(value_name = "KEY")]
    bounds: Vec<OsString>,
    /// Every key that begins with KEY
    #[arg(long)]
    prefix: bool,
    /// Begin with the changes of this revision
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
    rev: i64,
    /// Also print what each key held before
    #[arg(long)]
    prev_kv: bool,
    /// Print the revision now and then while nothing changes
    #[arg(long)]
    progress_notify: bool,
    /// Run for each change, with ETCD_WATCH_REVISION, _EVENT_TYPE, _KEY and _VALUE set
    #[arg(last = true)]
    command: Vec<OsString>,
}

/// A watch to open, and the command to run for each of its events.
struct Subscription {
    watch: client::Watch,
    command: Vec<OsString>,
}

/// What one line of the interactive mode asks for.
enum InteractiveRequest {
    Watch(Subscription),
    Progress,
}

impl Watch {
    pub async fn run(self, context: &Context) -> Result {
        let progress_wanted = watch::Sender::new(());
        let printer = context.printer;
        if !self.interactive {
            let subscription = self.target.subscription()?;
            subscription
                .follow(&context.untimed_client().await?, printer, progress_wanted.subscribe())
                .await?;
            return Err(Exit::Interrupted.because("watch is canceled by the server"));
        }
        let (sender, mut requests) = mpsc::channel(1);
        // Reading standard input blocks, so it has a thread of its own.
        std::thread::spawn(move || {
            loop {
                let request = next_request();
                if sender.blocking_send(request).is_err() {
                    break;
                }
            }
        });
        let client = context.untimed_client().await?;
        let mut following = FuturesUnordered::new();
        loop {
            tokio::select! {
                Some(request) = requests.recv() => match request? {
                    InteractiveRequest::Watch(asked) => following.push(asked.follow(&client, printer, progress_wanted.subscribe())),
                    InteractiveRequest::Progress => progress_wanted.send_replace(()),
                },
                Some(ended) = following.next() => ended?,
            }
        }
    }
}

impl WatchArgs {
    fn subscription(mut self) -> Result<Subscription> {
        let misuse = |message| Err(Exit::BadArguments.because(message));
        match VARIABLES.map(|name| std::env::var_os(name).filter(|value| !value.is_empty())) {
            [None, None] => {}
            [None, Some(_)] => return misuse("ETCDCTL_WATCH_RANGE_END needs ETCDCTL_WATCH_KEY"),
            [Some(_), _] if !self.bounds.is_empty() => {
                return misuse("give a key or ETCDCTL_WATCH_KEY, not both");
            }
            bounds => self.bounds.extend(bounds.into_iter().flatten()),
        }
        let from_key = false;
        let mut watch =
            client::Watch::new(args::select(&self.bounds, self.prefix, from_key)?).start_revision(self.rev);
        if self.prev_kv {
            watch = watch.prev_kv();
        }
        if self.progress_notify {
            watch = watch.progress_notify();
        }
        Ok(Subscription { watch, command: self.command })
    }
}

impl Subscription {
    /// Opens the watch and prints its responses, until the member cancels it.
    async fn follow(
        self,
        client: &Client,
        printer: Printer,
        mut progress_wanted: watch::Receiver<()>,
    ) -> Result {
        let mut watcher: Watcher = match client.watch(self.watch).await {
            Ok(watcher) => watcher,
            Err(error) => return report_end(error, printer),
        };
        loop {
            tokio::select! {
                Ok(()) = progress_wanted.changed() => watcher.request_progress(),
                answer = watcher.message() => match answer {
                    Ok(answer) => {
                        printer.watch(&answer)?;
                        let revision = answer.header.unwrap_or_default().revision;
                        for event in &answer.events {
                            run_command(&self.command, revision, event)?;
                        }
                    }
                    Err(error) => return report_end(error, printer),
                },
            }
        }
    }
}

/// Prints a watch's cancellation as etcdctl does. Any other error is returned.
fn report_end(error: Error, printer: Printer) -> Result {
    let known_reason = error.refusal().map(|refusal| refusal.to_string());
    let Error::WatchCanceled(last) = error else { return Err(error.into()) };
    warn(format_args!("watch was canceled ({})", known_reason.as_ref().unwrap_or(&last.cancel_reason)));
    // Of a watch that was refused outright, etcdctl shows nothing more.
    let shown = if last.created { WatchResponse::default() } else { *last };
    printer.watch(&WatchResponse { header: Some(shown.header.unwrap_or_default()), canceled: true, ..shown })
}

/// Reads lines until one is valid, and warns of each that is not.
fn next_request() -> Result<InteractiveRequest> {
    loop {
        let line = typed_line("watch request line")?;
        let words = words(&line).unwrap_or_default();
        let cause = match words.first().and_then(|word| word.to_str()) {
            Some("progress") => return Ok(InteractiveRequest::Progress),
            Some("watch") => match flags::parse::<WatchArgs>(&words).and_then(WatchArgs::subscription) {
                Ok(subscription) => return Ok(InteractiveRequest::Watch(subscription)),
                Err(failure) => failure.message,
            },
            _ => "expected watch or progress".into(),
        };
        warn(format_args!("Invalid command {} ({cause})", String::from_utf8_lossy(&line)));
    }
}

fn run_command(command: &[OsString], revision: i64, event: &Event) -> Result {
    let Some((program, args)) = command.split_first() else { return Ok(()) };
    let pair = event.kv.clone().unwrap_or_default();
    let status = Command::new(program)
        .args(args)
        .stdin(Stdio::null())
        .env("ETCD_WATCH_REVISION", revision.to_string())
        .env("ETCD_WATCH_EVENT_TYPE", format!("{:?}", event.r#type().as_str_name()))
        .env("ETCD_WATCH_KEY", Quoted(&pair.key).to_string())
        .env("ETCD_WATCH_VALUE", Quoted(&pair.value).to_string())
        .status();
    match status {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(Exit::Error.because(format_args!("the command {command:?} ended with {status}"))),
        Err(cause) => Err(Exit::Error.because(format_args!("cannot run {command:?}: {cause}"))),
    }
}
