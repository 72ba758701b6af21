//! The `make-mirror` command. It copies a prefix to another cluster as of one revision, and then follows the
//! changes from the next revision on.

use std::cell::Cell;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use clap::Args;
use prost::Message;
use retcd_client::pb::event::EventType;
use retcd_client::pb::{Event, RequestOp, TxnRequest};
use retcd_client::{Client, Delete, Get, Keys, Put, Watch};
use retcd_config::parse_integer;

use super::connection::AccessFlags;
use super::{Context, print};
use crate::{Exit, Result};

const PAGE_KEYS: i64 = 1000;
/// The most bytes in one transaction, well within the request size that a member accepts by default.
const TXN_BYTES_MAX: usize = 1 << 20;
const REPORT_INTERVAL: Duration = Duration::from_secs(30);

/// Copies keys to another cluster, and then each change, until interrupted. Leases are not copied
#[derive(Args)]
pub(super) struct MakeMirror {
    /// An endpoint of the other cluster
    destination: String,
    /// Only the keys that begin with this
    #[arg(long, default_value = "")]
    prefix: OsString,
    /// Skip the first copy, and begin with the changes of this revision
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
    rev: i64,
    /// Write the keys with this in place of --prefix
    #[arg(long, default_value = "")]
    dest_prefix: OsString,
    /// Write the keys without --prefix
    #[arg(long)]
    no_dest_prefix: bool,
    /// The most changes in one transaction; 0 is no limit
    #[arg(long, default_value = "128", value_parser = parse_integer::<usize>, value_name = "N")]
    max_txn_ops: usize,
    /// As --cacert, for the destination
    #[arg(long, value_name = "FILE")]
    dest_cacert: Option<String>,
    /// As --cert, for the destination
    #[arg(long, value_name = "FILE")]
    dest_cert: Option<String>,
    /// As --key, for the destination
    #[arg(long, value_name = "FILE")]
    dest_key: Option<String>,
    /// As --insecure-transport, for the destination
    #[arg(long, default_value = "true")]
    dest_insecure_transport: bool,
    /// As --user, for the destination
    #[arg(long, value_name = "NAME")]
    dest_user: Option<String>,
    /// As --password, for the destination
    #[arg(long, value_name = "PASSWORD")]
    dest_password: Option<String>,
}

struct Mirror<'a> {
    flags: &'a MakeMirror,
    source: Client,
    destination: Client,
    written: Cell<usize>,
}

impl MakeMirror {
    pub async fn run(self, context: &Context) -> Result {
        if self.no_dest_prefix && !self.dest_prefix.is_empty() {
            return Err(Exit::BadArguments.because("--dest-prefix and --no-dest-prefix exclude each other"));
        }
        // Unlike the global flags for files, etcdctl lets these be empty.
        let file = |name: &Option<String>| name.clone().filter(|name| !name.is_empty());
        let access = AccessFlags {
            ca_file: file(&self.dest_cacert),
            cert_file: file(&self.dest_cert),
            key_file: file(&self.dest_key),
            insecure_transport: self.dest_insecure_transport,
            login_name: self.dest_user.clone(),
            login_password: self.dest_password.clone(),
            ..AccessFlags::default()
        };
        let endpoints = std::slice::from_ref(&self.destination);
        let destination =
            context.connector.builder_for(endpoints, &access.complete("Destination Password: ")?);
        let source = context.untimed_client().await?;
        let destination = destination.connect().await?.with_timeout(None);
        let mirror = Mirror { flags: &self, source, destination, written: Cell::new(0) };
        let report = async {
            loop {
                tokio::time::sleep(REPORT_INTERVAL).await;
                print::line(mirror.written.get())?;
            }
        };
        tokio::select! {
            failed = mirror.run() => failed,
            failed = report => failed,
        }
    }
}

impl Mirror<'_> {
    async fn run(&self) -> Result {
        let keys = Keys::prefix(self.flags.prefix.as_bytes());
        let start = if self.flags.rev > 1 { self.flags.rev } else { self.copy(keys.clone()).await? + 1 };
        let mut changes = self.source.watch(Watch::new(keys).start_revision(start)).await?;
        let revision = |event: &Event| event.kv.as_ref().map(|pair| pair.mod_revision);
        loop {
            // What changed together is written together, as far as the limits allow.
            for together in changes.message().await?.events.chunk_by(|a, b| revision(a) == revision(b)) {
                let steps = together.iter().flat_map(|event| {
                    event.kv.iter().map(|pair| match event.r#type() {
                        EventType::Put => Put::new(self.rename(&pair.key), &pair.value).into(),
                        EventType::Delete => Delete::new(self.rename(&pair.key)).into(),
                    })
                });
                self.write(steps).await?;
            }
        }
    }

    /// Copies the keys page by page, all as of one revision, and returns that revision.
    async fn copy(&self, keys: Keys) -> Result<i64> {
        let (mut start, end) = keys.into_bounds();
        let mut revision = 0;
        loop {
            let page = self
                .source
                .send(Get::new(Keys::between(&start, &end)).revision(revision).limit(PAGE_KEYS))
                .await?;
            if revision == 0 {
                revision = page.header.unwrap_or_default().revision;
            }
            self.write(page.kvs.iter().map(|pair| Put::new(self.rename(&pair.key), &pair.value).into()))
                .await?;
            match page.kvs.last() {
                Some(last) if page.more => start = [&last.key, &b"\0"[..]].concat().into(),
                _ => return Ok(revision),
            }
        }
    }

    /// Writes the steps in order, in as few transactions as the limits on size and operations allow.
    async fn write(&self, steps: impl Iterator<Item = RequestOp>) -> Result {
        let mut steps = steps.peekable();
        while let Some(first) = steps.next() {
            let mut bytes = first.encoded_len();
            let mut success = vec![first];
            while (self.flags.max_txn_ops == 0 || success.len() < self.flags.max_txn_ops)
                && let Some(step) = steps.next_if(|step| bytes + step.encoded_len() <= TXN_BYTES_MAX)
            {
                bytes += step.encoded_len();
                success.push(step);
            }
            let count = success.len();
            self.destination.send(TxnRequest { success, ..Default::default() }).await?;
            self.written.update(|written| written + count);
        }
        Ok(())
    }

    /// The key's name in the destination.
    fn rename(&self, key: &[u8]) -> Vec<u8> {
        let MakeMirror { prefix, dest_prefix, no_dest_prefix, .. } = self.flags;
        match key.strip_prefix(prefix.as_bytes()) {
            Some(rest) if *no_dest_prefix || !dest_prefix.is_empty() => {
                [dest_prefix.as_bytes(), rest].concat()
            }
            _ => key.to_vec(),
        }
    }
}
