//! The `txn` command, and the parser of the conditions and requests that it reads from standard input.

use clap::{Args, Parser};
use retcd_client::pb::RequestOp;
use retcd_client::{self as client, Compare, Comparison};

use super::terminal::typed_line;
use super::{Context, args, kv, print};
use crate::quote::{take_quoted, words};
use crate::{Exit, Result, flags};

/// Applies several requests atomically
///
/// Standard input has three blocks, each ended by an empty line: conditions, the requests for when all
/// of them hold, and the requests for when one does not. A request is a put, get or del command. A
/// condition is like mod("key") > "0", with value, version, create, mod or lease, and =, !=, < or >.
#[derive(Args)]
pub(super) struct Txn {
    /// Ask for each block
    #[arg(short, long)]
    interactive: bool,
}

#[derive(Parser)]
#[command(no_binary_name = true)]
enum TxnLine {
    Put(kv::Put),
    Get(kv::Get),
    Del(kv::Del),
}

impl Txn {
    pub async fn run(self, context: &Context) -> Result {
        let mut txn = client::Txn::new();
        for compare in self.block("compares:", condition)? {
            txn = txn.when(compare);
        }
        for request in self.block("success requests (get, put, del):", step)? {
            txn = txn.then(request);
        }
        for request in self.block("failure requests (get, put, del):", step)? {
            txn = txn.otherwise(request);
        }
        let answer = context.client()?.send(txn).await?;
        context.printer.txn(&answer)
    }

    /// Reads and parses lines up to the next empty one.
    fn block<T>(&self, prompt: &str, parse: fn(&[u8]) -> Result<T>) -> Result<Vec<T>> {
        if self.interactive {
            print::line(prompt)?;
        }
        let mut items = Vec::new();
        loop {
            let line = typed_line("the txn, each of whose three blocks must end with an empty line")?;
            if line.is_empty() {
                return Ok(items);
            }
            items.push(parse(&line)?);
        }
    }
}

/// Whether the line parses as a condition or a request. This is public for the fuzzer.
pub fn is_txn_line(line: &[u8]) -> bool {
    condition(line).is_ok() || step(line).is_ok()
}

fn step(line: &[u8]) -> Result<RequestOp> {
    let invalid = |cause: &str| {
        Exit::InvalidInput
            .because(format_args!("invalid txn request {}: {cause}", String::from_utf8_lossy(line)))
    };
    let words = words(line).ok_or_else(|| invalid("a quote is not closed, or has a bad escape"))?;
    if words.len() < 2 {
        return Err(invalid("expected put, get or del, and a key"));
    }
    Ok(match flags::parse(&words).map_err(|failure| invalid(&failure.message))? {
        TxnLine::Put(put) => {
            client::Put::from(put.request(|| Err(Exit::BadArguments.because("put needs a value")))?).into()
        }
        TxnLine::Get(get) => client::Get::from(get.request()?).into(),
        TxnLine::Del(del) => client::Delete::from(del.request()?).into(),
    })
}

fn condition(line: &[u8]) -> Result<Compare> {
    parse_condition(line).ok_or_else(|| {
        Exit::InvalidInput.because(format_args!(
            "malformed comparison {}; write one like mod(\"key\") > \"0\"",
            String::from_utf8_lossy(line)
        ))
    })
}

/// Parses a line of the form `target("key") operator "operand"`.
fn parse_condition(line: &[u8]) -> Option<Compare> {
    let (target, rest) = line.split_at(line.iter().position(|byte| *byte == b'(')?);
    let mut rest = &rest[1..];
    let key = take_quoted(&mut rest)?;
    let rest = rest.strip_prefix(b")")?;
    let (operator, mut rest) = rest.split_at(rest.iter().position(|byte| *byte == b'"')?);
    let operand = take_quoted(&mut rest)?;
    if !rest.is_empty() {
        return None;
    }
    let number = || str::from_utf8(&operand).ok()?.parse().ok();
    match target {
        b"val" | b"value" => compare(Compare::value(key), operator, &operand),
        b"ver" | b"version" => compare(Compare::version(key), operator, number()?),
        b"c" | b"create" => compare(Compare::create_revision(key), operator, number()?),
        b"m" | b"mod" => compare(Compare::mod_revision(key), operator, number()?),
        b"lease" => {
            compare(Compare::lease(key), operator, args::lease_id(str::from_utf8(&operand).ok()?).ok()?)
        }
        _ => None,
    }
}

fn compare<T>(left: Comparison<T>, operator: &[u8], right: T) -> Option<Compare> {
    match operator.trim_ascii() {
        b"=" => Some(left.equals(right)),
        b"!=" => Some(left.differs_from(right)),
        b"<" => Some(left.less_than(right)),
        b">" => Some(left.greater_than(right)),
        _ => None,
    }
}
