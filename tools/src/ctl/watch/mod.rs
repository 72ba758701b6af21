//! `watch`: its arguments, and the lines of its interactive mode.

mod follow;

use std::ffi::OsString;
use std::io::{self, BufRead, Read};

use clap::{Args, Parser};
use retcd_formats::etcdserverpb::WatchCreateRequest;
use tokio::sync::mpsc;

use self::follow::{Follower, Order, Subscription};
use super::connection::Connector;
use super::kv::key_range;
use super::print::Printer;
use crate::failure::warn;
use crate::{Exit, Result, flags};

pub(super) const VARIABLES: [&str; 2] = ["ETCDCTL_WATCH_KEY", "ETCDCTL_WATCH_RANGE_END"];
const LINE_BYTES_MAX: u64 = 2 << 20;

/// Prints the changes to a key, or to a range of keys, as they happen
#[derive(Args)]
pub(super) struct Watch {
    /// Read `watch ...` and `progress` lines from standard input
    #[arg(short, long, conflicts_with = "Target")]
    interactive: bool,
    #[command(flatten)]
    target: Target,
}

#[derive(Parser)]
#[command(name = "watch")]
struct Target {
    /// A key, or the start and the (excluded) end of a range
    #[arg(value_name = "KEY")]
    bounds: Vec<OsString>,
    /// Every key that begins with KEY
    #[arg(long)]
    prefix: bool,
    /// Begin with the changes of this revision
    #[arg(long, default_value_t = 0)]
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

impl Watch {
    pub async fn run(self, connector: &Connector, printer: Printer) -> Result {
        let (sender, orders) = mpsc::channel(1);
        let mut follower = Follower::new(printer, orders);
        if self.interactive {
            std::thread::spawn(move || while sender.blocking_send(next_order()).is_ok() {});
        } else {
            follower.add(self.target.subscription()?);
            drop(sender);
        }
        follower.run(connector).await
    }
}

impl Target {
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
        let (key, range_end) = key_range(&self.bounds, self.prefix, false)?;
        let Target { rev: start_revision, prev_kv, progress_notify, command, .. } = self;
        let request = WatchCreateRequest {
            key,
            range_end,
            start_revision,
            prev_kv,
            progress_notify,
            ..Default::default()
        };
        Ok(Subscription { request, command })
    }
}

fn next_order() -> Result<Order> {
    loop {
        let mut line = String::new();
        let unreadable = |cause: &dyn std::fmt::Display| {
            Exit::InvalidInput.because(format_args!("error reading watch request line: {cause}"))
        };
        io::stdin().lock().take(LINE_BYTES_MAX).read_line(&mut line).map_err(|cause| unreadable(&cause))?;
        if !line.ends_with('\n') {
            return Err(unreadable(&if line.len() as u64 == LINE_BYTES_MAX {
                "it is too long"
            } else {
                "EOF"
            }));
        }
        let words: Vec<OsString> =
            shlex::split(line.trim()).unwrap_or_default().into_iter().map(Into::into).collect();
        let cause = match words.first().and_then(|word| word.to_str()) {
            Some("progress") => return Ok(Order::Progress),
            Some("watch") => match flags::parse::<Target>(&words).and_then(Target::subscription) {
                Ok(subscription) => return Ok(Order::Watch(subscription)),
                Err(failure) => failure.message,
            },
            _ => "expected watch or progress".into(),
        };
        warn(format_args!("Invalid command {} ({cause})", line.trim_end()));
    }
}
