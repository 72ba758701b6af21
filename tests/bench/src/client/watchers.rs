//! Watchers that must each see every version of their keys, once and in order.

use std::io;
use std::net::SocketAddr;

use prost::Message;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::{WatchCreateRequest, WatchRequest, WatchResponse};

use super::connections::{Connections, SILENCE_MAX};
use super::h2::Session;
use crate::keys;

#[derive(Clone, Copy)]
pub enum Interest {
    /// Every watcher has the prefix of all keys.
    Prefix { after_revision: i64 },
    /// Watcher `n` has key `n`, which must not exist yet.
    OneKey,
}

/// Each connection has one stream.
pub struct Watchers {
    connections: Connections<()>,
    seen: Seen,
}

struct Seen {
    interest: Interest,
    created: u64,
    events: u64,
    /// By watcher. Its watch id is one more, as an id of 0 leaves the choice to the server.
    events_of: Vec<i64>,
}

impl Watchers {
    /// Returns once the server has confirmed them all. As in the Go client, a stream asks for one at a time.
    pub fn create(
        addresses: &[SocketAddr],
        streams: usize,
        count: u64,
        interest: Interest,
    ) -> io::Result<Watchers> {
        let mut connections = Connections::open(addresses, "/etcdserverpb.Watch/Watch", streams)?;
        let mut seen = Seen { interest, created: 0, events: 0, events_of: vec![0; count as usize] };
        let mut next_watchers = Vec::from_iter((0..streams as u64).map(|first| (first, false)));
        while seen.created < count {
            connections.turn(SILENCE_MAX, |stream, session| {
                let ((watcher, is_waiting), created) = (&mut next_watchers[stream], seen.created);
                seen.take_messages(session, &mut drop)?;
                *is_waiting &= seen.created == created;
                let is_open = session.open_calls() == 1 || session.try_open(());
                if is_open
                    && !*is_waiting
                    && *watcher < count
                    && session.try_send(&interest.request(*watcher))
                {
                    (*watcher, *is_waiting) = (*watcher + streams as u64, true);
                }
                Ok(())
            })?;
        }
        Ok(Watchers { connections, seen })
    }

    /// Waits for `count` more events. Of each, `note` is told how many its watcher has had before.
    pub fn receive_each(&mut self, count: u64, mut note: impl FnMut(i64)) -> io::Result<()> {
        let end = self.seen.events + count;
        while self.seen.events < end {
            self.connections.turn(SILENCE_MAX, |_, session| self.seen.take_messages(session, &mut note))?;
        }
        Ok(())
    }
}

impl Interest {
    fn request(self, watcher: u64) -> WatchRequest {
        let (key, range_end) = match self {
            Interest::Prefix { .. } => (keys::PREFIX.into(), keys::PREFIX_END.into()),
            Interest::OneKey => (keys::key(watcher), Default::default()),
        };
        let create =
            WatchCreateRequest { key, range_end, watch_id: watcher as i64 + 1, ..Default::default() };
        WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }
    }
}

impl Seen {
    fn take_messages(&mut self, session: &mut Session<()>, note: &mut impl FnMut(i64)) -> Result<(), String> {
        while let Some(message) = session.take_message() {
            let response = WatchResponse::decode(message).map_err(|cause| cause.to_string())?;
            self.take(&response, note).ok_or_else(|| format!("a watcher got {response:?}"))?;
        }
        session.take_ended().map_or(Ok(()), |_| Err("a watch stream has ended".into()))
    }

    fn take(&mut self, response: &WatchResponse, note: &mut impl FnMut(i64)) -> Option<()> {
        let watcher = u64::try_from(response.watch_id - 1).ok().filter(|_| !response.canceled)?;
        let events = self.events_of.get_mut(watcher as usize)?;
        for event in &response.events {
            note(*events);
            *events += 1;
            let kv = event.kv.as_ref().filter(|kv| keys::has_its_value(kv))?;
            let is_next = match self.interest {
                Interest::Prefix { after_revision } => kv.mod_revision == after_revision + *events,
                Interest::OneKey => kv.version == *events && keys::is_key(&kv.key, watcher),
            };
            is_next.then_some(())?;
        }
        self.created += u64::from(response.created);
        self.events += response.events.len() as u64;
        Some(())
    }
}
