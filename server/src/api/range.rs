//! Answering a range in key order, whatever its size. A large one is copied out in pieces, each under a fresh,
//! short view at one revision, so that a slow client holds neither memory nor pages of the db. Its pin
//! keeps that revision readable to the end, whatever is compacted meanwhile.

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use retcd_core::State;
use retcd_formats::etcdserverpb::RangeRequest;
use retcd_formats::{Refusal, wire};
use retcd_mvcc::{Listing, Pin};
use tokio::time::timeout;

use crate::grpc::{Code, Failure, Frames, Reply, Result, Source};
use crate::limits::Loan;
use crate::runtime::{Node, note_call};

const SMALL_ANSWER_BYTES: usize = 512;
/// An answer up to this size is made in one go, which spares it the pass that measures it.
const FIRST_PIECE_BYTES: usize = 512 << 10;
/// As much as is measured or copied before other clients have their turn.
pub const PIECE_BYTES: usize = 128 << 10;
/// The first piece, whose buffer has doubled, or a later one beside what HTTP/2 has yet to send.
pub const STREAMING_BYTES: usize = 2 * FIRST_PIECE_BYTES;

pub enum Answer {
    Ready(Reply),
    Later(BoxFuture<'static, Result<Reply>>),
}

/// Whether the answer needs no sorting.
pub fn is_plain(request: &RangeRequest) -> bool {
    request.range_end.is_empty() || request.count_only || Listing::serves(request)
}

/// For a request that [`is_plain`].
pub fn answer(node: &Node, state: &State, request: &RangeRequest) -> Result<Answer> {
    let (view, stamp, mut first) =
        (&state.view, node.board.stamp(), Frames::with_capacity(SMALL_ANSWER_BYTES));
    if request.range_end.is_empty() || request.count_only {
        first.push(|out| {
            let start = out.len();
            view.range(request, stamp, out).inspect(|()| note_keys_in(&out[start..]))
        })?;
        return Ok(Answer::Ready(Reply::Whole(first)));
    }
    let unread = Listing::start(view, request)?;
    let limit = if request.limit > 0 { request.limit } else { i64::MAX };
    note_call(|notes| notes.response_count = Some(unread.count().min(limit)));
    let mut listing = unread.clone();
    first.push(|out| {
        stamp.put_header(view.revision(), out);
        listing.fill(view, FIRST_PIECE_BYTES, out)?;
        if listing.is_done() {
            listing.put_totals(out);
        }
        Result::<_>::Ok(())
    })?;
    if listing.is_done() {
        return Ok(Answer::Ready(Reply::Whole(first)));
    }
    let pin = state.pins.pin(view, listing.revision());
    let (node, loan) = (node.clone(), node.budget.reads.try_draw(STREAMING_BYTES));
    if loan.is_none() {
        // Those who wait hold no memory.
        (first, listing) = (Frames::default(), unread);
        first.push(|out| stamp.put_header(view.revision(), out));
    }
    let measured = async move {
        let _loan = match loan {
            Some(loan) => loan,
            None => wait_for_loan(&node, STREAMING_BYTES).await?,
        };
        Pieces { node, first: Some(first), listing, pin, _loan }.measure().await
    };
    Ok(Answer::Later(measured.boxed()))
}

/// Notes how many keys an encoded `RangeResponse` holds, in case the call turns out slow.
pub fn note_keys_in(mut response: &[u8]) {
    const KVS_FIELD: u32 = 2;
    let mut count = 0;
    while !response.is_empty() {
        let (field, wire_type) = decode_key(&mut response).expect("this member has encoded it");
        skip_field(wire_type, field, &mut response, DecodeContext::default())
            .expect("this member has encoded it");
        count += i64::from(field == KVS_FIELD);
    }
    note_call(|notes| notes.response_count = Some(count));
}

/// RangeStream's answer, in which each chunk is a message.
pub fn in_chunks(node: &Node, state: &State, request: &RangeRequest) -> Result<Reply> {
    let listing = Listing::start(&state.view, request)?;
    let pin = state.pins.pin(&state.view, listing.revision());
    let header_revision = state.view.revision();
    Ok(Chunks { node: node.clone(), listing: Some(listing), header_revision, pin, loan: None }
        .into_bulk_reply())
}

/// For an answer that is made whole. `alternative` is what the client could do instead.
pub async fn borrow(node: &Node, needed: usize, alternative: &str) -> Result<Loan> {
    let allowed = node.budget.reads.bytes();
    if needed > allowed {
        let cause = format!(
            "etcdserver: this read needs {needed} bytes of memory, and reads may use {allowed}; ask for fewer keys, \
             or {alternative}, or raise --memory-budget-bytes"
        );
        return Err(Failure::new(Code::ResourceExhausted, cause));
    }
    Ok(wait_for_loan(node, needed).await?)
}

async fn wait_for_loan(node: &Node, bytes: usize) -> Result<Loan, Refusal> {
    let share = &node.budget.reads;
    timeout(node.request_timeout(), share.draw(bytes)).await.map_err(|_| share.refusal())
}

/// One message in several pieces.
struct Pieces {
    node: Node,
    first: Option<Frames>,
    listing: Listing,
    pin: Pin,
    _loan: Loan,
}

impl Pieces {
    /// A message begins with its length.
    async fn measure(mut self) -> Result<Reply> {
        let (mut rest, mut totals) = (self.listing.clone(), Vec::new());
        rest.put_totals(&mut totals);
        let mut bytes = totals.len();
        while !rest.is_done() {
            tokio::task::yield_now().await;
            bytes += rest.skip(&self.pin.view(&self.node.state().view), PIECE_BYTES)?;
        }
        self.first.iter_mut().for_each(|first| first.promise(bytes));
        Ok(self.into_bulk_reply())
    }
}

impl Source for Pieces {
    async fn next(&mut self) -> Result<Option<Frames>> {
        if self.first.is_some() || self.listing.is_done() {
            return Ok(self.first.take());
        }
        let mut piece = Vec::with_capacity(PIECE_BYTES + PIECE_BYTES / 8);
        self.listing.fill(&self.pin.view(&self.node.state().view), PIECE_BYTES, &mut piece)?;
        if self.listing.is_done() {
            self.listing.put_totals(&mut piece);
        }
        Ok(Some(Frames::continuation(piece)))
    }
}

struct Chunks {
    node: Node,
    listing: Option<Listing>,
    header_revision: i64,
    pin: Pin,
    loan: Option<Loan>,
}

impl Source for Chunks {
    async fn next(&mut self) -> Result<Option<Frames>> {
        let Some(listing) = &mut self.listing else { return Ok(None) };
        if self.loan.is_none() {
            self.loan = Some(wait_for_loan(&self.node, STREAMING_BYTES).await?);
        }
        let mut frames = Frames::default();
        frames.push(|out| {
            wire::put_nested(out, 1, |out| {
                listing.fill(&self.pin.view(&self.node.state().view), PIECE_BYTES, out)?;
                if listing.is_done() {
                    self.node.board.stamp().put_header(self.header_revision, out);
                    listing.put_totals(out);
                }
                Result::<_>::Ok(())
            })
        })?;
        self.listing.take_if(|listing| listing.is_done());
        Ok(Some(frames))
    }
}
