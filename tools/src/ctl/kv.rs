//! The `put`, `get`, `del` and `compaction` commands. `txn` and `bench` reuse their flags to build requests.

use std::ffi::OsString;
use std::io::{self, Read};
use std::time::Duration;

use bytes::Bytes;
use clap::Args;
use retcd_client::pb::range_request::{SortOrder, SortTarget};
use retcd_client::pb::{CompactionRequest, DeleteRangeRequest, PutRequest, RangeRequest, RangeResponse};
use retcd_client::{self as client, Client};
use retcd_config::parse_integer;

use super::Context;
use super::args::{self, KeyArgs, bytes, choose};
use super::print::{self, OutputFormat, Printer};
use crate::failure::warn;
use crate::quote::Quoted;
use crate::{Exit, Result};

/// Sets a key
#[derive(Args)]
pub(super) struct Put {
    key: OsString,
    /// Read from standard input if left out. Put -- before one that begins with a dash
    value: Option<OsString>,
    /// The lease to attach the key to, in hex
    #[arg(long, default_value = "0")]
    lease: String,
    /// Also print what the key held before
    #[arg(long)]
    prev_kv: bool,
    /// Keep the key's value
    #[arg(long)]
    ignore_value: bool,
    /// Keep the key's lease
    #[arg(long)]
    ignore_lease: bool,
}

/// Prints a key, or a range of keys
#[derive(Args)]
pub(super) struct Get {
    #[command(flatten)]
    keys: KeyArgs,
    /// l asks the quorum; s asks only the member, which may be behind
    #[arg(long, default_value = "l")]
    consistency: String,
    /// Read as of this revision
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
    rev: i64,
    /// The most keys to print
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
    limit: i64,
    /// ASCEND or DESCEND
    #[arg(long)]
    order: Option<String>,
    /// KEY, VALUE, VERSION, CREATE or MODIFY
    #[arg(long)]
    sort_by: Option<String>,
    /// Leave out the values
    #[arg(long)]
    keys_only: bool,
    /// Only count the keys; needs -w fields
    #[arg(long)]
    count_only: bool,
    /// Leave out the keys; needs -w simple
    #[arg(long)]
    print_value_only: bool,
    /// Skip keys created before this revision
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
    min_create_rev: i64,
    /// Skip keys created after this revision
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
    max_create_rev: i64,
    /// Skip keys last changed before this revision
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
    min_mod_rev: i64,
    /// Skip keys last changed after this revision
    #[arg(long, default_value_t = 0, value_parser = parse_integer::<i64>)]
    max_mod_rev: i64,
    /// Have the answer sent in pieces (etcd 3.7 and later)
    #[arg(long)]
    stream: bool,
}

/// Deletes a key, or a range of keys
#[derive(Args)]
pub(super) struct Del {
    #[command(flatten)]
    keys: KeyArgs,
    /// Also print what was deleted
    #[arg(long)]
    prev_kv: bool,
    /// Confirm that two keys mean a range, and skip the pause
    #[arg(long)]
    range: bool,
}

/// Discards the history before a revision
#[derive(Args)]
pub(super) struct Compaction {
    revision: String,
    /// Wait until the old revisions have left the db
    #[arg(long)]
    physical: bool,
}

impl Put {
    pub async fn run(self, context: &Context) -> Result {
        let put = self.request(|| read_value(context.connector.request_bytes_max()))?;
        let answer = context.client()?.send(put).await?;
        context.printer.put(&answer)
    }

    /// Builds the request. `missing_value` is called if a value is needed and none was given as an argument.
    pub fn request(&self, missing_value: impl FnOnce() -> Result<Bytes>) -> Result<PutRequest> {
        let lease = args::lease_id(&self.lease).map_err(|cause| Exit::BadArguments.because(cause))?;
        let value = match (&self.value, self.ignore_value) {
            (Some(_), true) => {
                return Err(Exit::BadArguments.because("--ignore-value takes a key but no value"));
            }
            (Some(value), false) => bytes(value),
            (None, true) => Bytes::new(),
            (None, false) => missing_value()?,
        };
        let Put { prev_kv, ignore_value, ignore_lease, .. } = *self;
        Ok(PutRequest { key: bytes(&self.key), value, lease, prev_kv, ignore_value, ignore_lease })
    }
}

impl Get {
    pub async fn run(self, context: &Context) -> Result {
        let range = self.request()?;
        let printer = context.printer;
        if self.count_only && printer.format != OutputFormat::Fields {
            return Err(Exit::BadArguments.because("--count-only is only for --write-out=fields"));
        }
        if self.print_value_only && printer.format != OutputFormat::Simple {
            return Err(Exit::BadArguments.because("--print-value-only is only for --write-out=simple"));
        }
        let answer = if self.stream {
            range_in_pieces(&context.client()?, range).await?
        } else {
            context.client()?.send(range).await?
        };
        Printer { values_only: self.print_value_only, ..printer }.get(&answer)
    }

