//! Watchers that verify their events: each must see every version of its keys, once and in order.

use std::io;
use std::net::SocketAddr;

use prost::Message;
use retcd_formats::etcdserverpb::watch_request::RequestUnion;
use retcd_formats::etcdserverpb::{WatchCreateRequest, WatchRequest, WatchResponse};

use super::connections::{Connections, SILENCE_MAX};
use super::h2::{OUR_WINDOW_BYTES, Session};
use crate::keys;

/// Which keys each watcher watches.
#[derive(Clone, Copy)]
pub enum Interest {
    /// Every watcher has the prefix of all keys.
    Prefix { after_revision: i64 },
    /// Watcher `n` has key `n`, which must not exist yet.
    OneKey,
    /// Watcher `n` has the `n`th run of this many keys, from the first revision on. Each was put once.
    OldKeys { keys: u64 },
    /// Every watcher has all keys of an empty store, in a range that ends where no other does.
    Overlapping,
}

#[derive(Clone, Copy)]
pub struct WatchOptions {
    /// The size of the values that events must have.
    pub value_bytes: usize,
    pub stream_window_bytes: u32,
}

impl Default for WatchOptions {
    fn default() -> WatchOptions {
        WatchOptions { value_bytes: keys::VALUE_BYTES, stream_window_bytes: OUR_WINDOW_BYTES }
    }
}

/// A set of watchers, spread over connections that have one watch stream each.
pub struct Watchers {
    connections: Connections<()>,
    seen: Seen,
}

/// How far one stream has got in creating its share of the watchers.
struct Creation {
    next_watcher: u64,
    /// Whether the server has yet to confirm the last watcher that was requested.
    is_waiting: bool,
}

/// What the watchers have received so far.
struct Seen {
    interest: Interest,
    value_bytes: usize,
    created: u64,
    events: u64,
    /// How many events each watcher has had. A watch id is the index here plus one, because an id of 0 would
    /// leave the choice to the server.
    events_of: Vec<i64>,
    /// The revision of each watcher's last event.
    revision_of: Vec<i64>,
}

impl Watchers {
    /// Returns once the server has confirmed them all. As in the Go client, a stream asks for one at a time.
    pub fn create(
        addresses: &[SocketAddr],
        streams: usize,
        count: u64,
        interest: Interest,
    ) -> io::Result<Watchers> {
        Watchers::create_with(addresses, streams, count, interest, WatchOptions::default())
    }

    pub fn create_with(
        addresses: &[SocketAddr],
        streams: usize,
        count: u64,
        interest: Interest,
        options: WatchOptions,
    ) -> io::Result<Watchers> {
        let path = "/etcdserverpb.Watch/Watch";
        let mut connections = Connections::open(addresses, path, streams, options.stream_window_bytes)?;
        let mut seen = Seen {
            interest,
            value_bytes: options.value_bytes,
            created: 0,
            events: 0,
            events_of: vec![0; count as usize],
            revision_of: vec![0; count as usize],
        };
        let mut creations = Vec::from_iter(
            (0..streams as u64).map(|first| Creation { next_watcher: first, is_waiting: false }),
        );
        while seen.created < count {
            connections.turn(SILENCE_MAX, |stream, session| {
                let creation = &mut creations[stream];
                let created_before = seen.created;
                seen.take_messages(session, &mut drop)?;
                if seen.created != created_before {
                    creation.is_waiting = false;
                }
                let is_open = session.open_calls() == 1 || session.try_open(());
                if !is_open || creation.is_waiting || creation.next_watcher >= count {
                    return Ok(());
                }
                if session.try_send(&interest.request(creation.next_watcher)) {
                    creation.next_watcher += streams as u64;
                    creation.is_waiting = true;
                }
                Ok(())
            })?;
        }
        Ok(Watchers { connections, seen })
    }

    pub fn events_received(&self) -> u64 {
        self.seen.events
    }

    /// Waits until `total` events have been received since the watchers were created.
    pub fn receive_up_to(&mut self, total: u64) -> io::Result<()> {
        self.receive_each(total.saturating_sub(self.seen.events), drop)
    }

    /// Waits for `count` more events. For each, `note` is given the number of its watcher's earlier events.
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
            Interest::OldKeys { keys: 1 } => (keys::key(watcher), Default::default()),
            Interest::OldKeys { keys } => (keys::key(watcher * keys), keys::key((watcher + 1) * keys)),
            Interest::Overlapping => (keys::PREFIX.into(), format!("{}{watcher}", keys::PREFIX_END).into()),
        };
        let start_revision = if matches!(self, Interest::OldKeys { .. }) { keys::EMPTY_REVISION } else { 0 };
        let watch_id = watcher as i64 + 1;
        let create = WatchCreateRequest { key, range_end, watch_id, start_revision, ..Default::default() };
        WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) }
    }
}

impl Seen {
    fn take_messages(&mut self, session: &mut Session<()>, note: &mut impl FnMut(i64)) -> Result<(), String> {
        while let Some(message) = session.take_message() {
            let response = WatchResponse::decode(message).map_err(|cause| cause.to_string())?;
            self.take(&response, note).ok_or_else(|| format!("a watcher got {response:?}"))?;
        }
        if session.take_ended().is_some() {
            return Err("a watch stream has ended".into());
        }
        Ok(())
    }

    /// Counts the events of a response. Returns `None` if it is not what its watcher should get next.
    fn take(&mut self, response: &WatchResponse, note: &mut impl FnMut(i64)) -> Option<()> {
        if response.canceled {
            return None;
        }
        let watcher = u64::try_from(response.watch_id - 1).ok()?;
        let events = self.events_of.get_mut(watcher as usize)?;
        for event in &response.events {
            note(*events);
            *events += 1;
            let kv = event.kv.as_ref().filter(|kv| keys::has_value_of(kv, self.value_bytes))?;
            let revision_before = std::mem::replace(&mut self.revision_of[watcher as usize], kv.mod_revision);
            let is_next = match self.interest {
                Interest::Prefix { after_revision } => kv.mod_revision == after_revision + *events,
                Interest::OneKey => kv.version == *events && keys::is_key(&kv.key, watcher),
                Interest::OldKeys { keys } => {
                    let range = keys::key(watcher * keys)..keys::key((watcher + 1) * keys);
                    kv.mod_revision > revision_before && range.contains(&kv.key)
                }
                Interest::Overlapping => kv.mod_revision == keys::EMPTY_REVISION + *events,
            };
            if !is_next {
                return None;
            }
        }
        self.created += u64::from(response.created);
        self.events += response.events.len() as u64;
        Some(())
    }
}
