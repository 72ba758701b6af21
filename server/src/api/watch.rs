//! The Watch service: one client stream in, one [`WatchStream`] out.

use std::future::poll_fn;
use std::num::NonZero;
use std::time::Duration;

use retcd_config::Config;
use retcd_formats::KeyRange;
use retcd_formats::etcdserverpb::WatchRequest;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_mvcc::{WatchReply, WatchStream};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use super::{Access, Credentials};
use crate::grpc::{Failure, Frames, Reply, Requests, Result, Source};
use crate::node::Node;
use crate::resources::{Loan, Share};

/// How much is taken at once for one stream, before others on its connection have their turn.
const REPLY_BYTES_AT_ONCE: usize = 256 << 10;
/// One step through history: the events, and their copy in the frames.
const CATCH_UP_BYTES: usize = 1 << 20;

pub struct Watches {
    node: Node,
    access: Access,
    fragment_bytes: usize,
    progress_interval: Duration,
    weight_max: Option<NonZero<u64>>,
}

struct Stream {
    node: Node,
    access: Access,
    who: Credentials,
    /// `None` once the client has sent all. Its watches go on.
    requests: Option<Requests>,
    watches: WatchStream,
    progress_ticks: Interval,
    weight_max: Option<NonZero<u64>>,
}

impl Watches {
    pub fn new(node: &Node, access: &Access, config: &Config) -> Watches {
        Watches {
            node: node.clone(),
            access: access.clone(),
            fragment_bytes: super::message_bytes_max(config),
            progress_interval: config.watch_progress_notify_interval,
            weight_max: NonZero::new(config.max_watches),
        }
    }

    pub fn open(&self, who: &Credentials, requests: Requests) -> Reply {
        // Streams that were opened together must not tick together.
        let interval = self.progress_interval.mul_f64(1.0 + fastrand::f64() / 10.0);
        let mut progress_ticks = tokio::time::interval_at(Instant::now() + interval, interval);
        progress_ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let watches = self.node.board.watches.open_stream(self.fragment_bytes);
        let (node, access, who) = (self.node.clone(), self.access.clone(), who.clone());
        Stream {
            node,
            access,
            who,
            requests: Some(requests),
            watches,
            progress_ticks,
            weight_max: self.weight_max,
        }
        .into_reply()
    }
}

impl Source for Stream {
    async fn next(&mut self) -> Result<Option<Frames>> {
        loop {
            let request = async {
                match &mut self.requests {
                    Some(requests) => requests.next::<WatchRequest>().await,
                    None => std::future::pending().await,
                }
            };
            // Unbiased, so that neither a flood of requests nor one of events starves the other.
            tokio::select! {
                next = next_replies(&mut self.watches, &self.node.budget.watches) => {
                    let (replies, loan) = next?;
                    return Ok(Some(self.encode(&replies).on_loan(loan)));
                }
                request = request => match request? {
                    Some(request) => self.handle(request).await,
                    None => self.requests = None,
                },
                _ = self.progress_ticks.tick() => self.watches.tick_progress(),
            }
        }
    }
}

/// History is read only on a loan. Meanwhile the stream's watches hold nothing but their revisions.
async fn next_replies(watches: &mut WatchStream, share: &Share) -> Result<(Vec<WatchReply>, Option<Loan>)> {
    let mut loan = None;
    loop {
        let replies = poll_fn(|context| {
            let polled = watches.poll_replies(context, REPLY_BYTES_AT_ONCE, loan.is_some());
            loan.take_if(|_| polled.is_pending());
            polled
        });
        match replies.await? {
            replies if replies.is_empty() => {
                tokio::task::yield_now().await;
                loan = Some(share.draw(CATCH_UP_BYTES).await);
            }
            replies => return Ok((replies, loan)),
        }
    }
}

impl Stream {
    async fn handle(&mut self, request: WatchRequest) {
        match request.request_union {
            Some(RequestUnion::CreateRequest(create)) => {
                let user = self.access.identify(&self.who).await;
                let permit = |range: KeyRange<'_>| self.node.state().auth.permit_read(user?.caller(), range);
                let room = self.check_room();
                self.watches.create(&create, |range| {
                    permit(range).map_err(|refusal| Failure::from(refusal).go_text()).and(room)
                });
            }
            Some(RequestUnion::CancelRequest(cancel)) => self.watches.cancel(cancel.watch_id),
            Some(RequestUnion::ProgressRequest(_)) => self.watches.request_progress(),
            None => {}
        }
    }

    fn check_room(&self) -> Result<(), String> {
        match self.weight_max {
            Some(max) if self.node.board.watches.weight() as u64 >= max.get() => Err(format!(
                "etcdserver: too many watches: this member takes {max}; cancel some, or raise --max-watches"
            )),
            _ => Ok(()),
        }
    }

    fn encode(&self, replies: &[WatchReply]) -> Frames {
        let (mut frames, stamp) = (
            Frames::with_capacity(replies.iter().map(WatchReply::size_bytes).sum()),
            self.node.board.stamp(),
        );
        replies.iter().for_each(|reply| frames.push(|out| reply.encode(stamp, out)));
        frames
    }
}
