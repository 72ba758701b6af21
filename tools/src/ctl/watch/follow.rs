//! Keeps watches going across lost connections, without losing or repeating an event.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::process::{Command, Stdio};

use retcd_formats::Refusal;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::{WatchCreateRequest, WatchProgressRequest, WatchRequest, WatchResponse};
use retcd_formats::mvccpb::Event;
use tokio::sync::mpsc;
use tonic::metadata::MetadataValue;
use tonic::{Code, Status};

use crate::ctl::connection::{Connection, Connector, RETRY_PAUSE};
use crate::ctl::print::Printer;
use crate::failure::warn;
use crate::quote::Quoted;
use crate::{Exit, Failure, Result};

/// Marks an answer that is for all watches, or that refuses one before it has an id.
const NO_WATCH: i64 = -1;

pub(super) struct Subscription {
    /// Its start revision is kept at the first one not yet printed.
    pub request: WatchCreateRequest,
    pub command: Vec<OsString>,
}

pub(super) enum Order {
    Watch(Subscription),
    Progress,
}

pub(super) struct Follower {
    printer: Printer,
    /// Closed from the start unless the mode is interactive.
    orders: mpsc::Receiver<Result<Order>>,
    subscriptions: BTreeMap<i64, Subscription>,
    last_id: i64,
    /// Asked for on this connection and not yet answered, oldest first.
    unconfirmed: VecDeque<i64>,
    is_outage_reported: bool,
}

impl Follower {
    pub fn new(printer: Printer, orders: mpsc::Receiver<Result<Order>>) -> Follower {
        let (subscriptions, unconfirmed) = Default::default();
        Follower { printer, orders, subscriptions, last_id: 0, unconfirmed, is_outage_reported: false }
    }

    pub fn add(&mut self, mut subscription: Subscription) -> WatchCreateRequest {
        self.last_id += 1;
        subscription.request.watch_id = self.last_id;
        self.subscriptions.entry(self.last_id).or_insert(subscription).request.clone()
    }

    /// Ends only in failure: a watch has no natural end.
    pub async fn run(mut self, connector: &Connector) -> Result {
        loop {
            let outage = match connector.dial().await {
                Ok(channel) => match self.follow(connector.log_in(channel).await?).await? {
                    status if is_transient(&status) => format!("lost the connection: {}", status.message()),
                    status => {
                        warn(format_args!("watch was canceled ({})", status.message()));
                        return Err(canceled());
                    }
                },
                Err(cause) => cause,
            };
            if !std::mem::replace(&mut self.is_outage_reported, true) {
                warn(format_args!("Warning: {outage}; trying again until interrupted"));
            }
            tokio::select! {
                () = tokio::time::sleep(RETRY_PAUSE) => {}
                Some(order) = self.orders.recv() => match order? {
                    Order::Watch(subscription) => drop(self.add(subscription)),
                    Order::Progress => warn("Warning: there is no member to ask for its progress"),
                },
            }
        }
    }

    /// Returns what ended the stream.
    async fn follow(&mut self, member: Connection) -> Result<Status> {
        // It holds no more than a request for each subscription or typed line.
        let (sender, mut outbox) = mpsc::unbounded_channel();
        let send = |request| drop(sender.send(WatchRequest { request_union: Some(request) }));
        self.unconfirmed = self.subscriptions.keys().copied().collect();
        self.subscriptions
            .values()
            .for_each(|known| send(RequestUnion::CreateRequest(known.request.clone())));

        let mut request = member.request(futures_util::stream::poll_fn(move |cx| outbox.poll_recv(cx)));
        // A member cut off from its cluster would otherwise look like a quiet one.
        request.metadata_mut().insert("hasleader", MetadataValue::from_static("true"));
        // etcd sends no headers before its first answer, so orders must flow while the call opens.
        let mut client = member.watch();
        let mut opening = Box::pin(client.watch(request));
        let mut answers = None::<tonic::Streaming<WatchResponse>>;
        loop {
            tokio::select! {
                opened = &mut opening, if answers.is_none() => match opened {
                    Ok(stream) => answers = Some(stream.into_inner()),
                    Err(status) => return Ok(status),
                },
                Some(answer) = async { Some(answers.as_mut()?.message().await) } => match answer {
                    Ok(Some(answer)) => self.take(answer)?,
                    Ok(None) => return Ok(Status::unavailable("the member ended the stream")),
                    Err(status) => return Ok(status),
                },
                Some(order) = self.orders.recv() => match order? {
                    Order::Progress => send(RequestUnion::ProgressRequest(WatchProgressRequest {})),
                    Order::Watch(subscription) => {
                        send(RequestUnion::CreateRequest(self.add(subscription)));
                        self.unconfirmed.push_back(self.last_id);
                    }
                },
            }
        }
    }

    fn take(&mut self, mut answer: WatchResponse) -> Result {
        self.is_outage_reported = false;
        if answer.created {
            answer.watch_id = self.unconfirmed.pop_front().unwrap_or(NO_WATCH);
        }
        if answer.canceled || answer.compact_revision != 0 {
            return self.end(answer);
        }
        let revision = answer.header.unwrap_or_default().revision;
        for (id, Subscription { request, command }) in &mut self.subscriptions {
            if *id != answer.watch_id && (answer.watch_id != NO_WATCH || self.unconfirmed.contains(id)) {
                continue;
            }
            if answer.created && request.start_revision != 0 {
                continue;
            }
            let newest = answer.events.last().and_then(|event| event.kv.as_ref());
            let seen = newest.map_or(revision, |pair| pair.mod_revision);
            request.start_revision = request.start_revision.max(seen.saturating_add(1));
            if !answer.created {
                self.printer.watch(&answer)?;
                answer.events.iter().try_for_each(|event| run_command(command, revision, event))?;
            }
        }
        Ok(())
    }

    fn end(&mut self, answer: WatchResponse) -> Result {
        self.subscriptions.remove(&answer.watch_id);
        let reason = match answer.compact_revision {
            0 => answer.cancel_reason.clone(),
            _ => Refusal::Compacted.to_string(),
        };
        warn(format_args!("watch was canceled ({reason})"));
        // Of a watch that was refused outright, etcdctl shows nothing more.
        let shown = if answer.created { WatchResponse::default() } else { answer };
        self.printer.watch(&WatchResponse {
            header: shown.header.or(Some(Default::default())),
            canceled: true,
            ..shown
        })?;
        if self.subscriptions.is_empty() && self.orders.is_closed() { Err(canceled()) } else { Ok(()) }
    }
}

fn canceled() -> Failure {
    Exit::Interrupted.because("watch is canceled by the server")
}

fn is_transient(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Internal | Code::Cancelled)
        && status.message() != Refusal::NoLeader.to_string()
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
