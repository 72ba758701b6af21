//! `put`, `get` and `del`.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use bytes::Bytes;
use clap::Args;
use prost::Message;
use retcd_formats::etcdserverpb::range_request::{SortOrder, SortTarget};
use retcd_formats::etcdserverpb::{DeleteRangeRequest, PutRequest, RangeRequest, RangeResponse};
use retcd_formats::prefix_end;

use super::connection::{Connection, Connector};
use super::print::{Format, Printer};
use crate::failure::warn;
use crate::quote::Quoted;
use crate::{Exit, Result};

/// Sets a key
#[derive(Args)]
pub(super) struct Put {
    key: Option<OsString>,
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
    keys: Keys,
    /// l asks the quorum; s asks only the member, which may be behind
    #[arg(long, default_value = "l")]
    consistency: String,
    /// Read as of this revision
    #[arg(long, default_value_t = 0)]
    rev: i64,
    /// The most keys to print
    #[arg(long, default_value_t = 0)]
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
    #[arg(long, default_value_t = 0)]
    min_create_rev: i64,
    /// Skip keys created after this revision
    #[arg(long, default_value_t = 0)]
    max_create_rev: i64,
    /// Skip keys last changed before this revision
    #[arg(long, default_value_t = 0)]
    min_mod_rev: i64,
    /// Skip keys last changed after this revision
    #[arg(long, default_value_t = 0)]
    max_mod_rev: i64,
    /// Have the answer sent in pieces (etcd 3.7 and later)
    #[arg(long)]
    stream: bool,
}

/// Deletes a key, or a range of keys
#[derive(Args)]
pub(super) struct Del {
    #[command(flatten)]
    keys: Keys,
    /// Also print what was deleted
    #[arg(long)]
    prev_kv: bool,
    /// Confirm that two keys mean a range, and skip the pause
    #[arg(long)]
    range: bool,
}

#[derive(Args)]
struct Keys {
    /// A key, or the start and the (excluded) end of a range
    #[arg(value_name = "KEY")]
    bounds: Vec<OsString>,
    /// Every key that begins with KEY
    #[arg(long)]
    prefix: bool,
    /// Every key from KEY on
    #[arg(long)]
    from_key: bool,
}

impl Put {
    pub async fn run(self, connector: &Connector, printer: Printer) -> Result {
        let key = self.key.as_ref().ok_or_else(|| Exit::BadArguments.because("put needs a key"))?;
        let lease = i64::from_str_radix(&self.lease, 16).map_err(|_| {
            Exit::BadArguments.because(format_args!("bad lease ID {:?}: expected hex", self.lease))
        })?;
        let value = match (&self.value, self.ignore_value) {
            (Some(_), true) => {
                return Err(Exit::BadArguments.because("--ignore-value takes a key but no value"));
            }
            (Some(value), false) => bytes(value),
            (None, true) => Bytes::new(),
            (None, false) => read_value(connector.request_bytes_max())?,
        };
        let Put { prev_kv, ignore_value, ignore_lease, .. } = self;
        let put = PutRequest { key: bytes(key), value, lease, prev_kv, ignore_value, ignore_lease };
        let answer = connector.call(async |member| Ok(member.kv().put(member.request(put)).await?)).await?;
        printer.put(answer.get_ref())
    }
}

impl Get {
    pub async fn run(self, connector: &Connector, printer: Printer) -> Result {
        let range = self.request()?;
        if self.count_only && printer.format != Format::Fields {
            return Err(Exit::BadArguments.because("--count-only is only for --write-out=fields"));
        }
        if self.print_value_only && printer.format != Format::Simple {
            return Err(Exit::BadArguments.because("--print-value-only is only for --write-out=simple"));
        }
        let answer = connector.call(async |member| match self.stream {
            true => range_in_pieces(member, range).await,
            false => Ok(member.kv().range(member.request(range)).await?.into_inner()),
        });
        Printer { values_only: self.print_value_only, ..printer }.get(&answer.await?)
    }

    fn request(&self) -> Result<RangeRequest> {
        let (key, range_end) = self.keys.range()?;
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
            serializable: choose("consistency", Some(&self.consistency), &[("l", false), ("s", true)])?,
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
    pub async fn run(self, connector: &Connector, printer: Printer) -> Result {
        let (key, range_end) = self.keys.range()?;
        if self.keys.bounds.len() == 2 && !self.range {
            let (from, to) = (Quoted(&key), Quoted(&range_end));
            warn(format_args!(
                "Warning: all keys from {from} up to {to} will be deleted in 2 seconds. \
                 Interrupt to keep them, or give --range to skip this pause."
            ));
            tokio::time::sleep(Duration::from_secs(2)).await;
        }
        let delete = DeleteRangeRequest { key, range_end, prev_kv: self.prev_kv };
        let answer =
            connector.call(async |member| Ok(member.kv().delete_range(member.request(delete)).await?));
        printer.del(answer.await?.get_ref())
    }
}

impl Keys {
    fn range(&self) -> Result<(Bytes, Bytes)> {
        key_range(&self.bounds, self.prefix, self.from_key)
    }
}

/// The `key` and `range_end` of a request.
pub(super) fn key_range(bounds: &[OsString], prefix: bool, from_key: bool) -> Result<(Bytes, Bytes)> {
    const OPEN_END: Bytes = Bytes::from_static(b"\0");
    let misuse = match (bounds, prefix, from_key) {
        (_, true, true) => "--prefix and --from-key exclude each other",
        ([key], false, false) => return Ok((bytes(key), Bytes::new())),
        ([key], ..) if key.is_empty() => return Ok((OPEN_END, OPEN_END)),
        ([key], true, _) => return Ok((bytes(key), prefix_end(key.as_bytes()).into())),
        ([key], ..) => return Ok((bytes(key), OPEN_END)),
        ([start, end], false, false) => return Ok((bytes(start), bytes(end))),
        ([_, _], ..) => "--prefix and --from-key take one key, not a range",
        _ => "expected a key, or the start and the end of a range",
    };
    Err(Exit::BadArguments.because(misuse))
}

fn bytes(arg: &OsString) -> Bytes {
    Bytes::copy_from_slice(arg.as_bytes())
}

fn choose<T: Copy + Default>(flag: &str, given: Option<&str>, choices: &[(&str, T)]) -> Result<T> {
    let Some(given) = given.filter(|given| !given.is_empty()) else { return Ok(T::default()) };
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(given));
    chosen.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        Exit::Unsupported.because(format_args!("unknown --{flag} {given:?}; use one of {}", names.join(", ")))
    })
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

/// The pieces are defined to merge, as protobuf messages, into the whole answer.
async fn range_in_pieces(member: Connection, range: RangeRequest) -> Result<RangeResponse> {
    let mut pieces = member.kv().range_stream(member.request(range)).await?.into_inner();
    let mut whole = RangeResponse::default();
    while let Some(piece) = pieces.message().await? {
        let encoded = Bytes::from(piece.range_response.unwrap_or_default().encode_to_vec());
        whole.merge(encoded).map_err(|cause| Exit::Error.because(cause))?;
    }
    Ok(whole)
}
