//! The `lease` commands. In JSON and protobuf, etcdctl prints the Go client's structs and not the API's
//! messages. Those structs embed the header, so the output here does too.

use clap::Subcommand;
use retcd_client::pb::{LeaseKeepAliveResponse, LeaseTimeToLiveResponse, ResponseHeader};
use retcd_client::{Error, Refusal};

use super::Context;
use super::args::lease_id;
use super::print::{self, OutputBuffer, OutputFormat, Printer, header_record, lease};
use crate::value::{Record, Value};
use crate::{Exit, Failure, Result};

/// Grants, renews and revokes leases, whose keys are deleted when they end
#[derive(Subcommand)]
pub(super) enum Lease {
    /// Makes a lease
    Grant {
        /// Its time to live, in seconds
        ttl: i64,
    },
    /// Ends a lease, and deletes its keys
    Revoke {
        #[arg(value_parser = lease_id)]
        id: i64,
    },
    /// Prints what remains of a lease
    Timetolive {
        #[arg(value_parser = lease_id)]
        id: i64,
        /// Also print its keys
        #[arg(long)]
        keys: bool,
    },
    /// Prints the ids of all leases
    #[command(arg = retcd_config::surplus_operands())]
    List,
    /// Renews a lease until interrupted
    KeepAlive {
        #[arg(value_parser = lease_id)]
        id: i64,
        /// Renew it only once
        #[arg(long)]
        once: bool,
    },
}

impl Lease {
    pub async fn run(self, context: &Context) -> Result {
        let client = context.client()?;
        let printer = context.printer;
        match self {
            Lease::Grant { ttl } => {
                let granted = client.lease_grant(ttl).await.map_err(failed_to("grant"))?;
                let header = granted.header;
                let id = granted.id;
                let ttl = granted.ttl;
                let show = printer.show().line(format_args!("lease {} granted with TTL({ttl}s)", lease(id)));
                show.fields(|out| fields(out, header, id, ttl))
                    .json(|| {
                        header_record(header).with("ID", id).with("TTL", ttl).with("Error", granted.error)
                    })
                    .protobuf(&header.unwrap_or_default())
                    .end()
            }
            Lease::Revoke { id } => {
                let revoked = client.lease_revoke(id).await.map_err(failed_to("revoke"))?;
                let show = printer.show().line(format_args!("lease {} revoked", lease(id)));
                show.header_fields(revoked.header)
                    .json(|| print::record("etcdserverpb.LeaseRevokeResponse", &revoked))
                    .end()
            }
            Lease::Timetolive { id, keys } => {
                let answer = client.lease_time_to_live(id, keys).await.map_err(bad_connection)?;
                show_time_to_live(printer, &answer, keys)
            }
            Lease::List => {
                let list = client.lease_list().await.map_err(bad_connection)?;
                let ids = Vec::from_iter(list.leases.iter().map(|status| status.id));
                show_list(printer, list.header, &ids)
            }
            Lease::KeepAlive { id, once: true } => {
                let renewal = client.lease_renew(id).await.map_err(bad_connection)?;
                show_renewal(printer, renewal)
            }
            Lease::KeepAlive { id, once: false } => {
                let mut renewals = client.lease_keep_alive(id);
                loop {
                    match renewals.message().await {
                        Ok(Some(renewal)) => show_renewal(printer, renewal)?,
                        Ok(None) | Err(Error::LeaseExpired) if printer.format != OutputFormat::Simple => {
                            return Ok(());
                        }
                        Ok(None) | Err(Error::LeaseExpired) => {
                            return print::line(format_args!("lease {} expired or revoked.", lease(id)));
                        }
                        Err(error) => return Err(bad_connection(error)),
                    }
                }
            }
        }
    }
}

fn show_list(printer: Printer, header: Option<ResponseHeader>, ids: &[i64]) -> Result {
    let simple = |out: &mut OutputBuffer| {
        out.line(format_args!("found {} leases", ids.len()));
        for &id in ids {
            out.line(lease(id));
        }
    };
    let fields = |out: &mut OutputBuffer| {
        out.header(header);
        for &id in ids {
            out.lease_field("ID", id);
        }
    };
    let json = || {
        let leases = ids.iter().map(|&id| Record::default().with("id", id).into()).collect();
        header_record(header).with("leases", Value::List(leases))
    };
    printer.show().simple(simple).fields(fields).json(json).protobuf(&header.unwrap_or_default()).end()
}

fn show_renewal(
    printer: Printer,
    LeaseKeepAliveResponse { header, id, ttl }: LeaseKeepAliveResponse,
) -> Result {
    let show = printer.show().line(format_args!("lease {} keepalived with TTL({ttl})", lease(id)));
    show.fields(|out| fields(out, header, id, ttl))
        .json(|| header_record(header).with("ID", id).with("TTL", ttl))
        .protobuf(&header.unwrap_or_default())
        .end()
}

fn show_time_to_live(printer: Printer, answer: &LeaseTimeToLiveResponse, with_keys: bool) -> Result {
    let &LeaseTimeToLiveResponse { header, id, ttl, granted_ttl, ref keys } = answer;
    let summary = format!("lease {} granted with TTL({granted_ttl}s), remaining({ttl}s)", lease(id));
    let simple = |out: &mut OutputBuffer| match (granted_ttl, ttl) {
        (0, -1) => out.line(format_args!("lease {} already expired", lease(id))),
        _ if with_keys => out.raw_line(&[summary.as_bytes(), b", attached keys([", &keys.join(&b' '), b"])"]),
        _ => out.line(&summary),
    };
    let fields = |out: &mut OutputBuffer| {
        fields(out, header, id, ttl);
        out.field("GrantedTTL", granted_ttl);
        for key in keys {
            out.text_field("Key", key);
        }
    };
    let json = || {
        let keys = if keys.is_empty() {
            Value::Null
        } else {
            Value::List(keys.iter().cloned().map(Value::Bytes).collect())
        };
        header_record(header)
            .with("id", id)
            .with("ttl", ttl)
            .with("granted-ttl", granted_ttl)
            .with("keys", keys)
    };
    printer.show().simple(simple).fields(fields).json(json).protobuf(&header.unwrap_or_default()).end()
}

fn fields(out: &mut OutputBuffer, header: Option<ResponseHeader>, id: i64, ttl: i64) {
    out.header(header);
    out.lease_field("ID", id);
    out.field("TTL", ttl);
}

fn failed_to(verb: &str) -> impl Fn(Error) -> Failure {
    move |error| match error.refusal() {
        Some(Refusal::AuthFailed) => error.into(),
        _ => Exit::Error.because(format_args!("failed to {verb} lease ({})", Failure::from(error).message)),
    }
}

fn bad_connection(error: Error) -> Failure {
    Failure { exit: Exit::BadConnection, ..error.into() }
}
