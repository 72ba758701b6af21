//! Answering a range, whatever its size. A large one is copied out in pieces, each under a fresh,
//! short view at one revision, so that a slow client holds neither memory nor pages of the db.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use retcd_core::State;
use retcd_formats::etcdserverpb::RangeRequest;
use retcd_formats::wire;
use retcd_mvcc::{Listing, Pin, Stamp, View};

use crate::grpc::{Frames, Reply, Result, Source};
use crate::node::Node;

const SMALL_ANSWER_BYTES: usize = 512;
/// An answer up to this size is made in one go, which spares it the pass that measures it.
const FIRST_PIECE_BYTES: usize = 1 << 20;
const PIECE_BYTES: usize = 256 << 10;
const MEASURED_BYTES_AT_ONCE: usize = 4 << 20;
/// Sorting or filtering more keys than this would hold up the connection's other calls.
const SORTED_KEYS_INLINE_MAX: i64 = 2048;

pub enum Answer {
    Ready(Reply),
    Later(BoxFuture<'static, Result<Reply>>),
}

pub fn answer(node: &Node, state: &State, request: RangeRequest) -> Result<Answer> {
    let (view, stamp) = (&state.view, node.board.stamp());
    if request.range_end.is_empty() || request.count_only {
        return whole(view, &request, stamp).map(Answer::Ready);
    }
    let mut listing = Listing::start(view, &request)?;
    if !Listing::serves(&request) {
        if listing.count() <= SORTED_KEYS_INLINE_MAX {
            return whole(view, &request, stamp).map(Answer::Ready);
        }
        let view = Arc::clone(view);
        let sorted = tokio::task::spawn_blocking(move || whole(&view, &request, stamp));
        return Ok(Answer::Later(async { sorted.await? }.boxed()));
    }

    let mut first = Frames::with_capacity(SMALL_ANSWER_BYTES);
    let pin = first.push(|out| {
        stamp.put_header(view.revision(), out);
        listing.fill(view, FIRST_PIECE_BYTES, out)?;
        let pin = if listing.is_done() { None } else { state.pins.pin(listing.revision()) };
        if pin.is_none() {
            // If a compaction has overtaken this view, only it can still give the rest.
            listing.fill(view, usize::MAX, out)?;
            listing.put_totals(out);
        }
        Result::<_>::Ok(pin)
    })?;
    Ok(match pin {
        None => Answer::Ready(Reply::Whole(first)),
        Some(_pin) => {
            Answer::Later(Pieces { node: node.clone(), first: Some(first), listing, _pin }.measure().boxed())
        }
    })
}

/// RangeStream's answer, in which each chunk is a message.
pub fn in_chunks(node: &Node, state: &State, request: &RangeRequest) -> Result<Reply> {
    if !Listing::serves(request) {
        // A sort target without an order passes for key order, and yet sorts.
        let mut frames = Frames::default();
        frames
            .push(|out| wire::put_nested(out, 1, |out| state.view.range(request, node.board.stamp(), out)))?;
        return Ok(Reply::Whole(frames));
    }
    let listing = Listing::start(&state.view, request)?;
    let (_pin, header_revision) = (state.pins.pin(listing.revision()), state.view.revision());
    Ok(Chunks { node: node.clone(), listing: Some(listing), header_revision, _pin }.into_reply())
}

fn whole(view: &View, request: &RangeRequest, stamp: Stamp) -> Result<Reply> {
    let mut frames = Frames::with_capacity(SMALL_ANSWER_BYTES);
    frames.push(|out| view.range(request, stamp, out))?;
    Ok(Reply::Whole(frames))
}

/// One message in several pieces.
struct Pieces {
    node: Node,
    first: Option<Frames>,
    listing: Listing,
    _pin: Pin,
}

impl Pieces {
    /// A message begins with its length.
    async fn measure(mut self) -> Result<Reply> {
        let (mut rest, mut totals) = (self.listing.clone(), Vec::new());
        rest.put_totals(&mut totals);
        let mut bytes = totals.len();
        while !rest.is_done() {
            tokio::task::yield_now().await;
            bytes += rest.skip(&self.node.state().view, MEASURED_BYTES_AT_ONCE)?;
        }
        self.first.iter_mut().for_each(|first| first.promise(bytes));
        Ok(self.into_reply())
    }
}

impl Source for Pieces {
    async fn next(&mut self) -> Result<Option<Frames>> {
        if self.first.is_some() || self.listing.is_done() {
            return Ok(self.first.take());
        }
        let mut piece = Vec::with_capacity(PIECE_BYTES + PIECE_BYTES / 8);
        self.listing.fill(&self.node.state().view, PIECE_BYTES, &mut piece)?;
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
    _pin: Option<Pin>,
}

impl Source for Chunks {
    async fn next(&mut self) -> Result<Option<Frames>> {
        let Some(listing) = &mut self.listing else { return Ok(None) };
        let mut frames = Frames::default();
        frames.push(|out| {
            wire::put_nested(out, 1, |out| {
                listing.fill(&self.node.state().view, PIECE_BYTES, out)?;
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