    /// The request, and whether it is to be answered in pieces.
    pub fn for_bench(&self) -> Result<(RangeRequest, bool)> {
        if self.print_value_only {
            return Err(Exit::BadArguments.because("bench prints no values; remove --print-value-only"));
        }
        Ok((self.request()?, self.stream))
    }

    pub fn request(&self) -> Result<RangeRequest> {
        let (key, range_end) = self.keys.select()?.into_bounds();
        if self.keys_only && self.count_only {
            return Err(Exit::BadArguments.because("--keys-only and --count-only exclude each other"));
        }
        for (what, min, max) in [
            ("create", self.min_create_rev, self.max_create_rev),
            ("mod", self.min_mod_rev, self.max_mod_rev),
        ] {
            if max > 0 && min > max {
                return Err(
                    Exit::Unsupported.because(format_args!("--min-{what}-rev is above --max-{what}-rev"))
                );
            }
        }
        let targets = [
            ("KEY", SortTarget::Key),
            ("VALUE", SortTarget::Value),
            ("VERSION", SortTarget::Version),
            ("CREATE", SortTarget::Create),
            ("MODIFY", SortTarget::Mod),
        ];
        let orders = [("ASCEND", SortOrder::Ascend), ("DESCEND", SortOrder::Descend)];
        let sort_target = choose("sort-by", self.sort_by.as_deref(), &targets)?;
        let sort_order = match choose("order", self.order.as_deref(), &orders)? {
            // Keys come in this order anyway, and asking for it makes etcd read the whole range.
            SortOrder::Ascend if sort_target == SortTarget::Key => SortOrder::None,
            order => order,
        };
        Ok(RangeRequest {
            key,
            range_end,
            limit: self.limit,
            revision: self.rev.max(0),
            sort_order: sort_order.into(),
            sort_target: sort_target.into(),
            serializable: args::is_serializable(&self.consistency)?,
            keys_only: self.keys_only,
            count_only: self.count_only,
            min_mod_revision: self.min_mod_rev.max(0),
            max_mod_revision: self.max_mod_rev.max(0),
            min_create_revision: self.min_create_rev.max(0),
            max_create_revision: self.max_create_rev.max(0),
        })
    }
}

impl Del {
    pub async fn run(self, context: &Context) -> Result {
        let delete = self.request()?;
        if self.keys.is_between() && !self.range {
            let from = Quoted(&delete.key);
            let to = Quoted(&delete.range_end);
            warn(format_args!(
                "Warning: all keys from {from} up to {to} will be deleted in 2 seconds. \
                 Interrupt to keep them, or give --range to skip this pause."
            ));
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        let answer = context.client()?.send(delete).await?;
        context.printer.del(&answer)
    }

    pub fn request(&self) -> Result<DeleteRangeRequest> {
        let (key, range_end) = self.keys.select()?.into_bounds();
        Ok(DeleteRangeRequest { key, range_end, prev_kv: self.prev_kv })
    }
}

impl Compaction {
    pub async fn run(self, context: &Context) -> Result {
        let revision = self.revision.parse();
        let revision = revision
            .map_err(|_| Exit::Error.because(format_args!("{:?} is not a revision", self.revision)))?;
        context.client()?.send(CompactionRequest { revision, physical: self.physical }).await?;
        print::line(format_args!("compacted revision {revision}"))
    }
}

fn read_value(bytes_max: usize) -> Result<Bytes> {
    let mut value = Vec::new();
    match io::stdin().take((bytes_max as u64).saturating_add(1)).read_to_end(&mut value) {
        Ok(0) => Err(Exit::BadArguments.because("put needs a value, after the key or on standard input")),
        Ok(len) if len > bytes_max => Err(Exit::Error
            .because(format_args!("the value is over {bytes_max} bytes; raise --max-request-bytes"))),
        Ok(_) => Ok(value.into()),
        Err(cause) => Err(Exit::BadArguments.because(format_args!("cannot read the value: {cause}"))),
    }
}

/// Reads a streamed range into one response, with the keys of all pieces and the other fields of the last.
async fn range_in_pieces(client: &Client, range: RangeRequest) -> client::Result<RangeResponse> {
    let mut pieces = client.get_in_pieces(range.into()).await?;
    let mut whole = RangeResponse::default();
    while let Some(piece) = pieces.message().await? {
        whole.kvs.extend(piece.kvs);
        whole = RangeResponse { kvs: whole.kvs, ..piece };
    }
    Ok(whole)
}
